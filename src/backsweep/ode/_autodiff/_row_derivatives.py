"""The derivatives that the solver itself needs, as plain values, whatever mode the caller is in."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backsweep import _torch
from backsweep.ode._indexing import RowFunction

_Vjp = Callable[[Tensor], Sequence[Tensor]]


class Substitution(TorchFunctionMode):
    """Give every operation `swap(tensor)` in place of each tensor."""

    def __init__(self, swap: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._swap = swap

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keywords = {name: self._visit(value) for name, value in (kwargs or {}).items()}
        return function(*self._visit(args), **keywords)

    def _visit(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._visit, value))
        return self._swap(value) if isinstance(value, Tensor) else value


def _recordable(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


@contextlib.contextmanager
def _linearised(function: RowFunction, inputs: Sequence[Tensor]) -> Iterator[tuple[Tensor, _Vjp]]:
    if _torch.in_func_transform():
        yield torch.func.vjp(function, *(each.detach() for each in inputs))[:2]
        return
    is_inference, unchanged = torch.is_inference_mode_enabled(), contextlib.nullcontext()
    with torch.inference_mode(False) if is_inference else unchanged, torch.enable_grad():
        leaves = [_recordable(each).detach().requires_grad_() for each in inputs]
        with Substitution(_recordable) if is_inference else unchanged:
            value = function(*leaves)

        def vjp(cotangent: Tensor) -> Sequence[Tensor]:
            if not value.requires_grad:
                return [torch.zeros_like(leaf) for leaf in leaves]
            return torch.autograd.grad(value, leaves, cotangent, materialize_grads=True)

        yield value, vjp


def row_gradients(function: RowFunction, *inputs: Tensor) -> list[Tensor]:
    """Return the value, and for each input the gradient of the sum of the value's own row."""
    with _linearised(function, inputs) as (value, vjp):
        return [each.detach() for each in (value, *vjp(torch.ones_like(value)))]


def row_jacobians(function: RowFunction, u: Tensor) -> Tensor:
    """Return [B, D, D] for a function from [B, D] to [B, D] whose rows are independent."""
    with _linearised(function, [u]) as (value, vjp):
        basis = torch.eye(u.shape[1], dtype=u.dtype, device=u.device).unsqueeze(1)
        return torch.vmap(vjp, out_dims=1)(basis.expand(-1, *value.shape))[0].detach()

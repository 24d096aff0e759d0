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
def _linearised(
    function: RowFunction, inputs: Sequence[Tensor], keeps_graph: bool = False
) -> Iterator[tuple[Tensor, _Vjp]]:
    inputs = inputs if keeps_graph else [each.detach() for each in inputs]
    if _torch.in_func_transform() or (keeps_graph and _torch.in_dual_level()):
        yield torch.func.vjp(function, *inputs)[:2]
        return
    is_inference, unchanged = torch.is_inference_mode_enabled(), contextlib.nullcontext()
    with torch.inference_mode(False) if is_inference else unchanged, torch.enable_grad():
        if zeros := [x.flatten()[:0].sum() for x in inputs if x.requires_grad]:
            # Autograd walks the graph back as far as its shallowest input, which would be the start
            # of the solve. Adding a zero from each makes all as deep as the deepest.
            leaves = [sum(zeros, x) for x in inputs]
        else:
            leaves = [_recordable(x).detach().requires_grad_() for x in inputs]
        with Substitution(_recordable) if is_inference else unchanged:
            value = function(*leaves)

        def vjp(cotangent: Tensor) -> Sequence[Tensor]:
            if not value.requires_grad:
                return [torch.zeros_like(leaf) for leaf in leaves]
            return torch.autograd.grad(
                value, leaves, cotangent, create_graph=keeps_graph, materialize_grads=True
            )

        yield value, vjp


def row_gradients(function: RowFunction, *inputs: Tensor) -> list[Tensor]:
    """Return the value, and for each input the gradient of the sum of the value's own row."""
    with _linearised(function, inputs) as (value, vjp):
        return [each.detach() for each in (value, *vjp(torch.ones_like(value)))]


def row_jacobians(function: RowFunction, *inputs: Tensor, keeps_graph: bool = False) -> Tensor:
    """Return [B, m, n] for a function to [B, m] whose rows are independent.

    Args:
        inputs: each [B] or [B, k], with n numbers for a row in all.
    """
    with _linearised(function, inputs, keeps_graph) as (value, vjp):
        basis = torch.eye(value.shape[1], dtype=value.dtype, device=value.device).unsqueeze(1)
        found = torch.vmap(vjp)(basis.expand(-1, *value.shape))
        parts = [
            each.reshape(*each.shape[:2], -1).transpose(0, 1).to(value.dtype) for each in found
        ]
        entries = torch.cat(parts, 2)
        return entries if keeps_graph else entries.detach()

"""Giving a tensor one path for its first derivative, and another for the higher ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.ode._autodiff._implicit_function import straight_through
from backsweep.ode._autodiff._perturbation import is_differentiated

Split = Callable[[Tensor], tuple[Tensor, Tensor]]  # as `by_order`


def may_differentiate_twice(tensor: Tensor) -> bool:
    """Whether reverse mode follows `tensor`, or more than one level of forward mode does."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    if not (_torch.in_func_transform() and is_differentiated(tensor)):
        return False
    _Probe.apply(tensor, levels := _Levels())
    return levels.is_reversed or levels.forward > 1


def is_varied(tensor: Tensor) -> bool:
    """Whether any mode follows `tensor`, and has not merely wrapped a constant."""
    if not _torch.is_transformed(tensor):
        is_reversed = tensor.requires_grad and torch.is_grad_enabled()
        return is_reversed or (not tensor.requires_grad and is_differentiated(tensor))
    _Probe.apply(tensor, levels := _Levels())
    return levels.is_reversed or levels.forward > 0


def by_order(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` and a zero, for a result that depends on their sum, up to truncation error.

    A gradient takes its value from the first, and its own derivatives from the second. Tangents
    all go to the second.
    """
    first, higher = _ByOrder.apply(x)
    return x.detach() + first, higher


class _Levels:
    is_reversed, forward = False, 0


class _Probe(torch.autograd.Function):
    """Transforms wrap constants too, and hide their outer levels. Each level calls a function."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, levels: _Levels) -> Tensor:
        return torch.zeros_like(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, _Levels], output: Tensor) -> None:
        ctx.levels = inputs[1]
        ctx.levels.is_reversed |= ctx.needs_input_grad[0]

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        ctx.levels.forward += 1
        return torch.zeros_like(tangent)


class _ByOrder(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(x), torch.zeros_like(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, first: Tensor, higher: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return first
        # The older vmap cannot detach.
        [joined] = _torch.without_legacy_vmap(_joined, [first, higher], _broadcast)
        return joined  # type: ignore[no-any-return]

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> tuple[Tensor, Tensor]:
        with _torch.forward_ad_enabled():  # An outer level must see the copy.
            return torch.zeros_like(tangent), tangent.clone()


def _joined(pair: Sequence[Tensor]) -> list[Tensor]:
    return [straight_through(pair[0].detach(), pair[1])]


def _broadcast(function: Callable[..., Any], tensors: Sequence[Tensor], *_: Any) -> Any:
    return function(tensors)

"""Derivatives of the solution of an equation, by the implicit function theorem.

From a root, each Newton iteration with the exact, frozen slope leaves the value as it is and makes
one more order of derivative exact. Past the orders so made, differentiation raises.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from backsweep import _torch

HIGHEST_ORDER = 3
_TOO_HIGH = (
    f"Derivatives above order {HIGHEST_ORDER} do not pass through a continuous event or an "
    "implicit solver. Take finite differences of a lower derivative."
)


def straight_through(value: Tensor, source: Tensor) -> Tensor:
    """Return exactly `value`, with the derivatives of `source`."""
    return value + (source - source.detach())


def differentiable_root(
    root: Tensor,
    residual: Callable[[Tensor], Tensor],
    newton_step: Callable[[Tensor], Tensor],
    order: int,
) -> Tensor:
    """Return `root`, with derivatives up to `order` in all that `residual` depends on."""
    for _ in range(order):
        value = residual(root)
        root = root + newton_step(value - value.detach())
    return root + OrderLimit.apply(root, order, _TOO_HIGH) if order > 1 else root


class OrderLimit(torch.autograd.Function):
    """Zero, as are its derivatives up to `order`. The next one raises `message`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, order: int, message: str) -> Tensor:
        if order < 0:
            raise RuntimeError(message)
        return torch.zeros_like(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int, str], output: Tensor) -> None:
        x, ctx.order, ctx.message = inputs
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return (
            cotangent * OrderLimit.apply(ctx.saved_tensors[0], ctx.order - 1, ctx.message),
            None,
            None,
        )

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        with _torch.forward_ad_enabled():
            x = forward_ad.unpack_dual(ctx.saved_tensors[0], level=0).primal
            return tangent * OrderLimit.apply(x, ctx.order - 1, ctx.message)

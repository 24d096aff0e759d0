"""`adjoint_params`: gradients for the listed tensors, and for no others."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep import _torch


def only_in(
    solve: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], parameters: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Return `solve(*inputs)`, differentiable in those and in `parameters` alone."""
    leaves = [each.detach().requires_grad_(each.requires_grad) for each in inputs]
    outputs = solve(*leaves)
    wanted = list({id(each): each for each in parameters if each.requires_grad}.values())
    return _RestrictedGradients.apply((outputs, [*leaves, *wanted]), *inputs, *wanted)  # type: ignore[no-any-return]


class _RestrictedGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Any, *inputs: Tensor) -> Any:
        ctx.graph = graph
        ctx.save_for_backward(inputs[0].new_empty(0))
        return tuple(each.detach().clone() for each in graph[0])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("odeint_adjoint gives first derivatives only. For more, use odeint.")
        _ = ctx.saved_tensors  # It raises if the graph has been freed.
        outputs, sources = ctx.graph
        pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
        wanted = [each for each in sources if each.requires_grad]
        found: Sequence[Tensor] = [torch.zeros_like(each) for each in wanted]
        if pairs:
            # What func captures may have a graph that the outer pass still needs.
            ends, weights = zip(*pairs, strict=True)
            found = torch.autograd.grad(ends, wanted, weights, True, materialize_grads=True)
        if not _torch.keeps_graph():
            del ctx.graph
        gradients = iter(found)
        return None, *(next(gradients) if each.requires_grad else None for each in sources)

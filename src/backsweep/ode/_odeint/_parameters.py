"""The adjoint's parameters: each gets a gradient, and with `adjoint_params` nothing else does."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from backsweep.ode._adjoints._node import AdjointNode


def _refuse_graph(cotangents: Sequence[Tensor]) -> NoReturn:
    raise RuntimeError("odeint_adjoint gives first derivatives only. For more, use odeint.")


def with_zero_gradients(
    outputs: Sequence[Tensor], parameters: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Return `outputs`, which give even an unused parameter a gradient, as DDP needs."""
    if not (parameters and torch.is_grad_enabled()):
        return outputs
    zeros = [each.unsqueeze(0)[:0].real.sum().to(outputs[-1]) for each in parameters]
    nothing = torch.stack(zeros).sum().real
    return [each + nothing.to(each) for each in outputs]


def only_in(
    solve: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], parameters: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Return `solve(*inputs)`, differentiable in those and in `parameters` alone."""
    leaves = [each.detach().requires_grad_(each.requires_grad) for each in inputs]
    outputs = solve(*leaves)
    listed = list({id(each): each for each in parameters if each.requires_grad}.values())
    sources = [*leaves, *listed]

    def pullback(cotangents: Sequence[Tensor]) -> list[Tensor | None]:
        pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
        ends, weights = [end for end, _ in pairs], [weight for _, weight in pairs]
        wanted = [each for each in sources if each.requires_grad]
        # What func captures may have a graph that the outer pass still needs.
        found = iter(torch.autograd.grad(ends, wanted, weights, True, materialize_grads=True))
        return [next(found) if each.requires_grad else None for each in sources]

    copies = [each.detach().clone() for each in outputs]
    return AdjointNode.apply((copies, pullback, _refuse_graph, ()), *inputs, *listed)  # type: ignore[no-any-return]

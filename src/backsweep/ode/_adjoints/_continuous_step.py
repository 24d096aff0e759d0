"""One step of the adjoint equation `λ' = -λ ∂f/∂u`, and of the integrals `∫ λ ∂f/∂p`.

Each row has its own step, but the integrals are sums over rows. So the batch keeps a step only if
every row and every integral meets the tolerance. That is relative to the size of each row's λ, so
that the scale of the loss does not matter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._adjoints._backward_pass import BackwardPass
from backsweep.ode._autodiff._row_derivatives import row_jacobians
from backsweep.ode._rows import select
from backsweep.ode._solvers._interface import AdjointMethod

_FEW, _ENTRY_SLACK = 32, 20  # So few numbers in a tensor also meet a looser tolerance one by one.


class FieldGraph(NamedTuple):
    """The field's graph at one point."""

    u: Tensor
    slope: Tensor


class AdjointStep(NamedTuple):
    adjoint: Tensor  # [B, D, ...]
    integrals: list[Tensor]  # the new totals
    ratio: Tensor  # [B]: the error over the tolerance
    end: FieldGraph | None  # if the last stage is there


class AdjointControl(NamedTuple):
    method: AdjointMethod
    rtol: Tensor
    atol: Tensor  # as a share of the largest entry in a row's λ
    weights: list[Tensor]  # for each integral, [2, 1 + s, 1, ...]: in its new total and its error


def control_for(backward: BackwardPass, method: AdjointMethod) -> AdjointControl:
    (rtol, atol, _), (b, error) = backward.problem.tolerance, method.quadrature
    least = 2 * torch.finfo(rtol.dtype).eps
    rtol = rtol.amin().clamp(min=least)
    table = torch.tensor([[1, *b], [0, *error]], dtype=torch.float64, device=rtol.device)
    weights = [table.to(each).view(2, -1, *[1] * each.ndim) for each in backward.of_captured]
    return AdjointControl(method, rtol, atol.amin().clamp(min=least).minimum(rtol), weights)


class _AdjointEquation:
    """As `AdjointEquation`. Stages at the same point share the field's graph."""

    def __init__(
        self,
        backward: BackwardPass,
        fractions: Sequence[float],
        h: Tensor,
        points: Sequence[tuple[Tensor, Tensor]],
        start: FieldGraph | None,
    ) -> None:
        self._backward, self._fractions, self.h, self._points = backward, fractions, h, points
        self.graphs = {} if start is None else {0.0: start}
        self.integrands: list[list[Tensor]] = []

    def vjp(self, stage: int, adjoint: Tensor) -> Tensor:
        (t, u), (here, *later) = self._points[stage], self._fractions[stage:]
        if here not in self.graphs:
            leaf = u.detach().requires_grad_()
            self.graphs.clear()
            self.graphs[here] = FieldGraph(leaf, self._backward.problem.system.field(t, leaf))
        leaf, slope = self.graphs[here]
        pair = slope, (adjoint.flatten(1) * self.h).reshape(adjoint.shape)
        keep = here == 1 or later[:1] == [here]
        [change], captured = self._backward.capture_vjp.vjp([pair], [leaf], keep)
        self.integrands.append(captured)
        return change

    def jacobians(self, stage: int) -> Tensor:
        t, u = self._points[stage]
        return row_jacobians(lambda x: self._backward.problem.system.field(t, x), u)


def adjoint_step(
    backward: BackwardPass,
    control: AdjointControl,
    adjoint: Tensor,
    h: Tensor,
    times: Tensor,
    states: Tensor,
    start: FieldGraph | None,
) -> AdjointStep:
    """Step back by `h` [B], through the stages at `times` [B, s] and `states` [B, s, D].

    Args:
        start: the end of the previous step, if every row that moves goes on from there.
    """
    (method, rtol, atol, _), moves = control, h > 0
    times = select(moves, times, backward.idle.t[:, None])
    states = select(moves, states, backward.idle.u[:, None])
    points, length = [*zip(times.unbind(1), states.unbind(1), strict=True)], h.to(adjoint.dtype)
    equation = _AdjointEquation(backward, method.fractions, length.unsqueeze(1), points, start)
    stages = method.adjoint_step(equation, adjoint)
    end, error = stages.end.reshape(adjoint.shape), stages.error.reshape(adjoint.shape)

    size = torch.maximum(adjoint.abs(), end.abs())
    peak = size.amax(1, keepdim=True)
    scale = rtol * size + (atol * peak + torch.finfo(size.dtype).tiny)
    ratio = (error / scale).square().mean(1).sqrt()
    # A cotangent that is not finite, as under a gradient scaler, passes through.
    ratio = torch.where(adjoint.isfinite().all(1), ratio, 0).reshape(len(h), -1).amax(1)

    integrals, norms, entries = [], [], []
    for weights, *terms in zip(
        control.weights, backward.of_captured, *equation.integrands, strict=True
    ):
        both = (weights * torch.stack(terms)).sum(1)
        integrals.append(both[0])
        both = both.reshape(2, -1, *backward.tail)
        norms.append(torch.linalg.vector_norm(both, dim=1, keepdim=True).to(peak))
        if 1 < both.shape[1] <= _FEW:  # Among a model's constants, none may hide another.
            entries.append(both.abs().to(peak))
    if entries:
        totals, errors = torch.cat(entries, 1)
        norms.append(torch.stack([_ENTRY_SLACK * totals, errors]))
    if norms:
        totals, errors = torch.cat(norms, 1)
        shares = errors / (rtol * totals + atol * peak.amax((0, 1)))
        ratio = torch.maximum(ratio, shares.nan_to_num(0, 0).amax())
    return AdjointStep(
        end, integrals, torch.where(moves, ratio.double(), 0), equation.graphs.get(1)
    )

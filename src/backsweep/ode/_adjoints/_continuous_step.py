"""One step of the adjoint equation `λ' = -λ ∂f/∂u`, and of the integrals `∫ λ ∂f/∂p`.

Each row has its own step, but the integrals are sums over rows. So the batch keeps a step only if
every row and every integral meets the tolerance. That is relative to the size of each row's λ, so
that the scale of the loss does not matter.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._adjoints._backward_pass import BackwardPass
from backsweep.ode._autodiff._row_derivatives import row_jacobians
from backsweep.ode._rows import select
from backsweep.ode._solvers._implicit import stage_solver
from backsweep.ode._solvers._runge_kutta import Method, run_stages

_FEW, _ENTRY_SLACK = 32, 20  # So few numbers in a tensor also meet a looser tolerance one by one.


class FieldGraph(NamedTuple):
    """The field's graph at one point."""

    u: Tensor
    slope: Tensor


class AdjointStep(NamedTuple):
    adjoint: Tensor  # [B, D, ...]
    integrals: list[Tensor]  # the new totals
    ratio: Tensor  # [B]: the error over the tolerance
    end: FieldGraph


class AdjointControl(NamedTuple):
    method: Method
    rtol: Tensor
    atol: Tensor  # as a share of the largest entry in a row's λ
    weights: list[Tensor]  # for each integral, [2, 1 + s, 1, ...]: in its new total and its error


def control_for(backward: BackwardPass, method: Method) -> AdjointControl:
    (rtol, atol, _), tableau = backward.problem.tolerance, method.tableau
    assert tableau.error is not None
    least = 2 * torch.finfo(rtol.dtype).eps
    rtol = rtol.amin().clamp(min=least)
    shares = [[1, *tableau.b], [0, *tableau.error]]
    table = torch.tensor(shares, dtype=torch.float64, device=rtol.device)
    weights = [table.to(each).view(2, -1, *[1] * each.ndim) for each in backward.of_captured]
    return AdjointControl(method, rtol, atol.amin().clamp(min=least).minimum(rtol), weights)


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
    problem, (method, rtol, atol, _), tableau = backward.problem, control, control.method.tableau
    moves = h > 0
    points = zip(
        select(moves, times, backward.idle.t[:, None]).unbind(1),
        select(moves, states, backward.idle.u[:, None]).unbind(1),
        strict=True,
    )
    field, nodes, length = problem.system.field, tableau.nodes, h.to(adjoint.dtype).unsqueeze(1)
    graphs = {} if start is None else {0.0: start}
    integrands: list[list[Tensor]] = []

    def stage(number: int, known: Tensor) -> Tensor:
        t, u = next(points)
        if nodes[number] not in graphs:  # The last two stages may share their point.
            graphs.clear()
            leaf = u.detach().requires_grad_()
            graphs[nodes[number]] = FieldGraph(leaf, field(t, leaf))
        leaf, slope = graphs[nodes[number]]
        value = known
        if is_implicit := bool(number and tableau.diagonal):
            solve = stage_solver(
                row_jacobians(lambda x: field(t, x), u).mT, tableau.diagonal * length
            )
            value = solve(known.reshape(adjoint.shape)).flatten(1)
        cotangent = (value * length).reshape(adjoint.shape)
        [change], captured = backward.capture_vjp.vjp(
            [(slope, cotangent)], [leaf], keep=nodes[number] == 1
        )
        integrands.append(captured)
        return (value - known) / tableau.diagonal if is_implicit else change.flatten(1)

    flat = adjoint.flatten(1)
    stages = run_stages(method, torch.ones_like(h), flat, stage(0, flat), stage)
    end, error = stages.end.reshape(adjoint.shape), stages.error.reshape(adjoint.shape)

    size = torch.maximum(adjoint.abs(), end.abs())
    peak = size.amax(1, keepdim=True)
    scale = rtol * size + (atol * peak + torch.finfo(size.dtype).tiny)
    ratio = (error / scale).square().mean(1).sqrt()
    # A cotangent that is not finite, as under a gradient scaler, passes through.
    ratio = torch.where(adjoint.isfinite().all(1), ratio, 0).reshape(len(h), -1).amax(1)

    integrals, norms, entries = [], [], []
    for weights, *terms in zip(control.weights, backward.of_captured, *integrands, strict=True):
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
    return AdjointStep(end, integrals, torch.where(moves, ratio.double(), 0), graphs[1])

"""One step of the adjoint equation `λ' = -λ ∂f/∂u`, and of the integrals `∫ λ ∂f/∂p`.

Each row has its own step, but the integrals are sums over rows. So the batch keeps a step only if
every row and every integral meets the tolerance. That is relative to the size of each row's λ, so
that the scale of the loss does not matter.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._derivatives import row_jacobians
from backsweep.ode._problem import Problem
from backsweep.ode._rows import select
from backsweep.ode._runge_kutta import run_stages
from backsweep.ode._stiff import stage_solver
from backsweep.ode._sweep import Sweep


class AdjointStep(NamedTuple):
    adjoint: Tensor  # [B, D, ...]
    integrals: list[Tensor]  # the new totals
    ratio: Tensor  # [B]: the error over the tolerance


class Control(NamedTuple):
    rtol: Tensor
    atol: Tensor  # as a share of the largest entry in a row's λ
    weights: Tensor  # [2, s]: of the stages in an integral, and in its error


def control_for(problem: Problem) -> Control:
    rtol, atol, tableau = problem.tolerance.rtol, problem.tolerance.atol, problem.method.tableau
    least = 2 * torch.finfo(rtol.dtype).eps
    rtol = rtol.amin().clamp(min=least)
    weights = rtol.new_tensor([tableau.b, tableau.error])
    return Control(rtol, atol.amin().clamp(min=least).minimum(rtol), weights)


def adjoint_step(
    sweep: Sweep, control: Control, adjoint: Tensor, h: Tensor, times: Tensor, states: Tensor
) -> AdjointStep:
    """Step back by `h` [B], through the stages at `times` [B, s] and `states` [B, s, D]."""
    problem, tableau = sweep.problem, sweep.problem.method.tableau
    moves = h > 0
    points = zip(
        select(moves, times, sweep.rest.t[:, None]).unbind(1),
        select(moves, states, sweep.rest.u[:, None]).unbind(1),
        strict=True,
    )
    field, nodes, length = problem.system.field, tableau.nodes, h.to(adjoint.dtype).unsqueeze(1)
    graphs: dict[float, tuple[Tensor, Tensor]] = {}
    integrands: list[list[Tensor]] = []

    def stage(number: int, known: Tensor) -> Tensor:
        t, u = next(points)
        if nodes[number] not in graphs:  # The last two stages may share their point.
            graphs.clear()
            leaf = u.detach().requires_grad_()
            graphs[nodes[number]] = leaf, field(t, leaf)
        leaf, slope = graphs[nodes[number]]
        value = known
        if is_implicit := bool(number and tableau.diagonal):
            solve = stage_solver(
                row_jacobians(lambda x: field(t, x), u).mT, tableau.diagonal * length
            )
            value = solve(known.reshape(adjoint.shape)).flatten(1)
        cotangent = (value * length).reshape(adjoint.shape)
        is_shared = nodes[number] in nodes[number + 1 : number + 2]
        [change], captured = sweep.puller.pull([(slope, cotangent)], [leaf], keep=is_shared)
        integrands.append(captured)
        return (value - known) / tableau.diagonal if is_implicit else change.flatten(1)

    flat = adjoint.flatten(1)
    stages = run_stages(problem.method, torch.ones_like(h), flat, stage(0, flat), stage)
    end, error = stages.end.reshape(adjoint.shape), stages.error.reshape(adjoint.shape)

    rtol, atol, weights = control
    size = torch.maximum(adjoint.abs(), end.abs())
    peak = size.amax(1, keepdim=True)
    scale = rtol * size + (atol * peak + torch.finfo(size.dtype).tiny)
    ratio = (error / scale).square().mean(1).sqrt()
    # A cotangent that is not finite, as under a gradient scaler, passes through.
    ratio = torch.where(adjoint.isfinite().all(1), ratio, 0).reshape(len(h), -1).amax(1)

    integrals, floor = [], atol * peak.squeeze(1).amax(0)
    for total, values in zip(sweep.of_captured, zip(*integrands, strict=True), strict=True):
        stack = torch.stack(values).to(total.dtype).reshape(len(nodes), -1, *sweep.tail)
        change, error = (weights.to(stack).view(2, -1, *[1] * (stack.ndim - 1)) * stack).sum(1)
        integrals.append(total + change.view(total.shape))
        whole = integrals[-1].reshape(change.shape)
        allowed = rtol * torch.linalg.vector_norm(whole, dim=0).to(floor) + floor
        share = torch.linalg.vector_norm(error, dim=0).to(floor) / allowed
        ratio = torch.maximum(ratio, share.nan_to_num(0, 0).amax())
    return AdjointStep(end, integrals, torch.where(moves, ratio.double(), 0))

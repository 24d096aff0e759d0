"""One step of a diagonally implicit method, with a dense Jacobian for each sample.

Every stage takes the same number of Newton iterations, so the host never waits for a test. What the
last one still changed counts as error, and shortens the step.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._autodiff._implicit_function import differentiable_root
from backsweep.ode._autodiff._row_derivatives import row_jacobians
from backsweep.ode._problem._system import RowFunction
from backsweep.ode._solvers._runge_kutta import (
    DenseOutput,
    Interval,
    Method,
    StepResult,
    run_stages,
)

LARGEST_STATE = 4096  # numbers in a sample
LARGEST_JACOBIANS = 2**30  # numbers in all

_ITERATIONS = 4
_NEWTON_WEIGHT = 5  # Newton's last change must be this far below the tolerance.


class Blocks(NamedTuple):
    """The state and its tangents, side by side, which share one Jacobian."""

    number: int = 1
    is_transposed: bool = False  # for the tangents


def stage_solver(
    jacobians: Tensor,
    gamma_h: Tensor,
    blocks: Blocks = Blocks(),  # noqa: B008
) -> Callable[[Tensor], Tensor]:
    """Return the function that solves `(I - gamma_h J) x = b`, for b [B, D, ...] or its blocks."""
    identity = torch.eye(jacobians.shape[-1], dtype=jacobians.dtype, device=jacobians.device)
    matrix = identity - gamma_h.detach().unsqueeze(-1) * jacobians
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrix)

    def solve(b: Tensor, adjoint: bool = False) -> Tensor:
        columns = b.reshape(*b.shape[:2], -1)
        return torch.linalg.lu_solve(factors, pivots, columns, adjoint=adjoint).view_as(b)  # type: ignore[no-any-return]

    def solve_blocks(b: Tensor) -> Tensor:
        state, *tangents = b.chunk(blocks.number, 1)
        return torch.cat([solve(state), *(solve(x, blocks.is_transposed) for x in tangents)], 1)

    return solve if blocks.number == 1 else solve_blocks


def implicit_step(
    method: Method,
    field: RowFunction,
    frozen: RowFunction,
    interval: Interval,
    u: Tensor,
    first: Tensor,
    order: int,
    blocks: Blocks = Blocks(),  # noqa: B008
) -> StepResult:
    """Step, with derivatives up to `order`. `frozen` is `field` without a graph, for all blocks."""
    times, t, h = interval.stage_times(method).unbind(), interval.first, interval.h
    gamma_h = (method.tableau.diagonal * h).to(u.dtype).unsqueeze(1)
    scale = gamma_h.detach()

    def linearise(time: Tensor, state: Tensor) -> Callable[[Tensor], Tensor]:
        own = state.chunk(blocks.number, 1)[0]
        return stage_solver(row_jacobians(lambda x: field(time.detach(), x), own), scale, blocks)

    solve = linearise(t, u)
    slope, changes = first.detach(), []

    def stage(number: int, known: Tensor) -> Tensor:
        nonlocal slope
        time, base = times[number], known.detach()
        for _ in range(_ITERATIONS):
            change = solve(frozen(time, torch.addcmul(base, scale, slope)) - slope)
            slope = slope + change
        changes.append(change)
        if not order:
            return slope
        exactly = linearise(time, torch.addcmul(base, scale, slope))
        return differentiable_root(
            slope, lambda k: field(time, known + gamma_h * k) - k, exactly, order
        )

    stages = run_stages(method, h, u, first, stage)
    if order:
        return stages
    # The embedded pair is blind to a stiff component between the ends: test the polynomial there.
    dense, near = DenseOutput.spanning(t, h, u, stages), 0.3 * h
    powers = enumerate(reversed(method.dense))
    weights = torch.stack([(n + 1) * 0.3**n * row for n, row in powers]).sum(0).to(u.dtype)
    defect = (weights[:, None] * dense.slopes).sum(1) - frozen(t + near, dense.at_one(method, near))
    newton = _NEWTON_WEIGHT * torch.stack(changes).abs().amax(0)
    others = scale.abs() * torch.maximum(solve(defect).abs(), newton)
    return stages._replace(error=torch.maximum(stages.error.abs(), others))

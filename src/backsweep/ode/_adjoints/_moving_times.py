"""Which steps of a `Backprop` solve need higher derivatives in time, and how high they can go."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._autodiff._higher_orders import may_differentiate_twice
from backsweep.ode._autodiff._linearisation import transform_order
from backsweep.ode._host_sync import largest
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._stiffness import Stiffness
from backsweep.ode._problem._time_derivatives import (
    ADAPTIVE,
    HIDDEN_TIME,
    TimeLimit,
    dense_limit,
    has_moving_times,
    with_fixed_step_limits,
)
from backsweep.ode._stepping._state import StepRecord


class Moving(NamedTuple):
    """The times of a step whose higher derivatives come from the field, in any row."""

    start: bool = False
    end: bool = False
    saves: bool = False
    root: bool = False
    root_limit: TimeLimit | None = None


class _Rows(NamedTuple):
    """The same for each row, [B]."""

    start: Tensor
    end: Tensor
    saves: Tensor
    root: Tensor


def plan_times(problem: Problem, steps: Sequence[StepRecord]) -> tuple[Problem, list[Moving]]:
    """Return the problem with limits on its given times, and what moves in each step."""
    if problem.path is not None:  # There the steps are the model, and have every derivative.
        return problem, [Moving()] * len(steps)
    if not problem.is_adaptive:
        fixed = Moving(root_limit=dense_limit(problem))
        return with_fixed_step_limits(problem), [fixed] * len(steps)
    still = [Moving()] * len(steps)
    # A root moves with anything, but one level of forward mode has no second derivative.
    is_higher = torch.is_grad_enabled() or transform_order() > 1
    has_roots = is_higher and problem.system.monitored and any(step.event for step in steps)
    if not (has_roots or has_moving_times(problem)):
        return problem, still

    rows = _moving_rows(problem, steps)
    flags = largest(*(each for of_step in rows for each in of_step))
    moving = [Moving(*flags[n : n + 4]) for n in range(0, len(flags), 4)]
    limit = HIDDEN_TIME if problem.hides_time else _stiff_limit(problem, steps, rows, moving)
    if limit is not ADAPTIVE:
        # Where order 2 fails, the field's slope would spoil the mixed derivatives too.
        kept = moving if limit.order > 1 else still
        moving = [
            each._replace(root_limit=limit if found.root else None)
            for each, found in zip(kept, moving, strict=True)
        ]
    return limit.on(problem), moving


def _moving_rows(problem: Problem, steps: Sequence[StepRecord]) -> list[_Rows]:
    times = problem.clock.start, problem.stops.given, problem.saves.given
    has_start, has_stops, has_saves = map(may_differentiate_twice, times)
    rows, moves = [], steps[0].start.active & has_start
    for step in steps:
        start, root = moves & step.moved, torch.zeros_like(moves)
        end = (start & (step.t_step == step.start.t)) | (step.moved & step.to_stop & has_stops)
        moves = torch.where(step.moved, end, moves)
        if (event := step.event) is not None:  # A root without a rate moves with the start.
            root = event.located & (start | (event.rate != 0))
            moves = torch.where(event.located, root, moves)
        rows.append(_Rows(start, end, (step.end.saved > step.start.saved) & has_saves, root))
    return rows


def _stiff_limit(
    problem: Problem, steps: Sequence[StepRecord], rows: Sequence[_Rows], moving: Sequence[Moving]
) -> TimeLimit:
    stiffness, last = Stiffness(problem.tolerance), torch.zeros_like(steps[0].error)
    # Long implicit steps do not resolve the decay of what a moving start excites either.
    reads_all = not problem.method.is_explicit
    for step, own, some in zip(steps, rows, moving, strict=True):
        start, h = step.start, torch.where(step.moved, step.t_step - step.start.t, 0)
        error = torch.where(h > 0, step.error, last)
        if reads_all or some.end or some.saves or some.root:
            read = step.moved if reads_all else own.end | own.saves | own.root
            field = problem.holding(start.modes).slope
            slope = field(start.t_slope, start.u, start.slope)
            stiffness.observe(field, start.t_slope, start.u, slope, h, error.maximum(last) * read)
        last = error
    return stiffness.limit()

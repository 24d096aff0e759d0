"""The first half of a move: a try at a step, made without a word to the host."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._events._location import Conditions, Scan, scan
from backsweep.ode._problem._definition import Cursor, Problem
from backsweep.ode._problem._tangent_control import split
from backsweep.ode._rows import select, take_one
from backsweep.ode._solvers._runge_kutta import Interval, Piece, Stages
from backsweep.ode._stepping._step_size_control import next_step

_QUIET_STEPS = 20


class Goal(NamedTuple):
    """Each row's next stop."""

    at: Tensor
    slack: Tensor
    rank: Tensor

    def turn(self, t: Tensor, closing: Tensor, rules: int) -> Tensor:
        """Return the rank that is due at `t`. Callbacks that wait go first if theirs is lower."""
        return torch.where((t >= self.at - self.slack) & ~closing, self.rank, rules)


class Attempt(NamedTuple):
    goal: Goal
    t_step: Tensor
    t_last: Tensor
    to_stop: Tensor
    held: Tensor  # the rows that stayed where they were
    stages: Stages
    piece: Piece
    is_finite: Tensor
    accepted: Tensor
    h: Tensor  # for the next try
    found: Scan | None  # armed only where the step was accepted
    reach: Interval  # as far as a root may lie
    tangent: Stages | None


def attempt_step(problem: Problem, cursor: Cursor, first: Tensor) -> Attempt:
    t, u, rules = cursor.t, cursor.u, len(problem.system.rules)
    at = take_one(problem.stops.at, cursor.stop)
    goal = Goal(at, problem.slack(at), take_one(problem.stops.rank, cursor.stop))
    held = cursor.closing | ~cursor.active
    if cursor.pending is not None:
        turn = goal.turn(t, cursor.closing, rules).unsqueeze(1)
        held = held | (cursor.pending & (torch.arange(rules, device=t.device) < turn)).any(1)
    # The stretch leaves no sliver to a step that divides the span but for rounding.
    stretch = torch.minimum(goal.slack, 0.05 * cursor.h)  # It must not undo a rejection.
    to_stop = (torch.add(t + stretch, cursor.h, alpha=1 + 1e-6) >= at) & ~held
    t_step = torch.where(held, t, torch.where(to_stop, at, t + cursor.h))
    t_last = torch.minimum(t_step, take_one(problem.stops.before, cursor.stop))
    t_last = torch.where(held, cursor.t_slope, torch.maximum(t_last, cursor.t_slope))
    interval = Interval(t_step - t, cursor.t_slope, t_last)
    stages, tangent, ratio = _step(problem, cursor, interval, first)
    piece = Piece.spanning(t, interval.h, u, stages)

    found = creeps = None
    if cursor.modes is not None:
        creeps = ~ratio.isfinite() & _is_negligible(problem, cursor, interval.h, first) & ~held
        slopes = torch.cat([piece.slopes[:, :1], select(~creeps, piece.slopes[:, 1:], 0.0)], 1)
        piece = piece._replace(h=piece.h * ~creeps, slopes=slopes)
        t_step, t_last = torch.where(creeps, t, t_step), torch.where(creeps, interval.first, t_last)
        to_stop = to_stop & ~creeps
    if cursor.watch is not None:
        # A root that ties with the stop comes before it, on whichever side rounding puts it.
        beyond = torch.minimum(goal.slack + problem.root_slack(piece.h), 1e-3 * piece.h) * to_stop
        along = conditions_along(problem, piece, interval)
        found = scan(along, cursor.watch.sides, problem.directions, interval.h + beyond)
        found = found._replace(undefined=found.undefined & ratio.isfinite().unsqueeze(1))
        ratio = torch.where(found.undefined.any(1), torch.nan, ratio)
    accepted = cursor.active & (ratio <= 1)
    if creeps is not None and found is not None:
        accepted = accepted | (creeps & found.armed.any(1))

    if problem.is_adaptive:
        h = next_step(problem.method.tableau.order, ratio, interval.h, cursor.h)
        if found is not None:
            h = torch.minimum(h, torch.fmax(found.growth * interval.h, cursor.h))
        h = within_quiet_limit(problem, h.clamp(max=problem.longest_step), u, stages)
    else:
        h = torch.where(accepted, cursor.h, 0)
    if found is not None:
        found = found._replace(armed=found.armed & accepted.unsqueeze(1))
    is_finite = ratio.isfinite()
    return Attempt(
        goal, t_step, t_last, to_stop, held, stages, piece, is_finite, accepted, h, found, interval,
        tangent,
    )  # fmt: skip


def _step(
    problem: Problem, cursor: Cursor, interval: Interval, first: Tensor
) -> tuple[Stages, Stages | None, Tensor]:
    """Return the stages of the state and of any tangent, and their error over the tolerance."""
    u, tolerance = cursor.u, problem.tolerance
    if problem.tangent is None or cursor.tangent is None or cursor.tangent_slope is None:
        stages = problem.step(interval, u, first)
        return stages, None, tolerance.ratio(stages.error, u, stages.end)
    both, slopes = torch.cat([u, cursor.tangent], 1), torch.cat([first, cursor.tangent_slope], 1)
    stages, tangent = split(problem.step_with_tangent(interval, both, slopes), u.shape[1])
    of_tangent = problem.tangent.ratio(
        tolerance, problem.clock, interval, cursor.tangent, tangent, u
    )
    return stages, tangent, torch.maximum(tolerance.ratio(stages.error, u, stages.end), of_tangent)


def within_quiet_limit(problem: Problem, h: Tensor, u: Tensor, stages: Stages) -> Tensor:
    """Limit `h` after a step over which a field of time was constant: a pulse may be coming."""
    if not problem.uses_time or problem.least_steps is None:
        return h
    span = (problem.clock.end - problem.clock.start).detach()[:, 0]
    change = stages.slopes[-1].detach() * span.to(u.dtype).unsqueeze(1)
    is_quiet = (problem.tolerance.ratio(change, u.detach(), u.detach()) < 1e-3) & (span > 0)
    return torch.where(is_quiet, torch.minimum(h, span / _QUIET_STEPS), h)


def _is_negligible(problem: Problem, cursor: Cursor, h: Tensor, first: Tensor) -> Tensor:
    """Return the rows in which a straight line will do for a step of `h`.

    A held branch may have no value past its switch, as `sqrt(1 - t)` has none. The steps then
    shrink towards it, and the last of the way is along the slope of a step of length zero.
    """
    change = first * h.to(first.dtype).unsqueeze(1)
    is_small = problem.tolerance.ratio(change, cursor.u, cursor.u) <= 1
    is_brief = h <= 1e-4 * (cursor.t - problem.clock.start.detach()[:, 0])
    return cursor.active & ((is_small & is_brief) | (h <= 32 * problem.clock.hair(cursor.t)))


def conditions_along(problem: Problem, piece: Piece, reach: Interval) -> Conditions:
    def conditions(offsets: Tensor) -> list[Tensor]:
        times = piece.t.unsqueeze(1) + offsets
        # Like the field, its switches are not read past a stop.
        t_margins: Sequence[Tensor | None] = [None] * offsets.shape[1]
        if problem.system.switches is not None:
            t_margins = torch.minimum(times, reach.last.unsqueeze(1)).unbind(1)
        points = zip(times.unbind(1), piece.along(problem.method, offsets), t_margins, strict=True)
        return [problem.frozen.conditions(*point) for point in points]

    return conditions

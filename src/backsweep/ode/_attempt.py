"""The first half of a move: a try at a step, made without a word to the host."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._controller import next_step
from backsweep.ode._crossings import Scan, scan
from backsweep.ode._problem import Cursor, Problem
from backsweep.ode._rows import take_one
from backsweep.ode._runge_kutta import Interval, Piece, Stages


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
    stages = problem.step(interval, u, first)
    piece = Piece.spanning(t, interval.h, u, stages)

    ratio = problem.tolerance.ratio(stages.error, u, stages.end)
    found = None
    if cursor.watch is not None:
        # A root that ties with the stop comes before it, on whichever side rounding puts it.
        beyond = torch.minimum(goal.slack + problem.root_slack(piece.h), 1e-3 * piece.h) * to_stop
        along = conditions_along(problem, piece)
        found = scan(along, cursor.watch.sides, problem.directions, piece.h + beyond)
        found = found._replace(undefined=found.undefined & ratio.isfinite().unsqueeze(1))
        ratio = torch.where(found.undefined.any(1), torch.nan, ratio)
    accepted = cursor.active & (ratio <= 1)

    if problem.is_adaptive:
        h = next_step(problem.method.tableau.order, ratio, piece.h, cursor.h)
        if found is not None:
            h = torch.minimum(h, torch.fmax(found.growth * piece.h, cursor.h))
        h = h.clamp(max=problem.max_step)
    else:
        h = torch.where(accepted, cursor.h, 0)
    if found is not None:
        found = found._replace(armed=found.armed & accepted.unsqueeze(1))
    is_finite = ratio.isfinite()
    return Attempt(
        goal, t_step, t_last, to_stop, held, stages, piece, is_finite, accepted, h, found
    )


def conditions_along(problem: Problem, piece: Piece) -> Callable[[Tensor], Tensor]:
    """Return the function from offsets in time, [B], to the conditions there, [B, C]."""
    conditions, method = problem.frozen.conditions, problem.method
    return lambda offset: conditions(piece.t + offset, piece.at_one(method, offset)).double()

"""The first half of a step: the solver's attempt and its error test, with no wait for the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._events._location import Crossings, find_crossings
from backsweep.ode._indexing import select, take_one
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._tangent_control import split
from backsweep.ode._problem._tolerance import smallest_step
from backsweep.ode._solvers._dense_output import DenseOutput
from backsweep.ode._solvers._interface import Interval, StepResult
from backsweep.ode._stepping._state import SolverState
from backsweep.ode._stepping._step_size_control import next_step, within_quiet_limit


class NextStop(NamedTuple):
    """Each row's next stop."""

    at: Tensor
    slack: Tensor
    priority: Tensor

    def turn(self, t: Tensor, closing: Tensor, callbacks: int) -> Tensor:
        """Return the priority that is due at `t`. Waiting callbacks go first if theirs is lower."""
        return torch.where((t >= self.at - self.slack) & ~closing, self.priority, callbacks)


class StepAttempt(NamedTuple):
    next_stop: NextStop
    t_step: Tensor
    t_last: Tensor
    to_stop: Tensor
    held: Tensor  # the rows that stayed where they were
    stages: StepResult
    dense: DenseOutput
    is_finite: Tensor
    accepted: Tensor
    h: Tensor  # for the next try
    found: Crossings | None  # armed only where the step was accepted
    reach: Interval  # as far as a root may lie
    tangent: StepResult | None
    error: Tensor  # of the state alone, over the tolerance


def attempt_step(problem: Problem, state: SolverState, first: Tensor) -> StepAttempt:
    t, u, callbacks = state.t, state.u, len(problem.system.callbacks)
    at = take_one(problem.stops.at, state.stop)
    next_stop = NextStop(at, problem.slack(at), take_one(problem.stops.priority, state.stop))
    held = state.closing | ~state.active
    if state.pending is not None:
        turn = next_stop.turn(t, state.closing, callbacks).unsqueeze(1)
        held = held | (state.pending & (torch.arange(callbacks, device=t.device) < turn)).any(1)
    # The stretch leaves no sliver to a step that divides the span but for rounding.
    stretch = torch.minimum(next_stop.slack, 0.05 * state.h)  # It must not undo a rejection.
    h = state.h
    if problem.path is not None:  # Even after a root at its very end, a cell has one more step.
        h = torch.minimum(problem.path.cell_end(u) - t, 2 * h).maximum(smallest_step(t))
    to_stop = (torch.add(t + stretch, h, alpha=1 + 1e-6) >= at) & ~held
    controller, hooks = problem.options.controller, problem.options.hooks
    t_step = torch.where(held, t, torch.where(to_stop, at, controller.end_of(t, h)))
    t_last = torch.minimum(t_step, take_one(problem.stops.before, state.stop))
    t_last = torch.where(held, state.t_slope, torch.maximum(t_last, state.t_slope))
    interval = Interval(t_step - t, state.t_slope, t_last, t)
    if hooks is not None:
        hooks.before(t, t_step, u)
    stages, tangent, error, ratio = _step(problem, state, interval, first)
    ratio = controller.excused(ratio, interval.h, state.h)
    dense = DenseOutput.spanning(t, interval.h, u, stages)

    found = extrapolates = None
    if state.modes is not None:
        slope = problem.slope(interval.first, u, first)
        extrapolates = ~ratio.isfinite() & _is_negligible(problem, state, interval.h, slope) & ~held
        line = torch.cat([slope.unsqueeze(1), torch.zeros_like(dense.slopes[:, 1:])], 1)
        dense = dense._replace(
            h=dense.h * ~extrapolates, slopes=select(extrapolates, line, dense.slopes)
        )
        t_step = torch.where(extrapolates, t, t_step)
        t_last = torch.where(extrapolates, interval.first, t_last)
        to_stop = to_stop & ~extrapolates
    if state.monitor is not None:
        # A root that ties with the stop comes before it, on whichever side rounding puts it.
        beyond = torch.minimum(next_stop.slack + problem.root_slack(dense.h), 1e-3 * dense.h)
        length = interval.h + beyond * to_stop
        found = find_crossings(problem, dense, interval, state.monitor.sides, length)
        found = found._replace(undefined=found.undefined & ratio.isfinite().unsqueeze(1))
        ratio = torch.where(found.undefined.any(1), torch.nan, ratio)
    accepted = state.active & (ratio <= 1)
    if extrapolates is not None and found is not None:
        accepted = accepted | (extrapolates & found.armed.any(1))

    if problem.is_adaptive:
        h = next_step(problem.method.order, ratio, interval.h, state.h, controller)
        if found is not None:
            h = torch.minimum(h, torch.fmax(found.growth * interval.h, state.h))
        h = within_quiet_limit(problem, h.clamp(max=problem.longest_step), u, stages)
        h = controller.floored(h, ratio)
        if hooks is not None:
            hooks.after(accepted)
    else:
        h = torch.where(accepted, state.h, 0)
    if found is not None:
        found = found._replace(armed=found.armed & accepted.unsqueeze(1))
    return StepAttempt(
        next_stop, t_step, t_last, to_stop, held, stages, dense, ratio.isfinite(), accepted, h,
        found, interval, tangent, error,
    )  # fmt: skip


def _step(
    problem: Problem, state: SolverState, interval: Interval, first: Tensor
) -> tuple[StepResult, StepResult | None, Tensor, Tensor]:
    """Return the step of the state and of any tangent, the state's error ratio and the larger."""
    u, tolerance = state.u, problem.tolerance
    if problem.tangent is None or state.tangent is None or state.tangent_slope is None:
        stages = problem.step(interval, u, first)
        own = tolerance.ratio(stages.error, u, stages.end)
        return stages, None, own, own
    both, slopes = torch.cat([u, state.tangent], 1), torch.cat([first, state.tangent_slope], 1)
    whole = problem.method.step(problem.tangent_field(), interval, both, slopes, end_only=False)
    stages, tangent = split(whole, u.shape[1])
    of_tangent = problem.tangent.ratio(interval, state.tangent, tangent, u)
    own = tolerance.ratio(stages.error, u, stages.end)
    return stages, tangent, own, torch.maximum(own, of_tangent)


def _is_negligible(problem: Problem, state: SolverState, h: Tensor, first: Tensor) -> Tensor:
    """Return the rows in which a straight line will do for a step of `h`.

    A held branch may have no value past its switch, as `sqrt(1 - t)` has none. The steps then
    shrink towards it, and the last of the way is along the slope of a step of length zero.
    """
    change = first * h.to(first.dtype).unsqueeze(1)
    is_small = problem.tolerance.ratio(change, state.u, state.u) <= 1
    is_brief = h <= 1e-4 * (state.t - problem.clock.start.detach()[:, 0])
    return state.active & ((is_small & is_brief) | (h <= 32 * problem.clock.resolution(state.t)))

"""A solve that calls the field once a stage, on the graph that the user's backward pass will use.

Nothing is repeated, so the field may draw random numbers, update buffers, or keep its tensors. The
state is one row, and the host steers: it reads one number after each adaptive step. Fixed steps
come here only where they have no schedule, as when an event may end them.

Only a field without such effects is called between stages, for higher derivatives in time.
"""

import bisect
import dataclasses
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from backsweep import _torch
from backsweep.ode._autodiff._directions import Scales
from backsweep.ode._autodiff._higher_orders import by_order, may_differentiate_twice
from backsweep.ode._autodiff._implicit_function import HIGHEST_ORDER, straight_through
from backsweep.ode._autodiff._linearisation import Linearisation, transform_order
from backsweep.ode._events import _location
from backsweep.ode._events._derivatives import RecordedEvent
from backsweep.ode._host_sync import largest
from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._inspection._condition_times import condition_jumps
from backsweep.ode._problem._inspection._trace import trace
from backsweep.ode._problem._stiffness import Stiffness, limiting_rate
from backsweep.ode._problem._system import Jumps
from backsweep.ode._problem._tangent_control import TangentControl, split
from backsweep.ode._problem._time_derivatives import (
    ADAPTIVE,
    LocalSolution,
    TimeLimit,
    leave,
    zero_step,
)
from backsweep.ode._problem._time_span import FOREVER
from backsweep.ode._problem._tolerance import Controller, smallest_step
from backsweep.ode._solution import SolveError, Status
from backsweep.ode._solvers._dense_output import DenseOutput
from backsweep.ode._solvers._interface import Interval, StepResult, VectorField
from backsweep.ode._stepping._failures import describe
from backsweep.ode._stepping._scheduled._window import next_number
from backsweep.ode._stepping._step_size_control import (
    first_step,
    for_method,
    next_step,
    within_quiet_limit,
)


class Integrated(NamedTuple):
    ys: Tensor  # [T, 1, D]
    t: Tensor  # [1], in the user's time
    u: Tensor  # [1, D]


def _on_host(table: Tensor) -> list[float]:
    with _torch.outside_func_transforms():
        return _torch.untransformed(table)[0].tolist()


class DirectSolve:
    """Call `finish`, perhaps after `start`. `is_transposed` is as in `Linearisation`."""

    def __init__(
        self, problem: Problem, u0: Tensor, is_transposed: bool, scales: Scales | None = None
    ) -> None:
        self.problem, self._width = problem, u0.shape[1]
        self._t = self._t_slope = problem.clock.start[:, 0]
        self._state, self._control = u0, None  # with any tangents beside it
        self._slope: Tensor | None = None
        self._limit: TimeLimit | None = None
        self._errors: list[Tensor] = []  # the state's ratios in the last step and in this one
        order = transform_order()
        self._is_forward = bool(order) or _torch.in_dual_level()
        self.has_tangent = problem.is_adaptive and (torch.is_grad_enabled() or self._is_forward)
        if self.has_tangent:
            order = 1 if is_transposed else max(order, 1)
            self._linearisation = Linearisation(order, is_transposed, None, scales or {})
            moves = self._is_forward or u0.requires_grad or self._t.requires_grad
            field, tolerance = problem.system.field, problem.tolerance
            self._control = TangentControl.of(field, order, tolerance, problem.clock, moves)
            self._state = torch.cat([u0, self._control.initial], 1)
        self._is_differentiated = self._control is not None

    @property
    def _u(self) -> Tensor:
        return self._state[:, : self._width]

    def start(self, field: RowFunction) -> None:
        """Take the first slope from `field`, which stands in for the problem's."""
        self._slope = self._call(self._t, self._state, field)

    def _call(self, t: Tensor, state: Tensor, field: RowFunction | None = None) -> Tensor:
        field = field or self.problem.system.field
        if self._control is None:
            return field(t, state)
        if self._is_differentiated:
            slopes = self._linearisation(field, t, state)
        else:
            slope = field(t, state[:, : self._width])
            slopes = pad(slope, (0, state.shape[1] - self._width))
        self._is_differentiated = self._is_forward or slopes.requires_grad or state.requires_grad
        return slopes

    def finish(
        self, has_kinks: bool, uses_time: bool, longest: float, limit: TimeLimit | None = None
    ) -> Integrated:
        """`limit` is for every time. With `ADAPTIVE`, the field gives their higher derivatives."""
        if limit is not None:
            self.problem, self._limit = limit.on(self.problem), limit
            self._t = self._t_slope = self.problem.clock.start[:, 0]
        problem = dataclasses.replace(self.problem, uses_time=uses_time)
        stops, width = problem.stops, self._width
        if self._control is not None:
            self._control = for_method(self._control._replace(has_kinks=has_kinks), problem.method)
        at, save_times = _on_host(stops.at), _on_host(problem.saves.at)
        [t], [[last]] = _on_host(problem.clock.start), [_on_host(stops.last[None])]
        controller, hooks, _, keep_dense = problem.options
        longest = max(longest, controller.min_step)
        ys, stop, h = [self._state[:, None, :width]], 0, min(self._first_step(), longest)
        saved = 1
        sides = _location.first_sides(problem, *self._point()) if problem.system.monitored else None
        t_start, moves_saves = self._leave(), self._moves(problem.saves.given)
        for number in range(problem.max_steps):
            to_stop = t + h * (1 + 1e-6) >= at[stop]
            t_to = at[stop] if to_stop else _end_of(controller, t, h)
            t_end, interval, shift = self._interval(t_to, stop if to_stop else None)
            if hooks is not None:
                hooks.before(t, t_to, self._u)
            stages, ratio, end = self._step(interval)
            if problem.is_adaptive:
                is_accepted, h = self._judge(problem, stages, ratio, interval.h.detach(), t, h)
                h = min(h, longest)
                if not is_accepted:
                    continue
            if keep_dense is not None:
                dense = DenseOutput.spanning(self._t, interval.h, self._u, stages)
                keep_dense(number, self._t.detach(), t_end.detach(), dense)

            is_last = to_stop and stop == last
            reached = len(save_times) if is_last else bisect.bisect(save_times, t_to)
            if to_stop and not problem.is_adaptive and save_times[saved:reached] == [t_to]:
                ys.append(stages.end.unsqueeze(1))
                saved = reached
            if reached > saved or sides is not None:
                dense = DenseOutput.spanning(self._t, interval.h, self._u, stages)
                times = problem.saves.given[:, saved:reached]
                if moves_saves and reached > saved:
                    local = LocalSolution.around(problem, dense, interval, times - self._t)
                    times = self._stiff_limit(interval)(times)
                    ys += [x.at(times[:, n]).unsqueeze(1) for n, x in enumerate(local)]
                else:
                    ys.append(dense.at(problem.method, times - self._t))
                saved = max(saved, reached)
            if sides is not None:
                found = _location.find_crossings(problem, *_frozen(dense), sides, dense.h.detach())
                is_armed, shortest = largest(found.armed.any(1), -found.growth * (t_to - t))
                if is_armed:
                    return self._result(ys, *self._root(dense, interval, t_start, found))
                sides = found.end
                h = min(h, max(-shortest, t_to - t)) if problem.is_adaptive else h

            # The last state is read only as a save, which has a time of its own.
            shift = None if shift is None or is_last else self._stiff_limit(interval)(shift)
            t, self._t, self._t_slope, self._state = t_to, t_end, t_end, end.end
            if self._control is not None:
                jitter = self._control.jitter(interval, end.end.detach()[:, width:])
                self._state = end.end + pad(jitter, (width, 0))
            self._slope, self._errors, t_start = end.carried, self._errors[-1:] * 2, t_end
            if problem.options.perturb is not None:  # That slope is from the other side of `t`.
                self._slope = None
            if shift is not None:
                self._replace_u(zero_step(problem.system.field, interval.last, self._u, shift))
            if is_last:
                if t >= FOREVER:
                    raise _failure(problem, Status.NEVER_ENDS, t)
                return self._result(ys, self._t, self._u)
            if to_stop and problem.is_adaptive:  # The field may jump there.
                self._t_slope, self._slope = straight_through(stops.after[:, stop], t_end), None
                self._leave()
            stop += to_stop
        time, u, _ = self._point()
        [rate] = largest(limiting_rate(problem, time, u, torch.full_like(time, h)))
        raise _failure(problem, Status.TOO_MANY_STEPS, t, rate)

    def _judge(
        self, problem: Problem, stages: StepResult, ratio: Tensor, taken: Tensor, t: float, h: float
    ) -> tuple[bool, float]:
        """Return whether a step from `t` is accepted, and the next length after `h`."""
        controller, hooks = problem.options.controller, problem.options.hooks
        ratio = controller.excused(ratio, taken, h)
        h_next = next_step(problem.method.order, ratio, taken, h, controller)
        h_next = controller.floored(within_quiet_limit(problem, h_next, self._u, stages), ratio)
        is_rejected, is_nan, shortest = largest(~(ratio <= 1), ratio.isnan(), -h_next)
        if hooks is not None:
            hooks.after(not is_rejected)
        if -shortest < smallest_step(t):
            raise _failure(problem, Status.NOT_FINITE if is_nan else Status.STEP_UNDERFLOW, t)
        return not is_rejected, -shortest

    def _moves(self, time: Tensor) -> bool:
        """Whether higher derivatives in `time` are to come from the field."""
        return self._limit is ADAPTIVE and may_differentiate_twice(time)

    def _leave(self) -> Tensor:
        """Prepare a step from the start or a stop. Return that time, with all its derivatives."""
        if self._moves(t := self._t):
            self._t, self._t_slope, u = leave(self.problem.system.field, t, self._t_slope, self._u)
            self._replace_u(u)
        return t

    def _replace_u(self, u: Tensor) -> None:
        self._state, self._slope = torch.cat([u, self._state[:, self._width :]], 1), None

    def _first_step(self) -> float:
        if not self.problem.is_adaptive:
            return math.inf

        guess = (
            self.problem.first_step
            or -largest(-first_step(self.problem, self._value, *self._point()))[0]
        )
        return float(guess)

    def _value(self, t: Tensor, u: Tensor) -> Tensor:
        """Return the slope, from a call on the graph: a field may differentiate in its argument."""
        return self.problem.system.field(t, straight_through(u, self._u)).detach()

    def _stiff_limit(self, interval: Interval) -> TimeLimit:
        """Return the limit for the times in the present step."""
        stiffness, h = Stiffness(self.problem.tolerance), interval.h.detach()
        error = torch.stack(self._errors).amax(0)
        stiffness.observe(self._value, interval.first.detach(), *self._point()[1:], h, error)
        return stiffness.limit()

    def _point(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the time, the state and its slope, without a graph."""
        if self._slope is None:
            self._slope = self._call(self._inside(self._t_slope, 1), self._state)
        return self._t.detach(), self._u.detach(), self._slope[:, : self._width].detach()

    def _inside(self, t: Tensor, side: int) -> Tensor:
        """Return when the field is read for a step's start, with `side` 1, or for its end."""
        dtype = self.problem.options.perturb
        return t if dtype is None else next_number(t, dtype, side)

    def _interval(self, t_to: float, stop: int | None) -> tuple[Tensor, Interval, Tensor | None]:
        """An adaptive step ends at a frozen time, and a fixed one keeps its length.

        Return the end, the interval, and the length of any step of zero that is to follow.
        """
        problem, t_end = self.problem, torch.full_like(self._t.detach(), t_to)
        if stop is not None:
            t_end = straight_through(t_end, problem.stops.given[:, stop])
        elif not problem.is_adaptive:
            t_end = straight_through(t_end, self._t)
        end, shift = by_order(t_end) if stop is not None and self._moves(t_end) else (t_end, None)
        t_last = end
        if stop is not None and problem.is_adaptive:
            before = problem.stops.before[:, stop].maximum(self._t_slope.detach())
            t_last = straight_through(before, end)
        reads = self._inside(self._t_slope, 1), self._inside(t_last, -1)
        return t_end, Interval(end - self._t, *reads), shift

    def _step(self, interval: Interval) -> tuple[StepResult, Tensor, StepResult]:
        """Return the state's stages, their error ratio, and the stages with the tangents."""
        problem, width = self.problem, self._width
        if self._slope is None:
            self._slope = self._call(interval.first, self._state)
        field = VectorField(self._call, self._call, HIGHEST_ORDER)
        stages = whole = problem.method.step(field, interval, self._state, self._slope, False)
        if not problem.is_adaptive:
            return stages, torch.zeros_like(interval.h), whole
        u, ratio = self._u.detach(), torch.zeros_like(interval.h.detach())
        if self._control is not None:
            stages, tangent = split(whole, width)
            ratio = self._control.ratio(interval, self._state.detach()[:, width:], tangent, u)
        own = problem.tolerance.ratio(stages.error.detach(), u, stages.end.detach())
        self._errors[-1:] = [own]
        return stages, torch.maximum(own, ratio), whole

    def _root(
        self, dense: DenseOutput, interval: Interval, t_start: Tensor, found: _location.Crossings
    ) -> tuple[Tensor, Tensor]:
        problem, bracket, (frozen, reach) = self.problem, found.bracket, _frozen(dense)
        while True:
            bracket, is_tight, tied = _location.refine_root(problem, frozen, reach, found, bracket)
            if not largest(~is_tight)[0]:
                break

        path, priority = functools.partial(frozen.point, problem.method), tied.int().argmax(1)
        fired = dict.fromkeys(range(problem.system.monitored), False)
        rate = _location.crossing_rates(problem.system, fired, priority, path, bracket.far)
        if largest(_location.has_jumped(problem, frozen.t, found.bracket, bracket, rate))[0]:
            point = path(bracket.far)
            conditions = (problem.system.crossing(each) for each in fired)
            if jumps := condition_jumps(trace(each, *point)[0] for each in conditions):
                rate = torch.full_like(rate, math.inf if jumps == Jumps.AT_FIXED_TIMES else 0)
        event = RecordedEvent(fired, priority, dense.t, {})
        path = functools.partial(dense.point, problem.method)
        find, limit = functools.partial(event.root_offset, problem.system), self._limit
        if limit is ADAPTIVE and self._moves(t_start + find(path, bracket.far, rate, 1)):
            limit = self._stiff_limit(interval)
            [local] = LocalSolution.around(problem, dense, interval, bracket.far.unsqueeze(1))
            path = functools.partial(local.point, t_start)
        offset = find(path, bracket.far, rate, HIGHEST_ORDER)
        t, u = path(limit(offset) if limit else offset)
        is_flat, time = largest(rate == 0, t.detach())
        if is_flat and (self._is_forward or u.requires_grad):
            raise _failure(problem, Status.FLAT_CROSSING, time)
        return t + u[:, :0].sum(), u  # A fixed time has gradients too, of zero.

    def _result(self, ys: list[Tensor], t: Tensor, u: Tensor) -> Integrated:
        time = self.problem.clock.orient(t.unsqueeze(1))[:, 0]
        return Integrated(torch.cat(ys, 1).transpose(0, 1), time, u)


def _end_of(controller: Controller, t: float, h: float) -> float:
    if controller.dtype == torch.float64:
        return t + h
    with _torch.outside_func_transforms():
        return float(controller.end_of(*torch.tensor([t, h], dtype=torch.float64, device="cpu")))


def _frozen(dense: DenseOutput) -> tuple[DenseOutput, Interval]:
    dense = DenseOutput(*(each.detach() for each in dense))
    return dense, Interval(dense.h, dense.t, dense.t + dense.h)


def _failure(problem: Problem, status: Status, t: float, stiff_rate: float = 0) -> SolveError:
    cause, remedy = describe(problem, status, stiff_rate)
    remedy = "Use method='rodas5p'." if stiff_rate else remedy
    time = t if problem.clock.direction is None else -t
    return SolveError(f"The solve failed at t = {time:.9g}: {cause}. {remedy}")

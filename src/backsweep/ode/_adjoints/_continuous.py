"""The continuous adjoint equation, solved backwards through each sample's own saves and events.

Their order is the one that the forward pass recorded; times are never compared again. The state
along the way comes from a `StateReconstruction`: the interpolating one, or the backsolve.

Every save ends a step. Where saves lie so close that the solver's cheaper method meets the
tolerance from one to the next, that is used.

References:
    Chen, Rubanova, Bettencourt and Duvenaud, Neural ordinary differential equations, NeurIPS 2018.
    Galán, Feehery and Barton, Parametric sensitivity functions for hybrid discrete/continuous
    systems, Applied Numerical Mathematics 31, 1999.
"""

from collections.abc import Iterable
from typing import NoReturn

import torch
from torch import Tensor

from backsweep.ode._adjoints._backward_pass import BackwardPass, History
from backsweep.ode._adjoints._checkpoints import CHANGED, differs
from backsweep.ode._adjoints._continuous_step import (
    AdjointStepper,
    FieldGraph,
    end_of_step_back,
    first_step_back,
)
from backsweep.ode._adjoints._state_reconstruction import StateReconstruction, inside
from backsweep.ode._events._derivatives import Fired, RecordedEvent, value_slots
from backsweep.ode._events._location import crossing_rates
from backsweep.ode._host_sync import first_row, largest
from backsweep.ode._indexing import add_at, select, take_one
from backsweep.ode._problem._definition import SAVES, STOPS
from backsweep.ode._problem._tolerance import smallest_step
from backsweep.ode._solution import SolveError
from backsweep.ode._solvers._interface import Interval
from backsweep.ode._stepping._state import LAST_EVENT, SolverState
from backsweep.ode._stepping._step_size_control import next_step

MORE_STEPS = 10  # The backward pass may try this many times `max_steps`, and more for the saves.
_CAUTION = 2  # One row's rejected step costs the whole batch, so aim this far below the tolerance.
REGROWTH = 1.05  # by which the cheap method's reach grows in each step without it


def continuous_adjoint(
    history: History, backward: BackwardPass, segments: Iterable[StateReconstruction]
) -> list[Tensor]:
    integrator = _AdjointIntegrator(history, backward)
    for states in segments:
        integrator.follow(states)
    return integrator.finish()


class _AdjointIntegrator:
    """Each row's place, and its cotangents there.

    `of_t` is the cotangent of a time that was not given or solved for, but inherited from a stop or
    an event at the same instant, or from `t0`.
    """

    def __init__(self, history: History, backward: BackwardPass) -> None:
        self.backward, self.problem, end = backward, backward.problem, history.end
        self.log = history.log
        self.t, self.saved, self.events, self.modes = end.t, end.saved, end.events, end.modes
        self.h = torch.maximum(end.h, 1e-3 * (end.t - backward.record.start.t))
        self.of_u, self.of_t = backward.cotangents.u, backward.cotangents.t
        self.changed = torch.zeros_like(end.active)
        self.tries = MORE_STEPS * (self.problem.max_steps + self.problem.saves.at.shape[1])
        self.options = options = self.problem.adjoint_options
        self.h, self.tries = first_step_back(options, self.h), options.max_steps or self.tries
        steppers = [
            AdjointStepper(backward, each) for each in self.problem.method.adjoint_methods()
        ]
        if options.controller.min_step:  # A step that cannot be rejected needs the better method.
            del steppers[1:]
        self.stepper, self.cheap_stepper = steppers[0], steppers[-1]
        self.reach = self.h * (len(steppers) > 1)  # the step that the cheap method could take
        self.here: FieldGraph | None = None
        self.is_here = torch.zeros_like(end.active)  # the rows that are where `here` was made
        if backward.is_timed:
            self.of_t = self.of_t + self._along_field(self.of_u, end.t_slope, end.u)
            self._anchor(end.anchor)

    def follow(self, states: StateReconstruction) -> None:
        """Go back to the start of `states`."""
        self.states, callbacks = states, len(self.problem.system.callbacks)
        while True:
            target, is_save, priority = self._next_stop(states.start)
            is_there = self.t <= target
            priority = torch.where(is_there, priority, callbacks)
            stuck = ~is_there & ((self.h < smallest_step(self.t)) | (self.tries < 0))
            due = [priority == each for each in range(callbacks)]
            is_far = self.t - target > torch.minimum(self.reach, self.h)
            rows = ~is_there, is_far, ~(is_there | self.is_here), is_there & is_save
            has_steps, has_far, has_left, has_saves, is_lost, *are_due = largest(
                *rows, stuck | self.states.has_drifted, *due
            )
            if is_lost:
                self._give_up(stuck)
            elif has_saves:
                self._add_saves(is_there & is_save)
            elif any(are_due):
                self._jump(priority, {each: False for each, due in enumerate(are_due) if due})
            elif has_steps:
                self.here = None if has_left else self.here
                self._step(target, is_cheap=not has_far)
                self._add_saves((self.t <= target) & is_save)
            else:
                return

    def finish(self) -> list[Tensor]:
        start = self.backward.record.start
        self.states.meet(start.active, start.u)
        has_drifted, has_changed = largest(self.states.has_drifted, self.changed)
        if has_drifted:
            self._give_up(self.states.has_drifted)
        if has_changed:
            raise SolveError(CHANGED)
        if self.backward.is_timed:
            self.of_t = self.of_t - self._along_field(self.of_u, start.t, start.u)
        return self.backward.gradients(self.of_t, self.of_u)

    def _next_stop(self, floor: SolverState) -> tuple[Tensor, Tensor, Tensor]:
        """Return its time, whether it is a save, and its callback's priority if it is an event."""
        record, callbacks = self.backward.record, len(self.problem.system.callbacks)
        target, saved, priority = floor.t, floor.saved, torch.full_like(self.events, callbacks)
        if self.log.priority.shape[1]:
            has_event = self.events > floor.events
            last = (self.events - 1) * has_event
            target = torch.where(has_event, take_one(record.outputs.times, last), target)
            saved = torch.where(has_event, take_one(self.log.saved, last), saved)
            priority = torch.where(has_event, take_one(self.log.priority, last), priority)
        is_save = self.saved > saved
        if self.problem.saves.at.shape[1]:
            time = take_one(self.problem.saves.at, (self.saved - 1) * is_save)
            target = torch.where(is_save, torch.maximum(time, target), target)
        return target, is_save, torch.where(is_save, callbacks, priority)

    def _step(self, target: Tensor, is_cheap: bool) -> None:
        backward, stepper = self.backward, self.cheap_stepper if is_cheap else self.stepper
        # A row without a cotangent, such as one that failed, has nothing to integrate.
        is_skipped = ~self.of_u.flatten(1).any(1) & (self.t > target)
        t = torch.where(is_skipped, target, self.t)
        self.states.skip(is_skipped)
        options, controller = self.options, self.options.controller
        t_to, goes_on = end_of_step_back(options, t, self.h, self.states.horizon(t), target)
        backward.hold(backward.idle.modes_for(t_to < t, self.modes))
        times = Interval(t_to - t, t, t_to).at(stepper.method.nodes).T.contiguous()
        states, state_ratio = self.states.states(t, t_to, target, times)
        times = inside(self.problem, t, t_to).at(stepper.method.nodes).T
        if options.hooks is not None:
            options.hooks.before(t, t_to, states[:, 0], self.of_u, backward)
        step = stepper.step(self.of_u, t - t_to, times, states, self.here)
        ratio = step.ratio if state_ratio is None else torch.maximum(step.ratio, state_ratio)
        ratio = controller.excused(ratio, t - t_to, self.h)
        is_kept = (ratio <= 1).all()
        if options.hooks is not None:
            options.hooks.after(is_kept)
        wanted = self.reach if is_cheap else self.h
        h = next_step(stepper.method.order, _CAUTION * ratio, t - t_to, wanted, controller)
        h = controller.floored(torch.where(is_kept, h, torch.minimum(h, wanted)), ratio)
        h = h.clamp(max=options.max_step or self.problem.max_step)
        self.h, self.reach = (
            (self.h, h) if is_cheap else (h, torch.minimum(REGROWTH * self.reach, h))
        )
        self.here, self.is_here, self.tries = step.end, is_kept & goes_on, self.tries - 1
        self.t = torch.where(is_kept, t_to, t)
        self.of_u = torch.where(is_kept, step.adjoint, self.of_u)
        totals = zip(step.integrals, backward.of_captured, strict=True)
        backward.of_captured = [new.where(is_kept.to(new.device), old) for new, old in totals]
        self.states.keep(is_kept)

    def _add_saves(self, rows: Tensor) -> None:
        backward, times = self.backward, self.problem.saves.at
        if not times.shape[1]:
            return
        slot = (self.saved - 1) * rows
        cotangent = select(rows, take_one(backward.cotangents.ys, slot), 0.0)
        y = take_one(backward.record.outputs.ys, slot)
        if SAVES in backward.of_tables:
            rate = self._along_field(cotangent, torch.where(rows, take_one(times, slot), self.t), y)
            add_at(backward.of_tables[SAVES], slot.unsqueeze(1), rate.unsqueeze(1))
        self.states.meet(rows, y)
        self.of_u, self.saved = self.of_u + cotangent, self.saved - rows.long()

    def _jump(self, priority: Tensor, fired: Fired) -> None:
        """Pull back through an event that may be delayed: the old field then runs for longer, the
        affect sees a later time and state, and the new field has less time."""
        backward, idle = self.backward, self.backward.idle
        outputs, given, log = backward.record.outputs, backward.cotangents, self.log
        rows = priority < len(self.problem.system.callbacks)
        last = (self.events - 1) * rows
        time = torch.where(rows, take_one(outputs.times, last), idle.t)
        before, after = (
            select(rows, take_one(x, last), idle.u) for x in (outputs.before, outputs.after)
        )
        slot = take_one(log.slot, last)
        earlier = None if self.modes is None else take_one(log.modes, last)
        backward.hold(idle.modes_for(rows, earlier), slot)
        system, slots = backward.problem.system, value_slots(self.problem, fired, priority, slot)
        read = backward.read(slots)
        values = {each: entries.squeeze(1) for each, entries in read.items()}
        event = RecordedEvent(fired, priority, time, values, take_one(log.crossed, last))
        leaves = [before.detach().requires_grad_(), torch.zeros_like(time, requires_grad=True)]
        t, u, of_t = time, leaves[0], self.of_t + take_one(given.times, last)
        if backward.is_timed:
            t_before, t_after = (
                torch.where(rows, take_one(x, last), idle.t) for x in (log.t_before, log.t_after)
            )
            slope = backward.problem.slope(t_before, before).nan_to_num(0, 0, 0)

            def path(delay: Tensor) -> tuple[Tensor, Tensor]:
                return time + delay, leaves[0] + delay.to(slope.dtype).unsqueeze(1) * slope

            rate = crossing_rates(system, fired, priority, path, torch.zeros_like(time))
            logged = take_one(log.rate, last)
            rate = torch.where((logged == 0) | logged.isinf(), logged, rate)
            t, u = path(event.root_offset(system, path, leaves[1], rate, order=1))
            of_t = of_t - self._along_field(self.of_u, t_after, after)
        result = event.affect(system, t, u)
        if self.problem.has_constraints:
            restart = idle.restart(rows, take_one(log.t_after, last), after, self.modes)
            result = restart.of(backward.problem, t, result, order=1)
        self.changed |= differs(result.detach(), after)

        of_after = self.of_u + take_one(given.after, last)
        pairs = (result, of_after), (u, take_one(given.before, last)), (t, of_t)
        masked = [(output, select(rows, cotangent, 0.0)) for output, cotangent in pairs]
        of_u, of_t = backward.vjp(masked, leaves, read, slots)
        self.of_u, self.of_t = select(rows, of_u, self.of_u), select(rows, of_t, self.of_t)
        self._anchor(torch.where(rows, take_one(log.anchor, last), LAST_EVENT))
        self.events, self.is_here = self.events - rows.long(), self.is_here & ~rows
        if earlier is not None and self.modes is not None:
            self.modes = select(rows, earlier, self.modes)
        self.states.meet(rows, after, before)

    def _anchor(self, stop: Tensor) -> None:
        """Hand the time's cotangent to `stop`, in the rows that have one."""
        if STOPS in self.backward.of_tables:
            share = select(stop >= 0, self.of_t, 0.0).unsqueeze(1)
            add_at(self.backward.of_tables[STOPS], stop.clamp(min=0).unsqueeze(1), share)
        self.of_t = select(stop == LAST_EVENT, self.of_t, 0.0)

    def _along_field(self, cotangent: Tensor, t: Tensor, u: Tensor) -> Tensor:
        slope = self.problem.holding(self.modes).slope(t, u).nan_to_num(0, 0, 0)
        return torch.einsum("bd...,bd->b...", cotangent.double(), slope.double())

    def _give_up(self, stuck: Tensor) -> NoReturn:
        time = self.problem.clock.orient(self.t.unsqueeze(1))[:, 0]
        row, t = first_row(stuck | self.states.has_drifted, time)
        raise SolveError(
            f"The backward pass failed for sample {row} at t = {t:.9g}. {self.states.advice}"
        )

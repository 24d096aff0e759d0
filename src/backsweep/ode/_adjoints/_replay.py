"""A recorded step as a differentiable function, with every decision frozen.

An adaptive step ends at a frozen time, so that the steps stay around any jump in the field. A fixed
step keeps its length. The same replay serves backprop and the discrete adjoint, eager or compiled.

Rows that did not move are given a state at which the field is known to be sound, so that nothing
from a rejected step or a failed sample can reach a gradient.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._adjoints._moving_times import Moving
from backsweep.ode._autodiff._higher_orders import Split, by_order, may_differentiate_twice
from backsweep.ode._autodiff._implicit_function import straight_through
from backsweep.ode._events._derivatives import (
    Fired,
    RecordedEvent,
    RecordedRoot,
    value_slots,
    which_fired,
)
from backsweep.ode._events._location import Path
from backsweep.ode._indexing import select
from backsweep.ode._problem._consistency import Restart
from backsweep.ode._problem._definition import SAVES, STOPS, Problem
from backsweep.ode._problem._time_derivatives import LocalSolution, leave, zero_step
from backsweep.ode._solution import Status
from backsweep.ode._solvers._dense_output import DenseOutput
from backsweep.ode._solvers._interface import Interval
from backsweep.ode._stepping._state import SolverState, StepRecord


class ReplayPlan(NamedTuple):
    """A step, and what is needed to replay it."""

    step: StepRecord
    fired: Fired
    slots: dict[int, Tensor]  # [B, n], of the tables that it reads
    saving: Tensor | None  # which slots of `SAVES` are its own


def plan_replays(problem: Problem, steps: Sequence[StepRecord]) -> list[ReplayPlan]:
    events = [(step.event.priority, step.event.candidates) for step in steps if step.event]
    fired_in, plans = iter(which_fired(events)), []
    for step in steps:
        slots, saving = {STOPS: step.start.stop.unsqueeze(1)}, None
        if step.saves:
            slots[SAVES], saving = step.save_slots(problem.saves.at.shape[1])
        fired = next(fired_in) if step.event else {}
        if step.event:
            slots |= value_slots(problem, fired, step.event.priority, step.event.slot)
        plans.append(ReplayPlan(step, fired, slots, saving))
    return plans


class IdlePoint(NamedTuple):
    """Where idle rows wait: at their own start, or at another row's if theirs is not finite."""

    t: Tensor
    u: Tensor
    modes: Tensor | None

    def modes_for(self, rows: Tensor, modes: Tensor | None) -> Tensor | None:
        """Return `modes` in `rows`, and its own elsewhere."""
        return None if modes is None or self.modes is None else select(rows, modes, self.modes)

    def restart(self, rows: Tensor, t: Tensor, u: Tensor, modes: Tensor | None) -> Restart:
        own = torch.where(rows, t, self.t), select(rows, u, self.u), self.modes_for(rows, modes)
        return Restart(rows, *own)

    @classmethod
    def near(cls, start: SolverState) -> "IdlePoint":
        own = torch.arange(len(start.t), device=start.t.device)
        source = torch.where(start.active, own, start.active.int().argmax())
        modes = None if start.modes is None else start.modes[source]
        return cls(start.t[source], start.u[source], modes)


class Replayed(NamedTuple):
    t: Tensor
    before: Tensor  # the state before any affect
    u: Tensor

    def pairs(
        self, of_t: Tensor, of_u: Tensor, logged: Sequence[Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        """Pair these with the next step's cotangents, and any of the event's entry in the log."""
        if not logged:
            return [(self.t, of_t), (self.u, of_u)]
        of_time, of_before, of_after = logged
        return [(self.before, of_before), (self.t, of_t + of_time), (self.u, of_u + of_after)]


class Replayer(NamedTuple):
    """Repeats steps with derivatives up to `order`. A kernel calls `step` and `event` itself."""

    problem: Problem
    order: int
    moving: Moving = Moving()
    split: Split = by_order

    def __call__(
        self, plan: ReplayPlan, idle: IdlePoint, t: Tensor, u: Tensor, read: Mapping[int, Tensor]
    ) -> tuple[Replayed, Tensor | None]:
        """Repeat a step of the eager loop from `t` and `u`. Return its saves too.

        Args:
            read: the tables' entries at the plan's slots. Without `STOPS`, times are constants.
        """
        step, event = plan.step, plan.step.event
        modes = idle.modes_for(step.moved, step.start.modes)
        held = self._replace(problem=self.problem.holding(modes, event and event.slot))
        times, u_from = [t, step.t_step, step.start.t_slope, step.t_last], u
        if not step.all_moved:
            times = [torch.where(step.moved, each, idle.t) for each in times]
            u_from = select(step.moved, u, idle.u)
        stop = (step.to_stop & step.moved, read[STOPS].squeeze(1)) if STOPS in read else None
        root = ys = None
        if event is not None and event.offset is not None:
            root = RecordedRoot(event.offset, event.rate, event.located)
        keep = self.problem.options.keep_dense
        end_only = plan.saving is None and root is None and keep is None
        t_to, u_to, dense, interval = held.step(times, stop, u_from, end_only)
        if keep is not None and dense is not None:
            keep(step.start.steps, step.start.t, step.end.t, dense)

        if plan.saving is not None and dense is not None:
            offsets = torch.where(plan.saving, read[SAVES] - dense.t[:, None], 0)
            if self.moving.saves:
                local = LocalSolution.around(held.problem, dense, interval, offsets)
                at = torch.where(plan.saving, read[SAVES], 0).unbind(1)
                ys = torch.stack([each.at(x) for each, x in zip(local, at, strict=True)], 1)
            else:
                ys = dense.at(self.problem.method, offsets)
            if self.order > 1 and step.instant_saves and not self.problem.has_free_steps:
                ys = held._curved(dense._replace(t=interval.first), offsets, ys, step.instant_saves)

        path = None
        if root is not None and dense is not None and self.moving.root:
            [near] = LocalSolution.around(held.problem, dense, interval, root.offset.unsqueeze(1))
            path = functools.partial(near.point, times[0])

        t = step.end.t if stop is None else torch.where(step.moved, t_to, t)
        u = u_to if step.all_moved else select(step.moved, u_to, u)
        if event is None:
            return Replayed(t if stop is None else straight_through(step.end.t, t), u, u), ys
        values = {priority: each.squeeze(1) for priority, each in read.items() if priority >= 0}
        recorded = RecordedEvent(plan.fired, event.priority, step.end.t, values, event.crossed)
        restart, end = None, step.end
        if self.problem.has_constraints:
            rows = (end.events > step.start.events) & (end.status == Status.OK)
            restart = idle.restart(rows, end.t_slope, end.u, end.modes)
        return held.event(recorded, root, dense, t, u, path, restart), ys

    def step(
        self, times: Sequence[Tensor], stop: tuple[Tensor, Tensor] | None, u: Tensor, end_only: bool
    ) -> tuple[Tensor, Tensor, DenseOutput | None, Interval]:
        """Return the end in time and state, the dense output, and the step's interval.

        Args:
            times: the step's start and end, and when it reads the field first and last.
            stop: the rows that end on a stop, and its time. Without it, times have no derivatives.
        """
        problem, order, (t, t_to, t_first, t_last) = self.problem, self.order, times
        if stop is not None:
            source = torch.where(t_to == t, t, 0) if problem.has_free_steps else t
            source = torch.where(*stop, source)
            t_to, t_last = straight_through(t_to, source), straight_through(t_last, source)
            t_first = straight_through(t_first, t)
        t_end, is_apart = t_to, stop is not None and problem.hides_time
        if is_apart:
            u = self._zero_step(t_first, t_first.detach(), u)
            t, t_to, t_first, t_last = (each.detach() for each in (t, t_to, t_first, t_last))
        if self.moving.start and may_differentiate_twice(t):
            t, t_first, u = leave(problem.differentiable_slope, t, t_first, u, self.split)
        shift = None
        if self.moving.end and may_differentiate_twice(t_to):
            t_to, shift = self.split(t_to)
            t_last = straight_through(t_last.detach(), t_to)
        interval = Interval(t_to - t, t_first, t_last, t)
        first = problem.system.field(t_first, u) if problem.path is None else u
        result = problem.step(interval, u, first, order, end_only)
        end = result.end
        dense = None if end_only else DenseOutput.spanning(t, interval.h, u, result)
        if is_apart:
            end = self._zero_step(t_last, straight_through(t_last, t_end), end)
        if shift is not None:
            end = zero_step(problem.differentiable_slope, t_last, end, shift)
        return t_end, end, dense, interval

    def event(
        self,
        event: RecordedEvent,
        root: RecordedRoot | None,
        dense: DenseOutput | None,
        t: Tensor,
        u: Tensor,
        path: Path | None = None,
        restart: Restart | None = None,
    ) -> Replayed:
        """Go from the end of a step, `t` and `u`, to each row's root and through its affect.

        Args:
            path: stands in for the dense output.
        """
        system = self.problem.system
        if root is not None and dense is not None:
            path = path or functools.partial(dense.point, self.problem.method)
            offset = event.root_offset(system, path, root.offset, root.rate, self.order)
            limit = self.moving.root_limit
            t_root, u_root = path(limit(offset) if limit else offset)
            t, u = torch.where(root.located, t_root, t), select(root.located, u_root, u)
        t = straight_through(event.t, t)
        after = event.affect(system, t, u)
        return Replayed(t, u, restart.of(self.problem, t, after, self.order) if restart else after)

    def _zero_step(self, t_from: Tensor, t_to: Tensor, u: Tensor) -> Tensor:
        """Give `u` the derivatives of two equal times.

        Through a whole step they would need the field's derivative in time, which Python may hide.
        """
        interval = Interval(t_to - t_from, t_from, t_to)
        first = self.problem.system.field(t_from, u)
        return self.problem.step(interval, u, first, self.order, end_only=True).end

    def _curved(self, dense: DenseOutput, offsets: Tensor, ys: Tensor, count: int) -> Tensor:
        """Give its own step to each save in a fixed step of length zero, which is straight."""
        instant, first, columns = dense.h == 0, dense.slopes[:, 0], list(ys.unbind(1))
        for slot in range(count):
            interval = Interval(h := offsets[:, slot] * instant, dense.t, dense.t + h)
            stepped = self.problem.step(interval, dense.u, first, self.order, end_only=True)
            columns[slot] = select(instant, stepped.end, columns[slot])
        return torch.stack(columns, 1)

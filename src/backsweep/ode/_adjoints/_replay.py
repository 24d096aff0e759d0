"""A recorded step as a differentiable function, with every decision frozen.

An adaptive step ends at a frozen time, so that the steps stay around any jump in the field. A fixed
step keeps its length. `replay_step` and `replay_event` serve backprop and the discrete adjoint,
eager or compiled.

Rows that did not move are given a state at which the field is known to be sound, so that nothing
from a rejected step or a failed sample can reach a gradient.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._autodiff._implicit_function import straight_through
from backsweep.ode._events._derivatives import (
    Fired,
    RecordedRoot,
    apply_affects,
    end_at_root,
    value_slots,
    which_fired,
)
from backsweep.ode._problem._definition import SAVES, STOPS, Problem
from backsweep.ode._rows import select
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

    @classmethod
    def near(cls, start: SolverState) -> "IdlePoint":
        own = torch.arange(len(start.t), device=start.t.device)
        source = torch.where(start.active, own, start.active.int().argmax())
        return cls(
            start.t[source], start.u[source], None if start.modes is None else start.modes[source]
        )


class StepTimes(NamedTuple):
    """A step's start and end, and when it reads the field first and last."""

    start: Tensor
    end: Tensor
    first: Tensor
    last: Tensor


class RecordedEvent(NamedTuple):
    fired: Fired
    priority: Tensor
    t: Tensor
    root: RecordedRoot | None
    values: Mapping[int, Tensor]  # [B, ...], by priority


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


def replay(
    problem: Problem,
    plan: ReplayPlan,
    idle: IdlePoint,
    t: Tensor,
    u: Tensor,
    read: Mapping[int, Tensor],
    order: int,
) -> tuple[Replayed, Tensor | None]:
    """Repeat a step from `t` and `u`, with derivatives up to `order`. Return its saves too.

    Args:
        read: the tables' entries at the plan's slots. Without `STOPS`, times are constants.
    """
    step, event = plan.step, plan.step.event
    problem = problem.holding(idle.modes_for(step.moved, step.start.modes), event and event.slot)
    times, u_from = StepTimes(t, step.t_step, step.start.t_slope, step.t_last), u
    if not step.all_moved:
        times = StepTimes(*(torch.where(step.moved, each, idle.t) for each in times))
        u_from = select(step.moved, u, idle.u)
    stop = (step.to_stop & step.moved, read[STOPS].squeeze(1)) if STOPS in read else None
    root = ys = None
    if event is not None and event.offset is not None:
        root = RecordedRoot(event.offset, event.rate, event.located)
    end_only = plan.saving is None and root is None
    t_to, u_to, dense, t_first = replay_step(problem, times, stop, u_from, order, end_only)

    if plan.saving is not None and dense is not None:
        offsets = torch.where(plan.saving, read[SAVES] - dense.t.unsqueeze(1), 0)
        ys = dense.at(problem.method, offsets)
        if order > 1 and (count := step.instant_saves):
            ys = _with_curvature(problem, dense._replace(t=t_first), offsets, ys, count, order)

    t = step.end.t if stop is None else torch.where(step.moved, t_to, t)
    u = u_to if step.all_moved else select(step.moved, u_to, u)
    if event is None:
        return Replayed(t if stop is None else straight_through(step.end.t, t), u, u), ys
    values = {priority: each.squeeze(1) for priority, each in read.items() if priority >= 0}
    recorded = RecordedEvent(plan.fired, event.priority, step.end.t, root, values)
    return replay_event(problem, recorded, dense, t, u, order), ys


def replay_step(
    problem: Problem,
    times: StepTimes,
    stop: tuple[Tensor, Tensor] | None,
    u: Tensor,
    order: int,
    end_only: bool = False,
) -> tuple[Tensor, Tensor, DenseOutput | None, Tensor]:
    """Return a step's end in time and state, its dense output, and when it first reads the field.

    Args:
        stop: the rows that end on a stop, and its time. Without it, times have no derivatives.
    """
    t, t_to, t_first, t_last = times
    if stop is not None:
        source = torch.where(t_to == t, t, 0) if problem.is_adaptive else t
        source = torch.where(*stop, source)
        t_to, t_last = straight_through(t_to, source), straight_through(t_last, source)
        t_first = straight_through(t_first, t)
    t_end, is_apart = t_to, stop is not None and problem.hides_time
    if is_apart:
        u = _zero_step(problem, t_first, t_first.detach(), u, order)
        t, t_to, t_first, t_last = (each.detach() for each in (t, t_to, t_first, t_last))
    interval = Interval(t_to - t, t_first, t_last)
    result = problem.step(interval, u, problem.system.field(t_first, u), order, end_only)
    end, dense = result.end, None if end_only else DenseOutput.spanning(t, interval.h, u, result)
    if is_apart:
        end = _zero_step(problem, t_last, straight_through(t_last, t_end), end, order)
    return t_end, end, dense, t_first


def replay_event(
    problem: Problem,
    event: RecordedEvent,
    dense: DenseOutput | None,
    t: Tensor,
    u: Tensor,
    order: int,
) -> Replayed:
    """Go from the end of a step, `t` and `u`, to each row's root and through its affect."""
    if event.root is not None and dense is not None:
        t, u = end_at_root(problem, event.fired, event.priority, event.root, dense, t, u, order)
    t = straight_through(event.t, t)
    return Replayed(
        t, u, apply_affects(problem.system, event.fired, event.priority, t, u, event.values)
    )


def _zero_step(problem: Problem, t_from: Tensor, t_to: Tensor, u: Tensor, order: int) -> Tensor:
    """Give `u` the derivatives of two equal times.

    Through a whole step they would need the field's derivative in time, which Python may hide.
    """
    interval, first = Interval(t_to - t_from, t_from, t_to), problem.system.field(t_from, u)
    return problem.step(interval, u, first, order, end_only=True).end


def _with_curvature(
    problem: Problem, dense: DenseOutput, offsets: Tensor, ys: Tensor, count: int, order: int
) -> Tensor:
    """Give a step of its own to each save in a step of length zero, which has only a tangent."""
    instant, first = dense.h == 0, dense.slopes[:, 0]
    columns = list(ys.unbind(1))
    for slot in range(count):
        h = offsets[:, slot] * instant
        stepped = problem.step(
            Interval(h, dense.t, dense.t + h), dense.u, first, order, end_only=True
        ).end
        columns[slot] = select(instant, stepped, columns[slot])
    return torch.stack(columns, 1)

"""A recorded step as a differentiable function, with every decision frozen.

An adaptive step ends at a frozen time, so that the steps stay around any jump in the field. A fixed
step keeps its length.

Rows that did not move are given a state at which the field is known to be sound, so that nothing
from a rejected step or a failed sample can reach a gradient.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._autodiff._implicit_function import straight_through
from backsweep.ode._events._derivatives import Fired, apply_affects, event_offset, which_fired
from backsweep.ode._problem._definition import Problem, SolverState, StepRecord
from backsweep.ode._rows import select
from backsweep.ode._solvers._runge_kutta import DenseOutput, Interval

# The keys of the tables that moves read. A callback's values have its priority.
STOPS, SAVES = -2, -1


def tables_of(problem: Problem) -> dict[int, Tensor]:
    return {STOPS: problem.stops.given, SAVES: problem.saves.given, **problem.values}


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
            for priority in fired.keys() & problem.values.keys():
                slots[priority] = (step.event.slot * (step.event.priority == priority)).unsqueeze(1)
        plans.append(ReplayPlan(step, fired, slots, saving))
    return plans


class IdlePoint(NamedTuple):
    """Where idle rows wait: at their own start, or at another row's if theirs is not finite."""

    t: Tensor
    u: Tensor
    modes: Tensor | None

    def modes_for(self, rows: Tensor, modes: Tensor | None) -> Tensor | None:
        """Return `modes` in `rows`, and those of the rest elsewhere."""
        return None if modes is None or self.modes is None else select(rows, modes, self.modes)

    @classmethod
    def near(cls, start: SolverState) -> "IdlePoint":
        own = torch.arange(len(start.t), device=start.t.device)
        source = torch.where(start.active, own, start.active.int().argmax())
        return cls(
            start.t[source], start.u[source], None if start.modes is None else start.modes[source]
        )


class Replayed(NamedTuple):
    t: Tensor
    u: Tensor
    before: Tensor  # the state before any affect
    ys: Tensor | None


def replay(
    problem: Problem,
    plan: ReplayPlan,
    idle: IdlePoint,
    t: Tensor,
    u: Tensor,
    read: Mapping[int, Tensor],
    order: int,
) -> Replayed:
    """Repeat a step from `t` and `u`, with derivatives up to `order`.

    Args:
        read: the tables' entries at the script's slots. Without `STOPS`, times are constants.
    """
    step, event = plan.step, plan.step.event
    problem = problem.holding(idle.modes_for(step.moved, step.start.modes), event and event.slot)
    system, is_timed = problem.system, STOPS in read
    times, u_from = [t, step.t_step, step.start.t_slope, step.t_last], u
    if not step.all_moved:
        times = [torch.where(step.moved, each, idle.t) for each in times]
        u_from = select(step.moved, u, idle.u)
    t_from, t_to, t_first, t_last = times
    if is_timed:
        stop = step.to_stop & step.moved, read[STOPS].squeeze(1)
        t_to, t_first, t_last = differentiable_times(problem, times, *stop)
    t_end, is_apart = t_to, is_timed and problem.hides_time
    if is_apart:
        u_from = _zero_step(problem, t_first, t_first.detach(), u_from, order)
        t_from, t_to, t_first, t_last = (each.detach() for each in (t_from, t_to, t_first, t_last))
    interval = Interval(t_to - t_from, t_first, t_last)

    offset = None if event is None else event.offset
    end_only = plan.saving is None and offset is None
    first = system.field(t_first, u_from)
    stages = problem.step(interval, u_from, first, order, end_only)
    t_to, u_to, ys = t_end, stages.end, None
    if is_apart:
        u_to = _zero_step(problem, t_last, straight_through(t_last, t_end), u_to, order)
    if not end_only:
        dense = DenseOutput.spanning(t_from, interval.h, u_from, stages)
    if plan.saving is not None:
        offsets = torch.where(plan.saving, read[SAVES] - t_from.unsqueeze(1), 0)
        ys = dense.at(problem.method, offsets)
        if order > 1 and step.instant_saves:
            ys = _with_curvature(
                problem, dense._replace(t=t_first), offsets, ys, step.instant_saves, order
            )

    if event is not None and offset is not None:
        root = RecordedRoot(event.priority, offset, event.rate, event.located)
        t_to, u_to = end_at_root(problem, plan.fired, root, dense, t_to, u_to, order)

    t = straight_through(step.end.t, torch.where(step.moved, t_to, t)) if is_timed else step.end.t
    u = before = u_to if step.all_moved else select(step.moved, u_to, u)
    if event is not None:
        values = {priority: each.squeeze(1) for priority, each in read.items() if priority >= 0}
        u = apply_affects(system, plan.fired, event.priority, t, before, values)
    return Replayed(t, u, before, ys)


def _zero_step(problem: Problem, t_from: Tensor, t_to: Tensor, u: Tensor, order: int) -> Tensor:
    """Give `u` the derivatives of two equal times.

    Through a whole step they would need the field's derivative in time, which Python may hide.
    """
    interval, first = Interval(t_to - t_from, t_from, t_to), problem.system.field(t_from, u)
    return problem.step(interval, u, first, order, end_only=True).end


def differentiable_times(
    problem: Problem, times: Sequence[Tensor], to_stop: Tensor, stop: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Have a step's end, and its first and last reading of the field, move as they should.

    Args:
        times: the step's start, and then those three.
    """
    t_from, t_to, t_first, t_last = times
    source = torch.where(t_to == t_from, t_from, 0) if problem.is_adaptive else t_from
    source = torch.where(to_stop, stop, source)
    return (
        straight_through(t_to, source),
        straight_through(t_first, t_from),
        straight_through(t_last, source),
    )


class RecordedRoot(NamedTuple):
    """As in `EventRecord`."""

    priority: Tensor
    offset: Tensor
    rate: Tensor
    located: Tensor


def end_at_root(
    problem: Problem,
    fired: Fired,
    root: RecordedRoot,
    dense: DenseOutput,
    t: Tensor,
    u: Tensor,
    order: int,
) -> tuple[Tensor, Tensor]:
    """Return the end of a step, `t` and `u`, or the root in the rows that have one."""

    def path(offset: Tensor) -> tuple[Tensor, Tensor]:
        return dense.t + offset, dense.at_one(problem.method, offset)

    offset = event_offset(problem.system, fired, root.priority, path, root.offset, root.rate, order)
    t_root, u_root = path(offset)
    return torch.where(root.located, t_root, t), select(root.located, u_root, u)


def _with_curvature(
    problem: Problem, dense: DenseOutput, offsets: Tensor, ys: Tensor, count: int, order: int
) -> Tensor:
    """Give a step of its own to each save in a piece of length zero, which has only a tangent."""
    instant, first = dense.h == 0, dense.slopes[:, 0]
    columns = list(ys.unbind(1))
    for slot in range(count):
        h = offsets[:, slot] * instant
        stepped = problem.step(
            Interval(h, dense.t, dense.t + h), dense.u, first, order, end_only=True
        ).end
        columns[slot] = select(instant, stepped, columns[slot])
    return torch.stack(columns, 1)

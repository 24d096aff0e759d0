"""The forward pass over a schedule. Autograd and `torch.func` can follow it."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.kernels import send
from backsweep.ode._autodiff._implicit_function import straight_through
from backsweep.ode._host_sync import joined, largest
from backsweep.ode._indexing import SlotTable, select, take, take_one
from backsweep.ode._problem._definition import STOPS, Problem
from backsweep.ode._problem._system import hold
from backsweep.ode._solution import Stats
from backsweep.ode._stepping._outputs import FinalStatus, Outputs, Summary
from backsweep.ode._stepping._scheduled._schedule import StepSchedule
from backsweep.ode._stepping._scheduled._window import ScheduledStep, Sources, window, window_length

_Visit: TypeAlias = Callable[[int, Tensor], None] | None
_STEPS_UNCHECKED = 64  # on the CPU. Elsewhere a check would wait, so the only one is at the end.


class Stepped(NamedTuple):
    ys: Tensor | None  # [B, saves, D]
    before: Tensor  # the state before any affect
    u: Tensor


class Stepper(NamedTuple):
    """Takes one step, with its saves and its event. It calls the field in the user's time."""

    problem: Problem
    schedule: StepSchedule
    u0: Tensor  # at which the field is read in rows that have ended

    def __call__(self, step: ScheduledStep, u: Tensor) -> Stepped:
        start = u if step.moves is None else torch.where(step.moves, u, self.u0.detach())
        # The field may change its time in place, which must spare one with a derivative.
        times = [t.clone() for t in step.times] if self.schedule.is_timed else step.times
        f, end_only = self.problem.given.field, step.weights is None
        f = f if step.drive is None else hold(f, step.drive)
        state, slopes = self.schedule.method.scheduled_step(f, times, step.h, start, end_only)
        ys = state.unsqueeze(1) if step.saves else None
        if step.weights is not None:
            stacked = torch.stack(slopes, 1) if len(slopes) > 1 else slopes[0].unsqueeze(1)
            changes = step.weights * stacked.unsqueeze(1)
            ys = start.unsqueeze(1) + (changes.sum(2) if len(slopes) > 1 else changes.squeeze(2))
        u = before = state if step.moves is None else torch.where(step.moves, state, u)
        if step.event is not None:
            u = step.event.affect(self.problem.system, step.event.t, before)
        return Stepped(ys, before, u)


def run_schedule(
    problem: Problem,
    schedule: StepSchedule,
    u: Tensor,
    has_graph: bool = True,
    visit: _Visit = None,
) -> Outputs:
    """Take every step from `u`, finite or not.

    Args:
        has_graph: whether the outputs are to be differentiated as they are.
        visit: is given the number of steps so far and the state, from the start to the end.
    """
    sources = Sources(problem.clock.start[:, 0].expand(len(u)), problem.tables)
    sources, stepper = sources if has_graph else sources.detach(), Stepper(problem, schedule, u)
    deferred = has_graph or _torch.in_func_transform()
    ys, before, after = (SlotTable(u, u.shape[1], deferred) for _ in range(3))
    saves, events, length = problem.saves.at.shape[1], schedule.most_events, window_length(u)
    if visit:
        visit(0, u)
    for first in range(0, schedule.length, length):
        part = window(problem, schedule, sources, first, min(first + length, schedule.length))
        saved, fired = [], []
        for number, step in enumerate(part.steps, first + 1):
            if hooks := problem.options.hooks:
                hooks.before(step.span[0], step.span[1], u)
            stepped = stepper(step, u)
            u = stepped.u
            if stepped.ys is not None:
                saved.append(stepped.ys)
            if step.event is not None:
                fired.append(stepped)
            if visit:
                visit(number, u)
        if part.saves is not None:
            ys.write(*part.saves, torch.cat(saved, 1), saves)
        if part.events is not None:
            before.write(*part.events, torch.stack([each.before for each in fired], 1), events)
            after.write(*part.events, torch.stack([each.u for each in fired], 1), events)
    t, times = times_of(problem, schedule, sources)
    return Outputs(ys.read(saves), t, u, times, before.read(events), after.read(events))


def run_while_finite(
    problem: Problem,
    schedule: StepSchedule,
    u: Tensor,
    has_graph: bool = True,
    visit: _Visit = None,
) -> Outputs | None:
    """`run_schedule`, or None if any state was not finite."""

    def note(number: int, state: Tensor) -> None:
        nonlocal u
        u = state
        if number % _STEPS_UNCHECKED == 0 and u.is_cpu and not _are_finite(u):
            raise FloatingPointError
        if visit:
            visit(number, state)

    try:
        outputs = run_schedule(problem, schedule, u, has_graph, note)
    except Exception:
        if _are_finite(u):
            raise
        return None  # The user's functions need not take a state that has failed.
    # Only an affect can make a state finite again.
    return outputs if _are_finite(u, outputs.before, outputs.after) else None


def _are_finite(*states: Tensor) -> bool:
    entries = joined((each.detach() for each in states), states[0].device)
    return not largest(~entries.isfinite().all(1))[0]


def _event_stops(problem: Problem, schedule: StepSchedule) -> tuple[Tensor, Tensor]:
    """Return each row's stops at which a callback fires, [B, E], and which of those exist."""
    stops = problem.stops
    places = torch.arange(stops.at.shape[1], device=stops.at.device)
    fires = (stops.priority < len(problem.given.callbacks)) & (places <= stops.last.unsqueeze(1))
    order = (~fires).int().argsort(dim=1, stable=True)[:, : schedule.most_events]
    return order, take(fires, order)


def times_of(problem: Problem, schedule: StepSchedule, sources: Sources) -> tuple[Tensor, Tensor]:
    """Return when each row ends, [B], and the times of its events, [B, E]."""
    stops = problem.stops
    at = straight_through(stops.at, sources.tables[STOPS]) if schedule.is_timed else stops.at
    if not schedule.most_events:
        return take_one(at, stops.last), at[:, :0]
    order, exists = _event_stops(problem, schedule)
    return take_one(at, stops.last), select(exists, take(at, order), 0.0)


def summarise(problem: Problem, schedule: StepSchedule, outputs: Outputs) -> tuple[Summary, Stats]:
    """Return the rest of a solution in which no sample has failed."""
    t, (order, exists) = outputs.t.detach(), _event_stops(problem, schedule)
    counts = schedule.saved, schedule.accepted
    saved, accepted = (send(each, t.device).expand(len(t)) for each in counts)
    zero = torch.zeros_like(t, dtype=torch.int64)
    priority = take(problem.stops.priority, order) * exists
    rate = torch.zeros_like(outputs.times.detach())
    end = Summary(FinalStatus(t, zero, zero - 1), saved, exists.sum(1), priority, rate)
    return end, Stats(accepted.clone(), zero, False)

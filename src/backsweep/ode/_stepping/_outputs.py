"""The results of a solve, gathered step by step."""

from typing import NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.ode._indexing import SlotTable, take
from backsweep.ode._problem._definition import Problem
from backsweep.ode._stepping._state import SolverState, StepRecord


class Outputs(NamedTuple):
    """What is differentiable in a solution, or its cotangents."""

    ys: Tensor  # [B, T, D]
    t: Tensor  # [B]
    u: Tensor  # [B, D]
    times: Tensor  # [B, E], of the events
    before: Tensor  # [B, E, D]
    after: Tensor  # [B, E, D]


class EventLog(NamedTuple):
    """The rest of the event log, [B, E]. Those without a comment are as in `EventRecord`."""

    priority: Tensor
    slot: Tensor
    anchor: Tensor
    is_flat: Tensor
    saved: Tensor  # how many saves came before
    goes_on: Tensor  # whether the next is a part of the same event of the user's
    rate: Tensor
    t_before: Tensor  # when the field was last read before it
    t_after: Tensor  # and first after it
    modes: Tensor  # [B, E, M], before it, if they are kept
    crossed: Tensor  # [B, E, K]


_NUMBERS = len(EventLog._fields) - 2


class FinalStatus(NamedTuple):
    """How each row ended, as in the last `SolverState`."""

    t: Tensor
    status: Tensor
    culprit: Tensor
    h: Tensor | None = None
    equation: Tensor | None = None


class Summary(NamedTuple):
    """The rest of a solution: parts of the last `SolverState`, and of `EventLog`."""

    final: FinalStatus
    saved: Tensor
    events: Tensor
    priority: Tensor
    rate: Tensor
    goes_on: Tensor | None = None
    crossed: Tensor | None = None

    @classmethod
    def of(cls, end: SolverState, log: EventLog) -> "Summary":
        status = FinalStatus(end.t, end.status, end.culprit, end.h, end.equation)
        return cls(status, end.saved, end.events, log.priority, log.rate, log.goes_on, log.crossed)


class OutputCollector:
    """Builds `Outputs`. If `deferred`, autograd and `vmap` can follow it."""

    def __init__(self, problem: Problem, start: SolverState, deferred: bool) -> None:
        self._saves, width = problem.saves.at.shape[1], start.u.shape[1]
        self._ys, self._sides = (SlotTable(start.u, n * width, deferred) for n in (1, 2))
        self._times = SlotTable(start.t, 1, deferred)

    def add_saves(self, slots: Tensor, mask: Tensor, ys: Tensor) -> None:
        self._ys.write(slots, mask, ys, self._saves)

    def add_event(self, step: StepRecord, t: Tensor, before: Tensor, after: Tensor) -> None:
        place, size = step.event_slots(), step.most_events
        self._times.write(*place, t.view(-1, 1, 1), size)
        self._sides.write(*place, torch.cat([before, after], 1).unsqueeze(1), size)

    def outputs(self, t: Tensor, u: Tensor, events: int) -> Outputs:
        times, sides, width = self._times.read(events), self._sides.read(events), u.shape[1]
        before, after = sides[..., :width], sides[..., width:]
        return Outputs(self._ys.read(self._saves), t, u, times.squeeze(2), before, after)


class SolutionRecorder:
    """The values of a solve, without a graph."""

    def __init__(self, problem: Problem, start: SolverState, keeps_modes: bool) -> None:
        self.end = start
        self.accepted = self.rejected = torch.zeros_like(start.saved)
        deferred = _torch.in_func_transform()
        self._problem, self._collector = problem, OutputCollector(problem, start, deferred)
        self._modes = start.modes.shape[1] if keeps_modes and start.modes is not None else 0
        self._widths = [_NUMBERS, self._modes, problem.system.widest]
        self._log = SlotTable(start.t, sum(self._widths), deferred)
        self._starts: list[Tensor] = []

    def add(self, step: StepRecord) -> None:
        self.end, saves, event = step.end, self._problem.saves.at, step.event
        self.accepted = self.accepted + (step.end.t > step.start.t)
        self.rejected = self.rejected + (step.start.active > step.moved)
        if self._problem.step_times is not None:
            self._starts.append(step.start.t)
        if step.saves and step.dense is not None:
            slots, mask = step.save_slots(saves.shape[1])
            offsets = take(saves, slots) - step.start.t.unsqueeze(1)
            self._collector.add_saves(slots, mask, step.dense.at(self._problem.method, offsets))
        if event is not None:
            self._collector.add_event(step, step.end.t, event.before, step.end.u)
            goes_on = step.end.monitor.goes_on if step.end.monitor else event.is_flat
            log = event.priority, event.slot, event.anchor, event.is_flat, step.end.saved, goes_on
            t_before = torch.minimum(step.t_last, step.end.t_slope)
            row = torch.stack([*log, event.rate, t_before, step.end.t_slope], 1)
            if self._modes and step.start.modes is not None:
                row = torch.cat([row, step.start.modes], 1)
            row = row if event.crossed is None else torch.cat([row, event.crossed], 1)
            self._log.write(*step.event_slots(), row.unsqueeze(1), step.most_events)

    def read(self, events: int) -> tuple[Outputs, EventLog]:
        numbers, modes, crossed = self._log.read(events).split(self._widths, 2)
        *whole, rate, t_before, t_after = numbers.unbind(2)
        log = EventLog._make(
            [*(x.long() for x in whole), rate, t_before, t_after, modes, crossed > 0]
        )
        if self._problem.step_times is not None:
            self._problem.step_times[:] = [torch.stack(self._starts, 1)]
        return self._collector.outputs(self.end.t, self.end.u, events), log

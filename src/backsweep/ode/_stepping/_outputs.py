"""The results of a solve, gathered move by move."""

from typing import NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.ode._problem._definition import Cursor, Move, Problem
from backsweep.ode._rows import Ledger, take


class Outputs(NamedTuple):
    """What is differentiable in a solution, or its cotangents."""

    ys: Tensor  # [B, T, D]
    t: Tensor  # [B]
    u: Tensor  # [B, D]
    times: Tensor  # [B, E], of the events
    before: Tensor  # [B, E, D]
    after: Tensor  # [B, E, D]


class Notes(NamedTuple):
    """The rest of the event log, [B, E]. Those without a comment are as in `Firing`."""

    rank: Tensor
    slot: Tensor
    anchor: Tensor
    is_flat: Tensor
    saved: Tensor  # how many saves came before
    rate: Tensor
    t_before: Tensor  # when the field was last read before it
    t_after: Tensor  # and first after it
    modes: Tensor  # [B, E, M], before it, if they are kept


_NUMBERS = len(Notes._fields) - 1


class Ending(NamedTuple):
    """The rest of a solution: parts of the last `Cursor`, and of `Notes`."""

    t: Tensor
    status: Tensor
    blame: Tensor
    saved: Tensor
    events: Tensor
    rank: Tensor
    is_flat: Tensor
    rate: Tensor

    @classmethod
    def of(cls, end: Cursor, notes: Notes) -> "Ending":
        counts = end.status, end.blame, end.saved, end.events
        return cls(end.t, *counts, notes.rank, notes.is_flat, notes.rate)


class Collector:
    """Builds `Outputs`. If `deferred`, autograd and `vmap` can follow it."""

    def __init__(self, problem: Problem, start: Cursor, deferred: bool) -> None:
        self._saves, width = problem.saves.at.shape[1], start.u.shape[1]
        self._ys, self._sides = (Ledger(start.u, n * width, deferred) for n in (1, 2))
        self._times = Ledger(start.t, 1, deferred)

    def add_saves(self, slots: Tensor, mask: Tensor, ys: Tensor) -> None:
        self._ys.write(slots, mask, ys, self._saves)

    def add_event(self, move: Move, t: Tensor, before: Tensor, after: Tensor) -> None:
        assert move.firing is not None
        place, size = move.event_slots(), move.firing.most_events
        self._times.write(*place, t.view(-1, 1, 1), size)
        self._sides.write(*place, torch.cat([before, after], 1).unsqueeze(1), size)

    def outputs(self, t: Tensor, u: Tensor, events: int) -> Outputs:
        times, sides, width = self._times.read(events), self._sides.read(events), u.shape[1]
        before, after = sides[..., :width], sides[..., width:]
        return Outputs(self._ys.read(self._saves), t, u, times.squeeze(2), before, after)


class Trajectory:
    """The values of a solve, without a graph."""

    def __init__(self, problem: Problem, start: Cursor, keeps_modes: bool) -> None:
        self.start = self.end = start
        self.accepted = self.rejected = torch.zeros_like(start.saved)
        deferred = _torch.in_func_transform()
        self._problem, self._collector = problem, Collector(problem, start, deferred)
        self._modes = start.modes.shape[1] if keeps_modes and start.modes is not None else 0
        self._notes = Ledger(start.t, _NUMBERS + self._modes, deferred)

    def add(self, move: Move) -> None:
        self.end, saves, firing = move.end, self._problem.saves.at, move.firing
        self.accepted = self.accepted + (move.end.t > move.start.t)
        self.rejected = self.rejected + (move.start.active > move.moved)
        if move.saves and move.piece is not None:
            slots, mask = move.save_slots(saves.shape[1])
            offsets = take(saves, slots) - move.start.t.unsqueeze(1)
            self._collector.add_saves(slots, mask, move.piece.at(self._problem.method, offsets))
        if firing is not None:
            self._collector.add_event(move, move.end.t, firing.before, move.end.u)
            notes = firing.rank, firing.slot, firing.anchor, firing.is_flat, move.end.saved
            t_before = torch.minimum(move.t_last, move.end.t_slope)
            row = torch.stack([*notes, firing.rate, t_before, move.end.t_slope], 1)
            if self._modes and move.start.modes is not None:
                row = torch.cat([row, move.start.modes], 1)
            self._notes.write(*move.event_slots(), row.unsqueeze(1), firing.most_events)

    def read(self, events: int) -> tuple[Outputs, Notes]:
        numbers, modes = self._notes.read(events).split([_NUMBERS, self._modes], 2)
        *whole, rate, t_before, t_after = numbers.unbind(2)
        notes = Notes._make([*(column.long() for column in whole), rate, t_before, t_after, modes])
        return self._collector.outputs(self.end.t, self.end.u, events), notes

"""A recorded move as a differentiable function, with every decision frozen.

An adaptive step ends at a frozen time, so that the steps stay around any jump in the field. A fixed
step keeps its length.

Rows that did not move are given a state at which the field is known to be sound, so that nothing
from a rejected step or a failed sample can reach a gradient.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._autodiff._implicit_function import pin
from backsweep.ode._events._derivatives import Fired, apply_affects, event_offset, which_fired
from backsweep.ode._problem._definition import Cursor, Move, Problem
from backsweep.ode._rows import select
from backsweep.ode._solvers._runge_kutta import Interval, Piece

# The keys of the tables that moves read. A callback's values have its rank.
STOPS, SAVES = -2, -1


def tables_of(problem: Problem) -> dict[int, Tensor]:
    return {STOPS: problem.stops.given, SAVES: problem.saves.given, **problem.values}


class Script(NamedTuple):
    """A move, and what is needed to replay it."""

    move: Move
    fired: Fired
    slots: dict[int, Tensor]  # [B, n], of the tables that it reads
    saving: Tensor | None  # which slots of `SAVES` are its own


def scripts_for(problem: Problem, moves: Sequence[Move]) -> list[Script]:
    firings = [(move.firing.rank, move.firing.candidates) for move in moves if move.firing]
    fired_in, scripts = iter(which_fired(firings)), []
    for move in moves:
        slots, saving = {STOPS: move.start.stop.unsqueeze(1)}, None
        if move.saves:
            slots[SAVES], saving = move.save_slots(problem.saves.at.shape[1])
        fired = next(fired_in) if move.firing else {}
        if move.firing:
            for rank in fired.keys() & problem.values.keys():
                slots[rank] = (move.firing.slot * (move.firing.rank == rank)).unsqueeze(1)
        scripts.append(Script(move, fired, slots, saving))
    return scripts


class Rest(NamedTuple):
    """Where idle rows wait: at their own start, or at another row's if theirs is not finite."""

    t: Tensor
    u: Tensor
    modes: Tensor | None

    def modes_for(self, rows: Tensor, modes: Tensor | None) -> Tensor | None:
        """Return `modes` in `rows`, and those of the rest elsewhere."""
        return None if modes is None or self.modes is None else select(rows, modes, self.modes)

    @classmethod
    def near(cls, start: Cursor) -> "Rest":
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
    script: Script,
    rest: Rest,
    t: Tensor,
    u: Tensor,
    read: Mapping[int, Tensor],
    order: int,
) -> Replayed:
    """Repeat a move from `t` and `u`, with derivatives up to `order`.

    Args:
        read: the tables' entries at the script's slots. Without `STOPS`, times are constants.
    """
    move, firing = script.move, script.move.firing
    problem = problem.holding(rest.modes_for(move.moved, move.start.modes), firing and firing.slot)
    system, is_timed = problem.system, STOPS in read
    times, u_from = [t, move.t_step, move.start.t_slope, move.t_last], u
    if not move.all_moved:
        times = [torch.where(move.moved, each, rest.t) for each in times]
        u_from = select(move.moved, u, rest.u)
    t_from, t_to, t_first, t_last = times
    if is_timed:
        stop = move.to_stop & move.moved, read[STOPS].squeeze(1)
        t_to, t_first, t_last = pin_times(problem, times, *stop)
    t_end, is_apart = t_to, is_timed and problem.hides_time
    if is_apart:
        u_from = _zero_step(problem, t_first, t_first.detach(), u_from, order)
        t_from, t_to, t_first, t_last = (each.detach() for each in (t_from, t_to, t_first, t_last))
    interval = Interval(t_to - t_from, t_first, t_last)

    offset = None if firing is None else firing.offset
    end_only = script.saving is None and offset is None
    first = system.field(t_first, u_from)
    stages = problem.step(interval, u_from, first, order, end_only)
    t_to, u_to, ys = t_end, stages.end, None
    if is_apart:
        u_to = _zero_step(problem, t_last, pin(t_last, t_end), u_to, order)
    if not end_only:
        piece = Piece.spanning(t_from, interval.h, u_from, stages)
    if script.saving is not None:
        offsets = torch.where(script.saving, read[SAVES] - t_from.unsqueeze(1), 0)
        ys = piece.at(problem.method, offsets)
        if order > 1 and move.instant_saves:
            ys = _with_curvature(
                problem, piece._replace(t=t_first), offsets, ys, move.instant_saves, order
            )

    if firing is not None and offset is not None:
        root = Root(firing.rank, offset, firing.rate, firing.located)
        t_to, u_to = end_at_root(problem, script.fired, root, piece, t_to, u_to, order)

    t = pin(move.end.t, torch.where(move.moved, t_to, t)) if is_timed else move.end.t
    u = before = u_to if move.all_moved else select(move.moved, u_to, u)
    if firing is not None:
        values = {rank: each.squeeze(1) for rank, each in read.items() if rank >= 0}
        u = apply_affects(system, script.fired, firing.rank, t, before, values)
    return Replayed(t, u, before, ys)


def _zero_step(problem: Problem, t_from: Tensor, t_to: Tensor, u: Tensor, order: int) -> Tensor:
    """Give `u` the derivatives of two equal times.

    Through a whole step they would need the field's derivative in time, which Python may hide.
    """
    interval, first = Interval(t_to - t_from, t_from, t_to), problem.system.field(t_from, u)
    return problem.step(interval, u, first, order, end_only=True).end


def pin_times(
    problem: Problem, times: Sequence[Tensor], to_stop: Tensor, stop: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Have a step's end, and its first and last reading of the field, move as they should.

    Args:
        times: the step's start, and then those three.
    """
    t_from, t_to, t_first, t_last = times
    source = torch.where(t_to == t_from, t_from, 0) if problem.is_adaptive else t_from
    source = torch.where(to_stop, stop, source)
    return pin(t_to, source), pin(t_first, t_from), pin(t_last, source)


class Root(NamedTuple):
    """As in `Firing`."""

    rank: Tensor
    offset: Tensor
    rate: Tensor
    located: Tensor


def end_at_root(
    problem: Problem, fired: Fired, root: Root, piece: Piece, t: Tensor, u: Tensor, order: int
) -> tuple[Tensor, Tensor]:
    """Return the end of a step, `t` and `u`, or the root in the rows that have one."""

    def path(offset: Tensor) -> tuple[Tensor, Tensor]:
        return piece.t + offset, piece.at_one(problem.method, offset)

    offset = event_offset(problem.system, fired, root.rank, path, root.offset, root.rate, order)
    t_root, u_root = path(offset)
    return torch.where(root.located, t_root, t), select(root.located, u_root, u)


def _with_curvature(
    problem: Problem, piece: Piece, offsets: Tensor, ys: Tensor, count: int, order: int
) -> Tensor:
    """Give a step of its own to each save in a piece of length zero, which has only a tangent."""
    instant, first = piece.h == 0, piece.slopes[:, 0]
    columns = list(ys.unbind(1))
    for slot in range(count):
        h = offsets[:, slot] * instant
        stepped = problem.step(
            Interval(h, piece.t, piece.t + h), piece.u, first, order, end_only=True
        ).end
        columns[slot] = select(instant, stepped, columns[slot])
    return torch.stack(columns, 1)

"""The forward pass, as a driver. Each row keeps its own tape of steps."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep.compiler import BoundFunction, Buffer, KernelBuilder, masked_index
from backsweep.ode._compiled._problem import Form, Step, put_together
from backsweep.ode._problem._definition import Cursor, Firing, Problem
from backsweep.ode._solution import Status
from backsweep.ode._solvers._runge_kutta import Piece
from backsweep.ode._stepping._event_handling import fail
from backsweep.ode._stepping._loop import (
    Needs,
    Outlook,
    conclude,
    first_cursor,
    first_modes,
    look_ahead,
    with_slope,
)


class Counts(NamedTuple):
    status: Tensor
    blame: Tensor
    saved: Tensor
    events: Tensor
    accepted: Tensor
    rejected: Tensor
    taped: Tensor


def march(
    builder: KernelBuilder,
    form: Form,
    buffers: Mapping[str, Buffer],
    functions: Sequence[BoundFunction],
) -> None:
    problem: Any = put_together(builder, form, buffers, functions)
    t0, u0, zero = problem.clock.start[:, 0], buffers["u0"].load(), builder.full(0, torch.int64)
    modes = first_modes(problem, t0, u0)
    first = first_cursor(problem, t0, u0, problem.frozen.holding(modes).field(t0, u0), modes)
    cursor = builder.variable(with_slope(problem, first)._replace(moves=zero))  # type: ignore[arg-type]
    accepted, rejected, taped = (builder.variable(zero) for _ in range(3))
    rules = len(form.rules)

    def finish(start: Cursor, outlook: Outlook, is_eventful: bool) -> None:
        needs = Needs(is_eventful, is_eventful, True, list(range(rules)) if is_eventful else [])
        end, moved, firing = conclude(problem.holding(start.modes), start, outlook, needs, 0)
        end = fail(end, end.active & (end.moves >= problem.max_steps), Status.TOO_MANY_STEPS)
        cursor.set(with_slope(problem, end))
        accepted.add(end.t > start.t)
        rejected.add(start.active & ~moved)
        if firing is not None:
            _log_event(buffers, start, end, firing)
        slot = masked_index(moved, taped.get())
        buffers["steps"].store(_step(start, outlook, end, firing, rules), slot)
        buffers["states"].store(start.u, slot)
        if start.modes is not None:
            buffers["modes"].store(start.modes, slot)
        taped.add(moved)

    def move() -> None:
        start = cursor.get()
        outlook = look_ahead(problem.holding(start.modes), start)
        builder.if_any(
            torch.cat([outlook.arrived[:, None], outlook.crosses[:, None], outlook.due], 1).any(1),
            lambda: finish(start, outlook, True),
            lambda: finish(start, outlook, False),
        )
        end = cursor.get()
        _save(builder, problem, buffers, outlook.attempt.piece, start.saved, end.saved)
        builder.if_any(must_throw(end), lambda: cursor.set(end._replace(active=zero > 0)))

    def must_throw(end: Cursor) -> Tensor:
        return (end.status != Status.OK) & problem.throw  # type: ignore[no-any-return]

    builder.while_any(lambda: cursor.get().active, move)
    end = cursor.get()
    counts = Counts(
        end.status, end.blame, end.saved, end.events, accepted.get(), rejected.get(), taped.get()
    )
    for name, value in ("t", end.t), ("u", end.u), ("counts", torch.stack(counts, 1)):
        buffers[name].store(value)
    builder.halt_if_any(must_throw(end))


def _step(
    start: Cursor, outlook: Outlook, end: Cursor, firing: Firing | None, rules: int
) -> Tensor:
    attempt, zero = outlook.attempt, torch.zeros_like(start.t)
    step = Step(
        start.t, attempt.t_step, start.t_slope, attempt.t_last, end.t, attempt.to_stop, start.stop,
        start.saved, end.saved, start.events, zero + rules, zero, zero, zero, zero,
    )  # fmt: skip
    if firing is not None:
        step = step._replace(rank=firing.rank, slot=firing.slot)
        if firing.offset is not None:
            step = step._replace(offset=firing.offset, rate=firing.rate, located=firing.located)
    return torch.stack([each.double() for each in step], 1)


def _log_event(buffers: Mapping[str, Buffer], start: Cursor, end: Cursor, firing: Firing) -> None:
    slot = masked_index(end.events > start.events, start.events)
    notes = torch.stack([end.t, firing.rate, firing.rank.double(), firing.is_flat.double()], 1)
    for name, value in ("notes", notes), ("u_before", firing.before), ("u_after", end.u):
        buffers[name].store(value, slot)


def _save(
    builder: KernelBuilder,
    problem: Problem,
    buffers: Mapping[str, Buffer],
    piece: Piece,
    first: Tensor,
    stop: Tensor,
) -> None:
    cursor = builder.variable(first)

    def save() -> None:
        slot = cursor.get()
        y = piece.at_one(problem.method, buffers["saves"].load(slot) - piece.t)
        buffers["ys"].store(y, masked_index(slot < stop, slot))
        cursor.set(slot + 1)

    builder.while_any(lambda: cursor.get() < stop, save)

"""The integration loop as a kernel. Each row keeps its own tape of steps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from backsweep._torch import tree_leaves, tree_map
from backsweep.compiler import BoundFunction, Buffer, KernelBuilder, masked_index
from backsweep.ode._compiled.bodies._problem import KernelSettings, Scalars, TapeEntry, from_buffers
from backsweep.ode._indexing import select, take_column
from backsweep.ode._solution import Status
from backsweep.ode._solvers._dense_output import DenseOutput
from backsweep.ode._stepping import _loop
from backsweep.ode._stepping._attempt import StepAttempt
from backsweep.ode._stepping._state import EventRecord, SolverState

_T = TypeVar("_T")

TAPE = "steps", "states", "modes", "crossed"


class Counts(NamedTuple):
    status: Tensor
    culprit: Tensor
    events: Tensor  # the user's own, as in the log
    accepted: Tensor
    rejected: Tensor
    taped: Tensor
    equation: Tensor
    roots: Tensor  # whose times have derivatives
    is_at_rest: Tensor  # at the start
    is_active: Tensor
    has_thrown: Tensor
    has_zeros: Tensor  # among the trained numbers; the host's own flag, to read with the rest


COUNTS = {name: place for place, name in enumerate(Counts._fields)}


class _Tally(NamedTuple):
    accepted: Tensor
    rejected: Tensor
    roots: Tensor
    flat_priority: Tensor  # of the first crossing without a slope, or -1
    flat_time: Tensor


def paused_width(settings: KernelSettings) -> int:
    """Return room for a flag, a `SolverState` and a `_Tally`."""
    states = 2 * sum(settings.sizes) << settings.tangent_order
    conditions = sum(width or 1 for _, _, width in settings.callbacks)
    return 33 + states + 6 * (conditions + settings.modes)


def forward_kernel(
    builder: KernelBuilder,
    settings: KernelSettings,
    buffers: Mapping[str, Buffer],
    functions: Sequence[BoundFunction],
) -> None:
    problem = from_buffers(builder, settings, buffers, functions)
    t0, u0, zero = problem.clock.start[:, 0], buffers["u0"].load(), builder.full(0, torch.int64)
    modes = _loop.first_modes(problem, t0, u0)
    first = _loop.first_state(problem, t0, u0, problem.frozen.holding(modes).field(t0, u0), modes)
    assert first.slope is not None
    is_at_rest = ~first.slope.any(1)
    first = _loop.with_slope(problem, first)._replace(steps=zero)  # type: ignore[arg-type]
    counted = _Tally(zero, zero, zero, zero - 1, t0)
    if settings.pauses:
        first, counted = _resumed((first, counted), buffers)
    state, tally = builder.variable(first), builder.variable(counted)
    taped, callbacks = builder.variable(zero), len(settings.callbacks)
    last_try = state.get().steps + buffers["budget"].load() if settings.pauses else None

    def finish(start: SolverState, proposal: _loop.Proposal, is_eventful: bool) -> None:
        due = list(range(callbacks)) if is_eventful else []
        needs = _loop.BatchNeeds(is_eventful, is_eventful, True, due)
        end, moved, event = _loop.finish_step(problem.holding(start.modes), start, proposal, needs)
        entry = _tape_entry(start, proposal.attempt, end, event, callbacks)
        end = end.fail(end.active & (end.steps >= problem.max_steps), Status.TOO_MANY_STEPS)
        state.set(_loop.with_slope(problem, end))
        tally.set(_counted(tally.get(), start, end, moved, event))
        slot = masked_index(moved, taped.get())
        if event is not None:
            _log_event(buffers, entry, start, end, event)
            if event.crossed is not None:
                buffers["crossed"].store(event.crossed, slot)
        buffers["steps"].store(torch.stack([each.double() for each in entry], 1), slot)
        keep_state(start, slot)
        taped.add(moved)

    def keep_state(state: SolverState, slot: Tensor) -> None:
        buffers["states"].store(state.u, slot)
        if state.modes is not None:
            buffers["modes"].store(state.modes, slot)

    def step() -> None:
        start = state.get()
        proposal = _loop.propose_step(problem.holding(start.modes), start)
        reasons = proposal.arrived[:, None], proposal.crosses[:, None], proposal.due
        builder.if_any(
            torch.cat(reasons, 1).any(1),
            lambda: finish(start, proposal, True),
            lambda: finish(start, proposal, False),
        )
        end = state.get()
        save_between(proposal.attempt.dense, start.saved, end.saved)
        builder.if_any(must_throw(end), lambda: state.set(end._replace(active=zero > 0)))

    def save_between(dense: DenseOutput, first: Tensor, stop: Tensor) -> None:
        next_slot = builder.variable(first)

        def save() -> None:
            slot = next_slot.get()
            y = dense.at_one(problem.method, buffers["saves"].load(slot) - dense.t)
            for name, value in ("ys", y), ("valid", slot < stop):
                buffers[name].store(value, masked_index(slot < stop, slot))
            next_slot.set(slot + 1)

        builder.while_any(lambda: next_slot.get() < stop, save)

    def must_throw(end: SolverState) -> Tensor:
        return (end.status != Status.OK) & problem.throw

    def goes_on() -> Tensor:
        now = state.get()
        return now.active if last_try is None else now.active & (now.steps < last_try)

    builder.while_any(goes_on, step)
    end, counted = state.get(), tally.get()
    accepted, rejected, roots, flat_priority, flat_time = counted
    keep_state(end, taped.get())
    if settings.pauses:
        buffers["paused"].store(_flattened((end, counted), paused_width(settings)))
    is_flat = (flat_priority >= 0) & (Scalars(*buffers["numbers"].load().unbind(1)).is_wanted != 0)
    counts = Counts(
        torch.where(is_flat, Status.FLAT_CROSSING, end.status),
        torch.where(is_flat, flat_priority, end.culprit), end.events - end.unlogged,
        accepted, rejected, taped.get(), zero if end.equation is None else end.equation, roots,
        is_at_rest, end.active, must_throw(end),
        buffers["has_zeros"].load() if "has_zeros" in buffers else zero,
    )  # fmt: skip
    totals = torch.where(is_flat, flat_time, end.t), end.h  # when it failed, and the next step
    for name, value in ("counts", counts), ("totals", totals):
        buffers[name].store(torch.stack(value, 1))
    buffers["t"].store(end.t)
    buffers["u"].store(end.u)
    builder.halt_if_any(must_throw(end))


def _counted(
    tally: _Tally, start: SolverState, end: SolverState, moved: Tensor, event: EventRecord | None
) -> _Tally:
    accepted = tally.accepted + (end.t > start.t)
    rejected = tally.rejected + (start.active & ~moved)
    if event is None:
        return tally._replace(accepted=accepted, rejected=rejected)
    is_first = event.is_flat & (tally.flat_priority < 0)
    priority = torch.where(is_first, event.priority, tally.flat_priority)
    time = torch.where(is_first, end.t, tally.flat_time)
    return _Tally(accepted, rejected, tally.roots + (event.rate != 0), priority, time)


def _tape_entry(
    start: SolverState, step: StepAttempt, end: SolverState, event: EventRecord | None, none: int
) -> TapeEntry:
    zero, logged = torch.zeros_like(start.t), start.events - start.unlogged
    times = start.t, step.t_step, start.t_slope, step.t_last, end.t, end.t_slope
    slots = step.to_stop, start.stop, start.saved, end.saved
    fired = (zero + none, zero) if event is None else (event.priority, event.slot)
    root = zero, zero, zero
    if event is not None and event.offset is not None:
        root = event.offset, event.rate, event.located
    begins = ends = end.events - end.unlogged > logged
    if event is not None and event.crossed is not None and start.monitor and end.monitor:
        is_part = (end.events > start.events) & end.monitor.goes_on
        begins = (ends | is_part) & ~start.monitor.goes_on
    in_log = masked_index(begins, logged), masked_index(ends, logged)
    restarts = (end.events > start.events) & (end.status == Status.OK)
    return TapeEntry(*times, *slots, *in_log, *fired, *root, restarts, step.error)


def _log_event(
    buffers: Mapping[str, Buffer],
    entry: TapeEntry,
    start: SolverState,
    end: SolverState,
    event: EventRecord,
) -> None:
    """The log is the user's, in which switches have no place, and a vector's parts are one."""
    callback = take_column(buffers["places"].load(), event.priority)
    first = {"times": end.t, "before": event.before, "callback": callback, "rate": event.rate.abs()}
    for name, value in first.items():
        buffers[name].store(value, entry.event)
    buffers["after"].store(end.u, entry.event_end)
    if event.crossed is not None:
        slot = masked_index(end.events > start.events, start.events - start.unlogged)
        buffers["fired"].store(buffers["fired"].load(slot) | event.crossed, slot)


def _flattened(state: object, width: int) -> Tensor:
    parts = [x.double().reshape(1, -1) for x in tree_leaves(state) if x is not None]
    row = torch.cat([torch.ones_like(parts[0]), *parts], 1)
    assert row.shape[1] <= width
    return torch.nn.functional.pad(row, (0, width - row.shape[1]))


def _resumed(first: _T, buffers: Mapping[str, Buffer]) -> _T:
    """Return what was `_flattened` into the buffer, or `first` if that is zero."""
    row, start = buffers["resume"].load(), 1

    def read(like: Tensor | None) -> Tensor | None:
        nonlocal start
        if like is None:
            return None
        start += like.numel()
        kept = row[:, start - like.numel() : start].reshape(like.shape).to(like.dtype)
        return select(row[:, 0] != 0, kept, like)

    return tree_map(read, first)  # type: ignore[no-any-return]

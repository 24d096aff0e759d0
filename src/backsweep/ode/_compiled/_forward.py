"""The integration loop as a kernel. Each row keeps its own tape of steps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.compiler import BoundFunction, Buffer, KernelBuilder, masked_index
from backsweep.ode._compiled._problem import KernelSettings, TapeEntry, from_buffers
from backsweep.ode._solution import Status
from backsweep.ode._solvers._dense_output import DenseOutput
from backsweep.ode._stepping import _loop
from backsweep.ode._stepping._attempt import StepAttempt
from backsweep.ode._stepping._state import EventRecord, SolverState


class Counts(NamedTuple):
    status: Tensor
    culprit: Tensor
    saved: Tensor
    events: Tensor
    accepted: Tensor
    rejected: Tensor
    taped: Tensor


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
    state = builder.variable(_loop.with_slope(problem, first)._replace(steps=zero))  # type: ignore[arg-type]
    accepted, rejected, taped = (builder.variable(zero) for _ in range(3))
    callbacks = len(settings.callbacks)

    def finish(start: SolverState, proposal: _loop.Proposal, is_eventful: bool) -> None:
        due = list(range(callbacks)) if is_eventful else []
        needs = _loop.BatchNeeds(is_eventful, is_eventful, True, due)
        end, moved, event = _loop.finish_step(problem.holding(start.modes), start, proposal, needs)
        end = end.fail(end.active & (end.steps >= problem.max_steps), Status.TOO_MANY_STEPS)
        state.set(_loop.with_slope(problem, end))
        accepted.add(end.t > start.t)
        rejected.add(start.active & ~moved)
        if event is not None:
            _log_event(buffers, start, end, event)
        slot = masked_index(moved, taped.get())
        entry = _tape_entry(start, proposal.attempt, end, event, callbacks)
        buffers["steps"].store(torch.stack([each.double() for each in entry], 1), slot)
        buffers["states"].store(start.u, slot)
        if start.modes is not None:
            buffers["modes"].store(start.modes, slot)
        taped.add(moved)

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
            buffers["ys"].store(y, masked_index(slot < stop, slot))
            next_slot.set(slot + 1)

        builder.while_any(lambda: next_slot.get() < stop, save)

    def must_throw(end: SolverState) -> Tensor:
        return (end.status != Status.OK) & problem.throw

    builder.while_any(lambda: state.get().active, step)
    end = state.get()
    counts = Counts(
        end.status, end.culprit, end.saved, end.events, accepted.get(), rejected.get(), taped.get()
    )
    for name, value in ("t", end.t), ("u", end.u), ("counts", torch.stack(counts, 1)):
        buffers[name].store(value)
    builder.halt_if_any(must_throw(end))


def _tape_entry(
    start: SolverState, step: StepAttempt, end: SolverState, event: EventRecord | None, none: int
) -> TapeEntry:
    zero = torch.zeros_like(start.t)
    times = start.t, step.t_step, start.t_slope, step.t_last, end.t
    slots = step.to_stop, start.stop, start.saved, end.saved, start.events
    fired = (zero + none, zero) if event is None else (event.priority, event.slot)
    if event is None or event.offset is None:
        return TapeEntry(*times, *slots, *fired, zero, zero, zero)
    return TapeEntry(*times, *slots, *fired, event.offset, event.rate, event.located)


def _log_event(
    buffers: Mapping[str, Buffer], start: SolverState, end: SolverState, event: EventRecord
) -> None:
    slot = masked_index(end.events > start.events, start.events)
    entries = torch.stack([end.t, event.rate, event.priority.double(), event.is_flat.double()], 1)
    for name, value in ("entries", entries), ("u_before", event.before), ("u_after", end.u):
        buffers[name].store(value, slot)

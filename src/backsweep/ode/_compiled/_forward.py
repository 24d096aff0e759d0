"""The integration loop as a kernel. Each row keeps its own tape of steps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.compiler import BoundFunction, Buffer, KernelBuilder, masked_index
from backsweep.ode._compiled._problem import KernelSettings, TapeEntry, from_buffers
from backsweep.ode._problem._definition import Problem
from backsweep.ode._solution import Status
from backsweep.ode._solvers._dense_output import DenseOutput
from backsweep.ode._stepping._loop import (
    BatchNeeds,
    Proposal,
    finish_step,
    first_modes,
    first_state,
    propose_step,
    with_slope,
)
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
    modes = first_modes(problem, t0, u0)
    first = first_state(problem, t0, u0, problem.frozen.holding(modes).field(t0, u0), modes)
    state = builder.variable(with_slope(problem, first)._replace(steps=zero))  # type: ignore[arg-type]
    accepted, rejected, taped = (builder.variable(zero) for _ in range(3))
    callbacks = len(settings.callbacks)

    def finish(start: SolverState, proposal: Proposal, is_eventful: bool) -> None:
        needs = BatchNeeds(
            is_eventful, is_eventful, True, list(range(callbacks)) if is_eventful else []
        )
        end, moved, event = finish_step(problem.holding(start.modes), start, proposal, needs, 0)
        end = end.fail(end.active & (end.steps >= problem.max_steps), Status.TOO_MANY_STEPS)
        state.set(with_slope(problem, end))
        accepted.add(end.t > start.t)
        rejected.add(start.active & ~moved)
        if event is not None:
            _log_event(buffers, start, end, event)
        slot = masked_index(moved, taped.get())
        buffers["steps"].store(_step(start, proposal, end, event, callbacks), slot)
        buffers["states"].store(start.u, slot)
        if start.modes is not None:
            buffers["modes"].store(start.modes, slot)
        taped.add(moved)

    def step() -> None:
        start = state.get()
        proposal = propose_step(problem.holding(start.modes), start)
        reasons = proposal.arrived[:, None], proposal.crosses[:, None], proposal.due
        builder.if_any(
            torch.cat(reasons, 1).any(1),
            lambda: finish(start, proposal, True),
            lambda: finish(start, proposal, False),
        )
        end = state.get()
        _save(builder, problem, buffers, proposal.attempt.dense, start.saved, end.saved)
        builder.if_any(must_throw(end), lambda: state.set(end._replace(active=zero > 0)))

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


def _step(
    start: SolverState,
    proposal: Proposal,
    end: SolverState,
    event: EventRecord | None,
    callbacks: int,
) -> Tensor:
    attempt, zero = proposal.attempt, torch.zeros_like(start.t)
    step = TapeEntry(
        start.t, attempt.t_step, start.t_slope, attempt.t_last, end.t, attempt.to_stop, start.stop,
        start.saved, end.saved, start.events, zero + callbacks, zero, zero, zero, zero,
    )  # fmt: skip
    if event is not None:
        step = step._replace(priority=event.priority, slot=event.slot)
        if event.offset is not None:
            step = step._replace(offset=event.offset, rate=event.rate, located=event.located)
    return torch.stack([each.double() for each in step], 1)


def _log_event(
    buffers: Mapping[str, Buffer], start: SolverState, end: SolverState, event: EventRecord
) -> None:
    slot = masked_index(end.events > start.events, start.events)
    entries = torch.stack([end.t, event.rate, event.priority.double(), event.is_flat.double()], 1)
    for name, value in ("entries", entries), ("u_before", event.before), ("u_after", end.u):
        buffers[name].store(value, slot)


def _save(
    builder: KernelBuilder,
    problem: Problem,
    buffers: Mapping[str, Buffer],
    dense: DenseOutput,
    first: Tensor,
    stop: Tensor,
) -> None:
    next_slot = builder.variable(first)

    def save() -> None:
        slot = next_slot.get()
        y = dense.at_one(problem.method, buffers["saves"].load(slot) - dense.t)
        buffers["ys"].store(y, masked_index(slot < stop, slot))
        next_slot.set(slot + 1)

    builder.while_any(lambda: next_slot.get() < stop, save)

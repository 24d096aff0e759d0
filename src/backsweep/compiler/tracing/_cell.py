"""Tracing a cell: its step, and the state that it starts from."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._devices import RandomState
from backsweep.compiler.tracing._backward_watch import BackwardWatch
from backsweep.compiler.tracing._cell_recorder import CellRecorder
from backsweep.compiler.tracing._custom_calls import Applied
from backsweep.compiler.tracing._initial_state import CallLog, initial_state
from backsweep.compiler.tracing._purity import TraceRequest, trace_pure
from backsweep.compiler.tracing._trace import (
    TracedFunction,
    check_not_intercepted,
    record,
    tracing_context,
)
from backsweep.compiler.tracing.effects._snapshot import Snapshot

_Function: TypeAlias = Callable[..., Sequence[Tensor]]


class TracedCell(NamedTuple):
    """A step, and if it was asked for and found, the state that stands for None."""

    step: TracedFunction
    watch: BackwardWatch | None  # if it has custom functions, and may be differentiated later
    initial: list[Tensor] | None = None


def dry_run(start: _Function, site: object, xs: Sequence[Tensor]) -> None:
    """Call `start(*xs)`, with no effect on what `site` reaches, or raise `Unsupported`."""
    check_not_intercepted()
    snapshot = Snapshot([site])
    try:
        with tracing_context():
            record(CellRecorder(), start, xs, snapshot)
    finally:
        snapshot.restore()


def trace_cell(
    step: _Function,
    site: object,
    xs: Sequence[Tensor],
    state: Sequence[Tensor],
    start: _Function | None = None,
    starts_often: bool = False,
) -> TracedCell:
    """Trace `step(*xs, *state) -> (*ys, *state)`.

    Args:
        start: the same for a state of None, as `start(*xs)`.
        starts_often: whether the initial state is to serve again, and so must not be random.
    """
    check_not_intercepted()
    snapshot, log, applied = Snapshot([site]), CallLog(), list[Applied]()
    logged = step if start is None else functools.partial(log.run, step)
    request = TraceRequest(logged, site, [*xs, *state], is_cell=True, applied=applied)
    [function] = trace_pure([request], snapshot)
    watch = BackwardWatch(applied, xs[0].device) if applied and torch.is_grad_enabled() else None
    if start is None:
        return TracedCell(function, watch)
    snapshot = Snapshot([site]) if snapshot.last_changes else snapshot
    random_state = RandomState(xs[0].device)
    with _torch.suspended_transforms() as resume:
        with tracing_context():
            initial = initial_state(log, start, xs, resume)
        has_drawn = starts_often and random_state.has_changed()
        if initial is None or has_drawn or snapshot.changes():
            snapshot.restore()
            random_state.restore()
            return TracedCell(function, watch)
    return TracedCell(function, watch, initial)

"""Tracing that proves functions free of side effects, or else undoes all that they did.

A kernel repeats one call, so that call must leave Python's state as it found it. A first call may
fill a cache. All the functions are then called once more, and must now change nothing, and compute
what they did before.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.tracing._custom_calls import Applied
from backsweep.compiler.tracing._trace import TracedFunction, check_not_intercepted, trace
from backsweep.compiler.tracing.effects._snapshot import Change, Snapshot, is_same

_trace_with_grad = torch.enable_grad()(trace)


class TraceRequest(NamedTuple):
    """The arguments of `trace`. Side effects are looked for in all that `site` can reach."""

    function: Callable[..., Sequence[Tensor]]
    site: object
    inputs: Sequence[Tensor]
    name: str = ""  # for messages
    needs_grad: bool = False  # whatever the caller's grad mode
    is_cell: bool = False
    applied: list[Applied] | None = None


def trace_pure(
    calls: Sequence[TraceRequest], snapshot: Snapshot | None = None
) -> list[TracedFunction]:
    """Trace functions that may share their state, of which the caller may have a `snapshot`.

    Raises:
        Unsupported: as `trace` does, or for a side effect. All state is then as it was before.
    """
    check_not_intercepted()
    snapshots = [snapshot or _take_snapshot(calls)]

    def trace_one(call: TraceRequest) -> tuple[TracedFunction, list[Change]]:
        if snapshots[-1].last_changes:
            snapshots.append(_take_snapshot(calls))
        run = _trace_with_grad if call.needs_grad else trace
        try:
            function = run(
                call.function,
                call.site,
                *call.inputs,
                snapshot=snapshots[-1],
                is_cell=call.is_cell,
                applied=call.applied,
            )
        except Unsupported as reason:
            raise _refusal(call, reason) from None
        return function, snapshots[-1].last_changes

    try:
        first = [trace_one(call) for call in calls]
        if len(snapshots) == 1 and not snapshots[0].last_changes:
            return [function for function, _ in first]
        culprit, change = next((x, cs[0]) for x, (_, cs) in zip(calls, first, strict=True) if cs)
        if _torch.is_intercepted():  # Its tensors cannot be compared.
            raise _refusal(culprit, change)
        functions = []
        for call, (before, _) in zip(calls, first, strict=True):
            function, changes = trace_one(call)
            if lasting := [each for each in changes if not each.is_rewrite()]:
                raise _refusal(call, lasting[0])
            old, new = ([x.detach() for x in each.tensors] for each in (before, function))
            if before.graph.digest != function.graph.digest or not is_same(old, new):
                raise _refusal(culprit, change)
            functions.append(function)
    except BaseException:
        for snapshot in reversed(snapshots):
            snapshot.restore()
        raise
    return functions


def _refusal(call: TraceRequest, reason: Change | Unsupported) -> Unsupported:
    kind = type(reason) if isinstance(reason, Unsupported) else Unsupported
    return kind(f"{call.name} cannot be compiled: {reason}" if call.name else str(reason))


def _take_snapshot(calls: Sequence[TraceRequest]) -> Snapshot:
    try:
        return Snapshot([call.site for call in calls])
    except Unsupported:
        for call in calls:  # Find the one to name.
            try:
                Snapshot([call.site])
            except Unsupported as reason:
                raise _refusal(call, reason) from None
        raise

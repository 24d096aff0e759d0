"""Recording that proves functions free of side effects, or else leaves no trace of itself.

A kernel repeats one call, so that call must leave Python's state as it found it. A first call may
fill a cache. All the functions are then called once more, and must now change nothing, and compute
what they did before.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.tracing._trace import TracedFunction, check_not_intercepted, trace
from backsweep.compiler.tracing.effects import Change, Snapshot, is_same


class TraceRequest(NamedTuple):
    """The arguments of `trace`. Side effects are looked for in all that `site` can reach."""

    function: Callable[..., Sequence[Tensor]]
    site: object
    inputs: Sequence[Tensor]
    name: str = ""  # for messages
    needs_grad: bool = False  # whatever the caller's grad mode


def trace_pure(calls: Sequence[TraceRequest]) -> list[TracedFunction]:
    """Trace functions that may share their state.

    Raises:
        Unsupported: as `trace` does, or for a side effect. All state is then as it was before.
    """
    check_not_intercepted()
    watch = _Watch(calls)
    try:
        first = [watch.trace(call) for call in calls]
        if not any(changes for _, changes in first):
            return [function for function, _ in first]
        culprit, change = next((x, cs[0]) for x, (_, cs) in zip(calls, first, strict=True) if cs)
        functions = []
        for call, (before, _) in zip(calls, first, strict=True):
            function, changes = watch.trace(call)
            if lasting := [each for each in changes if not each.is_rewrite()]:
                raise _refusal(call, lasting[0])
            if before.graph.digest != function.graph.digest or not all(
                is_same(*pair) for pair in zip(_values(before), _values(function), strict=True)
            ):
                raise _refusal(culprit, change)
            functions.append(function)
    except BaseException:
        watch.restore()
        raise
    return functions


def _values(function: TracedFunction) -> list[Tensor]:
    return [each.detach() for each in function.tensors]


def _refusal(call: TraceRequest, reason: Change | Unsupported) -> Unsupported:
    kind = type(reason) if isinstance(reason, Unsupported) else Unsupported
    return kind(f"{call.name} cannot be compiled: {reason}" if call.name else str(reason))


class _Watch:
    def __init__(self, calls: Sequence[TraceRequest]) -> None:
        self._calls, self._changes = calls, list[Change]()
        self._snapshots = [self._take_snapshot()]

    def trace(self, call: TraceRequest) -> tuple[TracedFunction, list[Change]]:
        """Return the function, and what its call changed."""
        if self._changes:
            self._snapshots.append(self._take_snapshot())
        try:
            with torch.enable_grad() if call.needs_grad else contextlib.nullcontext():
                function = trace(call.function, call.site, *call.inputs, observer=self)
        except Unsupported as obstacle:
            raise _refusal(call, obstacle) from None
        return function, self._changes

    def check(self, depends_on_inputs: Callable[[Tensor], bool]) -> str | None:
        self._changes = self._snapshots[-1].changes()
        return next((str(each) for each in self._changes if each.keeps(depends_on_inputs)), None)

    def undo(self) -> None:
        self._snapshots[-1].restore()

    def restore(self) -> None:
        for snapshot in reversed(self._snapshots):
            snapshot.restore()

    def _take_snapshot(self) -> Snapshot:
        try:
            return Snapshot(call.site for call in self._calls)
        except Unsupported:
            for call in self._calls:  # Find the one to name.
                try:
                    Snapshot([call.site])
                except Unsupported as obstacle:
                    raise _refusal(call, obstacle) from None
            raise

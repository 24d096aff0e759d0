"""Whether the user's functions give the same result when they are called again.

A solver calls them out of order and to inspect them, so a result that depends on earlier calls is
wrong. The test makes no call unless Python state has changed.
"""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.compiler import Change, Snapshot, Unsupported
from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._inspection._python_numbers import has_any
from backsweep.ode._problem._inspection._trace import CallTrace, trace

_RTOL = 1e-3  # A cached guess, as of an inner iteration, may change the last digits.
_ROUNDINGS = 16


class _Call(NamedTuple):
    name: str
    function: RowFunction
    arguments: list[Tensor]
    trace: CallTrace
    result: Tensor


class FirstCalls:
    """The first call of each function, and the Python state that `sites` could reach before it."""

    def __init__(self, sites: Iterable[object]) -> None:
        self._snapshot: Snapshot | None = None
        with contextlib.suppress(Unsupported):
            self._snapshot = Snapshot(sites)
        self._calls: list[_Call] = []
        self._captured: list[Tensor] = []
        self._versions: list[int] = []

    def trace(
        self, name: str, function: RowFunction, arguments: list[Tensor]
    ) -> tuple[CallTrace, list[Tensor]]:
        kept = _copies(arguments)  # The function may change its own.
        traced, tensors = trace(function, *arguments)
        result = tensors[traced.result].detach().clone()
        self._calls.append(_Call(name, function, kept, traced, result))
        numbered = list(zip(tensors, traced.tensors, strict=True))[traced.inputs :]
        given = (tensor for tensor, info in numbered if info.is_given)
        self._captured += (captured := [each for each in given if not each.is_inference()])
        self._versions += _torch.versions(captured)
        return traced, tensors

    def check_repeatable(self) -> None:
        """Raise if a function that is not random now gives another result than at first."""
        changes = self._changes()
        has_writes = any(call.trace.writes_older for call in self._calls)
        has_writes |= self._versions != _torch.versions(self._captured)
        changed = [change.name for change in changes if not change.is_draw]
        if self._snapshot is not None and not (changed or has_writes):
            return
        for call in (each for each in self._calls if not each.trace.is_random):
            now = call.function(*_copies(call.arguments)).detach()
            before, changes = changes, self._changes()
            if _draws(before) != _draws(changes) or not has_any(_differ(now, call.result)):
                continue
            if self._snapshot:
                self._snapshot.restore()
            cause = f", after a change to {changed[0]}" if changed else ""
            raise ValueError(
                f"{call.name} gave another result for the same t and u{cause}. The solver calls f "
                "and the callbacks out of order and to inspect them, so they cannot keep state of "
                "their own. Put what changes in u, with a derivative of zero, or give a "
                "PresetTimeCallback its values=."
            )

    def _changes(self) -> list[Change]:
        return self._snapshot.changes() if self._snapshot else []


def _draws(changes: Iterable[Change]) -> list[object]:
    return [change.new for change in changes if change.is_draw]


def _copies(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [each.detach().clone() for each in tensors]


def _differ(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        return a != b
    size = (a.abs() + b.abs()).nan_to_num(0, 0)
    return (a - b).abs() > _RTOL * size + _ROUNDINGS * torch.finfo(a.dtype).eps * size.amax()

"""How a solve finds the interpolations that its functions read, so that it can stop at their knots.

That serves a read at the solver's own time. Any other read, such as `x(t - lag)`, is a search like
a user's own, whose jumps are switches.
"""

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from backsweep import _torch
from backsweep.ode._indexing import count_below

_T = TypeVar("_T")

_running = contextvars.ContextVar[tuple["Knots", Tensor] | None]("running_function", default=None)
is_at_stops = contextvars.ContextVar("search_jumps_at_stops", default=False)


class NewKnots(Exception):
    """The first calls have read interpolations. Set the solve up again, with their knots."""


class Knots:
    """Those of one solve. They are collected until `settle` is called.

    Attributes:
        are_events: whether a stop is not enough, so that they must be switches too. A continuous
            adjoint knows only of events, and only after one are algebraic states solved for.
    """

    def __init__(self, are_events: bool) -> None:
        self.are_events = are_events
        self._times: dict[int, Tensor] = {}  # by their ids
        self._is_settled = False

    @property
    def times(self) -> list[Tensor]:
        return list(self._times.values())

    def call(self, function: Callable[[Tensor, Any], _T], t: Tensor, u: Any) -> _T:
        token = _running.set((self, t))
        try:
            return function(t, u)
        finally:
            _running.reset(token)

    def settle(self) -> None:
        was_settled, self._is_settled = self._is_settled, True
        if self._times and not was_settled:
            raise NewKnots

    def _has(self, times: Tensor) -> bool:
        if not self._is_settled:
            self._times[id(times)] = times
        return id(times) in self._times


def search(times: Tensor, t: object, knots: Tensor, values: Tensor) -> Tensor:
    """Return `searchsorted(knots, values)`, which stand for an interpolation's `times` and `t`."""
    is_own = False
    if (running := _running.get()) is not None:
        solve, own_time = running
        is_own = t is own_time and _is_unchanged(own_time) and solve._has(times)
        is_own = is_own and not solve.are_events
    token = is_at_stops.set(is_own)
    try:
        return count_below(knots, values, right=True)
    finally:
        is_at_stops.reset(token)


def _is_unchanged(t: Tensor) -> bool:
    with _torch.without_function_modes():
        return t.is_inference() or not _torch.version(t)

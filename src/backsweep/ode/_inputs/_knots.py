"""How a solve finds the interpolations that its functions read, so that it can stop at their knots.

That serves a read at the solver's own time. Any other read, such as `x(t - lag)`, is a search like
a user's own, whose jumps are switches. Fixed steps find no switch, so they refuse such jumps.
"""

import contextlib
import contextvars
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

from backsweep import _torch
from backsweep.ode._indexing import count_below

_T = TypeVar("_T")

# The solve whose function is running, and the tensors that hold its time.
_running = contextvars.ContextVar[tuple["Knots", list[Tensor]] | None]("running", default=None)
is_at_stops = contextvars.ContextVar("search_jumps_at_stops", default=False)

_COPIES = {"__getitem__", "view", "view_as", "reshape", "reshape_as", "flatten", "squeeze"}
_COPIES |= {"unsqueeze", "expand", "expand_as", "broadcast_to", "repeat", "clone", "contiguous"}
_COPIES |= {"to", "type_as", "float", "double"}


class NewKnots(Exception):
    """The first calls have read interpolations. Set the solve up again, with their knots."""


class _TimeCopies(TorchFunctionMode):
    """Adds to `times` each tensor that only rearranges one of them, such as `t[:, None]`."""

    def __init__(self, times: list[Tensor]) -> None:
        super().__init__()
        self._times = times

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in _COPIES and args and _is_in(args[0], self._times):
            with _torch.without_function_modes():
                if result.is_floating_point() and result.itemsize >= args[0].itemsize:
                    self._times.append(result)
        return result


class Knots:
    """Those of one solve. They are collected until `settle` is called.

    Args:
        are_events: whether a stop is not enough, so that they must be switches too. A continuous
            adjoint knows only of events, and only after one are algebraic states solved for.
        is_adaptive: whether the solver finds switches.
    """

    def __init__(self, are_events: bool, is_adaptive: bool) -> None:
        self.are_events, self._is_adaptive = are_events, is_adaptive
        self._times: dict[int, Tensor] = {}  # by their ids
        self._is_settled, self._checks = False, set[Callable[[], None]]()
        # Following copies slows every call, so it starts only after a read that may be of one.
        self._needs_copies = self._follows_copies = False

    @property
    def times(self) -> list[Tensor]:
        return list(self._times.values())

    def call(self, function: Callable[[Tensor, Any], _T], t: Tensor, u: Any) -> _T:
        token = _running.set((self, own := [t]))
        try:
            with _TimeCopies(own) if self._follows_copies else contextlib.nullcontext():
                return function(t, u)
        finally:
            _running.reset(token)

    def add_check(self, check: Callable[[], None]) -> None:
        """Run it once. The first calls are traced, and must read no value, so there it waits."""
        if self._is_settled and check not in self._checks:
            check()
        self._checks.add(check)

    def settle(self) -> None:
        if self._needs_copies and not self._follows_copies:
            self._follows_copies = True
            raise NewKnots
        was_settled, self._is_settled = self._is_settled, True
        for check in () if was_settled else self._checks:
            check()
        if self._times and not was_settled:
            raise NewKnots

    def stops_at(self, times: Tensor, is_own_time: bool, jumps: bool) -> bool:
        """Return whether stops serve a read, which `jumps` at `times` or is continuous."""
        if is_own_time and not self._is_settled:
            self._times[id(times)] = times
        if is_own_time and id(times) in self._times:
            return not self.are_events
        if self._is_adaptive:
            return False
        if not (self._is_settled or self._follows_copies):
            self._needs_copies = True
        elif jumps:
            raise ValueError(
                "Fixed steps would pass over the jumps of this Interpolation. They end at its "
                "knots only in bs.ode.solve, and only if every call reads it at t itself. So move "
                "a lag into its times, or use an adaptive method, or kind='cubic'."
            )
        return False


def without_stops(function: Callable[[Tensor, Any], _T]) -> Callable[[Tensor, Any], _T]:
    """Return `function` for fixed steps whose grid no knot can change."""
    (knots := Knots(False, False)).settle()
    return lambda t, u: knots.call(function, t, u)


def check_once_a_solve(check: Callable[[], None]) -> None:
    if (running := _running.get()) is None:
        check()
    else:
        running[0].add_check(check)


def is_in_solve() -> bool:
    return _running.get() is not None


def search(times: Tensor, t: object, knots: Tensor, values: Tensor, jumps: bool) -> Tensor:
    """Return `searchsorted(knots, values)`, which stand for an interpolation's `times` and `t`."""
    at_stops = False
    if (running := _running.get()) is not None and isinstance(t, Tensor):
        solve, own_times = running
        at_stops = solve.stops_at(times, _is_in(t, own_times), jumps)
    token = is_at_stops.set(at_stops)
    try:
        return count_below(knots, values, right=True)
    finally:
        is_at_stops.reset(token)


def _is_in(t: Tensor, times: list[Tensor]) -> bool:
    """Whether `t` is one of them, and nothing has changed it in place."""
    with _torch.without_function_modes():
        return any(t is each for each in times) and (t.is_inference() or not _torch.version(t))

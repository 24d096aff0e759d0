"""Each sample's span, stops and save times, checked, ordered, and in solver time.

Times that differ by the rounding of the dtype they came in are tied. Ties are settled here, once.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep.ode._arguments import as_tensor
from backsweep.ode._callbacks import PeriodicCallback
from backsweep.ode._host import first_row, largest
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._problem._system import FlatCallback
from backsweep.ode._rows import select, take

MOST_STOPS = 10**7  # for each sample
FOREVER = 1e30  # stands for an infinite t1


class Clock:
    """The span. It reads all other times, and remembers the coarsest dtype among them.

    Attributes:
        dtype: in which the user's functions get the time.
        coarseness: the resolution of the state's dtype over the span, in the worst row.
    """

    def __init__(self, span: Any, layout: StateLayout, dtype: torch.dtype | None = None) -> None:
        self.layout, self.eps = layout, torch.finfo(torch.float64).eps
        self.dtype = dtype or layout.dtype
        self.period_eps: float | None = None
        try:
            t0, t1 = span
        except (TypeError, ValueError):
            raise TypeError(
                "The span must be a pair (t0, t1). Give the times to save as saveat=."
            ) from None
        t0, t1 = torch.broadcast_tensors(self.read_one(t0, "t0"), self.read_one(t1, "t1"))
        unusable = ~t0.isfinite() | t1.isnan()
        length = (t1 - t0).detach().abs().nan_to_num(0, 10)  # a guess, for an endless one
        distance = (t0.detach().abs() / length).nan_to_num(0, 0)
        is_unusable, reverses, is_endless, farthest, is_clock = largest(
            unusable, t1 < t0, t1.isinf(), distance, t0.abs() >= 2**24
        )
        self.is_endless = bool(is_endless)
        self.coarseness = farthest * torch.finfo(layout.dtype).eps * (layout.dtype.itemsize < 8)
        if is_clock and self.eps > 1e-10 and farthest * self.eps > 1e-3:
            raise ValueError(
                f"The span is given in float32, which holds times as large as these only to "
                f"{farthest * self.eps:.2g} of its length. Give the times in float64, or count "
                "them from t0."
            )
        if is_unusable:
            raise ValueError("t0 must be finite and t1 must not be NaN, for every sample.")
        self.direction = 1 - 2 * (t1 < t0).double() if reverses else None
        t1 = t1.nan_to_num(0, FOREVER, -FOREVER) if self.is_endless else t1
        self.start, self.end = (self.orient(t.unsqueeze(1)) for t in (t0, t1))  # [B or 1, 1]

    def read_one(self, value: Any, name: str) -> Tensor:
        """Return a scalar or [B] as [B or 1]."""
        time = self._read(value, name)
        if time.shape not in ((), (1,), (self.layout.batch,)):
            raise ValueError(
                f"{name} must be a scalar, or have a value for each of the {self.layout.batch} "
                f"samples, but has shape {list(time.shape)}."
            )
        return time.reshape(-1)

    def read_many(self, value: Any, name: str) -> Tensor:
        """Return [N] or [N, B] as [B or 1, N], in solver time."""
        times = self._read(value, name)
        if times.shape[1:] not in ((), (1,), (self.layout.batch,)):
            raise ValueError(
                f"{name} must have shape [N], or [N, {self.layout.batch}] with a column for each "
                f"sample, but has shape {list(times.shape)}. Time comes first."
            )
        return self.orient(times.T if times.ndim == 2 else times.reshape(1, times.numel()))

    def orient(self, times: Tensor) -> Tensor:
        """Turn the user's times [B or 1, N] into solver time, or back."""
        return times if self.direction is None else times * self.direction.unsqueeze(1)

    def starting_at(self, start: Tensor) -> "Clock":
        clock = copy.copy(self)
        clock.start = start
        return clock

    def as_given(self, t: Tensor) -> Tensor:
        """Turn solver times [B] into those that the user's functions get."""
        return (t if self.direction is None else t * self.direction).to(self.dtype)

    def slack(self, times: Tensor) -> Tensor:
        """Return how near another time must be to tie with each of `times`, [B or 1, N]."""
        scale = torch.maximum(times.detach().abs(), self.start.detach().abs())
        rounding = self.eps * scale
        if self.period_eps is not None:
            rounding = rounding + self.period_eps * (times - self.start).detach().abs()
        return (2 * rounding).nan_to_num(0, 0) + 1e-300

    def resolution(self, times: Tensor) -> Tensor:
        """Return the least change in `times` that is sure to show in `dtype`."""
        info = torch.finfo(self.dtype)
        return info.eps * times.abs() + info.tiny

    def read_period(self, value: Any, name: str) -> Tensor:
        """Like `read_one`, but its rounding counts only on the time since `t0`."""
        eps, period = self.eps, self.read_one(value, name)
        self.eps, self.period_eps = eps, max(self.period_eps or 0, self.eps)
        return period

    def covers(self, times: Tensor) -> Tensor:
        slack = self.slack(times)
        return (times + slack >= self.start) & (times - slack <= self.end)

    def _read(self, value: Any, name: str) -> Tensor:
        times = as_tensor(value, name)
        if times.is_complex() or (times.is_floating_point() and times.itemsize < 4):
            raise TypeError(f"{name} is {times.dtype}, but times must be float32 or float64.")
        listed = [each for each in value if hasattr(each, "dtype")] if type(value) is list else []
        for each in (times, *map(torch.as_tensor, listed)):
            if each.is_floating_point() and each.numel():
                self.eps = max(self.eps, torch.finfo(each.dtype).eps)
        return times.to(self.layout.device, torch.float64, copy=True)


class Stops(NamedTuple):
    """Where steps must end, [B, N], in the order of firing. Slot `last` is the end of the span."""

    given: Tensor  # differentiable
    at: Tensor  # the same, but never decreasing
    priority: Tensor  # the callback that is due; the number of callbacks for none
    slot: Tensor  # its place in that callback's times
    before: Tensor  # when the field is read on arriving
    after: Tensor  # and on leaving: it changes sides at the last stop of a tie
    last: Tensor  # [B]


class Saves(NamedTuple):
    """The save times, [B, T], with the unused slots last."""

    given: Tensor  # differentiable
    at: Tensor  # the same, but infinite where unused
    places: Tensor | None  # where each of the user's slots went, if any moved
    right: bool

    def count_until(self, horizon: Tensor, least: Tensor) -> Tensor:
        """Return how many of each row's times are at most `horizon`, or `least` if that is more."""
        count = torch.searchsorted(self.at, horizon.unsqueeze(1), right=True)
        return torch.maximum(count.squeeze(1), least)


def read_schedules(
    clock: Clock, callbacks: Sequence[FlatCallback], endless_periods: int
) -> dict[int, Tensor]:
    """Return by priority the callbacks' times, [B or 1, K]."""
    times = {}
    for priority, callback in enumerate(callbacks):
        if isinstance(callback.given, PeriodicCallback):
            name = f"The period of {callback.name}"
            times[priority] = _periodic_times(clock, callback.given.period, name, endless_periods)
        elif (given := getattr(callback.given, "times", None)) is not None:
            times[priority] = clock.read_many(given, f"The times of {callback.name}")
    return times


def read_values(
    callbacks: Sequence[FlatCallback], schedules: dict[int, Tensor], layout: StateLayout
) -> dict[int, Tensor]:
    """Return by priority the callbacks' values, [B, K, ...]."""
    return {
        priority: _read_values(callback, schedules[priority], layout)
        for priority, callback in enumerate(callbacks)
        if getattr(callback.given, "values", None) is not None
    }


def _periodic_times(clock: Clock, value: Any, name: str, endless_periods: int) -> Tensor:
    period = clock.read_period(value, name).unsqueeze(1)
    if largest(~(period[:, 0] > 0) | period[:, 0].isinf())[0]:
        raise ValueError(f"{name} must be positive and finite, also in reverse time.")
    counts = torch.where(clock.end < FOREVER, (clock.end - clock.start) / period, endless_periods)
    [periods] = largest(counts.detach()[:, 0])
    if periods > MOST_STOPS:
        raise ValueError(
            f"{name} fits {periods:.3g} times into the span, and the limit is {MOST_STOPS:,}. "
            "Lengthen it, or shorten the span."
        )
    return clock.start + period * torch.arange(1, math.floor(periods) + 2, device=period.device)


def _read_values(callback: FlatCallback, times: Tensor, layout: StateLayout) -> Tensor:
    name, source = f"The values of {callback.name}", callback.given
    given = getattr(source, "values", None)
    if isinstance(given, tuple) and any(getattr(each, "ndim", 0) for each in given):
        raise TypeError(
            f"{name} must be one tensor, but are a tuple. To give the affect several, pass "
            "torch.stack(values, dim=-1)."
        )
    values = as_tensor(given, name).to(layout.device)
    slots = as_tensor(getattr(source, "times", None), name).shape
    if values.shape[: len(slots)] != slots:
        raise ValueError(
            f"{name} have shape {list(values.shape)}, which must begin with that of its times, "
            f"{list(slots)}. For a value for each sample, give the times as [K, B] too."
        )
    values = values.to(layout.dtype) if values.is_floating_point() else values
    values = values.reshape(times.shape[1], math.prod(slots[1:]), *values.shape[len(slots) :])
    values = values.transpose(0, 1).expand(layout.batch, -1, *values.shape[2:])
    return select(~times.isnan().expand(layout.batch, -1), values, values.new_zeros(()))


def merge_stops(clock: Clock, schedules: dict[int, Tensor], callbacks: int) -> Stops:
    """Merge `schedules`, by priority. Those of priority `callbacks` only end a step."""
    parts = [*sorted(schedules.items()), (callbacks, clock.end)]
    rows = max(len(times) for _, times in parts)
    given = torch.cat([times.expand(rows, -1) for _, times in parts], 1)
    slots = [torch.arange(times.shape[1], device=given.device) for _, times in parts]
    priorities = [
        torch.full_like(slot, priority) for slot, (priority, _) in zip(slots, parts, strict=True)
    ]

    used = clock.covers(given)
    start, end = clock.start.detach(), clock.end.detach()
    at = torch.where(used, given.detach(), end).clamp(start, end)
    ordered, order = at.sort(dim=1)
    begins_tie = ordered.diff(dim=1, prepend=ordered[:, :1]) > clock.slack(ordered)
    tie = take(begins_tie.cumsum(1), order.argsort(1))
    order = torch.where(used, tie, given.shape[1]).argsort(dim=1, stable=True)
    at, last = take(at, order).cummax(1).values, used.sum(1) - 1
    given = take(torch.where(used, given, 0), order)
    sides = _sides(clock, at, take(tie, order), ordered, last)
    tables = given, at, torch.cat(priorities)[order], torch.cat(slots)[order], *sides
    batch = clock.layout.batch
    return Stops._make([*(table.expand(batch, -1) for table in tables), last.expand(batch)])


def _sides(
    clock: Clock, at: Tensor, tie: Tensor, ordered: Tensor, last: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the stops' `before` and `after`, inside the span. `ordered` has their sorted times."""
    is_in_use = torch.arange(at.shape[1], device=at.device) <= last.unsqueeze(1)
    tie = torch.where(is_in_use, tie, tie.amax(1, keepdim=True)).cummax(1).values
    earliest = take(ordered, torch.searchsorted(tie, tie))
    before = torch.maximum(earliest - clock.resolution(earliest), clock.start.detach())
    ends_tie = tie.diff(dim=1, append=tie[:, -1:]) > 0
    return before, torch.where(ends_tie, at + clock.resolution(at), before)


def order_saves(clock: Clock, times: Tensor, side: str) -> Saves:
    """Check `times`, [B or 1, T], and move the unused slots to the end."""
    if side not in ("left", "right"):
        raise ValueError(f"save_side must be 'left' or 'right', not {side!r}.")
    batch = clock.layout.batch
    times = times.expand(max(len(times), len(clock.start)), -1)
    unused = times.isnan()
    outside = ~(clock.covers(times) | unused)
    ahead = torch.where(unused, -torch.inf, times.detach())
    unsorted = ahead.cummax(1).values > times
    is_outside, is_unsorted, has_gaps = largest(outside.any(1), unsorted.any(1), unused.any(1))
    if is_outside or is_unsorted:
        wrong = outside if is_outside else unsorted
        slot = wrong.int().argmax(1)
        value = take(clock.orient(times), slot.unsqueeze(1))[:, 0]
        row, index, time = first_row(wrong.any(1), slot, value)
        fault = "lies outside the span" if is_outside else "is out of order"
        raise ValueError(
            f"saveat[{index:.0f}] = {time:.9g} {fault} for sample {row}. Save times must run in "
            "order from t0 to t1. Mark the slots that a sample does not use with NaN."
        )
    places = None
    if has_gaps:
        order = unused.int().argsort(dim=1, stable=True)
        times, places = take(times, order), order.argsort(1).expand(batch, -1)
    at = times.detach().nan_to_num(torch.inf, torch.inf).expand(batch, -1).contiguous()
    given = torch.where(times.isfinite(), times, 0).expand(batch, -1)
    return Saves(given, at, places, side == "right")

"""Each sample's stops and save times, checked and ordered. Ties are settled here, once."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep.ode._arguments import as_tensor
from backsweep.ode._callbacks import PeriodicCallback
from backsweep.ode._host_sync import first_row, largest
from backsweep.ode._indexing import count_below, select, take
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._problem._system import FlatCallback
from backsweep.ode._problem._time_span import FOREVER, Clock, TimeReader

MOST_STOPS = 10**7  # for each sample


class Stops(NamedTuple):
    """Where steps must end, [B, N], in order, ties by priority. Slot `last` ends the span."""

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
    ts: Tensor  # [T, B], as the user gave them
    has_ties: bool = True  # whether a save within rounding of an event counts as at its time

    def slack(self, slack: Tensor) -> Tensor:
        return slack if self.has_ties else 0 * slack

    def count_until(self, horizon: Tensor, least: Tensor) -> Tensor:
        """Return how many of each row's times are at most `horizon`, or `least` if that is more."""
        count = count_below(self.at, horizon.unsqueeze(1), right=True)
        return torch.maximum(count.squeeze(1), least)


def read_schedules(
    reader: TimeReader, callbacks: Sequence[FlatCallback], endless_periods: int
) -> dict[int, Tensor]:
    """Return by priority the callbacks' times, [B or 1, K]."""
    times = {}
    for priority, callback in enumerate(callbacks):
        if isinstance(callback.given, PeriodicCallback):
            name = f"The period of {callback.name}"
            times[priority] = _periodic_times(reader, callback.given.period, name, endless_periods)
        elif (given := getattr(callback.given, "times", None)) is not None:
            times[priority] = reader.read_many(given, f"The times of {callback.name}")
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


def _periodic_times(reader: TimeReader, value: Any, name: str, endless_periods: int) -> Tensor:
    period, clock = reader.read_period(value, name).unsqueeze(1), reader.clock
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
    is_shared = len(slots) == 2 and values.shape[:2] == (slots[0], 1)
    if values.shape[: len(slots)] != slots and not is_shared:
        remedy = "For a value for each sample, give the times as [K, B] too."
        if len(slots) == 2:
            remedy = "For values that the samples share, pass values[:, None]."
        raise ValueError(
            f"{name} have shape {list(values.shape)}, which must begin with that of its times, "
            f"{list(slots)}. {remedy}"
        )
    if values.is_floating_point() or values.is_complex():
        values = values.to(layout.dtype.to_complex() if values.is_complex() else layout.dtype)
    values = values.reshape(
        times.shape[1], math.prod(values.shape[1 : len(slots)]), *values.shape[len(slots) :]
    )
    values = values.transpose(0, 1).expand(layout.batch, -1, *values.shape[2:])
    return select(~times.isnan().expand(layout.batch, -1), values, values.new_zeros(()))


def merge_stops(clock: Clock, schedules: dict[int, Tensor], callbacks: int, batch: int) -> Stops:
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


def order_saves(clock: Clock, times: Tensor, side: str, batch: int) -> Saves:
    """Check `times`, [B or 1, T], and move the unused slots to the end."""
    if side not in ("left", "right"):
        raise ValueError(f"save_side must be 'left' or 'right', not {side!r}.")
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
    places, ts = None, times
    if clock.is_endless:
        ts = torch.where(ts >= FOREVER, torch.inf, ts)
    if has_gaps:
        order = unused.int().argsort(dim=1, stable=True)
        times, places = take(times, order), order.argsort(1).expand(batch, -1)
    at = times.detach().nan_to_num(torch.inf, torch.inf).expand(batch, -1).contiguous()
    given = torch.where(times.isfinite(), times, 0).expand(batch, -1)
    return Saves(given, at, places, side == "right", clock.orient(ts).T.expand(-1, batch))

"""When each step of a fixed-step solve begins and ends, worked out on the host.

Steps of `dt` are counted afresh from each stop, and the last before a stop ends on it. Each stop
takes at least one step, so tied callbacks fire in steps of length zero. Arrays have R rows: one if
the samples share all their times, and else one for each.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from backsweep import _torch
from backsweep.ode._autodiff._perturbation import is_differentiated
from backsweep.ode._host_sync import is_mapped, to_numpy
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._tolerance import smallest_step
from backsweep.ode._solvers._explicit import ExplicitRungeKutta
from backsweep.ode._solvers._stochastic import OnPath

Array: TypeAlias = NDArray[Any]

_LEAST_STEP = 20  # in distances within which times tie


class Grid(NamedTuple):
    """Some consecutive steps of each row, [R, n]."""

    times: Array  # [4, R, n]: the start and the end, and when the field is read first and last
    anchors: Array  # [2, R, n]: the stops that the start and the end move with; -1 for t0
    moves: Array  # false once the row has ended
    priority: Array  # of the callback that fires after the step; the number of callbacks for none
    slot: Array  # in that callback's values
    events: Array  # how many came before
    saved: Array  # [R, 1 + n]: how many saves were made before these steps, and after each


class StepSchedule:
    """The steps of `problem`, in memory that does not grow with their number.

    Attributes:
        length: the most steps of any row.
        is_timed: whether any of the times may have a derivative.
    """

    def __init__(self, problem: Problem, method: ExplicitRungeKutta) -> None:
        self.method = method
        stops, saves, clock = problem.stops, problem.saves, problem.clock
        given = clock.start, stops.given, saves.given
        self.is_timed = any(map(is_differentiated, given))
        rows = 1 if stops.at.stride(0) == saves.given.stride(0) == 0 else len(stops.at)
        times = stops.at[:rows]
        tables = [times, clock.slack(times), stops.before, stops.after, stops.priority, stops.slot]
        at, slack, before, after, priority, slot, last, start, self._saves = to_numpy(
            rows, *tables, stops.last.unsqueeze(1), clock.start, saves.at
        )
        self._dt, self._callbacks = problem.max_step, len(problem.given.callbacks)
        rounding = slack.max() + smallest_step(float(abs(at).max()))
        self.is_resolved = bool(self._dt > _LEAST_STEP * rounding)

        # Saves on the right of the end have a step of their own, to one more stop at that time.
        places = np.arange(at.shape[1] + 1)
        self._stops = np.minimum(places, last).astype(np.int64)
        at, slack, before, after, priority, slot = (
            _take(each, self._stops) for each in (at, slack, before, after, priority, slot)
        )
        self._slot = slot.astype(np.int64)
        self._at, self._from, self._before = at, np.hstack([start, at[:, :-1]]), before
        self._after = np.maximum.accumulate(np.hstack([start, after[:, :-1]]), 1)
        self._margin = np.where(saves.right & (places <= last), -slack, slack)
        is_left = np.isfinite(self._saves) & (self._saves > (at - slack)[:, -1:])
        is_used = places <= last + (saves.right & is_left.any(1, keepdims=True))
        self._priority = np.where(places <= last, priority, self._callbacks).astype(np.int64)

        steps = np.ceil((at - self._from - slack) / self._dt - 1e-6).clip(1, 2.0**40) * is_used
        self._ends, self._steps = steps.astype(np.int64).cumsum(1), steps.astype(np.int64)
        fires = self._priority < self._callbacks
        self._events = fires.cumsum(1) - fires
        self.length, self.most_events = int(self._ends.max()), int(fires.sum(1).max())
        self.accepted = (self._steps * (at > self._from)).sum(1)

    @property
    def saved(self) -> Array:
        """How many saves each row makes, [R]."""
        return self.grid(self.length - 1, self.length).saved[:, -1]

    @property
    def has_instant_saves(self) -> bool:
        """Whether any save is made in a step of length zero."""
        reached = _count_until(self._saves, self._at + self._margin)
        has_saves = np.diff(reached, axis=1, prepend=0) > 0
        return bool((has_saves & (self._at == self._from) & (self._steps > 0)).any())

    def grid(self, first: int, stop: int) -> Grid:
        """Return the steps from number `first` up to `stop`. A row that ends repeats its last."""
        numbers, total = np.arange(first - 1, stop), self._ends[:, -1:]
        own = numbers.clip(0, total - 1)
        place = _count_until(self._ends, own)
        steps, origin, at, before, after = (
            _take(each, place)
            for each in (self._steps, self._from, self._at, self._before, self._after)
        )
        done = own - _take(self._ends, place) + steps
        arrives, dt = done == steps - 1, np.where(steps > 1, self._dt, 0)
        ends = np.stack([origin + done * dt, np.where(arrives, at, origin + (done + 1) * dt)])
        times = np.concatenate([ends, np.maximum(np.minimum(ends, before), after)])
        saved = _count_until(self._saves, ends[1] + arrives * _take(self._margin, place))
        saved[:, 0] *= first > 0

        place, arrives, moves = place[:, 1:], arrives[:, 1:], numbers[1:] < total
        priority = np.where(arrives & moves, _take(self._priority, place), self._callbacks)
        index, slot, events = (_take(x, place) for x in (self._stops, self._slot, self._events))
        # A step keeps its length and moves with the stop before it, unless it ends on a stop.
        anchors = np.stack([place - 1, np.where(arrives, index, place - 1)])
        return Grid(times[..., 1:], anchors, moves, priority, slot, events, saved)

    def save_times(self, slots: Array) -> Array:
        return _take(self._saves, slots)


def schedule_for(problem: Problem) -> StepSchedule | None:
    """Return None if the steps may depend on the state, or are too many or too short."""
    method = problem.method.ordinary if isinstance(problem.method, OnPath) else problem.method
    if method.is_adaptive or not isinstance(method, ExplicitRungeKutta):
        return None
    if problem.path is not None and problem.path.is_refined:  # Its steps keep to another grid.
        return None
    if any(callback.condition for callback in problem.given.callbacks):
        return None
    if is_mapped(problem.stops.at) or is_mapped(problem.saves.at):
        return None
    schedule = StepSchedule(problem, method)
    fits = schedule.length <= problem.max_steps and schedule.most_events <= problem.max_events
    return schedule if fits and schedule.is_resolved else None


def _take(table: Array, columns: Array) -> Array:
    return table[np.arange(len(table))[:, None], columns]


def _count_until(table: Array, values: Array) -> Array:
    """Return how many entries of each sorted row are at most each of that row's `values`."""
    if len(table) == 1:
        return np.searchsorted(table[0], values, "right")
    with _torch.outside_func_transforms():
        pair = (torch.from_numpy(np.ascontiguousarray(each)) for each in (table, values))
        return torch.searchsorted(*pair, right=True).numpy()

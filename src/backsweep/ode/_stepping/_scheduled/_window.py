"""A window of consecutive steps, with all that they read made ready on the device at once."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backsweep.kernels import send
from backsweep.ode._autodiff._implicit_function import straight_through
from backsweep.ode._events._derivatives import RecordedEvent
from backsweep.ode._indexing import take
from backsweep.ode._problem._definition import SAVES, STOPS, Problem
from backsweep.ode._solvers._dense_output import dense_weights
from backsweep.ode._stepping._scheduled._schedule import Array, Grid, StepSchedule

_MOST_STEPS, _LEAST_STEPS, _NUMBERS = 64, 4, 2**22  # in a window, and in its states


class Sources(NamedTuple):
    """The times and values that steps depend on."""

    start: Tensor  # [B]
    tables: Mapping[int, Tensor]  # as from `Problem.tables`

    def detach(self) -> "Sources":
        return Sources(self.start.detach(), {key: x.detach() for key, x in self.tables.items()})


class ScheduledStep(NamedTuple):
    """Its times are the user's, so `h` is negative in a row that runs backwards."""

    span: Sequence[float]  # the first row's start and end, in solver time
    h: Tensor | float  # [B, 1], unless the rows share one that has no derivative
    times: Sequence[Tensor]  # [B] for each stage, which the field is free to change
    moves: Tensor | None  # [B, 1], if some rows have ended
    saves: int  # the most that any row makes
    weights: Tensor | None  # [B, saves, s, 1], of the slopes; None if the one save is at the end
    event: RecordedEvent | None
    drive: Tensor | None  # the field's third argument, if there is noise

    def differentiable(self) -> list[Tensor]:
        of_event = [self.event.t, *self.event.values.values()] if self.event else []
        every = self.h, *self.times, self.weights, *of_event
        return [each for each in every if isinstance(each, Tensor) and each.requires_grad]


class Slots(NamedTuple):
    """Where in the solution some results go, side by side: [B, n], and whether they do."""

    places: Tensor
    is_used: Tensor


class Window(NamedTuple):
    steps: list[ScheduledStep]
    saves: Slots | None
    events: Slots | None


def window_length(u: Tensor) -> int:
    return min(max(_NUMBERS // u.numel(), _LEAST_STEPS), _MOST_STEPS)


def next_number(t: Tensor, dtype: torch.dtype, side: int) -> Tensor:
    """Return the neighbour of `t` in `dtype`, above it or below, with the derivatives of `t`."""
    rounded = t.detach().to(dtype)
    return straight_through(rounded.nextafter(torch.full_like(rounded, side * np.inf)).to(t), t)


def window(
    problem: Problem, schedule: StepSchedule, sources: Sources, first: int, stop: int
) -> Window:
    """Return the steps from number `first` up to `stop`."""
    grid, clock, batch = schedule.grid(first, stop), problem.clock, len(sources.start)
    times = send(grid.times, clock.start.device)
    moves: list[Tensor | None] = [None] * (stop - first)
    if schedule.is_timed:
        times = _with_derivatives(times, grid, sources)
    if not grid.moves.all():  # A row that has ended rests at its start, where the field is sound.
        mask = _rows(grid.moves, sources)
        times = torch.where(mask, times, sources.start.detach().unsqueeze(1))
        pairs = zip(grid.moves.min(0), mask.split(1, 1), strict=True)
        moves = [None if everywhere else rows for everywhere, rows in pairs]
    t_from, t_to, t_first, t_last = times.unbind()

    lengths: Sequence[Tensor | float] = (grid.times[1, 0] - grid.times[0, 0]).tolist()
    if schedule.is_timed or len(grid.moves) > 1 or clock.direction is not None:
        lengths = clock.orient(t_to - t_from).to(problem.layout.dtype).split(1, 1)

    stages = len(schedule.method.nodes)
    if (dtype := problem.options.perturb) is not None:
        t_first, t_last = next_number(t_first, dtype, 1), next_number(t_last, dtype, -1)
    nodes = torch.lerp(t_first.T.unsqueeze(1), t_last.T.unsqueeze(1), schedule.method.nodes)
    nodes = clock.as_given(nodes).expand(-1, -1, batch).contiguous().view(-1)
    # Unsafely, so that a change to one of these does not count as a change to the others.
    readings = (torch.split if schedule.is_timed else torch.unsafe_split)(nodes, batch)
    by_step = [readings[n : n + stages] for n in range(0, len(readings), stages)]

    counts, weights, saves = _saves(problem, schedule, grid, sources, times)
    fired, events = _events(problem, grid, sources, t_to)
    spans = grid.times[:2, 0].T.tolist()
    drives = _drives(problem, *(each.detach().T.expand(-1, batch) for each in (t_from, t_to)))
    parts = zip(spans, lengths, by_step, moves, counts, weights, fired, drives, strict=True)
    return Window(list(itertools.starmap(ScheduledStep, parts)), saves, events)


def _drives(problem: Problem, start: Tensor, end: Tensor) -> Sequence[Tensor | None]:
    """Return the noise of the steps from `start` to `end`, [n, B], each one whole cell."""
    if (path := problem.path) is None:
        return [None] * len(start)
    cells = ((start - path.start) / path.dt).round().long()
    return path.drive(path.chords(cells, problem.layout.dtype), end - start).unbind()


def _rows(table: Array, sources: Sources) -> Tensor:
    """Return [B, n] on the device, for [R, n]."""
    return send(table, sources.start.device).expand(len(sources.start), -1)


def _with_derivatives(times: Tensor, grid: Grid, sources: Sources) -> Tensor:
    stops, t0 = sources.tables[STOPS], sources.start.unsqueeze(1)
    anchors = (_rows(each, sources) for each in grid.anchors)
    start, end = (torch.where(each < 0, t0, take(stops, each.clamp(min=0))) for each in anchors)
    return straight_through(times, torch.stack([start, end, start, end]))


def _saves(
    problem: Problem, schedule: StepSchedule, grid: Grid, sources: Sources, times: Tensor
) -> tuple[list[int], list[Tensor | None], Slots | None]:
    """Return each step's `saves` and `weights`, and the slots of them all."""
    counts = np.diff(grid.saved, axis=1).max(0)
    weights: list[Tensor | None] = [None] * len(counts)
    if not counts.any():
        return counts.tolist(), weights, None
    step = np.repeat(np.arange(len(counts)), counts)
    slots = grid.saved[:, step] + np.arange(len(step)) - (counts.cumsum() - counts)[step]
    is_used = slots < grid.saved[:, step + 1]
    slots = slots * is_used
    found = Slots(_rows(slots, sources), _rows(is_used, sources))

    is_inside = is_used & (schedule.save_times(slots) != grid.times[1][:, step])
    is_read = is_inside.any(0) | (counts[step] > 1) | schedule.is_timed
    if is_read.any():
        start, end = times[:2].index_select(2, send(step, times.device))
        offsets = torch.where(found.is_used, take(sources.tables[SAVES], found.places) - start, 0)
        table = dense_weights(schedule.method, end - start, offsets)
        # Those are the weights of the first slope, and of the others' differences from it.
        table = torch.cat([table[..., :1] - table[..., 1:].sum(2, keepdim=True), table[..., 1:]], 2)
        table = problem.clock.orient(table.flatten(1)).view_as(table).to(problem.layout.dtype)
        parts = table.unsqueeze(3).split(counts.tolist(), 1)
        for number in np.unique(step[is_read]):
            weights[number] = parts[number]
    return counts.tolist(), weights, found


def _events(
    problem: Problem, grid: Grid, sources: Sources, t_to: Tensor
) -> tuple[list[RecordedEvent | None], Slots | None]:
    """Return each step's event, and the slots of them all."""
    callbacks = len(problem.given.callbacks)
    events = list[RecordedEvent | None]([None] * grid.priority.shape[1])
    numbers = np.flatnonzero((grid.priority < callbacks).any(0))
    if not len(numbers):
        return events, None
    priority, slot = grid.priority[:, numbers], grid.slot[:, numbers]
    values = {
        each: take(sources.tables[each], _rows(slot * (priority == each), sources)).unbind(1)
        for each in problem.values
        if (priority == each).any()
    }
    priorities = _rows(priority, sources).unbind(1)
    times = t_to.expand(len(sources.start), -1).unbind(1)
    for place, number in enumerate(numbers):
        present = set(priority[:, place].tolist())
        fired = dict.fromkeys(sorted(present - {callbacks}), len(present) == 1)
        own = {each: values[each][place] for each in fired if each in values}
        events[number] = RecordedEvent(fired, priorities[place], times[number], own)
    places, is_used = _rows(grid.events[:, numbers], sources), _rows(priority < callbacks, sources)
    return events, Slots(places, is_used)

"""A `Problem` as a kernel's settings and buffers, and the same problem inside the kernel."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep import compiler
from backsweep.compiler import BoundFunction, Buffer, CaptureTangents, KernelBuilder
from backsweep.ode._autodiff._directions import direction, factors
from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._problem._stops import Stops
from backsweep.ode._problem._system import FlatCallback, Switches, System, detached_call
from backsweep.ode._problem._tangent_control import TangentControl
from backsweep.ode._problem._time_span import Clock
from backsweep.ode._problem._tolerance import Tolerance
from backsweep.ode._solvers._interface import Method

_STOP_TABLES = "at", "priority", "slot", "before", "after"


class KernelSettings(NamedTuple):
    """All that decides the code, besides the user's functions."""

    method: Method
    sizes: tuple[int, ...]
    callbacks: tuple[tuple[bool, bool], ...]  # whether each has a condition, and an affect
    monitored: int
    saves_right: bool
    has_first_step: bool
    time_dtype: torch.dtype
    modes: int  # how many the field's switches have
    margin_dtype: torch.dtype
    has_tangent: bool
    has_kinks: bool
    uses_time: bool


class Scalars(NamedTuple):
    """The settings that need no new kernel: numbers on the host, and tensors [B] in the kernel."""

    eps: Any
    period_eps: Any
    first_step: Any
    max_step: Any
    max_steps: Any
    max_events: Any
    throw: Any
    saves: Any
    least_steps: Any
    moves: Any  # whether the initial state has a derivative


class TapeEntry(NamedTuple):
    """What the backward pass needs of an accepted step, besides its first state."""

    t: Tensor
    t_step: Tensor
    t_first: Tensor
    t_last: Tensor
    t_end: Tensor
    to_stop: Tensor
    stop: Tensor
    saved: Tensor
    saved_after: Tensor
    event: Tensor
    priority: Tensor
    slot: Tensor
    offset: Tensor
    rate: Tensor
    located: Tensor


def to_buffers(
    problem: Problem, has_start_tangent: bool
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the rows and the tables of a kernel."""
    clock, stops = problem.clock, problem.stops
    numbers = Scalars(
        clock.eps, clock.period_eps or 0, problem.first_step or 0, problem.max_step,
        problem.max_steps, problem.max_events, bool(problem.throw), problem.saves.at.shape[1],
        problem.least_steps or 0, has_start_tangent,
    )  # fmt: skip
    start = clock.start.detach()
    rows = {
        "numbers": start.new_tensor([numbers]),
        "start": start,
        "end": clock.end.detach(),
        "direction": start.new_ones(1) if clock.direction is None else clock.direction,
        "last": stops.last,
        "rtol": problem.tolerance.rtol,
        "atol": problem.tolerance.atol,
        "terminal": problem.terminal[None],
    }
    if problem.system.monitored:
        rows["directions"] = problem.directions[None]
    if problem.timed is not None and problem.trained is not None:
        rows |= {"timed": problem.timed[None], "trained": problem.trained[None]}
    if problem.follows_steps is not None:
        rows["follows_steps"] = problem.follows_steps[None]
    tables = {name: getattr(stops, name) for name in _STOP_TABLES} | {"saves": problem.saves.at}
    for priority, values in problem.values.items():
        tables[f"values{priority}"] = flat_entries(values.detach())
    return rows, tables


def directions(field: compiler.TracedFunction, scales: Mapping[int, Tensor]) -> dict[str, Tensor]:
    """Return the rows of a kernel that hold the direction of its tangent.

    Args:
        scales: by the place in `field.tensors`. A weight has one for each of its inputs.
    """
    rows: dict[str, Tensor] = {}
    kinds = ("argument", field.arguments, 0), ("weight", field.weights, len(field.arguments))
    for kind, tensors, first in kinds:
        wanted = [place for place, each in enumerate(tensors) if each.requires_grad]
        for seed, place in enumerate(wanted, 1):
            like = tensors[place]
            parts = _direction(kind, like.shape, seed, like.dtype, like.device)
            if first + place in scales:
                parts = [*parts[:-1], parts[-1] * scales[first + place]]
            rows |= {f"along {kind} {place} {part}": each for part, each in enumerate(parts)}
    return rows


@functools.lru_cache(64)
def _direction(
    kind: str, shape: torch.Size, seed: int, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    like = torch.empty(0, dtype=dtype, device=device)
    if kind == "argument":
        return [direction(shape, seed, like)]
    return [each[None] for each in factors(shape[1], shape[0], seed, like)]


def _tangents(buffers: Mapping[str, Buffer]) -> CaptureTangents:
    found: dict[str, dict[int, list[Tensor]]] = {"argument": {}, "weight": {}}
    for name, table in buffers.items():
        if name.startswith("along"):
            _, kind, place, _ = name.split()
            found[kind].setdefault(int(place), []).append(table.load())
    return CaptureTangents(
        {place: only for place, [only] in found["argument"].items()},
        {place: (outputs, inputs) for place, (outputs, inputs) in found["weight"].items()},
    )


def flat_entries(table: Tensor) -> Tensor:
    return table.flatten(2) if table.ndim > 2 else table


class _Saves(NamedTuple):
    """What the loop uses of `Saves`."""

    builder: KernelBuilder
    at: Buffer
    size: Tensor
    right: bool

    def count_until(self, horizon: Tensor, least: Tensor) -> Tensor:
        """A scan, since a step has few saves, and each of them costs more than this."""
        count, goes_on = self.builder.variable(least), self.builder.variable(least > 0)

        def has_more() -> Tensor:
            slot = count.get()
            goes_on.set((slot < self.size) & (self.at.load(slot) <= horizon))
            return goes_on.get()

        self.builder.while_any(has_more, lambda: count.add(goes_on.get()))
        return count.get()


def from_buffers(
    builder: KernelBuilder,
    settings: KernelSettings,
    buffers: Mapping[str, Buffer],
    functions: Sequence[BoundFunction],
) -> Problem:
    """Return a problem whose numbers are tensors [B], and whose tables are buffers."""
    numbers = Scalars(*buffers["numbers"].load().unbind(1))
    start, end, signs = (buffers[name].load() for name in ("start", "end", "direction"))
    roundings = numbers.eps.unsqueeze(1), numbers.period_eps.unsqueeze(1)
    clock = Clock(start, end, signs, settings.time_dtype, *roundings)

    given = _system(settings, functions)
    tolerance = Tolerance(buffers["rtol"].load(), buffers["atol"].load(), settings.sizes)
    system, tangent = given.oriented(signs, settings.time_dtype), None
    if settings.has_tangent:
        jvp = functions[0].make_jvp(_tangents(buffers))

        def linearised(t: Tensor, both: Tensor, *modes: Tensor) -> Tensor:
            u, change = both.chunk(2, 1)
            slope, change = jvp(change, t, u, *modes)
            return torch.cat([slope, change.nan_to_num(0, 0, 0)], 1)

        field = System(linearised, [], 0).oriented(signs, settings.time_dtype).field
        tangent = TangentControl.of(field, 1, tolerance, clock, numbers.moves, settings.has_kinks)
    # The loop reads a table only by `take_one` and `count_until`, which buffers serve too.
    stops: Any = {name: buffers[name] for name in _STOP_TABLES}
    values: Any = {int(name[6:]): each for name, each in buffers.items() if name[:6] == "values"}
    saves: Any = _Saves(builder, buffers["saves"], numbers.saves, settings.saves_right)
    shared: Any = {
        name: buffers[name].load()[0] if name in buffers else None
        for name in ("directions", "terminal", "follows_steps", "timed", "trained")
    }
    return Problem(
        given=given,
        system=system,
        frozen=system.through(detached_call),
        layout=StateLayout(tolerance.rtol),  # Here the state is one matrix.
        method=settings.method,
        tolerance=tolerance,
        clock=clock,
        stops=Stops(given=stops["at"], last=buffers["last"].load(), **stops),
        saves=saves,
        schedules={},
        values=values,
        first_step=numbers.first_step if settings.has_first_step else None,
        max_step=numbers.max_step,
        least_steps=numbers.least_steps,
        tangent=tangent,
        uses_time=settings.uses_time,
        max_steps=numbers.max_steps,
        max_events=numbers.max_events,
        throw=numbers.throw != 0,
        **shared,
    )


def _system(settings: KernelSettings, functions: Sequence[BoundFunction]) -> System:
    remaining = iter(functions)

    def take(is_condition: bool) -> RowFunction:
        function = next(remaining)
        return lambda *inputs: function(*inputs)[0][:, 0] if is_condition else function(*inputs)[0]

    field = take(False)
    callbacks = [
        FlatCallback(priority, None, take(True) if tests else None, take(False) if acts else None)
        for priority, (tests, acts) in enumerate(settings.callbacks)
    ]
    switches = None
    if settings.modes:
        switches = Switches(take(False), take(False), settings.modes, settings.margin_dtype)
    return System(field, callbacks, settings.monitored, skips_idle_rows=True, switches=switches)

"""A `Problem` as a kernel's settings and buffers, and the same problem inside the kernel."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.compiler import BoundFunction, Buffer, Direction, KernelBuilder, Pattern, jacobian_of
from backsweep.ode._autodiff._implicit_function import straight_through
from backsweep.ode._compiled._tracing import Roles
from backsweep.ode._compiled.bodies._jacobians import SparseJacobian
from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._problem._stops import Stops
from backsweep.ode._problem._system import FlatCallback, Jumps, Switches, System, detached_call
from backsweep.ode._problem._tangent_control import TangentControl
from backsweep.ode._problem._time_span import Clock
from backsweep.ode._problem._tolerance import Tolerance
from backsweep.ode._solvers._brownian import BrownianPath
from backsweep.ode._solvers._interface import Method
from backsweep.ode._solvers._jacobians import Jacobian, TangentJacobian
from backsweep.ode._solvers._mass_matrix import MassMatrix

_STOP_TABLES = "at", "priority", "slot", "before", "after"
_SHARED = "directions", "terminal", "follows_steps", "timed", "trained"


class KernelSettings(NamedTuple):
    """All that decides the code, besides the user's functions."""

    method: Method
    sizes: tuple[int, ...]
    callbacks: Roles
    monitored: int
    saves_right: bool
    time_dtype: torch.dtype
    modes: int  # how many the field's switches have
    margin_dtype: torch.dtype
    pattern: Pattern | None  # of the Jacobian and the mass matrix, for an implicit method
    mass: tuple[tuple[tuple[int, ...], ...], bool] | None  # its columns, and if it is singular
    noise: tuple[int, bool] | None  # its path's width, and whether that is refined
    # The rest concerns only the choice of steps.
    has_first_step: bool = False
    tangent_order: int = 0
    has_kinks: bool = False
    uses_time: bool = False
    condition_jumps: Jumps = Jumps.NONE
    pauses: bool = False

    @property
    def widest(self) -> int:
        return max((width or 0 for _, _, width in self.callbacks), default=0)

    def for_replay(self) -> "KernelSettings":
        return self._replace(**self._field_defaults)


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
    save_ties: Any
    least_steps: Any
    moves: Any  # whether the initial state has a derivative
    is_wanted: Any  # whether anything has


class TapeEntry(NamedTuple):
    """What the backward pass needs of an accepted step, besides its first state."""

    t: Tensor
    t_step: Tensor
    t_first: Tensor
    t_last: Tensor
    t_end: Tensor
    t_after: Tensor  # when the field is read next
    to_stop: Tensor
    stop: Tensor
    saved: Tensor
    saved_after: Tensor
    event: Tensor  # the slot in the log of the event that it begins, or -1
    event_end: Tensor  # and of the one that it ends
    priority: Tensor
    slot: Tensor
    offset: Tensor
    rate: Tensor
    located: Tensor
    restarts: Tensor  # whether an event has given it a new consistent state
    error: Tensor


def to_buffers(
    problem: Problem, is_trained: Callable[[Tensor], bool], is_wanted: bool, is_u0_trained: bool
) -> tuple[dict[str, Tensor], set[str]]:
    """Return all but the values and the captures, and the names of those that are indexed."""
    clock, stops, saves = problem.clock, problem.stops, problem.saves
    numbers = Scalars(
        clock.eps, clock.period_eps or 0, problem.first_step or 0, problem.max_step,
        problem.max_steps, problem.max_events, bool(problem.throw), saves.at.shape[1],
        saves.has_ties, problem.least_steps or 0, is_u0_trained or is_trained(clock.start),
        is_wanted,
    )  # fmt: skip
    device = clock.start.device
    rows = {
        "numbers": _row(numbers, device),
        "start": clock.start,
        "end": clock.end.detach() if is_trained(clock.end) else clock.end,
        "direction": _row((1,), device)[0] if clock.direction is None else clock.direction,
        "places": _row((*(each.place for each in problem.given.callbacks), -1), device),
        "last": stops.last,
        "rtol": problem.tolerance.rtol,
        "atol": problem.tolerance.atol,
    }
    for name in _SHARED:
        if (flags := getattr(problem, name)) is not None and len(flags):
            rows[name] = flags[None]
    if (mass := problem.mass) is not None:
        rows |= {
            "mass": mass.values.flatten(1),
            "is_algebraic": mass.is_algebraic,
            "free": mass.free,
        }
    tables = {name: getattr(stops, name) for name in _STOP_TABLES} | {"saves": saves.at}
    for name, given in ("at", stops.given), ("saves", saves.given):
        if is_trained(given):
            tables[name] = straight_through(tables[name], given)
    return rows | {_key(name): each for name, each in tables.items()}, set(map(_key, tables))


def value_tables(problem: Problem) -> dict[str, Tensor]:
    def table(x: Tensor) -> Tensor:
        x = torch.stack([x.real, x.imag], 2) if x.is_complex() else x  # as a graph's input is
        return x.flatten(2) if x.ndim > 3 else x

    return {f"values{n}": table(each) for n, each in problem.values.items()}


def _key(name: str) -> str:
    return f"stop {name}" if name in _STOP_TABLES[1:] else name


@functools.lru_cache(64)
def _row(numbers: tuple[float, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False), _torch.outside_func_transforms():
        return torch.tensor([numbers], dtype=torch.float64, device=device)


def direction_in(buffers: Mapping[str, Buffer], level: int) -> Direction:
    found: dict[str, dict[int, list[Tensor]]] = {"argument": {}, "weight": {}}
    for name, table in buffers.items():
        if name.startswith(f"along {level}"):
            _, _, kind, place, _ = name.split()
            found[kind].setdefault(int(place), []).append(table.load())
    return Direction(
        {place: only for place, [only] in found["argument"].items()},
        {place: (outputs, inputs) for place, (outputs, inputs) in found["weight"].items()},
    )


def field_inputs(problem: Problem, t: Tensor, u: Tensor) -> list[Tensor]:
    """Return those of the traced field, from solver time."""
    modes = problem.system.modes
    return [problem.clock.as_given(t), u, *([] if modes is None else [modes])]


class _Saves(NamedTuple):
    """What the loop uses of `Saves`."""

    builder: KernelBuilder
    at: Buffer
    size: Tensor
    right: bool
    ties: Tensor

    def slack(self, slack: Tensor) -> Tensor:
        return slack * self.ties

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

    given, mass = _system(settings, functions), None
    tolerance = Tolerance(buffers["rtol"].load(), buffers["atol"].load(), settings.sizes)
    system, tangent, linearise = given.oriented(signs, settings.time_dtype), None, None
    if settings.mass is not None:
        columns, is_singular = torch.tensor(settings.mass[0]), settings.mass[1]
        entries, is_algebraic, free = (
            buffers[name].load() for name in ("mass", "is_algebraic", "free")
        )
        mass = MassMatrix(columns, entries.view(1, *columns.shape), is_algebraic, free, is_singular)
    if (pattern := settings.pattern) is not None:
        jacobian = jacobian_of(functions[0], pattern)

        def linearise(problem: Problem, t: Tensor, u: Tensor, keeps_graph: bool) -> Jacobian:
            [found] = jacobian(*field_inputs(problem, t, u))
            return SparseJacobian(pattern, signs, found if keeps_graph else found.detach())

    if order := settings.tangent_order:
        along = [direction_in(buffers, level) for level in range(order)]
        jvp = functions[0].make_jvp(along)

        def linearised(t: Tensor, both: Tensor, *modes: Tensor) -> Tensor:
            slope, *changes = jvp(t, both, *modes)
            return torch.cat([slope, *(each.nan_to_num(0, 0, 0) for each in changes)], 1)

        field = System(linearised, [], 0).oriented(signs, settings.time_dtype).field
        tangent = TangentControl.of(
            field, order, tolerance, clock, numbers.moves, settings.has_kinks
        )
        if pattern is not None and (settings.method.needs_exact_jacobian or mass is not None):
            of_blocks = jacobian.make_jvp(along)

            def with_tangents(t: Tensor, both: Tensor, *modes: Tensor) -> Jacobian:
                blocks = of_blocks(clock.as_given(t), both, *modes)
                return TangentJacobian(
                    [SparseJacobian(pattern, signs, x) for x in blocks], len(blocks)
                )

            tangent = tangent._replace(linearise=with_tangents)
    # The loop reads a table only by `take_one` and `count_until`, which buffers serve too.
    stops: Any = {name: buffers[_key(name)] for name in _STOP_TABLES}
    values: Any = {int(name[6:]): each for name, each in buffers.items() if name[:6] == "values"}
    saves: Any = _Saves(
        builder, buffers["saves"], numbers.saves, settings.saves_right, numbers.save_ties
    )
    path = None
    if settings.noise:
        grid = start[:, 0].detach(), numbers.max_step, signs, numbers.eps
        path = BrownianPath(buffers["keys"].load(), *settings.noise, *grid)
    shared: Any = {name: buffers[name].load()[0] if name in buffers else None for name in _SHARED}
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
        condition_jumps=settings.condition_jumps,
        max_steps=numbers.max_steps,
        max_events=numbers.max_events,
        throw=numbers.throw != 0,
        mass=mass,
        path=path,
        linearise=linearise,
        repeat=builder.repeat,
        **shared,
    )


def _system(settings: KernelSettings, functions: Sequence[BoundFunction]) -> System:
    calls = [lambda *inputs, own=each: own(*inputs)[0] for each in functions]
    blank = [FlatCallback(n, None, None, None, x[2]) for n, x in enumerate(settings.callbacks)]
    system = System(calls[0], blank, settings.monitored, skips_idle_rows=True)
    if settings.modes:
        switches = Switches(calls[-2], calls[-1], settings.modes, settings.margin_dtype)
        system = dataclasses.replace(system, switches=switches)
    return with_functions(system, settings, settings.callbacks, calls)


def with_functions(
    system: System, settings: KernelSettings, roles: Roles, functions: Sequence[RowFunction]
) -> System:
    """Give `system` the field and the callbacks' functions, each of which returns [B, n]."""
    remaining = iter(functions[1:])

    def condition(function: RowFunction, width: int | None) -> RowFunction:
        return function if width else lambda *inputs: function(*inputs)[:, 0]

    callbacks = [
        each._replace(
            condition=condition(next(remaining), width) if tests else None,
            affect=next(remaining) if acts else None,
        )
        for each, (tests, acts, width) in zip(system.callbacks, roles, strict=True)
    ]

    def noisy_field(t: Tensor, u: Tensor, drive: Tensor | None = None) -> Tensor:
        assert settings.noise is not None
        return functions[0](
            t, u, u.new_zeros(len(u), settings.noise[0] + 2) if drive is None else drive
        )

    field = functions[0] if settings.noise is None else noisy_field
    return dataclasses.replace(system, field=field, callbacks=callbacks)

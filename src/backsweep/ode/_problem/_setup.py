"""From the arguments of `solve` to a `Problem`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from backsweep.ode._arguments import count, positive
from backsweep.ode._callbacks import CALLBACKS, Callback, ContinuousCallback, PeriodicCallback
from backsweep.ode._host_sync import largest
from backsweep.ode._problem import _stops
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._functions import Drivers, build_system
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._problem._noise import brownian_path
from backsweep.ode._problem._system import detached_call
from backsweep.ode._problem._time_span import Clock, TimeReader
from backsweep.ode._problem._tolerance import Tolerance
from backsweep.ode._solvers._brownian import MOST_CELLS
from backsweep.ode._solvers._interface import Solver
from backsweep.ode._solvers._mass_matrix import read_mass_matrix
from backsweep.ode._solvers._stochastic import on_path

# The default limits, on top of the steps and events that the arguments themselves call for.
STEPS, EVENTS = 20_000, 10_000
LEAST_STEPS = 10  # in a span with crossings to watch for, which a quiet solution could step over
_MOST = 2**31


def set_up(
    f: Callable[[Tensor, Any], Any],
    layout: StateLayout,
    span: Any,
    *,
    saveat: Any,
    solver: Solver,
    rtol: Any,
    atol: Any,
    save_side: str = "left",
    callbacks: Sequence[Callback] | Callback = (),
    mass_matrix: Any = None,
    drivers: Drivers = Drivers(),  # noqa: B008
    widths: Sequence[int | None] = (),
    stops: Any = None,
    knots: Sequence[Tensor] = (),
    time_dtype: torch.dtype | None = None,
    first_step: float | None = None,
    max_step: float | None = None,
    max_steps: int | None = None,
    max_events: int | None = None,
    throw: bool = True,
) -> Problem:
    if not callable(f):
        raise TypeError(f"f must be a function of (t, u), but is a {type(f).__name__}.")
    if isinstance(solver, type) and issubclass(solver, Solver):
        raise TypeError(
            f"solver must be an object such as bs.ode.{solver.__name__}(), not the class."
        )
    if not isinstance(solver, Solver):
        raise TypeError(
            "solver must be an object such as bs.ode.Tsit5() or bs.ode.RK4(dt=0.1), "
            f"not {solver!r}."
        )
    method = solver._method(layout.dtype, layout.device)
    method = method if drivers.noise is None else on_path(method)
    method.check_size(layout.batch, layout.width)
    mass = None
    if mass_matrix is not None:
        if method.is_explicit:
            raise ValueError(
                f"mass_matrix needs an implicit solver, and {type(solver).__name__} is explicit. "
                "Pass solver=bs.ode.Rodas5P(). Or, if the matrix is regular, solve for u' in f."
            )
        if len(set(layout.are_complex)) > 1:
            raise ValueError("With mass_matrix, u0 must be all real or all complex. Convert it.")
        state = layout.width, layout.are_complex[0], layout.dtype, layout.device
        mass = read_mass_matrix(mass_matrix, *state, layout.hint)
    reader = TimeReader(span, layout, time_dtype)
    clock = reader.clock
    given = build_system(f, list_callbacks(callbacks), layout, mass, drivers, widths)
    system = given.oriented(clock.direction, clock.dtype)
    wrapped = system.callbacks
    monitored = [each.given for each in wrapped if isinstance(each.given, ContinuousCallback)]
    terminal = [each.terminal for each in monitored] + [False] * (len(wrapped) - len(monitored) + 1)
    if clock.is_endless and not any(terminal):
        raise ValueError(
            "t1 may be infinite only with a ContinuousCallback that has terminal=True."
        )

    if max_events is not None:
        max_events = count(max_events, "max_events", 0, _MOST)
    elif clock.is_endless and any(isinstance(each.given, PeriodicCallback) for each in wrapped):
        max_events = EVENTS
    # An endless schedule needs just enough periods to meet that limit.
    schedules = _stops.read_schedules(reader, wrapped, endless_periods=max_events or 0)
    values = _stops.read_values(wrapped, schedules, layout)
    others = [] if stops is None else [reader.read_many(stops, "The times to step to")]
    for each in knots:
        own = each if layout.is_batched else each.flatten()
        others.append(reader.read_many(own, "The times of an Interpolation"))
    if others:
        rows = max(map(len, others))
        schedules[len(wrapped)] = torch.cat([each.expand(rows, -1) for each in others], 1)
    save_times = clock.end if saveat is None else reader.read_many(saveat, "saveat")
    clock = reader.clock
    merged = _stops.merge_stops(clock, schedules, len(wrapped), layout.batch)

    longest = math.inf if max_step is None else positive(max_step, "max_step")
    least_steps = LEAST_STEPS * bool(monitored) if max_step is None else None
    if not method.is_adaptive:
        longest, first_step, least_steps = min(longest, vars(solver)["dt"]), None, None
    follows = [callback.follows_steps for callback in wrapped]
    scheduled = merged.at.shape[1]
    if max_steps is None:
        steps = STEPS + 2 * scheduled + _steps_of(longest, clock, can_end_early=any(terminal))
        max_steps = min(steps * (1 + sum(follows)), _MOST)
    max_steps = count(max_steps, "max_steps", 1, _MOST)
    if max_events is None:
        max_events = max_steps if any(follows) else EVENTS + scheduled

    device, path = layout.device, None
    if drivers.noise is not None:
        path = brownian_path(drivers.noise.width(layout), longest, clock, schedules, merged)
        max_steps = min(max_steps, MOST_CELLS)
    directions = [
        each.direction or 2
        for each, width in zip(monitored, system.widths, strict=True)
        for _ in range(width)
    ]
    return Problem(
        given=given,
        system=system,
        frozen=system.through(detached_call),
        layout=layout,
        method=method,
        tolerance=_tolerance(rtol, atol, layout, path.columns if path else 0),
        clock=clock,
        stops=merged,
        saves=_stops.order_saves(clock, save_times, save_side, layout.batch),
        schedules=schedules,
        values=values,
        directions=torch.tensor(directions, device=device),
        terminal=torch.tensor(terminal, dtype=torch.bool, device=device),
        follows_steps=torch.tensor(follows, device=device) if monitored or any(follows) else None,
        first_step=None if first_step is None else positive(first_step, "first_step"),
        max_step=longest,
        least_steps=least_steps,
        max_steps=max_steps,
        max_events=max_events,
        throw=throw,
        mass=mass,
        path=path,
        knots=drivers.knots,
    )


def list_callbacks(callbacks: Any) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    for each in listed:
        if not isinstance(each, CALLBACKS):
            raise TypeError(
                "callbacks must be a list of PresetTimeCallback, PeriodicCallback, "
                f"DiscreteCallback or ContinuousCallback, but has a {type(each).__name__}."
            )
    return listed


def _steps_of(longest: float, clock: Clock, can_end_early: bool) -> int:
    """Return how many steps of the `longest` size the span holds."""
    if longest == math.inf:
        return 0
    steps = largest((clock.end - clock.start).detach()[:, 0])[0] / longest
    if steps > _stops.MOST_STOPS and not can_end_early:
        raise ValueError(
            f"The span holds {steps:.3g} steps of {longest:.3g}. Lengthen dt or max_step, or set "
            f"max_steps if more than {_stops.MOST_STOPS:,} are meant."
        )
    return math.ceil(steps) if steps <= _stops.MOST_STOPS else 0


def _tolerance(rtol: Any, atol: Any, layout: StateLayout, hidden: int) -> Tolerance:
    relative = layout.broadcast(rtol, "rtol").detach()
    absolute = layout.broadcast(atol, "atol").detach()
    is_sound = (relative >= 0) & (absolute >= 0) & (relative + absolute > 0) & relative.isfinite()
    if largest((~is_sound).any(1))[0]:
        raise ValueError(f"rtol={rtol} and atol={atol} must not be negative, nor both zero.")
    absolute, sizes = absolute.clamp(min=torch.finfo(layout.dtype).tiny), layout.sizes
    if hidden:
        relative, absolute = (pad(x, (0, hidden), value=1) for x in (relative, absolute))
        sizes = [*sizes, hidden]
    return Tolerance(relative, absolute, sizes)

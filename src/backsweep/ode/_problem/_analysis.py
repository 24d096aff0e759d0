"""Fit a `Problem` to what its functions turn out to do."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.kernels import send
from backsweep.ode._arguments import as_tensor
from backsweep.ode._host_sync import largest
from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._functions import condition_widths
from backsweep.ode._problem._inspection._condition_times import (
    SAWTOOTHS,
    condition_jumps,
    instants_tested,
    shortest_period,
)
from backsweep.ode._problem._inspection._coupling import mixes_rows
from backsweep.ode._problem._inspection._dataflow import STATE, TIME, dataflow
from backsweep.ode._problem._inspection._first_calls import FirstCalls
from backsweep.ode._problem._inspection._python_numbers import may_read_state
from backsweep.ode._problem._inspection._switched_field import SwitchedField
from backsweep.ode._problem._inspection._switches import find_switches
from backsweep.ode._problem._inspection._trace import CallTrace, trace
from backsweep.ode._problem._setup import LEAST_STEPS
from backsweep.ode._problem._system import FlatCallback, Jumps, Switches, System
from backsweep.ode._problem._trained_switches import refuse_passed_switch, refuse_trained_switch

# What Python does with a number is out of sight, so only many steps can find a pulse there.
BLIND_STEPS = 100


class RowsMix(Exception):
    """Its argument names the function whose rows are not independent."""


class FieldAnalysis(NamedTuple):
    """What one call has shown of `f`."""

    trace: CallTrace
    switched: SwitchedField | None
    has_kinks: bool
    margin_dtype: torch.dtype
    hides_state: bool = False
    has_sawtooth: bool = False  # in a callback
    condition_jumps: Jumps = Jumps.NONE
    readers: Sequence[tuple[str, RowFunction, list[Tensor]]] = ()  # that may take `u` into Python


def first_calls(problem: Problem, u: Tensor) -> list[tuple[str, RowFunction, list[Tensor]]]:
    """Return the name of each of the user's functions, itself, and arguments to try it with."""
    t = problem.clock.as_given(problem.clock.start.detach()[:, 0].expand(len(u)))
    calls = [("f", problem.given.field, [t, u])]
    calls += [(x.name, x.function, x.inputs) for x in problem.callback_calls(problem.given, t, u)]
    return [(name, each, [x.detach().clone() for x in inputs]) for name, each, inputs in calls]


def prepare(set_up: Callable[..., Problem], u: Tensor, coarsest: float = 1e-5) -> Problem:
    """Return `set_up()`, or set up again for what a first look at the functions shows: vectors of
    conditions, a `t` that needs float64, or a condition that needs stops."""
    problem = set_up()
    if problem.given.crossings:
        t = problem.clock.as_given(problem.clock.start.detach()[:, 0].expand(len(u)))
        if any(widths := condition_widths(problem.given, problem.layout, t, u)):
            problem = (set_up := functools.partial(set_up, widths=widths))()
    if problem.clock.coarseness > coarsest:
        problem = _with_wider_time(problem, set_up(time_dtype=torch.float64), u)
    stops = _tested_times(problem, u)
    return problem if stops is None else set_up(time_dtype=problem.clock.dtype, stops=stops)


def _with_wider_time(problem: Problem, wide: Problem, u: Tensor) -> Problem:
    """Return `wide` if the functions take its times."""
    clock = problem.clock
    try:
        for _, function, arguments in first_calls(wide, u):
            function(*arguments)
            if clock.coarseness >= 1e-3 and _narrows_time(function, arguments):
                raise TypeError("it casts t to float32")
    except Exception as error:
        for _, function, arguments in first_calls(problem, u):
            function(*arguments)  # A fault that has nothing to do with time is raised as itself.
        if clock.coarseness < 1e-3:
            return problem
        raise ValueError(
            f"float32 holds t only to {clock.coarseness:.2g} of the span, and f or a callback "
            f"fails on a float64 t ({error}). Count time from t0, so that the span starts at 0, "
            "or make u0 float64."
        ) from None
    return wide


def _narrows_time(function: RowFunction, arguments: Sequence[Tensor]) -> bool:
    """Whether the function casts a time to float32 before it has taken off the time's origin."""
    traced, tensors = trace(function, *arguments)
    casts = (
        tensors[call.results[0]]
        for call, operands in zip(traced.calls, dataflow(traced).operands, strict=True)
        if call.operands[:1] and call.results and operands.smooth == TIME
        if tensors[call.operands[0]].dtype == torch.float64
    )
    far = arguments[0].abs().amax() / 2
    return any(
        each.dtype == torch.float32
        and each.numel()
        and largest(each.detach().abs().flatten() >= far)[0]
        for each in casts
    )


def _tested_times(problem: Problem, u: Tensor) -> Tensor | None:
    """Return where steps must end for the conditions that are tested after each, if anywhere."""
    if not (
        callbacks := [callback for callback in problem.given.callbacks if callback.follows_steps]
    ):
        return None
    times, (_, _, (t, u)) = [], first_calls(problem, u)[0]

    def flat(values: list[object]) -> list[Tensor]:
        return [
            as_tensor(x, "A time").detach().flatten().to(u.device, torch.float64) for x in values
        ]

    for callback in callbacks:
        assert callback.condition is not None
        points, gaps, edges = map(flat, instants_tested(callback.condition, t, u, callback.name))
        times += points + gaps
        if any(largest((each[:, None] == t).any(0))[0] for each in (x.to(t) for x in points)):
            raise ValueError(
                f"The condition of {callback.name} picks out t0, but is tested only after steps. "
                "Give it the instants to test as times=."
            )
        if len(edges) > 1 and problem.is_adaptive:  # A window may be narrower than any step.
            ends = torch.cat(edges).unique()
            times.append((ends[:-1] + ends[1:]) / 2)
    return torch.cat(times).unique() if times else None


def inspect_field(
    problem: Problem, u: Tensor, order: int, first: FirstCalls | None = None
) -> FieldAnalysis:
    """Raises `RowsMix` and `NewKnots`, for the callbacks too.

    Args:
        order: as for `find_switches`, should anything turn out to need a gradient.
        first: keeps the calls, to test the functions against.
    """
    traces, calls = [], first_calls(problem, u)
    is_wanted = _torch.in_func_transform() or _torch.in_dual_level()
    for name, function, arguments in calls:
        try:
            traced, tensors = (
                first.trace(name, function, arguments) if first else trace(function, *arguments)
            )
        except (RuntimeError, IndexError) as error:
            if hint := problem.layout.hint:
                error.add_note(f"{name} got a batch of {len(u)}, with a time for each.{hint}")
            elif problem.layout.is_batched and "must match the size" in str(error):
                error.add_note(
                    f"{name} got a batch of {len(u)}, with a time for each. Beside a state [B, D], "
                    "write t[:, None], and x(t)[:, None] for an Interpolation of single numbers."
                )
            raise
        traces.append(traced)
        is_wanted |= problem.requires_grad(u, tensors)
        if traced.fills_with_graph:
            raise ValueError(
                f"{name} writes into a tensor that outlives the call, and gradients cannot pass "
                "through one that is filled again and again. Return a new tensor, such as "
                "torch.stack([...], dim=-1)."
            )
        if mixes_rows(traced, function, arguments):
            raise RowsMix(name)
    if first:
        first.check_repeatable()
    if problem.knots is not None:
        problem.knots.settle()
    for (name, _, _), traced in zip(calls, traces, strict=True):
        if is_wanted and dataflow(traced).result.is_cut:
            raise ValueError(
                f"{name} builds a tensor by torch.tensor([...]), which reads the tensors in the "
                "list as numbers and so loses their gradients. Use torch.stack, or solve under "
                "torch.no_grad()."
            )
    has_sawtooth = any(call.name in SAWTOOTHS for each in traces[1:] for call in each.calls)
    order = order if problem.is_adaptive else 1  # Every sensitivity follows fixed steps.
    field = find_field(problem, traces[0], calls[0][2], order * is_wanted)
    hides_state = bool(dataflow(traces[0]).escapes & STATE) and not is_wanted
    conditions = [each.condition for each in problem.given.callbacks[: problem.given.crossings]]
    of_conditions = (x for x, call in zip(traces, calls, strict=True) if call[1] in conditions)
    jumps = condition_jumps(of_conditions)
    readers = [call for call, traced in zip(calls, traces, strict=True) if may_read_state(traced)]
    return field._replace(
        has_sawtooth=has_sawtooth, hides_state=hides_state, condition_jumps=jumps, readers=readers
    )


def within_periods(problem: Problem, u: Tensor) -> Problem:
    """Keep the steps to a quarter of the period of any sawtooth in a continuous condition."""
    if problem.least_steps is None or not problem.given.crossings:
        return problem
    t, u = first_calls(problem, u)[0][2]
    continuous = problem.given.callbacks[: problem.given.crossings]
    period = min(shortest_period(each.condition, t, u) for each in continuous if each.condition)
    return dataclasses.replace(problem, max_step=min(problem.max_step, period / 4))


def find_field(
    problem: Problem, traced: CallTrace, arguments: Sequence[Tensor], order: int
) -> FieldAnalysis:
    (t, u), flow, dtype = arguments, dataflow(traced), problem.clock.dtype
    has_kinks = bool(flow.escapes) or not flow.is_plain
    if not problem.is_adaptive:  # Fixed steps are what the user asked for, whatever the field.
        if order and problem.path is not None:
            refuse_trained_switch(problem, traced, t, u)
        elif order and problem.knots is not None:  # `odeint` has no stops, and is as torchdiffeq's.
            refuse_passed_switch(problem, traced, t, u)
        return FieldAnalysis(traced, None, has_kinks, dtype)
    found = find_switches(traced, order, problem.has_constraints)
    if found.mixes_rows:
        raise RowsMix("f")
    switched = SwitchedField(problem.given.field, traced, order, problem.has_constraints)
    if switched.width and dtype != torch.float64:
        # In float32 a margin is a staircase in time, on which a short pulse loses its length.
        with contextlib.suppress(Exception):
            problem.given.field(t.double(), u.clone())
            dtype = torch.float64
    has_kinks |= found.has_kinks
    return FieldAnalysis(traced, switched if switched.width else None, has_kinks, dtype)


def with_switches(problem: Problem, field: FieldAnalysis) -> Problem:
    """Add the callback that monitors the field's switches, after the continuous callbacks."""
    flow = dataflow(field.trace)
    hides_time = flow.escapes_time and problem.is_adaptive
    problem = dataclasses.replace(
        problem, uses_time=flow.uses_time, hides_time=hides_time, hides_state=field.hides_state
    )
    if hides_time and problem.least_steps is not None:
        problem = dataclasses.replace(problem, least_steps=BLIND_STEPS)
    if (switched := field.switched) is None:
        return problem
    given, priority, width = problem.given, problem.given.monitored, switched.width
    callbacks = list(given.callbacks)
    callbacks.insert(priority, FlatCallback(-1, None, None, None))
    switches = Switches(switched.margins, switched.refresh, width, field.margin_dtype)
    given = System(switched.field, callbacks, priority + 1, given.skips_idle_rows, switches)

    def flags(values: Sequence[bool]) -> Tensor:
        return send(torch.tensor(values, device="cpu"), problem.terminal.device)

    def with_callback(flags: Tensor) -> Tensor:
        return torch.cat([flags[:priority], flags.new_zeros(1), flags[priority:]])

    if (follows := problem.follows_steps) is None:
        follows = torch.zeros_like(problem.terminal[1:])
    return dataclasses.replace(
        problem.with_functions(given),
        stops=problem.stops._replace(priority=problem.stops.priority + 1),
        schedules={each + 1: times for each, times in problem.schedules.items()},
        values={each + 1: values for each, values in problem.values.items()},
        directions=torch.nn.functional.pad(problem.directions.long(), (0, width), value=-1),
        timed=flags(switched.timed_columns()),
        trained=flags(switched.trained_columns()) & (not problem.clock.start.requires_grad),
        terminal=with_callback(problem.terminal),
        follows_steps=with_callback(follows),
        least_steps=None if problem.least_steps is None else max(problem.least_steps, LEAST_STEPS),
    )

"""Which solver serves a call: the direct one, or that of `solve`, which repeats calls."""

import contextlib
import dataclasses
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._warnings import warn_slow_path
from backsweep.compiler import Snapshot, Unsupported
from backsweep.ode._autodiff._directions import FieldPoint, measure_scales
from backsweep.ode._autodiff._linearisation import NoForwardMode, transform_order
from backsweep.ode._eager_solve import integrate
from backsweep.ode._host_sync import largest
from backsweep.ode._odeint._direct_solve import DirectSolve, Integrated
from backsweep.ode._odeint._hooks import ForwardHooks
from backsweep.ode._problem._analysis import BLIND_STEPS, first_calls
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._inspection._dataflow import STATE, dataflow
from backsweep.ode._problem._inspection._switches import find_switches
from backsweep.ode._problem._inspection._trace import CallTrace, trace
from backsweep.ode._problem._time_derivatives import (
    ADAPTIVE,
    HIDDEN_TIME,
    TimeLimit,
    dense_limit,
    has_moving_times,
    with_fixed_step_limits,
)
from backsweep.ode._sensitivities import (
    Backprop,
    DiscreteAdjoint,
    InterpolatingAdjoint,
    Sensitivity,
)
from backsweep.ode._solution import SolveError
from backsweep.ode._stepping._scheduled._loop import run_schedule
from backsweep.ode._stepping._scheduled._schedule import schedule_for
from backsweep.ode._stepping._scheduled._window import next_number

_LARGE = 4  # a state that may make one parameter's sensitivity hide another's
_IMPURE = "it draws random numbers, updates buffers or keeps tensors. Make it free of those"
_CALLED_ONCE = TimeLimit.because(
    1,
    "they take more calls of func, which draws random numbers, updates buffers or changes Python "
    "state, such as a count of its calls",
    "Make it free of those",
)


class Request(NamedTuple):
    """What the choice depends on, besides the problem.

    Attributes:
        lists_jumps: whether `jump_t` was given.
        saves_are_stops: whether fixed steps go from each of the times `t` to the next.
        for_adjoint: names the arguments that only an adjoint's backward pass can honour.
    """

    lists_jumps: bool
    saves_are_stops: bool
    for_adjoint: Sequence[str]


def _repeating(problem: Problem, u0: Tensor, sensitivity: Sensitivity) -> Integrated:
    solution, layout = integrate(problem, u0, sensitivity), problem.layout
    saves = [torch.view_as_real(x) if x.is_complex() else x for x in solution.ys]
    ys = torch.cat([each.reshape(len(each), 1, -1) for each in saves], 2)
    return Integrated(ys, solution.t_final, layout.flatten(solution.u_final, "y0"))


def _replayed(problem: Problem, u0: Tensor) -> Integrated:
    """Decide the steps without a graph, and repeat them with one."""
    if isinstance(hooks := problem.options.hooks, ForwardHooks):
        if _torch.in_func_transform() or _torch.in_dual_level():
            raise ValueError(
                "func's callbacks are not supported in forward mode or under torch.func with an "
                "implicit method, a func that jumps, or mapped times or events. Remove them there."
            )
        hooks.refuse_derivatives(u0 + problem.system.field(problem.clock.start[:, 0], u0))
    return _repeating(problem, u0, Backprop())


def by_adjoint(problem: Problem, u0: Tensor, request: Request) -> Integrated:
    probed = problem
    if problem.options.perturb is not None:
        if schedule_for(problem) is None:
            cause = "options['perturb'] is given with event_fn, or with steps too short for t"
            return _keeping_graph(problem, u0, request, cause)
        probed = _never_at_start(problem, problem.options.perturb)
    _, field, arguments = first_calls(probed, u0)[0]
    # A field may set itself up in its first call, as by drawing the noise that it then keeps.
    if all(trace(field, *arguments)[0].has_effects for _ in range(2)):
        cause = "func draws random numbers or updates its buffers, so it cannot be repeated"
        return _keeping_graph(problem, u0, request, cause)
    sensitivity: Sensitivity = InterpolatingAdjoint(checkpointing=True)
    if not (problem.is_adaptive or problem.system.monitored):
        sensitivity = DiscreteAdjoint(checkpoints=32)  # Up to 1,024 steps are solved again once.
    try:
        return _repeating(probed, u0, sensitivity)
    except SolveError:
        if problem.is_adaptive or request.for_adjoint:
            raise
    return by_backprop(problem, u0, request)  # Fixed steps carry NaN along, as a batch may.


def _keeping_graph(problem: Problem, u0: Tensor, request: Request, cause: str) -> Integrated:
    if torch.is_grad_enabled():
        if request.for_adjoint:
            raise ValueError(
                f"{cause}. So odeint_adjoint keeps the whole graph, and solves no adjoint "
                f"equation. Leave out {' and '.join(request.for_adjoint)}."
            )
        message = f"{cause}. So odeint_adjoint keeps the whole graph, as odeint does."
        warn_slow_path(message)
    return by_backprop(problem, u0, request)


def _never_at_start(problem: Problem, dtype: torch.dtype) -> Problem:
    """Perturb the calls that inspect the field at `t0`, as its steps are."""
    clock, given, start = problem.clock, problem.given, problem.clock.start.detach()[:, 0]
    t0, inside = clock.as_given(start), clock.as_given(next_number(start, dtype, 1))

    def field(t: Tensor, u: Tensor) -> Tensor:
        return given.field(torch.where(t == t0, inside, t), u)

    return problem.with_functions(dataclasses.replace(given, field=field))


def by_backprop(problem: Problem, u0: Tensor, request: Request) -> Integrated:
    times = problem.saves.at, problem.stops.at
    is_mapped = "Vmap" in _torch.func_transforms() and (
        problem.system.monitored or any(_torch.untransformed(each).ndim > 2 for each in times)
    )
    if is_mapped and problem.options.perturb is not None:
        raise ValueError(
            "options['perturb'] is not supported under vmap with event_fn or mapped times. Loop "
            "over the samples instead."
        )
    if is_mapped or not problem.method.is_explicit:
        return _replayed(problem, u0)

    if not problem.is_adaptive:
        saves_are_stops = request.saves_are_stops or problem.saves.at.shape[1] <= 2
        problem = with_fixed_step_limits(problem, saves_are_stops)
    if problem.options.keep_dense is None and (schedule := schedule_for(problem)):
        outputs = run_schedule(problem, schedule, u0)
        ys = torch.cat([u0.unsqueeze(0), outputs.ys.transpose(0, 1)[1:]])  # y0, whatever its slope
        return Integrated(ys, problem.clock.orient(outputs.t.unsqueeze(1))[:, 0], outputs.u)
    if not problem.is_adaptive:
        limit = dense_limit(problem) if problem.system.monitored else None
        return DirectSolve(problem, u0, False).finish(False, False, problem.max_step, limit)
    # Forward mode has one level, which the user may have taken.
    if _torch.in_func_transform() or not _torch.in_dual_level():
        with contextlib.suppress(NoForwardMode):
            return _adaptive(problem, u0, request.lists_jumps, is_transposed=False)
    return _adaptive(problem, u0, request.lists_jumps, is_transposed=True)


def _adaptive(problem: Problem, u0: Tensor, lists_jumps: bool, is_transposed: bool) -> Integrated:
    direct, longest = DirectSolve(problem, u0, is_transposed), problem.max_step
    is_timed = direct.has_tangent and bool(problem.system.monitored or has_moving_times(problem))
    is_large = torch.is_grad_enabled() and largest(u0.detach().abs().amax(1))[0] > _LARGE
    before = _python_state(problem) if is_timed or is_large else None
    traced, made = _start(direct)
    if direct.has_tangent and not (is_transposed or dataflow(traced).is_plain):
        raise NoForwardMode
    flow, found = dataflow(traced), find_switches(traced, 2 * (transform_order() > 1))
    held = [n for n, call in enumerate(traced.calls) if found.by_site.get(call.site)]
    # A graph for `t` itself would make every switch in time look trained.
    is_trained = (
        any(traced.calls[n].is_trained for n in held) and not problem.clock.start.requires_grad
    )
    moves = is_trained or any(flow.operands[n].smooth & STATE for n in held)
    has_switches = bool(held or found.obstacle) and (moves or not lists_jumps)
    hides_times = flow.escapes_time and direct.has_tangent and problem.clock.start.requires_grad
    can_scale = is_large and bool(made) and flow.uses_time
    may_repeat = (is_timed or can_scale) and not traced.has_effects
    is_repeatable = may_repeat and before is not None and not before.changes()
    needs_scales = can_scale and is_repeatable
    hides_state = bool(flow.escapes & STATE) and direct.has_tangent and not traced.has_effects
    if has_switches or hides_times or hides_state or needs_scales:
        del direct  # With its graph gone, only what func keeps is still alive.
        is_pure = not traced.has_effects and all(each() is None for each in made)
        if is_pure and (has_switches or hides_times or hides_state):
            return _replayed(problem, u0)
        if has_switches and made and moves and any(n in flow.jumps for n in held):
            raise ValueError(
                "func jumps at a time that moves with y or a parameter. To find that time it must "
                f"be called again, but {_IMPURE}, or smooth the jump, or take fixed steps."
            )
        if hides_times:
            raise ValueError(
                "t needs a gradient, and func takes it into Python by .item(), float() or math. "
                f"So func must be called again, but {_IMPURE}, or use torch's functions on t."
            )
        scales = measure_scales(_points_at_start(problem, u0)) if is_pure else {}
        _start(direct := DirectSolve(problem, u0, is_transposed, scales))
        if has_switches and not problem.clock.is_endless:
            [span] = largest((problem.clock.end - problem.clock.start).detach()[:, 0])
            longest = min(longest, span / BLIND_STEPS or longest)
    is_rough = found.has_kinks or flow.escapes or not flow.is_plain or any(found.by_site.values())
    limit = HIDDEN_TIME if flow.escapes_time else ADAPTIVE if is_repeatable else _CALLED_ONCE
    return direct.finish(bool(is_rough), flow.uses_time, longest, limit if is_timed else None)


def _python_state(problem: Problem) -> Snapshot | None:
    """Scales and higher derivatives in time take more calls, which must change nothing."""
    with contextlib.suppress(Unsupported):
        return Snapshot([problem.given.field])
    return None


def _points_at_start(problem: Problem, u0: Tensor) -> list[FieldPoint]:
    """Return the first state at a few times, which spares a solve."""
    t0, t1 = (each.detach()[:, 0] for each in (problem.clock.start, problem.clock.end))
    length = 1 if problem.clock.is_endless else t1 - t0
    return [FieldPoint(problem.system.field, t0 + x * length, u0.detach()) for x in (0, 0.38)]


def _start(direct: DirectSolve) -> tuple[CallTrace, Sequence[weakref.ref[Tensor]]]:
    """Trace the first call. Return too the tensors that it made with a graph."""
    seen: list[tuple[CallTrace, list[Tensor]]] = []

    def traced_field(t: Tensor, u: Tensor) -> Tensor:
        seen.append(trace(direct.problem.given.field, t, u))
        return seen[-1][1][seen[-1][0].result]

    direct.start(direct.problem.oriented(traced_field))
    traced, tensors = seen.pop()
    made = [
        weakref.ref(tensor)
        for tensor, entry in zip(tensors, traced.tensors, strict=True)
        if tensor.requires_grad and not entry.is_given
    ]
    return traced, made

"""The eager path: run the integration loop, and attach the derivative that was asked for."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._tape_context import is_recording
from backsweep._torch import own_saved_tensors
from backsweep.ode._adjoints._backprop import backprop, depending_on
from backsweep.ode._adjoints._backsolve import backsolved
from backsweep.ode._adjoints._backward_pass import BackwardPass, ForwardRecord, History
from backsweep.ode._adjoints._checkpoints import Checkpoints
from backsweep.ode._adjoints._continuous import continuous_adjoint
from backsweep.ode._adjoints._discrete import discrete_adjoint
from backsweep.ode._adjoints._interpolating import interpolated
from backsweep.ode._adjoints._node import FIRST_ORDER, Adjoint, attach, probes
from backsweep.ode._adjoints._scheduled import ScheduledCheckpoints, fixed_step_adjoint
from backsweep.ode._adjoints._second_order import solved_again_for_graphs
from backsweep.ode._adjoints._thread_state import in_present_state, same_autocast
from backsweep.ode._autodiff._captures import HIDDEN, Captures
from backsweep.ode._autodiff._direction_scales import (
    POINTS,
    FieldPoint,
    Scales,
    may_hide,
    measure_scales,
)
from backsweep.ode._autodiff._linearisation import Linearisation, NoForwardMode, transform_order
from backsweep.ode._host import largest
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._inspection import TooFewModes, dataflow, find_switches
from backsweep.ode._problem._preparation import (
    FieldAnalysis,
    inspect_field,
    with_switches,
    within_periods,
)
from backsweep.ode._problem._system import detached_call
from backsweep.ode._problem._tangent_control import TangentControl
from backsweep.ode._sensitivities import (
    SENSITIVITIES,
    Backprop,
    BacksolveAdjoint,
    DiscreteAdjoint,
    InterpolatingAdjoint,
    Sensitivity,
)
from backsweep.ode._solution import Solution, Stats
from backsweep.ode._stepping._loop import begin, integration_loop
from backsweep.ode._stepping._outputs import FinalStatus, Outputs, SolutionRecorder
from backsweep.ode._stepping._result import check_status, to_solution, without_switches
from backsweep.ode._stepping._scheduled._loop import run_while_finite, summarise
from backsweep.ode._stepping._scheduled._schedule import StepSchedule, schedule_for
from backsweep.ode._stepping._state import SolverState, StepRecord

_CHECKPOINTS = 16


class _LateCapture(Exception):
    """A late branch captures a tensor that needs a gradient, so the steps must resolve that."""


def integrate(problem: Problem, u0: Tensor, sensitivity: Sensitivity) -> Solution:
    """Raises `RowsMix` before it has done anything that shows."""
    if not isinstance(sensitivity, SENSITIVITIES):
        raise TypeError(
            "sensitivity must be an object such as bs.ode.DiscreteAdjoint() or "
            f"bs.ode.InterpolatingAdjoint(), not {sensitivity!r}."
        )
    found = _inspect_and_integrate(problem, u0, sensitivity, max(1, transform_order()))
    outputs, is_transformed = found.outputs, _is_transformed()
    if (
        found.has_kinks
        and isinstance(sensitivity, Backprop)
        and outputs.u.requires_grad
        and not (is_transformed or is_recording.get())
    ):

        def solve(problem: Problem, u0: Tensor) -> Outputs:
            return _inspect_and_integrate(problem, u0, sensitivity, 2).outputs

        again = in_present_state(u0.device, solve)
        outputs = solved_again_for_graphs(outputs, problem, u0, found.captured, again)
    return to_solution(problem, found.end, outputs, found.stats)


class _Integrated(NamedTuple):
    end: FinalStatus
    outputs: Outputs
    stats: Stats
    captured: Sequence[Tensor]
    has_kinks: bool  # whose times have no derivatives yet


def _is_transformed() -> bool:
    return _torch.in_func_transform() or _torch.in_dual_level()


def _inspect_and_integrate(
    problem: Problem, u0: Tensor, sensitivity: Sensitivity, order: int
) -> _Integrated:
    follows_steps = isinstance(sensitivity, DiscreteAdjoint | Backprop)
    with same_autocast(u0.device)():
        with own_saved_tensors():
            field = inspect_field(problem, u0, order * follows_steps)
            problem = within_periods(problem, u0) if field.has_sawtooth else problem
        plan = _TangentPlan(order, is_transposed=not dataflow(field.trace).is_plain)
        while True:
            try:
                return _integrate(with_switches(problem, field), field, u0, sensitivity, plan)
            except TooFewModes:
                pass
            except NoForwardMode:
                plan = plan._replace(is_transposed=True)
            except _LateCapture:
                plan = plan._replace(is_certain=True)


class _TangentPlan(NamedTuple):
    """How to carry a tangent."""

    order: int
    is_transposed: bool
    is_certain: bool = False  # that a derivative is wanted


def _integrate(
    problem: Problem, field: FieldAnalysis, u0: Tensor, sensitivity: Sensitivity, plan: _TangentPlan
) -> _Integrated:
    is_transformed = _is_transformed()
    adjoint, checkpoints = _choose(sensitivity, problem, is_transformed)
    is_continuous = adjoint not in (None, discrete_adjoint)
    captures = Captures()
    observe = _observer(captures)
    observed = dataclasses.replace(problem, frozen=problem.system.through(observe))

    # A continuous adjoint has error control of its own.
    may_need_tangent = problem.is_adaptive and not is_continuous
    with own_saved_tensors():
        start = begin(observed, u0.detach().clone())
        # A callback that never fires still has its result checked, and gradients of zero.
        for function, arguments in probes(problem.holding(start.modes), start.t, start.u)[1:]:
            observe(function, *arguments)

    # A replay is what refuses a random field, and Backprop needs none over a schedule.
    if (adjoint is not None or not field.trace.has_effects) and (schedule := schedule_for(problem)):
        kept = (
            None if adjoint is None else ScheduledCheckpoints(0, schedule.length, checkpoints.limit)
        )
        if found := _integrate_scheduled(problem, schedule, u0, start, captures, kept):
            return found

    with own_saved_tensors():
        if may_need_tangent and (plan.is_certain or _has_gradients(problem, u0, captures)):
            if isinstance(sensitivity, Backprop) and _is_degenerate(start, captures.tensors):
                plan = plan._replace(order=2)
            order = 1 if plan.is_transposed else plan.order
            is_unknown = is_transformed and problem.uses_time  # Transforms hide what is captured.
            scales: Scales = {}
            if is_unknown or may_hide(problem.uses_time, captures.tensors):
                scales = measure_scales(_points_along(problem, integration_loop(observed, start)))
            linearisation = Linearisation(order, plan.is_transposed, captures, scales)
            tangent = TangentControl.of(
                problem.oriented(functools.partial(linearisation, problem.given.field)),
                order,
                problem.tolerance,
                float(is_transformed or u0.requires_grad or problem.clock.start.requires_grad),
                field.has_kinks,
                plan.is_transposed,
            )
            problem, observed = (
                dataclasses.replace(x, tangent=tangent) for x in (problem, observed)
            )
            start = start._replace(tangent=tangent.initial)
        recorder, keeps_steps = (
            SolutionRecorder(problem, start, is_continuous),
            torch.is_grad_enabled() or is_transformed,
        )
        for step in integration_loop(observed, start):
            # The replay makes the saves again, with their graph.
            recorder.add(step._replace(saves=0) if adjoint is None and problem.tangent else step)
            if keeps_steps:
                checkpoints.add(step)

    captured, is_differentiated = captures.tensors, _has_gradients(problem, u0, captures)
    if is_differentiated and may_need_tangent and problem.tangent is None:
        raise _LateCapture
    [events] = largest(recorder.end.events)
    outputs, notes = recorder.read(events)
    end = check_status(problem, FinalStatus.of(recorder.end, notes), outputs, is_differentiated)

    if is_differentiated and adjoint is None:
        outputs = backprop(problem, next(checkpoints.segments(problem)), u0, captured, events)
    elif is_differentiated and adjoint is not None:
        backward = functools.partial(adjoint, History(recorder.end, notes, checkpoints))
        outputs = _attach(backward, ForwardRecord(problem, start, outputs, captured), u0, captures)
    stats = Stats(recorder.accepted, recorder.rejected, False)
    has_kinks = problem.is_adaptive and find_switches(field.trace, 0).has_kinks
    return _Integrated(*without_switches(problem, end, outputs), stats, captured, has_kinks)


def _integrate_scheduled(
    problem: Problem,
    schedule: StepSchedule,
    u0: Tensor,
    start: SolverState,
    captures: Captures,
    kept: ScheduledCheckpoints | None,
) -> _Integrated | None:
    """Return None where the general loop is needed: to tell a failure, or for a save's curvature.

    Args:
        kept: takes the states for the adjoint. Without it, autograd follows the steps.
    """
    if kept is None and schedule.is_timed and schedule.has_instant_saves:
        return None
    if kept is None:
        outputs = run_while_finite(problem, schedule, u0)
    else:
        visit = kept.visit if torch.is_grad_enabled() else None
        with own_saved_tensors():
            observed = problem.without_graph(_observer(captures))
            outputs = run_while_finite(observed, schedule, start.u, False, visit)
    if outputs is None:
        return None
    (end, stats), captured = summarise(problem, schedule, outputs), captures.tensors
    if _has_gradients(problem, u0, captures):
        if kept is None:
            inputs = [u0, problem.clock.start, *problem.tables.values(), *captured]
            outputs = depending_on(inputs, outputs)
        else:
            adjoint = functools.partial(fixed_step_adjoint, schedule, kept)
            outputs = _attach(
                adjoint, ForwardRecord(problem, start, outputs, captured), u0, captures
            )
    return _Integrated(end, outputs, stats, captured, False)


def _observer(captures: Captures) -> Callable[..., Tensor]:
    has_graph = torch.is_grad_enabled() and not _torch.in_func_transform()
    return captures.observe if has_graph else detached_call


def _has_gradients(problem: Problem, u0: Tensor, captures: Captures) -> bool:
    is_wanted = problem.requires_grad(u0, captures.tensors)
    return is_wanted or _is_transformed() or not captures.is_complete


def _points_along(problem: Problem, steps: Iterable[StepRecord]) -> list[FieldPoint]:
    """Return a few points of a solve, evenly spaced in its steps."""
    points, stride = list[FieldPoint](), 1
    for number, step in enumerate(steps):
        if number % stride == 0:
            start = step.start
            points.append(
                FieldPoint(problem.holding(start.modes).system.field, start.t_slope, start.u)
            )
        if len(points) == 2 * POINTS:
            points, stride = points[::2], 2 * stride
    return points


def _attach(adjoint: Adjoint, record: ForwardRecord, u0: Tensor, captures: Captures) -> Outputs:
    if not captures.is_complete:
        raise RuntimeError(HIDDEN)
    with own_saved_tensors():
        return attach(adjoint, record, u0)


def _is_degenerate(start: SolverState, captured: Sequence[Tensor]) -> bool:
    """Whether second derivatives may move faster than first ones: only if some of those vanish."""
    assert start.slope is not None
    if _torch.in_func_transform():
        return False
    zeros = ((each == 0).any().to(start.u.device).expand(len(start.u)) for each in captured)
    return any(largest(~start.slope.any(1), *zeros))


def _choose(
    sensitivity: Sensitivity, problem: Problem, is_transformed: bool
) -> tuple[Callable[[History, BackwardPass], list[Tensor]] | None, Checkpoints]:
    """Return the backward pass, or None for autograd's own, and the checkpoints that it needs."""
    # The default has the very derivative of Backprop, and no promise about memory to keep.
    needs_graph = is_transformed or is_recording.get()
    if isinstance(sensitivity, Backprop) or (needs_graph and sensitivity == DiscreteAdjoint()):
        return None, Checkpoints(None, keeps_dense=False)
    if is_transformed:
        raise RuntimeError(FIRST_ORDER.format("forward mode and torch.func transforms"))
    if isinstance(sensitivity, DiscreteAdjoint):
        return discrete_adjoint, Checkpoints(sensitivity.checkpoints, keeps_dense=False)
    limit = None if sensitivity == InterpolatingAdjoint(checkpointing=False) else _CHECKPOINTS
    if not problem.is_adaptive:  # Without error control, only this one agrees with the result.
        return discrete_adjoint, Checkpoints(limit, keeps_dense=False)
    if isinstance(sensitivity, BacksolveAdjoint):  # Its checkpoints only show if f has changed.
        return functools.partial(continuous_adjoint, backsolved), Checkpoints(
            limit, False, stride=1
        )
    return functools.partial(continuous_adjoint, interpolated), Checkpoints(limit, keeps_dense=True)

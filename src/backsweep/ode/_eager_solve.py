"""The eager path: run the integration loop, and attach the derivative that was asked for."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._tape_context import is_recording
from backsweep._torch import own_saved_tensors
from backsweep.ode._adjoints._backprop import backprop, depending_on
from backsweep.ode._adjoints._backward_pass import ForwardRecord, History
from backsweep.ode._adjoints._discrete import discrete_adjoint
from backsweep.ode._adjoints._node import Adjoint, attach, probes
from backsweep.ode._adjoints._replay import IdlePoint
from backsweep.ode._adjoints._scheduled import ScheduledCheckpoints, fixed_step_adjoint
from backsweep.ode._adjoints._second_order import (
    gradients_with_graph,
    inputs_of,
    solved_again_for_graphs,
)
from backsweep.ode._adjoints._selection import choose_adjoint
from backsweep.ode._adjoints._thread_state import in_present_state, same_autocast
from backsweep.ode._autodiff._captures import HIDDEN, Captures
from backsweep.ode._autodiff._directions import POINTS, FieldPoint, may_hide, measure_scales
from backsweep.ode._autodiff._implicit_function import HIGHEST_ORDER
from backsweep.ode._autodiff._linearisation import Linearisation, NoForwardMode, transform_order
from backsweep.ode._host_sync import largest
from backsweep.ode._problem._analysis import inspect_field, with_switches, within_periods
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._inspection._dataflow import STATE, dataflow
from backsweep.ode._problem._inspection._first_calls import FirstCalls
from backsweep.ode._problem._inspection._switched_field import TooFewModes
from backsweep.ode._problem._inspection._switches import find_switches
from backsweep.ode._problem._system import detached_call
from backsweep.ode._problem._tangent_control import TangentControl
from backsweep.ode._problem._time_derivatives import with_fixed_step_limits
from backsweep.ode._sensitivities import SENSITIVITIES, Backprop, DiscreteAdjoint, Sensitivity
from backsweep.ode._solution import Solution, Stats
from backsweep.ode._solvers._jacobians import DenseJacobian, Jacobian, TangentJacobian
from backsweep.ode._stepping._failures import check_status, with_flat_crossings
from backsweep.ode._stepping._loop import begin, integration_loop, with_first_tangent
from backsweep.ode._stepping._number_checks import NumberChecks
from backsweep.ode._stepping._outputs import Outputs, SolutionRecorder, Summary
from backsweep.ode._stepping._result import as_logged, to_solution
from backsweep.ode._stepping._scheduled._loop import run_while_finite, summarise
from backsweep.ode._stepping._scheduled._schedule import StepSchedule, schedule_for
from backsweep.ode._stepping._state import SolverState, StepRecord
from backsweep.ode._stepping._step_size_control import for_method


class _LateCapture(Exception):
    """A late branch captures a tensor that needs a gradient, so the steps must resolve that."""


def integrate(
    problem: Problem, u0: Tensor, sensitivity: Sensitivity, first: FirstCalls | None = None
) -> Solution:
    """Raises `RowsMix` and `NewKnots` before it has done anything that shows.

    Args:
        first: tests the user's functions, before the solve and after it.
    """
    if not isinstance(sensitivity, SENSITIVITIES):
        raise TypeError(
            "sensitivity must be an object such as bs.ode.DiscreteAdjoint() or "
            f"bs.ode.InterpolatingAdjoint(), not {sensitivity!r}."
        )
    found = _EagerSolve(problem, u0, sensitivity, max(1, transform_order())).run(first)
    outputs, is_transformed = found.outputs, _is_transformed()
    if first:
        with same_autocast(u0.device)(), own_saved_tensors():
            first.check_repeatable()
    if (
        found.has_kinks
        and isinstance(sensitivity, Backprop)
        and outputs.u.requires_grad
        and not (is_transformed or is_recording.get())
    ):
        again = in_present_state(u0.device, functools.partial(eager_outputs, order=2))
        outputs = solved_again_for_graphs(
            outputs, problem, inputs_of(problem, u0, found.captured), again
        )
    return to_solution(problem, found.end, outputs, found.stats)


def eager_outputs(problem: Problem, u0: Tensor, order: int = 1) -> Outputs:
    """Solve as one graph, with steps that resolve at least that `order` of derivative."""
    return _EagerSolve(problem, u0, Backprop(), max(order, transform_order())).run().outputs


class _EagerResult(NamedTuple):
    end: Summary
    outputs: Outputs
    stats: Stats
    captured: Sequence[Tensor]
    has_kinks: bool  # whose times have no derivatives yet


class _EagerSolve:
    """A solve whose steps resolve derivatives up to `order`."""

    def __init__(self, problem: Problem, u0: Tensor, sensitivity: Sensitivity, order: int) -> None:
        self.problem, self.u0, self.sensitivity, self.order = problem, u0, sensitivity, order
        self.as_set_up = problem
        self.is_certain = False  # that a derivative is wanted

    def run(self, first: FirstCalls | None = None) -> _EagerResult:
        """Start again whenever the field turns out to do more than its inspection showed."""
        problem, u0 = self.problem, self.u0
        follows_steps = isinstance(self.sensitivity, DiscreteAdjoint | Backprop)
        if problem.knots is not None and not follows_steps:
            problem.knots.are_events = True
        with same_autocast(u0.device)():
            with own_saved_tensors():
                self.field = inspect_field(problem, u0, self.order * follows_steps, first)
                problem = within_periods(problem, u0) if self.field.has_sawtooth else problem
            problem = dataclasses.replace(problem, condition_jumps=self.field.condition_jumps)
            self.is_transposed = not dataflow(self.field.trace).is_plain
            while True:
                self.problem, self.captures = with_switches(problem, self.field), Captures()
                try:
                    return self._attempt()
                except TooFewModes:
                    pass
                except NoForwardMode:
                    self.is_transposed = True
                except _LateCapture:
                    self.is_certain = True

    def _attempt(self) -> _EagerResult:
        problem, captures = self.problem, self.captures
        adjoint, checkpoints = choose_adjoint(self.sensitivity, problem, _is_transformed())
        has_graph = torch.is_grad_enabled() and not _torch.in_func_transform()
        self.observe = observe = captures.observe if has_graph else detached_call
        observed = dataclasses.replace(problem, frozen=problem.system.through(observe))
        with own_saved_tensors():
            self.start = start = begin(observed, self.u0.detach().clone())
            # A callback that never fires still has its result checked, and gradients of zero.
            for function, arguments in probes(problem.holding(start.modes), start.t, start.u)[1:]:
                observe(function, *arguments)

        # A replay is what refuses a random field, and Backprop needs none over a schedule.
        may_schedule = adjoint is not None or not self.field.trace.has_effects
        # `perturb` promises no call at the ends of a step.
        is_checked = self.field.readers and problem.options.perturb is None
        numbers = NumberChecks(problem, self.field.readers) if is_checked else None
        if numbers and dataflow(self.field.trace).escapes & STATE and self._has_gradients():
            may_schedule = False  # Each step is to be checked.
        if may_schedule and not problem.needs_general_loop and (schedule := schedule_for(problem)):
            kept = ScheduledCheckpoints(0, schedule.length, checkpoints.limit) if adjoint else None
            if found := self._scheduled(schedule, kept):
                if numbers and self._has_gradients():
                    with own_saved_tensors():
                        numbers.check_ends(start, found.outputs)
                return found

        # A continuous adjoint has error control of its own.
        is_continuous = adjoint not in (None, discrete_adjoint)
        may_need_tangent = problem.is_adaptive and not is_continuous
        with own_saved_tensors():
            if may_need_tangent and (self.is_certain or self._has_gradients()):
                tangent = self._tangent_control(observed)
                self.problem = problem = dataclasses.replace(problem, tangent=tangent)
                observed = dataclasses.replace(observed, tangent=tangent)
                self.start = start = with_first_tangent(observed, start)
            recorder = SolutionRecorder(problem, start, is_continuous)
            is_replayed = adjoint is None and problem.tangent  # which makes the saves again
            for step in integration_loop(observed, start):
                if numbers and self._has_gradients():
                    numbers.check_step(step)
                recorder.add(step._replace(saves=0) if is_replayed else step)
                if torch.is_grad_enabled() or _is_transformed():
                    checkpoints.add(step)

        captured, is_differentiated = captures.tensors, self._has_gradients()
        if is_differentiated and may_need_tangent and problem.tangent is None:
            raise _LateCapture
        [events] = largest(recorder.end.events)
        outputs, log = recorder.read(events)
        status = (end := Summary.of(recorder.end, log)).final
        if is_differentiated and problem.system.monitored:
            status = with_flat_crossings(status, log, outputs.times)
        end = end._replace(final=check_status(problem, status, outputs.u))
        if is_differentiated and adjoint is None:
            steps = next(checkpoints.segments(problem))
            outputs = backprop(problem, steps, self._consistent_start(), captured, events)
        elif is_differentiated and adjoint is not None:
            history = History(recorder.end, log, checkpoints)
            outputs = self._attach(functools.partial(adjoint, history), end, outputs)
        stats = Stats(recorder.accepted, recorder.rejected, False)
        return _EagerResult(*as_logged(problem, end, outputs), stats, captured, self._has_kinks)

    @property
    def _has_kinks(self) -> bool:
        return self.problem.is_adaptive and find_switches(self.field.trace, 0).has_kinks

    def _scheduled(
        self, schedule: StepSchedule, kept: ScheduledCheckpoints | None
    ) -> _EagerResult | None:
        """Return None where the general loop must tell a failure, or give a save its curvature.

        Args:
            kept: takes the states for the adjoint. Without it, autograd follows the steps.
        """
        problem, u0 = self.problem, self.u0
        if kept is None and schedule.is_timed and schedule.has_instant_saves:
            return None
        if kept is None:
            outputs = run_while_finite(with_fixed_step_limits(problem), schedule, u0)
        else:
            visit = kept.visit if torch.is_grad_enabled() else None
            with own_saved_tensors():
                observed = problem.without_graph(self.observe)
                outputs = run_while_finite(observed, schedule, self.start.u, False, visit)
        if outputs is None:
            return None
        (end, stats), captured = summarise(problem, schedule, outputs), self.captures.tensors
        if kept is None and self._has_gradients():
            outputs = depending_on(problem, u0, captured, outputs)
        elif kept is not None and self._has_gradients():
            outputs = self._attach(
                functools.partial(fixed_step_adjoint, schedule, kept), end, outputs
            )
        return _EagerResult(end, outputs, stats, captured, False)

    def _tangent_control(self, observed: Problem) -> TangentControl:
        problem, captured, order = self.problem, self.captures.tensors, self.order
        if isinstance(self.sensitivity, Backprop) and _is_degenerate(self.start, captured):
            order = 2
        order, scales = 1 if self.is_transposed else order, {}
        # Transforms hide what is captured.
        if (_is_transformed() and problem.uses_time) or may_hide(problem.uses_time, captured):
            quiet = dataclasses.replace(observed, options=observed.options._replace(hooks=None))
            scales = measure_scales(_points_along(problem, integration_loop(quiet, self.start)))
        is_exact = problem.needs_exact_jacobian
        linearisation = Linearisation(order, self.is_transposed, self.captures, scales, is_exact)
        field = problem.oriented(functools.partial(linearisation, problem.given.field))
        with_graph = problem.oriented(
            functools.partial(linearisation.with_graph, problem.given.field)
        )

        def linearise(t: Tensor, both: Tensor, *modes: Tensor) -> Jacobian:
            u, *tangents = both.chunk(2**order, 1)
            entries = problem.jacobian_entries(
                lambda t, u: with_graph(t, torch.cat([u, *tangents], 1), *modes), t, u
            )
            return TangentJacobian([*map(DenseJacobian, entries.chunk(2**order, 1))], 2**order)

        moves = _is_transformed() or self.u0.requires_grad or problem.clock.start.requires_grad
        options = float(moves), self.field.has_kinks, self.is_transposed and not is_exact
        control = TangentControl.of(field, order, problem.tolerance, problem.clock, *options)
        control = for_method(control, problem.method)
        return control._replace(linearise=linearise) if is_exact else control

    def _has_gradients(self) -> bool:
        is_wanted = self.problem.requires_grad(self.u0, self.captures.tensors)
        return is_wanted or _is_transformed() or not self.captures.is_complete

    def _attach(self, adjoint: Adjoint, end: Summary, outputs: Outputs) -> Outputs:
        if not self.captures.is_complete:
            raise RuntimeError(HIDDEN)
        record = ForwardRecord(self.problem, self.start, outputs, self.captures.tensors)
        u0, problem, given = self._consistent_start(), self.problem, self.as_set_up
        again = functools.partial(eager_outputs, order=1 + self._has_kinks)

        def for_graphs(inputs: Sequence[Tensor], cotangents: Outputs) -> Sequence[Tensor | None]:
            expected, own = (as_logged(problem, end, x)[1] for x in (outputs, cotangents))
            return gradients_with_graph(given, inputs, expected, again, own)

        with own_saved_tensors():
            return attach(
                adjoint, record, u0, for_graphs if self.sensitivity == DiscreteAdjoint() else None
            )

    def _consistent_start(self) -> Tensor:
        problem, start = self.problem, self.start
        if not problem.has_constraints:
            return self.u0
        restart = IdlePoint.near(start).restart(start.active, start.t, start.u, start.modes)
        t0 = problem.clock.start[:, 0].expand(len(self.u0))
        return restart.of(problem, t0, self.u0, HIGHEST_ORDER)


def _is_transformed() -> bool:
    return _torch.in_func_transform() or _torch.in_dual_level()


def _points_along(problem: Problem, steps: Iterable[StepRecord]) -> list[FieldPoint]:
    """Return a few points of a solve, evenly spaced in its steps."""
    points, stride = list[FieldPoint](), 1
    for number, step in enumerate(steps):
        if number % stride == 0:
            start = step.start
            field = problem.holding(start.modes).system.field
            points.append(FieldPoint(field, start.t_slope, start.u))
        if len(points) == 2 * POINTS:
            points, stride = points[::2], 2 * stride
    return points


def _is_degenerate(start: SolverState, captured: Sequence[Tensor]) -> bool:
    """Whether second derivatives may move faster than first ones: only if some of those vanish."""
    assert start.slope is not None
    if _torch.in_func_transform():
        return False
    zeros = ((each == 0).any().to(start.u.device).expand(len(start.u)) for each in captured)
    return any(largest(~start.slope.any(1), *zeros))

"""One call of `odeint` or its kin: from its arguments to a `Problem`, and on to the result."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep._tape_context import unobserved
from backsweep.ode._host_sync import largest
from backsweep.ode._inputs._knots import without_stops
from backsweep.ode._odeint._dense import DenseRecorder, DenseSolution
from backsweep.ode._odeint._direct_solve import Integrated
from backsweep.ode._odeint._dispatch import Request, by_adjoint, by_backprop
from backsweep.ode._odeint._events import first_zero, refuse_lost_gradient
from backsweep.ode._odeint._hooks import AdjointHooks, ForwardHooks, find_callbacks
from backsweep.ode._odeint._methods import ADAPTIVE, MAX_STEPS, fixed_solver, read_method
from backsweep.ode._odeint._norms import adjoint_norm, with_norm
from backsweep.ode._odeint._options import inner_grid, read_adjoint_options, read_options
from backsweep.ode._odeint._parameters import only_in, with_zero_gradients
from backsweep.ode._odeint._state import UserState
from backsweep.ode._problem._analysis import prepare
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._problem._setup import set_up
from backsweep.ode._problem._step_options import AdjointOptions, StepOptions
from backsweep.ode._problem._tolerance import Controller
from backsweep.ode._solution import SolveError

_OTHER_NAMES = (
    "Those are bs.ode.solve's arguments. Here the solver is method=, such as 'kvaerno5', "
    "max_steps is options={'max_num_steps': ...}, and dt is options={'step_size': ...}."
)


class Adjoint(NamedTuple):
    """The arguments of `odeint_adjoint` for the backward pass."""

    options: Any
    parameters: Sequence[Tensor] | None


class Call:
    """Checks the arguments. Then `states` or `dense` solves."""

    def __init__(
        self,
        func: Callable[[Tensor, Any], Any],
        y0: Any,
        t: Tensor,
        tolerances: tuple[Any, Any],
        method: str | None,
        options: Any,
        event_fn: Callable[[Tensor, Any], Tensor] | None = None,
        adjoint: Adjoint | None = None,
    ) -> None:
        _check_times(t, event_fn is not None)
        self._func, self._t, self._event_fn = func, t, event_fn
        self._state, self._method = UserState(y0, t), read_method(method)
        self._tolerances = self._state.tolerances(*tolerances)
        self._options = read_options(self._method, options, t.device)
        is_adaptive = self._method in ADAPTIVE
        if event_fn is not None and not is_adaptive and self._options.step_size is None:
            raise ValueError(
                f"With event_fn, method={method!r} needs options={{'step_size': ...}}."
            )
        self._callbacks = find_callbacks(func, "", is_adaptive)
        self._backward = self._adjoint_callbacks = self._listed = self._parameters = None
        if adjoint is not None:
            self._backward = read_adjoint_options(self._method, options, adjoint.options, t.device)
            self._adjoint_callbacks = find_callbacks(func, "_adjoint", is_adaptive)
            self._listed = given = adjoint.parameters
            if given is None and isinstance(func, torch.nn.Module):
                given = [*func.parameters()]
            self._parameters = given and [each for each in given if each.requires_grad]

    def states(self) -> Any:
        """Return what `odeint` does."""
        state, inputs = self._state, [self._t, *self._state.parts]

        def solve(t: Tensor, *y0: Tensor) -> Sequence[Tensor]:
            problem, u0 = self._problem(t, y0)
            result, layout = self._integrate(problem, u0), problem.layout
            if self._event_fn is None:
                return state.narrowed(layout.nest(result.ys))
            event = functools.partial(state.call, self._event_fn)
            refuse_lost_gradient(event, layout, result.t, result.u)
            return [result.t[0].to(t), *state.narrowed(layout.nest(torch.stack([u0, result.u])))]

        def run() -> Sequence[Tensor]:
            if self._listed is not None:
                return only_in(solve, inputs, self._listed)
            return with_zero_gradients(solve(*inputs), self._parameters or ())

        outputs = unobserved(run, (self._t, state.parts, self._event_fn), list)
        states = state.packed(outputs[-len(state.parts) :])
        return states if self._event_fn is None else (outputs[0], states)

    def dense(self) -> DenseSolution:
        recorder = DenseRecorder()

        def run() -> DenseSolution:
            problem, u0 = self._problem(self._t, self._state.parts, recorder)
            self._integrate(problem, u0)
            return DenseSolution(problem, self._state, recorder)

        inputs = self._t, self._state.parts
        return unobserved(run, inputs, lambda solution: solution.steps)

    def _integrate(self, problem: Problem, u0: Tensor) -> Integrated:
        options, own = self._options, self._backward.own if self._backward else []
        request = Request(
            options.lists_jumps,
            options.step_size is None and options.grid_constructor is None,
            [f"adjoint_options[{name!r}]" for name in own]
            + ["func's callbacks for the adjoint"] * (self._adjoint_callbacks is not None),
        )
        try:
            return (by_adjoint if self._backward else by_backprop)(problem, u0, request)
        except SolveError as error:
            error.add_note(_OTHER_NAMES)
            raise

    def _problem(
        self, t: Tensor, y0: Sequence[Tensor], recorder: DenseRecorder | None = None
    ) -> tuple[Problem, Tensor]:
        state, times = self._state, t.float() if t.itemsize < 4 else t
        settings = self._settings(y0, times)
        settings |= {"saveat": times, **self._tolerances}
        layout = StateLayout(y0 := state.widened(y0), False)
        span: Any = times[0], times[-1]
        if self._event_fn is not None:
            event = functools.partial(state.call, self._event_fn)
            callbacks = first_zero(event, times[0].to(layout.device, layout.dtype), y0)
            settings |= {"saveat": times[:1], "callbacks": callbacks}
            span = times[0], math.inf * (times[1] - times[0]).detach().sign()
        field, u0 = functools.partial(state.slopes, self._func), layout.flatten(y0, "y0")
        function = field if self._method in ADAPTIVE else without_stops(field)
        problem = prepare(functools.partial(set_up, function, layout, span, **settings), u0, 1e-3)
        problem = self._with_options(problem, t, recorder)
        return self._with_adjoint_options(problem), u0

    def _settings(self, y0: Sequence[Tensor], t: Tensor) -> dict[str, Any]:
        """Return the arguments of `set_up` that the method and its options stand for."""
        method, options = self._method, self._options
        if method in ADAPTIVE:
            return {
                "solver": ADAPTIVE[method],
                "first_step": options.first_step,
                "max_step": options.max_step,
                "max_steps": options.most_steps(t) or MAX_STEPS.get(method),
                "stops": options.stops,
            }
        stops = t[1:-1] if options.step_size is None else None
        if options.grid_constructor is not None:
            stops = inner_grid(options.grid_constructor(self._func, self._state.packed(y0), t), t)
        return {"solver": fixed_solver(method, options.is_cubic, options.step_size), "stops": stops}

    def _with_options(self, problem: Problem, t: Tensor, recorder: DenseRecorder | None) -> Problem:
        options, state, changes = self._options, self._state, dict[str, Any]()
        controller, hooks = _for_state(options.controller, problem), None
        if self._callbacks is not None:
            dtype = controller.dtype if problem.is_adaptive else t.dtype
            source = t if self._backward is None else None
            hooks = ForwardHooks(self._callbacks, problem, state, dtype, source)
        changes["tolerance"] = with_norm(problem.tolerance, options.norm, state, problem.layout)
        if not problem.is_adaptive:  # As there, no times tie, and the field is read on the grid.
            at = problem.stops.at
            changes["stops"] = problem.stops._replace(before=at, after=at)
            changes["clock"] = problem.clock._replace(eps=0.0)
        perturb = (state.time_dtype or problem.clock.dtype) if options.perturb else None
        changes["options"] = StepOptions(controller, hooks, perturb, recorder)
        return dataclasses.replace(problem, **changes)

    def _with_adjoint_options(self, problem: Problem) -> Problem:
        if self._backward is None:
            return problem
        options, is_seminorm, _ = self._backward
        controller, hooks, stops = _for_state(options.controller, problem), None, None
        if self._adjoint_callbacks is not None:
            dtype = controller.dtype if problem.is_adaptive else self._t.dtype
            arguments = self._adjoint_callbacks, problem, self._state, dtype
            hooks = AdjointHooks(*arguments, self._parameters)
        if options.stops is not None:
            times = options.stops.detach().to(problem.clock.start).unsqueeze(0)
            times = problem.clock.orient(times)[0].nan_to_num(math.inf)
            stops = torch.nn.functional.pad(times.sort().values, (1, 0), value=-math.inf)
        limits = options.first_step, options.max_step, options.most_steps(self._t)
        found = AdjointOptions(controller, hooks, *limits, stops, is_seminorm=is_seminorm)
        if options.norm is not None:
            norm = adjoint_norm(options.norm, problem.layout)
            found = found._replace(norm=norm, parameters=self._parameters)
        elif self._options.norm is not None:
            found = found._replace(norm=lambda error, _: problem.tolerance.norm(error)[0])
        return dataclasses.replace(problem, adjoint_options=found)


def _for_state(controller: Controller, problem: Problem) -> Controller:
    """Times are never coarser than the state."""
    return controller._replace(dtype=torch.promote_types(controller.dtype, problem.clock.dtype))


def _check_times(t: Any, has_event: bool) -> None:
    if not (isinstance(t, Tensor) and t.is_floating_point() and t.ndim == 1 and len(t)):
        raise TypeError(
            "t must be a floating-point tensor of one dimension, starting at y0's time."
        )
    if has_event and len(t) != 2:
        raise ValueError(f"With event_fn, t must have 2 entries, but has {len(t)}.")
    steps = t.detach().diff(prepend=t.detach()[:1])
    if all(largest(~(steps >= 0), ~(steps <= 0))):
        raise ValueError("t must be increasing or decreasing, with no NaN.")

"""`solve`: it sets a problem up, and hands it to the compiled or the eager path."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from backsweep._dynamo import dynamo_disabled
from backsweep._tape_context import unobserved
from backsweep._torch import Nested
from backsweep._warnings import warn_slow_path
from backsweep.compiler import Unsupported
from backsweep.ode._arguments import ArrayLike
from backsweep.ode._callbacks import Callback
from backsweep.ode._compiled._setup_cache import cached_set_up
from backsweep.ode._compiled._solve import integrate_compiled
from backsweep.ode._dense import DenseSolution
from backsweep.ode._eager_solve import integrate
from backsweep.ode._inputs._knots import Knots, NewKnots
from backsweep.ode._problem._analysis import RowsMix, prepare
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._functions import Drivers
from backsweep.ode._problem._inspection._first_calls import FirstCalls
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._problem._noise import draw_keys, read_noise
from backsweep.ode._problem._setup import list_callbacks, set_up
from backsweep.ode._sensitivities import (
    BacksolveAdjoint,
    DiscreteAdjoint,
    InterpolatingAdjoint,
    Sensitivity,
)
from backsweep.ode._solution import Solution, with_dense_output
from backsweep.ode._solvers._explicit import Tsit5
from backsweep.ode._solvers._interface import AdaptiveSolver, Solver
from backsweep.ode._unbatched import as_batch, shared_times, without_batch


@dynamo_disabled
def solve(
    f: Callable[[Tensor, Nested], Nested],
    u0: Nested,
    span: Sequence[ArrayLike] | Tensor,
    *,
    saveat: ArrayLike | None = None,
    dense: bool = False,
    save_side: Literal["left", "right"] = "left",
    callbacks: Sequence[Callback] | Callback = (),
    solver: Solver = Tsit5(),  # noqa: B008
    mass_matrix: ArrayLike | None = None,
    noise: Callable[[Tensor, Nested], Nested] | None = None,
    generator: torch.Generator | None = None,
    sensitivity: Sensitivity = DiscreteAdjoint(),  # noqa: B008
    rtol: float | Nested = 1e-5,
    atol: float | Nested = 1e-7,
    first_step: float | None = None,
    max_step: float | None = None,
    max_steps: int | None = None,
    max_events: int | None = None,
    throw: bool = True,
    compile: bool = False,
    batched: bool = True,
) -> Solution:
    """Solve `du/dt = f(t, u)` for a batch, each sample with its own steps and events.

    Gradients reach `u0`, all times and values, and every tensor that `f` or a callback captures.
    Adaptive steps resolve those gradients too, and end at each jump of `f`.

    Example:
        >>> rate = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> sol = bs.ode.solve(lambda t, u: -rate * u, torch.ones(2), (0, 1), saveat=[0.5, 1])
        >>> sol.ys.detach()
        tensor([[0.6065, 0.3679],
                [0.3679, 0.1353]])
        >>> torch.autograd.grad(sol.u_final.sum(), rate)
        (tensor([-0.3679, -0.1353]),)

    Args:
        f: gets the whole batch, with `t` of shape [B] in the state's dtype. A result that
            changes with Python state raises. If it mixes the rows, they share their steps, and may
            have no callback.
        u0: [B, ...], or a tuple, list, dict or dataclass of such tensors; float32 or float64,
            real or complex.
        span: `(t0, t1)`, each a scalar or [B]. `t1` may be below `t0`, or infinite if a callback is
            terminal.
        saveat: [T] or [T, B], in order from `t0` to `t1`. NaN is an unused slot. By default, `t1`.
        dense: keep each step's polynomial, so that `sol(t)` can read any time. It solves twice.
        save_side: whether a save at the time of a callback comes before it or after.
        callbacks: what may change the state or end the solve. In a tie the continuous ones go
            first, and otherwise they go in this order.
        solver: the numerical method, such as `Rodas5P()` for a stiff problem.
        mass_matrix: a constant `M`, [n, n] for the n numbers of a sample, to solve `M du/dt = f`
            with an implicit solver. If it is singular, the index must be 1, and the algebraic
            states of `u0` and of an affect are only guesses.
        noise: `g(t, u)`, to solve `du = f dt + g dW`. It returns the shape of `u` for diagonal
            noise, or one more axis, with an entry for each Brownian motion. The solver must be
            `EulerMaruyama`, `Milstein` or `Heun`. Derivatives hold the noise fixed.
        generator: draws the seeds of the noise. By default, the CPU's does.
        sensitivity: how the gradient is taken, such as `DiscreteAdjoint(checkpoints=16)` to save
            memory.
        rtol: a step's error must be below `atol + rtol * abs(u)`, as a root mean square over each
            tensor of a sample. It is a number, or tensors that broadcast to `u0`, nested as it is.
        atol: like `rtol`. It sets what is too small to matter.
        first_step: the length of an adaptive solver's first try. By default it is estimated.
        max_step: the longest step. Set it below the width of any smooth pulse in `f`.
        max_steps: the most steps that a sample may try. By default, 20,000 more than its callbacks'
            times, `dt` and `max_step` call for.
        max_events: the most events of a sample. By default, 10,000 more than are scheduled.
        throw: whether a sample's failure raises. If not, it shows in `status`.
        compile: run the whole solve and its derivatives as kernels, on a CPU or an NVIDIA GPU. If
            it cannot be compiled, it runs eagerly and warns why. `stats.compiled` tells which ran.
        batched: if false, `u0` is one system, and no argument or result has the axis B.

    Returns:
        The states at the save times and at the end, the events, and each sample's status.

    Raises:
        SolveError: if a sample fails, unless `throw=False`.
    """
    setting = functools.partial(
        cached_set_up if compile else set_up,
        f,
        solver=solver,
        mass_matrix=mass_matrix,
        rtol=rtol,
        atol=atol,
        save_side=save_side,
        callbacks=callbacks,
        first_step=first_step,
        max_step=max_step,
        max_steps=max_steps,
        max_events=max_events,
        throw=throw,
    )

    if noise is None and generator is not None:
        raise ValueError("generator= is for the seeds of noise=, which was not given.")
    if noise is not None and isinstance(sensitivity, InterpolatingAdjoint | BacksolveAdjoint):
        raise ValueError(
            f"noise= has no continuous adjoint, such as {sensitivity}. Leave sensitivity= out, or "
            "to save memory pass sensitivity=bs.ode.DiscreteAdjoint(checkpoints=16)."
        )
    site = f if noise is None else [f, noise]

    def run(layout: StateLayout, span: Any, saveat: Any) -> tuple[Solution, DenseSolution | None]:
        call = functools.partial(run_in, layout, span, saveat)
        return unobserved(call, (u0, span, saveat, callbacks), lambda pair: pair[0].ys)

    def run_in(
        layout: StateLayout, span: Any, saveat: Any
    ) -> tuple[Solution, DenseSolution | None]:
        u, drivers, keys = (
            layout.flatten(u0, "u0"),
            Drivers(knots := Knots(mass_matrix is not None, isinstance(solver, AdaptiveSolver))),
            None,
        )
        if noise is not None:
            diffusion, layout = read_noise(noise, solver, layout, span, u)
            drivers = Drivers(knots, diffusion)
        with_times = functools.partial(setting, layout, span, saveat=saveat, drivers=drivers)
        while True:
            problem = prepare(functools.partial(with_times, knots=knots.times), u)
            integrator = _Integrator(site, u, sensitivity, compile)
            if problem.path is not None:
                integrator.u0 = pad(u, (0, problem.path.columns))
                keys = draw_keys(generator, layout) if keys is None else keys
                problem = dataclasses.replace(problem, path=problem.path._replace(keys=keys))
            problem = dataclasses.replace(problem, step_times=[]) if dense else problem
            with contextlib.suppress(NewKnots):
                solution = integrator.solve(problem)
                if not dense:
                    return solution, None
                return solution, DenseSolution(integrator.solve, problem, integrator.u0, solution)

    layout = StateLayout(u0, batched)
    try:
        solution, dense_output = run(layout, span, saveat)
        solution = solution if batched else without_batch(solution)
    except RowsMix as mixing:
        [culprit], solution = mixing.args, None
    if solution is None:
        own = (
            "events"
            if list_callbacks(callbacks)
            else None
            if mass_matrix is None
            else "mass_matrix"
        )
        shared = shared_times(culprit, layout, span, saveat, own)
        solution, dense_output = run(StateLayout(u0, False, layout.batch), *shared[:2])
        solution = as_batch(solution, layout.batch, shared.slots)
    return solution if dense_output is None else with_dense_output(solution, dense_output)


@dataclasses.dataclass
class _Integrator:
    """Solves in kernels, or eagerly once that has proved impossible."""

    site: object
    u0: Tensor
    sensitivity: Sensitivity
    compiles: bool

    def solve(self, problem: Problem) -> Solution:
        obstacle = None
        if self.compiles:
            try:
                return integrate_compiled(self.site, problem, self.u0, self.sensitivity)
            except Unsupported as error:
                obstacle = str(error)
        given, roles = [each.given for each in problem.given.callbacks], ("condition", "affect")
        first = FirstCalls([self.site, *(getattr(x, role, None) for x in given for role in roles)])
        solution = integrate(problem, self.u0, self.sensitivity, first)
        if obstacle:  # Only now, so that a fault in the user's code is reported as itself.
            self.compiles = False
            warn_slow_path(f"This solve ran eagerly, because {obstacle}.")
        return solution

"""`solve`: it sets a problem up, and hands it to the compiled or the eager path."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

from torch import Tensor

from backsweep._dynamo import dynamo_disabled
from backsweep._tape_context import unobserved
from backsweep._torch import Nested
from backsweep._warnings import SlowPathWarning
from backsweep.compiler import Unsupported
from backsweep.ode._arguments import ArrayLike
from backsweep.ode._callbacks import Callback
from backsweep.ode._compiled._setup_cache import cached_set_up
from backsweep.ode._compiled._solve import integrate_compiled
from backsweep.ode._eager_solve import integrate
from backsweep.ode._problem._analysis import RowsMix, prepare
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._problem._setup import list_callbacks, set_up
from backsweep.ode._sensitivities import DiscreteAdjoint, Sensitivity
from backsweep.ode._solution import Solution
from backsweep.ode._solvers._explicit import Tsit5
from backsweep.ode._solvers._interface import Solver
from backsweep.ode._unbatched import as_batch, shared_times, without_batch


@dynamo_disabled
def solve(
    f: Callable[[Tensor, Nested], Nested],
    u0: Nested,
    span: Sequence[ArrayLike] | Tensor,
    *,
    saveat: ArrayLike | None = None,
    save_side: Literal["left", "right"] = "left",
    callbacks: Sequence[Callback] | Callback = (),
    solver: Solver = Tsit5(),  # noqa: B008
    mass_matrix: ArrayLike | None = None,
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
        f: gets the whole batch, with `t` of shape [B] in the state's dtype. It must be pure. If
            it mixes the rows, they share their steps, and may have no callback.
        u0: [B, ...], or a tuple, list, dict or dataclass of such tensors; float32 or float64.
        span: `(t0, t1)`, each a scalar or [B]. `t1` may be below `t0`, or infinite if a callback is
            terminal.
        saveat: [T] or [T, B], in order from `t0` to `t1`. NaN is an unused slot. By default, `t1`.
        save_side: whether a save at the time of a callback comes before it or after.
        callbacks: what may change the state or end the solve. In a tie the continuous ones go
            first, and otherwise they go in this order.
        solver: the numerical method, such as `Rodas5P()` for a stiff problem.
        mass_matrix: a constant `M`, [n, n] for the n numbers of a sample, to solve `M du/dt = f`
            with an implicit solver. If it is singular, the index must be 1, and the algebraic
            states of `u0` and of an affect are only guesses.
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
        compile: run the whole solve and its derivatives as CPU kernels. On another device, or if it
            cannot be compiled, it runs eagerly and warns why. `stats.compiled` tells which ran.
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

    def run(layout: StateLayout, span: Any, saveat: Any) -> Solution:
        call = functools.partial(run_in, layout, span, saveat)
        return unobserved(call, (u0, span, saveat, callbacks), lambda solution: solution.ys)

    def run_in(layout: StateLayout, span: Any, saveat: Any) -> Solution:
        u, obstacle = layout.flatten(u0, "u0"), None
        problem = prepare(functools.partial(setting, layout, span, saveat=saveat), u)
        if compile:
            try:
                return integrate_compiled(f, problem, u, sensitivity)
            except Unsupported as error:
                obstacle = str(error)
        solution = integrate(problem, u, sensitivity)
        if obstacle:  # Only now, so that a fault in the user's code is reported as itself.
            warnings.warn(
                f"This solve ran eagerly, because {obstacle}.", SlowPathWarning, stacklevel=6
            )
        return solution

    layout = StateLayout(u0, batched)
    if not batched:
        return without_batch(run(layout, span, saveat))
    try:
        return run(layout, span, saveat)
    except RowsMix as mixing:
        [culprit] = mixing.args
    own = "events" if list_callbacks(callbacks) else None if mass_matrix is None else "mass_matrix"
    shared = shared_times(culprit, layout, span, saveat, own)
    solution = run(StateLayout(u0, False, layout.batch), shared.span, shared.saveat)
    return as_batch(solution, layout.batch, shared.slots)

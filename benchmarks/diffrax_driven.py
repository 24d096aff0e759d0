"""The neural CDE and SDE as jitted diffrax, each in its fastest setting."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
from scipy.interpolate import CubicSpline
from torch import Tensor, nn

from benchmarks.diffrax_solves import gradient_of


class _RK4(diffrax.AbstractERK):
    tableau: ClassVar[diffrax.ButcherTableau] = diffrax.ButcherTableau(
        a_lower=(np.array([0.5]), np.array([0, 0.5]), np.array([0, 0, 1.0])),
        b_sol=np.array([1, 2, 2, 1]) / 6,
        b_error=np.zeros(4),
        c=np.array([0.5, 0.5, 1]),
    )
    interpolation_cls: ClassVar[Any] = diffrax.ThirdOrderHermitePolynomialInterpolation.from_k

    def order(self, terms: Any) -> int:
        return 4


class _DrawnPath(diffrax.AbstractPath):
    """Increments on a grid. A `VirtualBrownianTree` is several times slower."""

    changes: Any
    t0, t1 = 0.0, 1.0

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Any:
        return self.changes[jnp.round(t0 * (len(self.changes) - 1)).astype(int)]


def _network(weights: list[Any], u: Any) -> Any:
    return jnp.tanh(u @ weights[0].T + weights[1]) @ weights[2].T + weights[3]


def cde(network: nn.Module, series: Tensor, u0: Tensor, is_adaptive: bool) -> Callable[[], Tensor]:
    """The batch shares its steps, and each has a checkpoint."""
    times, most_steps = (
        jnp.arange(len(series), dtype=jnp.float32),
        len(series) * (1 + 2 * is_adaptive),
    )
    spline = CubicSpline(np.asarray(times), series.numpy(), bc_type="natural")
    control = diffrax.CubicInterpolation(times, tuple(jnp.asarray(spline.c, jnp.float32)))
    solver, controller, dt = _RK4(), diffrax.ConstantStepSize(), 1.0
    if is_adaptive:
        controller = diffrax.ClipStepSizeController(diffrax.PIDController(1e-5, 1e-7), times)
        solver, dt = diffrax.Tsit5(), None

    def loss(weights: list[Any], _: Any) -> Any:
        def field(t: Any, u: Any, _: None) -> Any:
            matrix = jnp.tanh(_network(weights, u)).reshape(*u.shape, -1)
            return (matrix * control.derivative(t)[:, None]).sum(2)

        final = diffrax.diffeqsolve(
            diffrax.ODETerm(field), solver, 0, times[-1], dt, jnp.asarray(u0.numpy()),
            stepsize_controller=controller, max_steps=most_steps,
            adjoint=diffrax.RecursiveCheckpointAdjoint(most_steps),
        ).ys  # fmt: skip
        return jnp.square(final).mean()

    return functools.partial(gradient_of(loss, *network.parameters()), 0.0)


def sde(drift: nn.Module, noise: nn.Module, u0: Tensor, steps: int) -> Callable[[], Tensor]:
    def loss(weights: list[Any], seed: Any) -> Any:
        def diffusion(t: Any, u: Any, _: None) -> Any:
            return lineax.DiagonalLinearOperator(jax.nn.sigmoid(_network(weights[4:], u)))

        changes = jax.random.normal(jax.random.key(seed), (steps + 1, *u0.shape)) / steps**0.5
        path = _DrawnPath(changes)
        terms = diffrax.MultiTerm(
            diffrax.ODETerm(lambda t, u, _: _network(weights, u)),
            diffrax.ControlTerm(diffusion, path),
        )
        final = diffrax.diffeqsolve(
            terms, diffrax.Euler(), 0, 1, 1 / steps, jnp.asarray(u0.numpy()), max_steps=steps,
            adjoint=diffrax.RecursiveCheckpointAdjoint(steps),
        ).ys  # fmt: skip
        return jnp.square(final).mean()

    return functools.partial(gradient_of(loss, *drift.parameters(), *noise.parameters()), 0)

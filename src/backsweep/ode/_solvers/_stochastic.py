"""Fixed-step methods for `du = f dt + g dW`.

Over a step the path is straight, with a slope `ξ`. So each method is an ordinary one on the field
`f + g ξ`, to which Milstein's adds its correction: Euler's gives Itô's integral, and Heun's
Stratonovich's. The field reads `ξ` where the state has its place on the path.

References:
    Kloeden and Platen, Numerical Solution of Stochastic Differential Equations, chapters 10 and 11,
    1992.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from backsweep.ode._solvers import _tableaus
from backsweep.ode._solvers._explicit import FixedStep
from backsweep.ode._solvers._interface import (
    AdjointMethod,
    Interval,
    Method,
    StepResult,
    VectorField,
)


class EulerMaruyama(FixedStep):
    """Euler's method for Itô's equation, of strong order 1/2 and weak order 1.

    Where `noise` does not depend on the state, its strong order is 1.

    Example:
        >>> options = {"noise": lambda t, u: 0.5 * u, "solver": bs.ode.EulerMaruyama(0.1)}
        >>> sol = bs.ode.solve(lambda t, u: 0 * u, torch.ones(10_000), (0, 1), **options)
        >>> sol.u_final.mean().round(decimals=1)
        tensor(1.)

    Args:
        dt: the step. With noise, steps keep to the grid `t0 + n dt`, and a stop divides one.

    References:
        Maruyama, Continuous Markov processes and stochastic equations, Rendiconti del Circolo
        Matematico di Palermo 4, 1955.
    """

    _tableau = _tableaus.EULER


class Milstein(FixedStep):
    """Milstein's method for Itô's equation with diagonal or scalar noise, of strong order 1.

    It calls `noise` twice in a step, and takes their difference for the derivative. If an entry of
    diagonal noise depends on another entry of the state that has noise, the order is 1/2.

    Example:
        >>> options = {"noise": lambda t, u: 0.5 * u, "solver": bs.ode.Milstein(0.1)}
        >>> sol = bs.ode.solve(lambda t, u: 0 * u, torch.ones(10_000), (0, 1), **options)
        >>> sol.u_final.mean().round(decimals=1)
        tensor(1.)

    Args:
        dt: the step, as in `EulerMaruyama`.

    References:
        Milstein, Approximate integration of stochastic differential equations, Theory of
        Probability and its Applications 19, 1975.
    """

    _tableau = _tableaus.EULER


class _OnPath(Method):
    is_adaptive, is_explicit = False, True

    def __init__(self, ordinary: Method) -> None:
        self._ordinary, self.order, self.dense_order = (
            ordinary,
            ordinary.order,
            ordinary.dense_order,
        )

    def __repr__(self) -> str:
        return f"OnPath({self._ordinary})"

    def step(
        self, field: VectorField, interval: Interval, u: Tensor, first: Tensor, end_only: bool
    ) -> StepResult:
        """`first` is of no use, as the field depends on the step."""
        path, h = field.path, interval.h
        assert path is not None
        assert interval.start is not None
        rate, drift, place = path.step(interval.start, h, u)
        sign = torch.ones_like(h) if path.direction is None else path.direction + 0 * h.detach()
        inputs = torch.cat([rate, torch.stack([sign * h, sign], 1).to(u.dtype)], 1)
        extra = inputs.shape[1]

        def f(t: Tensor, state: Tensor) -> Tensor:
            return field.function(t, torch.cat([state, inputs], 1))[:, :-extra]

        state, own = u[:, :-extra], VectorField(f, f, field.order)
        end, _, (slope, *changes), _ = self._ordinary.step(
            own, interval, state, f(interval.first, state), end_only
        )
        slopes = [torch.cat([slope, drift], 1), *(pad(each, (0, extra)) for each in changes)]
        return StepResult(torch.cat([end, place], 1), torch.zeros_like(u), slopes, first)

    def extension(self, theta: Tensor) -> Tensor:
        return self._ordinary.extension(theta)

    def adjoint_methods(self) -> Sequence[AdjointMethod]:
        return []


on_path = functools.lru_cache(16)(_OnPath)

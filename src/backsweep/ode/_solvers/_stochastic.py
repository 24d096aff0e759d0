"""Fixed-step methods for `du = f dt + g dW`.

Over a step the path is straight, with a slope `ξ`. So each method is an ordinary one on the field
`f + g ξ`, to which Milstein's adds its correction: Euler's gives Itô's integral, and Heun's
Stratonovich's. The field takes `ξ` in a third argument, `BrownianPath.drive`.

References:
    Kloeden and Platen, Numerical Solution of Stochastic Differential Equations, chapters 10 and 11,
    1992.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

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


class OnPath(Method):
    is_adaptive, is_explicit = False, True

    def __init__(self, ordinary: Method) -> None:
        self.ordinary, self.order, self.dense_order = (
            ordinary,
            ordinary.order,
            ordinary.dense_order,
        )

    def __repr__(self) -> str:
        return f"OnPath({self.ordinary})"

    def step(
        self, field: VectorField, interval: Interval, u: Tensor, first: Tensor, end_only: bool
    ) -> StepResult:
        """`first` is of no use, as the field depends on the step."""
        path, h = field.path, interval.h
        assert path is not None
        assert interval.start is not None
        rate, drift, place = path.step(interval.start, h, u)
        drive, own = path.drive(rate, h), slice(-path.columns)

        def f(t: Tensor, u: Tensor) -> Tensor:
            return field.function(t, u, drive)

        end, error, (slope, *changes), _ = self.ordinary.step(
            VectorField(f, f, field.order), interval, u, f(interval.first, u), end_only
        )
        end, slope = torch.cat([end[:, own], place], 1), torch.cat([slope[:, own], drift], 1)
        return StepResult(end, error, [slope, *changes], first)

    def extension(self, theta: Tensor) -> Tensor:
        return self.ordinary.extension(theta)

    def adjoint_methods(self) -> Sequence[AdjointMethod]:
        return []


on_path = functools.lru_cache(16)(OnPath)

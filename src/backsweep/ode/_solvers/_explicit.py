"""Explicit Runge-Kutta methods, and the solvers that are such a method with a known tableau."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from backsweep.ode._arguments import positive
from backsweep.ode._indexing import RowFunction
from backsweep.ode._solvers import _tableaus
from backsweep.ode._solvers._interface import (
    AdaptiveSolver,
    AdjointEquation,
    AdjointMethod,
    Interval,
    Method,
    Solver,
    StepResult,
    VectorField,
)
from backsweep.ode._solvers._runge_kutta import RungeKuttaMethod, Tableau


class ExplicitRungeKutta(RungeKuttaMethod):
    is_explicit = True

    def step(
        self, field: VectorField, interval: Interval, u: Tensor, first: Tensor, end_only: bool
    ) -> StepResult:
        f, times = field.function, interval.at(self.nodes).unbind()
        return self.run_stages(interval.h, u, first, lambda i, state: f(times[i], state), end_only)

    def adjoint_methods(self) -> Sequence[AdjointMethod]:
        cheap = [_tableaus.BOSH3] * (self.order > _tableaus.BOSH3.order)
        return [self.with_tableau(each) for each in (self.tableau.without_added, *cheap)]

    def adjoint_step(self, equation: AdjointEquation, adjoint: Tensor) -> StepResult:
        def stage(number: int, value: Tensor) -> Tensor:
            return equation.vjp(number, value.reshape(adjoint.shape)).flatten(1)

        flat = adjoint.flatten(1)
        return self.run_stages(torch.ones_like(equation.h[:, 0]), flat, stage(0, flat), stage)

    def scheduled_step(
        self, f: RowFunction, times: Sequence[Tensor], h: Tensor | float, u: Tensor, end_only: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the end and the stages' own slopes, from their `times`, in the fewest launches.

        With no error estimate, and the coefficients as Python numbers, RK4 takes 7 in place of 14.
        """
        state, slopes, rows = u, [], self._terms
        if end_only and self.end_stage:
            rows = rows[: self.end_stage]
        for t, terms in zip(times, rows, strict=False):
            slopes.append(f(t, state))
            state = _advanced(u, h, terms, slopes) if terms else u
        return state, slopes

    @functools.cached_property
    def _terms(self) -> list[list[tuple[int, float]]]:
        """The nonzero weights, with their stages, of each stage after the first and of the end."""
        rows = *self.tableau.a, self.tableau.b
        return [[(stage, weight) for stage, weight in enumerate(row) if weight] for row in rows]


def _advanced(
    u: Tensor, h: Tensor | float, terms: list[tuple[int, float]], slopes: Sequence[Tensor]
) -> Tensor:
    """Return `u + h Σ weight slope`, rounded to the size of `u` only once."""
    (first, scale), *others = terms
    total = slopes[first]
    for stage, weight in others:
        total = torch.add(total, slopes[stage], alpha=weight / scale)
    if isinstance(h, Tensor):
        return torch.addcmul(u, h, total, value=scale)
    return torch.add(u, total, alpha=h * scale)


class _KnownTableau(Solver):
    _tableau: ClassVar[Tableau]

    def _method(self, dtype: torch.dtype, device: torch.device) -> Method:
        return ExplicitRungeKutta.of(self._tableau, dtype, device)


class Tsit5(AdaptiveSolver, _KnownTableau):
    """Tsitouras's explicit pair of order 5, with an embedded order of 4. It is the default.

    A step has 7 stages, the last of which begins the next step. The dense output has order 4.
    Choose it for problems that are not stiff, at tolerances from 1e-3 to 1e-9.

    Example:
        >>> bs.ode.solve(lambda t, u: -u, torch.ones(1), (0, 1), solver=bs.ode.Tsit5()).u_final
        tensor([0.3679])

    References:
        Tsitouras, Runge-Kutta pairs of order 5(4) satisfying only the first column simplifying
        assumption, Computers and Mathematics with Applications 62, 2011.
    """

    _tableau = _tableaus.TSIT5


class Dopri5(AdaptiveSolver, _KnownTableau):
    """Dormand and Prince's explicit pair of order 5, with an embedded order of 4.

    A step has 7 stages, the last of which begins the next step. The dense output is Shampine's, of
    order 4. Choose it to compare with SciPy's RK45, MATLAB's ode45 or torchdiffeq's default.

    Example:
        >>> bs.ode.solve(lambda t, u: -u, torch.ones(1), (0, 1), solver=bs.ode.Dopri5()).u_final
        tensor([0.3679])

    References:
        Dormand and Prince, A family of embedded Runge-Kutta formulae, Journal of Computational and
        Applied Mathematics 6, 1980.

        Shampine, Some practical Runge-Kutta formulas, Mathematics of Computation 46, 1986.
    """

    _tableau = _tableaus.DOPRI5


class Dopri8(AdaptiveSolver):
    """Prince and Dormand's explicit pair of order 8, with an embedded order of 7.

    A step has 13 stages, and 5 more for a dense output of order 7, one of which begins the next
    step. Choose it for smooth problems in float64, at tolerances of 1e-9 or tighter.

    Example:
        >>> u0, tight = torch.ones(1, dtype=torch.float64), {"rtol": 1e-12, "atol": 1e-12}
        >>> sol = bs.ode.solve(lambda t, u: -u, u0, (0, 1), solver=bs.ode.Dopri8(), **tight)
        >>> round(sol.u_final.item(), 11)
        0.36787944117

    References:
        Prince and Dormand, High order embedded Runge-Kutta formulae, Journal of Computational and
        Applied Mathematics 7, 1981.
    """

    def _method(self, dtype: torch.dtype, device: torch.device) -> Method:
        return ExplicitRungeKutta.of(_tableaus.dopri8(), dtype, device)


class Bosh3(AdaptiveSolver, _KnownTableau):
    """Bogacki and Shampine's explicit pair of order 3, with an embedded order of 2.

    A step has 4 stages, the last of which begins the next step. The dense output is Hermite's
    cubic. Choose it for tolerances of 1e-3 or looser, and for rough fields such as ReLU networks.

    Example:
        >>> bs.ode.solve(lambda t, u: -u, torch.ones(1), (0, 1), solver=bs.ode.Bosh3()).u_final
        tensor([0.3679])

    References:
        Bogacki and Shampine, A 3(2) pair of Runge-Kutta formulas, Applied Mathematics Letters 2,
        1989.
    """

    _tableau = _tableaus.BOSH3


@dataclass(frozen=True)
class FixedStep(_KnownTableau):
    dt: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "dt", positive(self.dt, "dt"))


class Euler(FixedStep):
    """Euler's method, `u + dt f(t, u)`, of order 1. Saves lie on straight lines between the steps.

    Example:
        >>> bs.ode.solve(lambda t, u: -u, torch.ones(1), (0, 1), solver=bs.ode.Euler(0.5)).u_final
        tensor([0.2500])

    Args:
        dt: the step, counted afresh from each callback. There is no error control.
    """

    _tableau = _tableaus.EULER


class Heun(FixedStep):
    """Heun's method, the explicit trapezoidal rule: 2 stages, of order 2, as is its dense output.

    With `noise=` it solves Stratonovich's equation, with a strong order of 1 if the noise is
    commutative, as scalar and additive noise are, and otherwise of 1/2.

    Example:
        >>> bs.ode.solve(lambda t, u: -u, torch.ones(1), (0, 1), solver=bs.ode.Heun(0.5)).u_final
        tensor([0.3906])

    Args:
        dt: the step, counted afresh from each callback. There is no error control.

    References:
        Heun, Neue Methode zur approximativen Integration der Differentialgleichungen einer
        unabhängigen Veränderlichen, Zeitschrift für Mathematik und Physik 45, 1900.
    """

    _tableau = _tableaus.HEUN


class RK4(FixedStep):
    """The classical Runge-Kutta method: 4 stages, of order 4, with a dense output of order 3.

    Example:
        >>> bs.ode.solve(lambda t, u: -u, torch.ones(1), (0, 1), solver=bs.ode.RK4(0.5)).u_final
        tensor([0.3682])

    Args:
        dt: the step, counted afresh from each callback. There is no error control.

    References:
        Kutta, Beitrag zur näherungsweisen Integration totaler Differentialgleichungen, Zeitschrift
        für Mathematik und Physik 46, 1901.
    """

    _tableau = _tableaus.RK4

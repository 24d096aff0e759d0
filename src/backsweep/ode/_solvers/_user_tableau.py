"""`RungeKutta`: a user's explicit tableau, checked."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from backsweep.ode._arguments import count, positive
from backsweep.ode._solvers import _order_conditions as conditions
from backsweep.ode._solvers._explicit import ExplicitRungeKutta
from backsweep.ode._solvers._interface import Method, Solver
from backsweep.ode._solvers._runge_kutta import Tableau

_Numbers: TypeAlias = tuple[float, ...]
_MOST_STAGES = 64
# Weights below this are what rounding leaves of `b - b`. Fehlberg's 1(2) pair has 1 / 512.
_SMALLEST_ESTIMATE = 5e-4
_LOOK_FOR_A_TYPO = (
    "Look for a mistyped coefficient, and give each to full precision, as 1 / 3 for 0.3333"
)


@dataclass(frozen=True, init=False)
class RungeKutta(Solver):
    """An explicit Runge-Kutta method, from its Butcher tableau.

    Stage i is `k[i] = f(t + h Σ a[i, j], u + h Σ a[i, j] k[j])`, and the step ends at
    `u + h Σ b[i] k[i]`. The order conditions are checked. They give a dense output, for saves and
    events, at most one order below the steps', which may take a few more stages. An error estimate
    that is blind to a field of `t` alone, as in Fehlberg's 7(8), gets a term that is not.

    Example:
        Ralston's method, with Euler's for the error estimate:

        >>> ralston = bs.ode.RungeKutta(
        ...     [[0, 0], [2 / 3, 0]], [1 / 4, 3 / 4], order=2, b_error=[-3 / 4, 3 / 4]
        ... )
        >>> bs.ode.solve(lambda t, u: -u, torch.ones(1), (0, 1), solver=ralston).u_final
        tensor([0.3679])

    Args:
        a: [s, s], zero on and above its diagonal. At most 64 stages. Give 6 decimals or more:
            rounding limits the accuracy.
        b: [s], the weights of the solution.
        order: that of `b`, from 1 to 10.
        b_error: [s], `b` less the weights of an embedded method, which makes the steps adaptive.
            Weights that sum to 1 are taken to be the embedded method's own.
        dt: a fixed step, as in `RK4`. `b_error` is then not used.

    Raises:
        ValueError: if the tableau is not explicit, or is not of this order, or if neither `b_error`
            nor `dt` is given.

    References:
        Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I, chapter II, 1993.
    """

    a: tuple[_Numbers, ...]
    b: _Numbers
    order: int
    b_error: _Numbers | None
    dt: float | None

    def __init__(
        self,
        a: Sequence[Sequence[float]] | Tensor | np.ndarray,
        b: Sequence[float] | Tensor | np.ndarray,
        order: int,
        b_error: Sequence[float] | Tensor | np.ndarray | None = None,
        dt: float | None = None,
    ) -> None:
        if b_error is None and dt is None:
            raise ValueError(
                "RungeKutta needs b_error=, the weights of an error estimate, for adaptive steps, "
                "or dt= for fixed ones."
            )
        weights = _read(b, "b")
        matrix = _read(a, "a", (len(weights),) * 2)
        estimate = None if b_error is None else _read(b_error, "b_error", weights.shape).tolist()
        vars(self).update(
            a=tuple(map(tuple, matrix.tolist())),
            b=tuple(weights.tolist()),
            order=count(order, "order", 1, conditions.HIGHEST_TABLEAU_ORDER),
            b_error=estimate and tuple(estimate),
            dt=None if dt is None else positive(dt, "dt"),
        )
        self._tableau()

    def _tableau(self) -> Tableau:
        return _checked(self.a, self.b, self.order, None if self.dt else self.b_error)

    def _method(self, dtype: torch.dtype, device: torch.device) -> Method:
        return ExplicitRungeKutta.of(self._tableau(), dtype, device)


def _read(value: object, name: str, shape: tuple[int, ...] | None = None) -> conditions.Array:
    wanted = f"{list(shape)}, as b has {shape[0]} stages" if shape else f"[1 to {_MOST_STAGES}]"
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise ValueError(f"{name} is a setting, and gets no gradient. Pass {name}.detach().")
        value = value.tolist()
    try:
        numbers = np.array(value, dtype=np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        hint = " Fill short rows with zeros." * (name == "a")
        raise ValueError(
            f"{name} must be plain numbers of shape {wanted}.{hint} ({error})"
        ) from None
    fits = (
        numbers.shape == shape if shape else numbers.ndim == 1 and 0 < numbers.size <= _MOST_STAGES
    )
    if not fits:
        hint = " For a fixed step, pass dt=." * (name == "b_error" and not numbers.ndim)
        hint += " An embedded method's row goes in b_error=." * (name == "b" and numbers.ndim == 2)
        raise ValueError(f"{name} must have shape {wanted}, but has {list(numbers.shape)}.{hint}")
    if not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be finite, but is {numbers.tolist()}.")
    return numbers


@functools.lru_cache(32)
def _checked(
    rows: tuple[_Numbers, ...], weights: _Numbers, order: int, estimate: _Numbers | None
) -> Tableau:
    a, b, error = np.array(rows), np.array(weights), None
    for i, j in np.argwhere(np.triu(a)):
        raise ValueError(
            f"a[{i}][{j}] is {a[i, j]:.6g}, but an explicit method is zero on and above the "
            "diagonal. Row i has the weights of stage i. For a stiff problem, use "
            "bs.ode.Kvaerno5()."
        )
    if not (found := conditions.order_of(a, b)):
        raise ValueError(f"b must sum to 1, but sums to {b.sum():.6g}. {_LOOK_FOR_A_TYPO}.")
    if found < order:
        raise ValueError(
            f"order={order}, but a and b miss the conditions of order {found + 1}. "
            f"{_LOOK_FOR_A_TYPO}. If they are right, pass order={found}."
        )
    if estimate is not None:
        error = b - estimate if conditions.order_of(a, np.array(estimate)) else np.array(estimate)
        if (power := conditions.error_order_of(a, error)) == 1:
            raise ValueError(
                f"b_error sums to {sum(estimate):.6g}, but must sum to 1 as an embedded method's "
                f"weights, or to 0 as b less those. {_LOOK_FOR_A_TYPO}."
            )
        if power is None or abs(error).max() < _SMALLEST_ESTIMATE:
            raise ValueError(
                "b_error estimates an error of zero, up to rounding. It must be b less the weights "
                "of another method on the same stages, of an order below "
                f"{conditions.HIGHEST_TABLEAU_ORDER}. Without such a method, pass dt= instead."
            )
    # Despite rounding, a constant field must be exact, and the slope at the end be recognised.
    ends = np.isclose(a, b, 1e-6, 0).all(1)
    b[b.argmax()] += 1 - b.sum()
    if error is not None:
        error[error.argmax()] -= error.sum()
    a[ends] = b
    return conditions.with_dense_output(a, b, error)

"""Butcher's order conditions: the order of a tableau, and a continuous extension for it.

Weights `b` have order p if `b · Φ(τ) = 1 / τ!` for every rooted tree τ of at most p nodes. An
extension of order q is weights `b(θ)` with `b(θ) · Φ(τ) = θ^|τ| / τ!` up to q nodes. Where the
stages allow none, more are added on an extension of lower order. The trees are nearly 3^p, which
bounds the order.

References:
    Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I, sections II.2 and II.6.
    Enright, Jackson, Nørsett and Thomsen, Interpolants for Runge-Kutta formulas, ACM Transactions
    on Mathematical Software 12, 1986.
"""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from backsweep.ode._solvers._runge_kutta import Tableau

Array: TypeAlias = NDArray[np.float64]

HIGHEST_TABLEAU_ORDER = 10
_MET = 1e-5  # a condition's relative residual, which lets coefficients in float32 pass
_MOST_ADDED = 24
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread the added stages evenly over the step.


def _conditions(a: Array, order: int) -> Iterator[Array]:
    """Yield `τ! Φ(τ)`, [trees, s], for the trees of 1 to `order` nodes."""
    # A tree is a smaller one with one more branch. To list it once, branches come in their order.
    trees = {1: [(np.ones(len(a)), (0, 0))]}  # by size: the row, and the place of the last branch
    for size in range(1, order + 1):
        trees[size] = trees.get(size) or [
            (row * (a @ branch) * (size / (size - part)), (part, place))
            for part in range(1, size)
            for place, (branch, _) in enumerate(trees[part])
            for row, last in trees[size - part]
            if last <= (part, place)
        ]
        yield np.array([row for row, _ in trees[size]])


def order_of(a: Array, b: Array) -> int:
    """Return the order of the weights `b`, up to the highest that is supported."""
    met = [abs(rows @ b - 1).max() < _MET for rows in _conditions(a, HIGHEST_TABLEAU_ORDER)]
    return [*met, False].index(False)


def error_order_of(a: Array, error: Array) -> int | None:
    """Return the power of the step in the error that these weights estimate, if it is supported."""
    sizes = enumerate(_conditions(a, HIGHEST_TABLEAU_ORDER), 1)
    return next((size for size, rows in sizes if abs(rows @ error).max() > _MET), None)


def _solve(rows: Array, wanted: Array, noise: float) -> Array | None:
    """Return the smallest `x` with `rows @ x = wanted`, if there is one."""
    x = np.linalg.lstsq(rows, wanted, noise)[0].astype(np.float64)
    return x if abs(rows @ x - wanted).max() < max(1e-6, 1e3 * noise) else None


def _extension(a: Array, b: Array, order: int, noise: float) -> Array:
    """Return the coefficients of θ, θ², ..., [q, s], for the highest order q up to `order`."""
    blocks = list(_conditions(a, order))
    for q in range(order, 1, -1):
        wanted = np.eye(q).repeat([len(each) for each in blocks[:q]], 0)
        if (dense := _solve(np.vstack(blocks[:q]), wanted, noise)) is not None:
            dense[:, -1] += b - dense.sum(1)  # so that it ends where the step does
            return dense.T
    return b[None]


def _with_quadrature(a: Array, error: Array, power: int, noise: float) -> Array | None:
    """Return an estimate that sees the error of a field of `t` alone, if the stages allow one.

    Some pairs, such as Fehlberg's 7(8), estimate zero there, and would step over any forcing.
    """
    *lower, leading = _conditions(a, power)
    residuals, quadrature = abs(leading @ error), power * a.sum(1) ** (power - 1)
    if abs(quadrature @ error) > 1e-3 * residuals.max():
        return error
    rows = np.vstack([*lower, quadrature])
    term = _solve(rows, np.eye(len(rows))[-1], noise)
    return None if term is None else error + term * max(np.median(residuals), residuals.max() / 100)


def with_dense_output(a: Array, b: Array, error: Array | None) -> Tableau:
    """Return an explicit method, `a` being [s, s], with saves as accurate as its steps."""
    order, stages = order_of(a, b), len(b)
    power = order if error is None else error_order_of(a, error) or order
    # Error control promises the derivatives in time too, up to the third.
    needed = min(order, max(order - 1, 1 if error is None else max(power - 1, 3)))
    noise = max(1e-11, *(abs(rows @ b - 1).max() for rows in _conditions(a, order)))
    has_end = bool((a == b).all(1).any())
    for number in range(has_end, _MOST_ADDED):
        dense, added, estimate = _extension(a, b, order, noise), len(b) - stages, None
        if error is not None:
            estimate = _with_quadrature(a, np.pad(error, (0, added)), power, noise)
        if len(dense) >= needed and (error is None or estimate is not None):
            rows = [row[:n].tolist() for n, row in enumerate(a)][1:]
            weights = None if estimate is None else estimate.tolist()
            added = 0 if weights and any(weights[stages:]) else added
            return Tableau(power, rows, b.tolist(), dense.tolist(), weights, added=added)
        row = (number * _GOLDEN % 1) ** np.arange(1, len(dense) + 1) @ dense if number else b
        a, b = np.pad(np.vstack([a, row]), ((0, 0), (0, 1))), np.pad(b, (0, 1))
    raise ValueError(
        f"No dense output of order {needed} was found for this tableau. Give its coefficients to "
        "the precision of float64, or use bs.ode.Dopri8()."
    )

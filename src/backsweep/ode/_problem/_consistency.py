"""Consistent states of a differential-algebraic equation, at the start and after each event.

`M u` is kept, as charge and momentum are, and the rest of the state is solved from the algebraic
equations. Newton's method is damped by the natural monotonicity test of Deuflhard, Newton Methods
for Nonlinear Problems, 2004. Its matrix is singular exactly if the index is above 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._autodiff._directions import direction
from backsweep.ode._autodiff._implicit_function import differentiable_root, straight_through
from backsweep.ode._indexing import least_column, select
from backsweep.ode._problem._definition import Problem
from backsweep.ode._solution import Status
from backsweep.ode._solvers._interface import VectorField
from backsweep.ode._solvers._jacobians import Jacobian, LinearSolve

_ITERATIONS, _NUDGES = 200, 3
_CONVERGED = 1e-3  # of the tolerance
_LEAST_DAMPING = 1e-12


class Consistent(NamedTuple):
    u: Tensor  # as it was given, in the rows that failed
    status: Tensor
    equation: Tensor  # the one most to blame for a failure


class _Iterate(NamedTuple):
    u: Tensor
    damping: Tensor
    tries: Tensor
    nudges: Tensor
    has_moved: Tensor
    has_converged: Tensor


def make_consistent(
    problem: Problem,
    t: Tensor,
    u: Tensor,
    rows: Tensor,
    modes_at: Callable[[Tensor], Tensor | None] | None = None,
) -> Consistent:
    """Solve for the algebraic states of `rows`, from `u` as a guess. There is no graph.

    Args:
        modes_at: the modes at a state, since the solution may lie on another branch than the guess.
    """

    def field_at(u: Tensor) -> VectorField:
        return (problem if modes_at is None else problem.holding(modes_at(u))).vector_field()

    mass, zero = problem.mass, torch.zeros_like(t)
    assert mass is not None
    rows, eps = rows & u.isfinite().all(1), torch.finfo(u.dtype).eps

    def goes_on(x: _Iterate) -> Tensor:
        has_room = (x.tries < _ITERATIONS) & (x.nudges <= _NUDGES) & (x.damping > _LEAST_DAMPING)
        return rows & has_room & ~x.has_converged

    def iterate(x: _Iterate) -> _Iterate:
        field = field_at(x.u)
        solve, active = _newton_solver(field, field.frozen_jacobian(t, x.u)), goes_on(x)
        peak = x.u.abs().amax(1, keepdim=True)
        scale = problem.tolerance.scale(x.u, x.u)
        change = solve(_residual(field, t, x.u))
        trial = x.u - x.damping.to(u.dtype).unsqueeze(1) * change
        size, next_size = (
            problem.tolerance.norm(each / scale)
            for each in (change, solve(_residual(field_at(trial), t, trial)))
        )
        is_too_short = (next_size == size) & (x.damping < 1)  # Rounding has undone it.
        is_better = (next_size <= (1 - x.damping / 4) * size) | is_too_short
        is_rounding = (size <= 1) | (change.abs() <= 64 * eps * peak).all(1)
        # A guess of zero is often where the equation is flat, or has no value.
        is_lost = active & ~size.isfinite()
        nudged = x.u + mass.free * (1e-3 * (1 + peak))
        damping = torch.where(is_better, (4 * x.damping).clamp(max=1), x.damping / 4)
        return _Iterate(
            select(is_lost, nudged, select(active & is_better, trial, x.u)),
            torch.where(active & ~is_lost, damping, x.damping),
            x.tries + active,
            x.nudges + is_lost,
            x.has_moved | (active & is_better & ~is_lost),
            x.has_converged | (active & ((size <= _CONVERGED) | (is_rounding & ~is_better))),
        )

    last = problem.repeat(goes_on, iterate, _Iterate(u, zero + 1, zero, zero, zero > 0, zero > 0))
    field = field_at(last.u)
    jacobian, residual = field.frozen_jacobian(t, last.u), _residual(field, t, last.u)
    solve, has_value = _newton_solver(field, jacobian), residual.isfinite()
    is_singular = _is_singular(field, jacobian, solve, u) & has_value.all(1)
    status = torch.where(last.has_converged, Status.OK, Status.INCONSISTENT)
    is_higher = is_singular & (last.has_converged | ~last.has_moved)
    status = torch.where(rows, torch.where(is_higher, Status.HIGHER_INDEX, status), Status.OK)

    # Each equation's share in the Newton step that remains.
    shares = (solve(solve(residual), True) * residual).abs()
    shares = select(
        shares.isfinite().all(1), shares, residual.abs().nan_to_num(torch.inf, torch.inf)
    )
    equation = least_column(torch.where(mass.is_algebraic, -shares, 1))
    return Consistent(select(rows & (status == Status.OK), last.u, u), status, equation)


def consistent_tangent(problem: Problem, t: Tensor, u: Tensor, tangent: Tensor) -> Tensor:
    """Return `tangent`, with the algebraic part that the rest of it calls for."""
    if not problem.has_constraints or problem.tangent is None:
        return tangent
    field = problem.tangent_field()
    for _ in range(problem.tangent.order):  # Each order is linear, given those below it.
        both = torch.cat([u, tangent], 1)
        solve = _newton_solver(field, field.frozen_jacobian(t, both))
        tangent = tangent - solve(_residual(field, t, both))[:, u.shape[1] :].nan_to_num(0, 0, 0)
    return tangent


class Restart(NamedTuple):
    """The consistent states `u` that `rows` were given, with the field read at `t` in `modes`.

    The other rows have any point at which the field is sound.
    """

    rows: Tensor
    t: Tensor
    u: Tensor
    modes: Tensor | None

    def of(self, problem: Problem, t: Tensor, guess: Tensor, order: int) -> Tensor:
        """Return them as a function of the time and of what they were solved from."""
        field = problem.holding(self.modes).vector_field(order)
        mass = field.mass
        assert mass is not None
        solve = _newton_solver(field, field.frozen_jacobian(self.t, self.u))
        t, kept = straight_through(self.t, select(self.rows, t, 0)), select(self.rows, guess, 0)

        def residual(u: Tensor) -> Tensor:
            value = torch.where(mass.is_algebraic, field.function(t, u), mass.times(u - kept))
            return select(self.rows, value, 0)

        root = differentiable_root(self.u, residual, lambda value: -solve(value), order)
        return select(self.rows, root, guess)


def _residual(field: VectorField, t: Tensor, u: Tensor) -> Tensor:
    assert field.mass is not None
    return torch.where(field.mass.algebraic(u), field.frozen(t, u), 0)


def _newton_solver(field: VectorField, jacobian: Jacobian, weight: float = 1) -> LinearSolve:
    mass = field.mass
    assert mass is not None
    return jacobian.solver(-weight * mass.is_algebraic.to(mass.values.dtype), mass)


def _is_singular(field: VectorField, jacobian: Jacobian, solve: LinearSolve, u: Tensor) -> Tensor:
    """Rounding may leave a pivot that should be zero. Then it changes with the rows' scale."""
    assert field.mass is not None
    probe = torch.zeros_like(u) + field.mass.is_algebraic * direction(u.shape[1:], 1, u)
    x, other = solve(probe), _newton_solver(field, jacobian, 0.7)(0.7 * probe)
    return ~((x - other).abs().amax(1) < 0.05 * x.abs().amax(1))

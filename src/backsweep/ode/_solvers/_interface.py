"""What a numerical method owes the integration loop, the adjoints and the compiler.

A solver is a `Solver`, which holds the user's settings, and a `Method`, which does the arithmetic.
The rest of the package knows no more of either than is here. A method works on a batch, [B, D], in
which each row has its own step. It reads no tensor on the host.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from backsweep.ode._indexing import RowFunction
from backsweep.ode._solvers._brownian import BrownianPath
from backsweep.ode._solvers._jacobians import Jacobian, LinearSolve
from backsweep.ode._solvers._mass_matrix import MassMatrix


class Interval(NamedTuple):
    """A step of each row, [B]. The field is read from `first` to `last`, which may lie just inside
    the step, in case the field jumps at its ends."""

    h: Tensor
    first: Tensor
    last: Tensor
    start: Tensor | None = None  # the step's own, by which a stochastic method finds its noise

    def at(self, nodes: Tensor) -> Tensor:
        """Return times [s, B] for fractions [s, 1] of the step. 0 and 1 give the ends exactly."""
        return torch.lerp(self.first, self.last, nodes)


class VectorField(NamedTuple):
    """The equation `M u' = f`, as a step may use it.

    Attributes:
        differentiable: `f`, of `t` and the state alone.
        frozen: the same without a graph, of the state and any tangents beside it.
        order: the highest derivative of the step that must be exact. With 0 it needs no graph.
        linearise: from `t`, the state, and whether it needs a graph, to the Jacobian there.
    """

    differentiable: RowFunction
    frozen: RowFunction
    order: int
    linearise: Callable[[Tensor, Tensor, bool], Jacobian] | None = None
    mass: MassMatrix | None = None
    path: BrownianPath | None = None

    @property
    def function(self) -> RowFunction:
        return self.differentiable if self.order else self.frozen

    def jacobian(self, t: Tensor, u: Tensor) -> Jacobian:
        assert self.linearise is not None
        return self.linearise(t, u, self.order > 0)

    def frozen_jacobian(self, t: Tensor, u: Tensor) -> Jacobian:
        return self._replace(order=0).jacobian(t, u)

    def mass_times(self, x: Tensor) -> Tensor:
        return x if self.mass is None else self.mass.times(x)

    def unless_instant(self, value: Tensor, h: Tensor, instead: float = 0) -> Tensor:
        """Replace `value` in the algebraic equations, in rows whose step `h`, [B, 1], is zero.

        There `M - γ h J` is singular. With -1 for `γ h`, those equations give way to their
        derivatives in time, which decide the slope of the algebraic states.
        """
        if self.mass is None or not self.mass.is_singular:
            return value
        return torch.where(self.mass.algebraic(value) & (h == 0), instead, value)

    def stage_solver(self, jacobian: Jacobian, gamma_h: Tensor) -> LinearSolve:
        """Factorise `M - γ h J`, for `gamma_h` [B, 1]."""
        if self.mass is not None and self.mass.is_singular:
            gamma_h = self.unless_instant(gamma_h.expand(-1, len(self.mass.columns)), gamma_h, -1)
        return jacobian.solver(gamma_h, self.mass)

    def damped_slope(
        self, solve: LinearSolve, jacobian: Jacobian, value: Tensor, gamma_h: Tensor
    ) -> Tensor:
        """Return the slope of a linearly implicit Euler step of `gamma_h`, where `f` is `value`."""
        weight = self.unless_instant(gamma_h.expand_as(value), gamma_h, -1)
        return solve(torch.addcmul(self.unless_instant(value, gamma_h), weight, jacobian.by_time))

    def slope(self, t: Tensor, u: Tensor, value: Tensor | None = None) -> Tensor:
        """Return `u'`. It is `f`, whose `value` the caller may have, unless there is a mass."""
        value = self.function(t, u) if value is None else value
        if self.mass is None:
            return value
        jacobian, zero = self.jacobian(t, u), torch.zeros_like(u[:, :1])
        return self.damped_slope(self.stage_solver(jacobian, zero), jacobian, value, zero)


class StepResult(NamedTuple):
    """What a step gives. Each tensor is [B, D].

    Attributes:
        error: the estimate of the local error, whose signs do not matter.
        slopes: what `Method.extension` weighs: the slope at the start, and then terms that are
            zero if the field is constant. The last is a change in the slope over the step.
        carried: `f` at the end, if the method has it, for the next step to begin with.
    """

    end: Tensor
    error: Tensor
    slopes: list[Tensor]
    carried: Tensor | None


class AdjointEquation(Protocol):
    """`λ' = -λ ∂f/∂u` over one step backwards, at the stages of an `AdjointMethod`."""

    h: Tensor  # [B, 1], not negative

    def vjp(self, stage: int, adjoint: Tensor) -> Tensor:
        """Return `h λ ∂f/∂u`, and note `h λ ∂f/∂p`. Call it once for each stage, in order."""

    def jacobian(self, stage: int) -> Jacobian:
        """Return `∂f/∂u`."""


class AdjointMethod(Protocol):
    """A method for the equation of the continuous adjoints.

    Attributes:
        fractions: of the step, at which its stages need the state. `nodes` has them as [s, 1].
        quadrature: the stages' weights in the integrals `∫ λ ∂f/∂p`, and in their errors.
    """

    order: int
    fractions: Sequence[float]
    nodes: Tensor
    quadrature: tuple[Sequence[float], Sequence[float]]

    def adjoint_step(self, equation: AdjointEquation, adjoint: Tensor) -> StepResult:
        """Step `adjoint`, [B, D, ...], back. The result is flattened to [B, n]."""


class Method(ABC):
    """A one-step method, for one dtype and device. Its `repr` and its hash identify its kernels.

    Attributes:
        order: the power of the step to which the error estimate is proportional.
        dense_order: that of the dense output, and with fixed steps the highest derivative in the
            time of a save.
        is_adaptive: whether it has such an estimate.
        is_explicit: whether a step only calls the field, once for each stage. Such a method can
            serve `odeint` on a field with side effects. Any other must serve a mass matrix.
        is_a_stable: whether it damps every decaying mode, at any step.
        needs_exact_jacobian: whether a step's value depends on it, and on `∂f/∂t`.
    """

    order: int
    dense_order: int
    is_adaptive: bool
    is_explicit = False
    is_a_stable = False
    needs_exact_jacobian = False

    @abstractmethod
    def step(
        self, field: VectorField, interval: Interval, u: Tensor, first: Tensor, end_only: bool
    ) -> StepResult:
        """Take a step from `u`, where `f` is `first`.

        Autograd through it is the discrete adjoint's step. With `end_only`, only the end is read.
        """

    @abstractmethod
    def extension(self, theta: Tensor) -> Tensor:
        """Return the dense output's weights, [..., s] in float64, at fractions [..., 1] of a step.

        The state there is `u + θ h Σ weights * slopes`.
        """

    @abstractmethod
    def adjoint_methods(self) -> Sequence[AdjointMethod]:
        """Return the method for the continuous adjoints, and any cheaper one for short steps."""

    def check_size(self, batch: int, size: int) -> None:  # noqa: B027
        """Raise if `batch` states of `size` numbers are too large."""


@dataclass(frozen=True)
class Solver:
    """The base class of the solvers, for annotations. `RungeKutta` takes a method of your own.

    Example:
        >>> solver: bs.ode.Solver = bs.ode.RK4(dt=0.1)
        >>> isinstance(solver, bs.ode.Solver)
        True
    """

    def _method(self, dtype: torch.dtype, device: torch.device) -> Method:
        """Return one object for equal settings. If it is not adaptive, `self.dt` is its step."""
        raise TypeError(f"solver must be one such as bs.ode.Tsit5() or RungeKutta, not {self!r}.")


class AdaptiveSolver(Solver):
    """A solver without settings."""


@functools.wraps(Solver.__init__)
def _refuse_arguments(self: Solver, *arguments: object, **settings: object) -> None:
    if arguments or settings:
        raise TypeError(
            f"{type(self).__name__}() takes no arguments: it chooses its own steps. Give rtol, "
            "atol, first_step or max_step to solve. For a fixed dt, use bs.ode.RK4(dt)."
        )


# Set from outside, so that type checkers and the reference still see an empty signature.
AdaptiveSolver.__init__ = _refuse_arguments  # type: ignore[assignment]

"""What a numerical method owes the integration loop, the adjoints and the compiler.

A solver is a `Solver`, which holds the user's settings, and a `Method`, which does the arithmetic.
The rest of the package knows no more of either than is here. A method works on a batch, [B, D], in
which each row has its own step. It reads no tensor on the host.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from backsweep.ode._indexing import RowFunction


class Interval(NamedTuple):
    """A step of each row, [B]. The field is read from `first` to `last`, which may lie just inside
    the step, in case the field jumps at its ends."""

    h: Tensor
    first: Tensor
    last: Tensor

    def at(self, nodes: Tensor) -> Tensor:
        """Return times [s, B] for fractions [s, 1] of the step. 0 and 1 give the ends exactly."""
        return torch.lerp(self.first, self.last, nodes)


class VectorField(NamedTuple):
    """The right-hand side, as a step may call it.

    Attributes:
        differentiable: of `t` and the state alone.
        frozen: the same without a graph, of the state and any tangents beside it.
        order: the highest derivative of the step that must be exact. With 0 it needs no graph.
        blocks: how many states and tangents lie side by side. They share the state's Jacobian.
        is_transposed: whether the tangents have that Jacobian's transpose.
    """

    differentiable: RowFunction
    frozen: RowFunction
    order: int
    blocks: int = 1
    is_transposed: bool = False


class StepResult(NamedTuple):
    """What a step gives. Each tensor is [B, D].

    Attributes:
        error: the estimate of the local error, whose signs do not matter.
        slopes: what `Method.extension` weighs: the slope at the start, and then terms that are
            zero if the field is constant. The last is a change in the slope over the step.
        carried: the slope at the end, if the method has it, for the next step to begin with.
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

    def jacobians(self, stage: int) -> Tensor:
        """Return `∂f/∂u`, [B, D, D]."""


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
        is_explicit: whether a step only calls the field, once for each stage. Such a method can be
            compiled, and can serve `odeint` on a field with side effects.
        is_a_stable: whether it damps every decaying mode, at any step.
    """

    order: int
    dense_order: int
    is_adaptive: bool
    is_explicit = False
    is_a_stable = False

    @abstractmethod
    def step(
        self, field: VectorField, interval: Interval, u: Tensor, first: Tensor, end_only: bool
    ) -> StepResult:
        """Take a step from `u`, where the slope is `first`.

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

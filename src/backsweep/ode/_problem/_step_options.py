"""What `odeint` may ask of the steps of either pass. The defaults cost nothing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from backsweep.ode._problem._tolerance import Controller
from backsweep.ode._solvers._dense_output import DenseOutput

Time: TypeAlias = Tensor | float


class StepHooks(Protocol):
    """Is told of each try at a step of a solve with one row, in solver time."""

    def before(self, t: Time, t_to: Time, u: Tensor) -> None: ...
    def after(self, is_accepted: Tensor | bool) -> None: ...


class AdjointStepHooks(Protocol):
    """The same for a `BackwardPass`. Fixed steps need not call `after`, in either."""

    def before(self, t: Time, t_to: Time, u: Tensor, of_u: Tensor, backward: Any) -> None: ...
    def after(self, is_accepted: Tensor | bool) -> None: ...


class StepOptions(NamedTuple):
    """Those of the forward pass.

    Attributes:
        perturb: the dtype in which fixed steps read the field one number inside their ends.
        keep_dense: takes each step's number, start, end and dense output. A replay gives them
            again, with a graph.
    """

    controller: Controller = Controller()
    hooks: StepHooks | None = None
    perturb: torch.dtype | None = None
    keep_dense: Callable[[int, Tensor, Tensor, DenseOutput], None] | None = None


class AdjointOptions(NamedTuple):
    """Those of an adjoint's backward pass. Fixed steps read only `hooks`.

    Attributes:
        stops: [N], increasing from -inf: where steps must end, besides the saves and events.
        norm: of the errors over their tolerances: λ's, [1, D], and those of `parameters`.
        parameters: whose integrals `norm` tests; with None, all that the field captures.
        is_seminorm: whether the other integrals go untested.
    """

    controller: Controller = Controller()
    hooks: AdjointStepHooks | None = None
    first_step: float | None = None
    max_step: float | None = None
    max_steps: int | None = None
    stops: Tensor | None = None
    norm: Callable[[Tensor, Sequence[Tensor]], Tensor] | None = None
    parameters: Sequence[Tensor] | None = ()
    is_seminorm: bool = False

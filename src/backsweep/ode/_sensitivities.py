"""The ways in which `solve` can be differentiated. Each works with every callback."""

from dataclasses import dataclass
from typing import TypeAlias

from backsweep.ode._arguments import count


@dataclass(frozen=True)
class DiscreteAdjoint:
    """The exact gradient of the steps taken, each of which is repeated in the backward pass.

    Args:
        checkpoints: the most states that the forward pass keeps; by default, one for each step.
            The backward pass solves again between them, and holds as many at each of
            `log(steps) / log(checkpoints)` levels.
    """

    checkpoints: int | None = None

    def __post_init__(self) -> None:
        if self.checkpoints is not None:
            object.__setattr__(
                self, "checkpoints", count(self.checkpoints, "checkpoints", 1, 2**31)
            )


@dataclass(frozen=True)
class InterpolatingAdjoint:
    """Solve the adjoint equation, with its own error control, along the stored solution.

    Args:
        checkpointing: keep a few states instead, and solve again between them.
    """

    checkpointing: bool = False


@dataclass(frozen=True)
class BacksolveAdjoint:
    """Solve the state backwards beside the adjoint, keeping only saves and events.

    That is unstable for dissipative problems. The backward pass raises if the state drifts.
    """


@dataclass(frozen=True)
class Backprop:
    """Plain autograd through the steps: forward mode, and derivatives up to the third order."""


Sensitivity: TypeAlias = DiscreteAdjoint | InterpolatingAdjoint | BacksolveAdjoint | Backprop

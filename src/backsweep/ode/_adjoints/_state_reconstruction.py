"""Where a continuous adjoint gets the state from, on its way back."""

from collections.abc import Iterable

import torch
from torch import Tensor

from backsweep.ode._adjoints._checkpoints import differs, refuse_changes
from backsweep.ode._problem._definition import Problem
from backsweep.ode._solvers._interface import Interval
from backsweep.ode._stepping._state import SolverState


def inside(problem: Problem, t: Tensor, t_to: Tensor) -> Interval:
    """Return the step back from `t`, which reads the field at neither end."""
    h, resolution = t_to - t, problem.clock.resolution
    middle = torch.add(t, h, alpha=0.5)
    return Interval(
        h, (t - resolution(t)).maximum(middle), (t_to + resolution(t_to)).minimum(middle)
    )


class StateReconstruction:
    """The solution from `start` on, as far as the adjoint has yet to go back over it."""

    advice: str

    def __init__(
        self, problem: Problem, start: SolverState, samples: Iterable[SolverState]
    ) -> None:
        self.problem, self.start = problem, start
        self.has_drifted = changed = torch.zeros_like(start.active)
        for each in samples:
            if each.slope is not None:
                slope = problem.frozen.holding(each.modes).field(each.t_slope, each.u)
                changed = changed | (differs(slope, each.slope) & each.active)
        refuse_changes(changed)

    def horizon(self, t: Tensor) -> Tensor:
        """Return how far back a step from `t` may go."""
        return self.start.t

    def states(
        self, t: Tensor, t_to: Tensor, target: Tensor, times: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return the states at the `times` [B, s] of a step, and any error over the tolerance.

        No event lies between `target` and `t`. At either, the side towards the other counts.
        """
        raise NotImplementedError

    def skip(self, rows: Tensor) -> None:
        """Learn that `rows` go straight to their next stop."""

    def keep(self, is_kept: Tensor) -> None:
        """Learn whether that step was accepted."""

    def meet(self, rows: Tensor, known: Tensor, then: Tensor | None = None) -> None:
        """Learn the state that the forward pass had here, and what it was just before."""

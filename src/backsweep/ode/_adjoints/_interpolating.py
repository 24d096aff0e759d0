"""The interpolating adjoint: the state comes from the forward pass's dense output.

With checkpoints, each segment is solved again for its dense output, and then let go.

References:
    Serban and Hindmarsh, CVODES, the sensitivity-enabled ODE solver in SUNDIALS, ASME IDETC, 2005.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from backsweep.ode._adjoints._backward_pass import BackwardPass, History
from backsweep.ode._adjoints._continuous import continuous_adjoint
from backsweep.ode._adjoints._state_reconstruction import StateReconstruction
from backsweep.ode._indexing import take, take_one
from backsweep.ode._problem._definition import Problem
from backsweep.ode._solvers._dense_output import DenseOutput, interpolate
from backsweep.ode._stepping._state import StepRecord

# A backward step spans no more forward steps, so that it cannot miss what they saw.
_FORWARD_STEPS = 3

ADVICE = (
    "The adjoint's steps became too small or too many: the field's derivative may be infinite, or "
    "stiff. Use solver=bs.ode.Rodas5P(), or sensitivity=bs.ode.DiscreteAdjoint()."
)


def interpolating_adjoint(history: History, backward: BackwardPass) -> list[Tensor]:
    segments = history.checkpoints.segments(backward.problem)
    return continuous_adjoint(
        history, backward, (_Interpolated(backward.problem, x) for x in segments)
    )


class _Interpolated(StateReconstruction):
    advice = ADVICE

    def __init__(self, problem: Problem, steps: Sequence[StepRecord]) -> None:
        super().__init__(problem, steps[0].start, (step.start for step in steps))
        parts = zip(*(step.dense for step in steps if step.dense), strict=True)
        dense = DenseOutput(*(torch.stack(part, 1) for part in parts))
        advanced = torch.stack([step.end.t for step in steps], 1) > dense.t
        self._starts, self._order = torch.where(advanced, dense.t, torch.inf).sort(dim=1)
        self._dense = dense

    def _before(self, t: Tensor) -> Tensor:
        """Return the step that ends at or after `t`, [B, 1]."""
        return (torch.searchsorted(self._starts, t.unsqueeze(1).contiguous()) - 1).clamp(min=0)

    def horizon(self, t: Tensor) -> Tensor:
        return take_one(self._starts, (self._before(t)[:, 0] - (_FORWARD_STEPS - 1)).clamp(min=0))

    def states(
        self, t: Tensor, t_to: Tensor, target: Tensor, times: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        index = torch.searchsorted(self._starts, torch.maximum(times, target[:, None]), right=True)
        index = take(self._order, (index - 1).clamp(min=0).minimum(self._before(t)))
        starts, h, u, slopes = (take(part, index) for part in self._dense)
        return interpolate(self.problem.method, h, u, slopes, times - starts), None

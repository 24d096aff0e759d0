"""The backsolve adjoint: the state is solved backwards, beside the adjoint.

It is put right at each save and event, and the pass raises if it had drifted by then.
"""

import torch
from torch import Tensor

from backsweep.ode._adjoints._backward_pass import BackwardPass, History
from backsweep.ode._adjoints._continuous import continuous_adjoint
from backsweep.ode._adjoints._state_reconstruction import StateReconstruction, inside
from backsweep.ode._autodiff._row_derivatives import row_jacobians
from backsweep.ode._indexing import select
from backsweep.ode._solvers._dense_output import DenseOutput

_DRIFT = 200  # tolerances
_MOST_DRIFT = 0.05  # of the state
_HOPELESS = 100  # the logarithm of a growth of errors that no precision survives


def backsolve_adjoint(history: History, backward: BackwardPass) -> list[Tensor]:
    return continuous_adjoint(history, backward, [_Backsolved(history, backward)])


class _Backsolved(StateReconstruction):
    advice = (
        "Solved backwards, the state left the forward solution, as it does when the problem is "
        "dissipative or stiff. Use sensitivity=bs.ode.InterpolatingAdjoint(checkpointing=True)."
    )

    def __init__(self, history: History, backward: BackwardPass) -> None:
        super().__init__(backward.problem, backward.record.start, history.checkpoints.checkpoints)
        self._sweep, self._u = backward, history.end.u
        self._next = self._u
        self._peak, self._is_known = self._u.abs().amax(1, keepdim=True), ~self.has_drifted

    def skip(self, rows: Tensor) -> None:
        self._is_known = self._is_known & ~rows

    def states(
        self, t: Tensor, t_to: Tensor, target: Tensor, times: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        problem, u, is_moving = self._sweep.problem, self._u, t_to < t
        interval = inside(problem, t, t_to)
        stages = problem.step(interval, u, problem.frozen.field(interval.first, u))
        if problem.method.is_a_stable:  # It would crawl for long before any drift showed.
            jacobians = row_jacobians(lambda x: problem.differentiable_slope(interval.first, x), u)
            growth = -jacobians.diagonal(0, 1, 2).mean(1) * (t - target)
            self.has_drifted = self.has_drifted | (is_moving & (growth > _HOPELESS))
        self._next = select(is_moving, stages.end, u)
        ratio = torch.where(is_moving, problem.tolerance.ratio(stages.error, u, stages.end), 0)
        dense = DenseOutput.spanning(t, interval.h, u, stages)
        return dense.at(problem.method, times - t[:, None]), ratio

    def keep(self, is_kept: Tensor) -> None:
        self._u = torch.where(is_kept, self._next, self._u)
        self._peak = torch.maximum(self._peak, self._u.abs().amax(1, keepdim=True))

    def meet(self, rows: Tensor, known: Tensor, then: Tensor | None = None) -> None:
        rtol, atol, _ = self.problem.tolerance
        share = (_DRIFT * rtol).clamp(1e3 * torch.finfo(known.dtype).eps, _MOST_DRIFT)
        is_far = (self._u - known).abs() > share * self._peak + _DRIFT * atol
        self.has_drifted = self.has_drifted | (rows & self._is_known & is_far.any(1))
        self._is_known = self._is_known | rows
        self._u = select(rows, known if then is None else then, self._u)
        self._peak = select(rows, self._u.abs().amax(1, keepdim=True), self._peak)

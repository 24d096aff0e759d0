"""Where a continuous adjoint gets the state from, on its way back."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from backsweep.ode._adjoints._backward_pass import BackwardPass, History
from backsweep.ode._adjoints._checkpoints import differs, refuse_changes
from backsweep.ode._autodiff._row_derivatives import row_jacobians
from backsweep.ode._problem._definition import Problem, SolverState, StepRecord
from backsweep.ode._rows import select, take, take_one
from backsweep.ode._solvers._runge_kutta import DenseOutput, Interval, interpolate

_FORWARD_STEPS = (
    3  # A backward step spans no more forward steps, so that it cannot miss what they saw.
)
_DRIFT = 200  # tolerances
_MOST_DRIFT = 0.05  # of the state
_HOPELESS = 100  # the logarithm of a growth of errors that no precision survives


def inside(problem: Problem, t: Tensor, t_to: Tensor) -> Interval:
    """Return the step back from `t`, which reads the field at neither end."""
    h, resolution = t_to - t, problem.clock.resolution
    middle = torch.add(t, h, alpha=0.5)
    return Interval(
        h, (t - resolution(t)).maximum(middle), (t_to + resolution(t_to)).minimum(middle)
    )


class StateReconstruction:
    """The solution from `start` on, as far as it is still to be walked."""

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


class _Interpolated(StateReconstruction):
    advice = (
        "The adjoint's steps became too small or too many: the field's derivative may be infinite, "
        "or stiff. Use solver=bs.ode.Kvaerno5(), or sensitivity=bs.ode.DiscreteAdjoint()."
    )

    def __init__(self, problem: Problem, steps: Sequence[StepRecord]) -> None:
        super().__init__(problem, steps[0].start, (step.start for step in steps))
        parts = zip(*(step.dense for step in steps if step.dense), strict=True)
        outputs = DenseOutput(*(torch.stack(part, 1) for part in parts))
        advanced = torch.stack([step.end.t for step in steps], 1) > outputs.t
        self._starts, self._order = torch.where(advanced, outputs.t, torch.inf).sort(dim=1)
        self._outputs = outputs

    def _before(self, t: Tensor) -> Tensor:
        """Return the piece that ends at or after `t`, [B, 1]."""
        return (torch.searchsorted(self._starts, t.unsqueeze(1).contiguous()) - 1).clamp(min=0)

    def horizon(self, t: Tensor) -> Tensor:
        return take_one(self._starts, (self._before(t)[:, 0] - (_FORWARD_STEPS - 1)).clamp(min=0))

    def states(
        self, t: Tensor, t_to: Tensor, target: Tensor, times: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        index = torch.searchsorted(self._starts, torch.maximum(times, target[:, None]), right=True)
        index = take(self._order, (index - 1).clamp(min=0).minimum(self._before(t)))
        starts, h, u, slopes = (take(part, index) for part in self._outputs)
        return interpolate(self.problem.method, h, u, slopes, times - starts), None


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
        if problem.method.tableau.diagonal:  # It would crawl for long before any drift showed.
            jacobians = row_jacobians(lambda x: problem.system.field(interval.first, x), u)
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


def interpolated(history: History, backward: BackwardPass) -> Iterator[StateReconstruction]:
    for steps in history.checkpoints.segments(backward.problem):
        yield _Interpolated(backward.problem, steps)


def backsolved(history: History, backward: BackwardPass) -> Iterator[StateReconstruction]:
    yield _Backsolved(history, backward)

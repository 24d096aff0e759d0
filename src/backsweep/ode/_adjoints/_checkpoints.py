"""What is kept of the steps for the backward pass: all, or checkpoints to solve again from."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from backsweep.ode._host_sync import largest
from backsweep.ode._problem._definition import Problem
from backsweep.ode._solution import SolveError
from backsweep.ode._stepping._loop import integration_loop
from backsweep.ode._stepping._state import SolverState, StepRecord

CHANGED = (
    "f or a callback gave another result when the solve was repeated for its gradient. They must "
    "be deterministic, so turn dropout off, or use bs.ode.odeint, which does not repeat a call. "
    "With an adjoint, nothing that they read may change before the backward pass either: call it "
    "first, or pass sensitivity=bs.ode.Backprop(), which keeps its graph."
)


def differs(value: Tensor, expected: Tensor, origin: Tensor | None = None) -> Tensor:
    """Return the rows in which two results [..., D] of `origin` differ by more than rounding."""
    size = expected.abs() if origin is None else torch.maximum(expected.abs(), origin.abs())
    allowed = size.amax(-1) * (64 * torch.finfo(expected.dtype).eps)
    return ~((value - expected).abs().amax(-1) <= allowed) & allowed.isfinite()


def refuse_changes(rows: Tensor) -> None:
    if largest(rows)[0]:
        raise SolveError(CHANGED)


class Checkpoints:
    """Online, recursive checkpointing, at a stride that doubles whenever there are too many.

    The backward pass solves each segment again, and treats it alike. So n steps take
    `log(n) / log(limit)` levels, each with `limit` states in memory and one more forward pass.

    Args:
        limit: the most checkpoints, and the longest segment. With None every step is kept.
        keeps_dense: whether the steps keep their dense output.
        stride: the steps between checkpoints at first; by default, `limit`.
    """

    def __init__(self, limit: int | None, keeps_dense: bool, stride: int | None = None) -> None:
        self.limit, self._keeps_dense = limit and max(limit, 2), keeps_dense
        self._steps: list[StepRecord] = []
        self.checkpoints: list[SolverState] = []
        self._stride, self._count = stride or self.limit or 1, 0

    def add(self, step: StepRecord) -> None:
        self._end = step.end
        if self._keeps_all(self._count + 1):
            start, end = (x._replace(tangent=None, tangent_slope=None) for x in step[:2])
            dense = step.dense if self._keeps_dense else None
            self._steps.append(step._replace(start=start, end=end, dense=dense))
        else:
            self._steps.clear()
        if self.limit is not None and self._count % self._stride == 0:
            self.checkpoints.append(step.start)
            if len(self.checkpoints) > self.limit:
                self.checkpoints, self._stride = self.checkpoints[::2], 2 * self._stride
        self._count += 1

    def _keeps_all(self, count: int) -> bool:
        return self.limit is None or count <= self.limit

    def segments(self, problem: Problem) -> Iterator[list[StepRecord]]:
        if self.limit is None or self._keeps_all(self._count):
            yield self._steps
            return
        for start, end in reversed([*itertools.pairwise([*self.checkpoints, self._end])]):
            length = end.steps - start.steps
            inner = Checkpoints(self.limit, self._keeps_dense)
            for step in itertools.islice(integration_loop(problem, start), length):
                inner.add(step)
            found = inner._end
            refuse_changes(
                differs(found.u, end.u)
                | differs(found.t.unsqueeze(1), end.t.unsqueeze(1))
                | (found.events != end.events)
            )
            yield from inner.segments(problem)

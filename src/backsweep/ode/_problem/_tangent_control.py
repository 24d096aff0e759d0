"""Error control on a derivative, so that the steps resolve it as well as the solution.

A state at rest allows steps that are far too long for its sensitivities. So the solver also
integrates one tangent, `δ' = ∂f/∂u δ + ∂f/∂p v`, for a fixed pseudo-random direction `v` in all
that the field captures, and tests its error too. That is CVODES's sensitivity error test
(Serban and Hindmarsh, 2005), with one column for any number of parameters. The tangent only chooses
steps: no gradient is taken from it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._autodiff._directions import direction
from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._time_span import Clock
from backsweep.ode._problem._tolerance import Tolerance, smallest_step
from backsweep.ode._solvers._interface import Interval, StepResult
from backsweep.ode._solvers._jacobians import Jacobian

_SLACK, _KINKED_SLACK = 1.5, 10  # the tangent's tolerance over the state's
_LARGEST = 1e20


def _stricter(tolerance: Tensor, factor: float, enough: float) -> Tensor:
    """Return `factor * tolerance`, but tighten nothing past `enough`."""
    return torch.maximum(factor * tolerance, tolerance.clamp(max=enough))


class TangentControl(NamedTuple):
    """How a solve carries its tangent. For second derivatives it is three, side by side.

    Attributes:
        field: from `t` and the state beside its tangents, [B, 2^order D], to their slopes.
        impulse: what stands for the derivative of a start or an affect, as wide as the tangent.
        initial: the tangent at the start.
        strict: the tolerance on the tangent's size, as opposed to its change over a step.
        has_kinks: whether the tangent's slope may jump, as it does with ReLU.
        is_transposed: whether `field` applies the Jacobian's transpose, which has the same rates.
        linearise: from the arguments of `field` to its Jacobian, if the steps need that exactly.
    """

    field: RowFunction
    order: int
    impulse: Tensor
    initial: Tensor
    tolerance: Tolerance
    clock: Clock
    strict: Tolerance
    has_kinks: bool
    is_transposed: bool
    linearise: Callable[..., Jacobian] | None = None

    @classmethod
    def of(
        cls,
        field: RowFunction,
        order: int,
        tolerance: Tolerance,
        clock: Clock,
        start: Tensor | float,
        has_kinks: bool = False,
        is_transposed: bool = False,
    ) -> "TangentControl":
        """`start` is 1 if derivatives in the initial state are wanted, and else 0."""
        rtol, atol, sizes = tolerance
        impulse = direction([(2**order - 1) * rtol.shape[1]], 0, rtol).expand(len(rtol), -1)
        initial = impulse * (torch.zeros_like(rtol[:, 0]) + start).to(rtol.dtype).unsqueeze(1)
        # A steady part must not hide a transient. And a derivative is in other units than the
        # state, so it may be far smaller.
        strict = Tolerance(_stricter(rtol, 1e-2, 1e-7), _stricter(atol, 1e-4, 1e-11), sizes)
        return cls(
            field, order, impulse, initial, tolerance, clock, strict, has_kinks, is_transposed
        )

    def ratio(self, interval: Interval, tangent: Tensor, stages: StepResult, u: Tensor) -> Tensor:
        """Return a step's error over the tolerance, [B]; 0 where the tangent is not finite."""
        parts = [each.detach() for each in (tangent, stages.end, stages.error, stages.slopes[-1])]
        if self.order > 1:
            parts = [each.unflatten(1, (-1, u.shape[1])).transpose(0, 1) for each in parts]
        (start, end, error, turn), t = parts, interval.first.detach()
        size, tolerance = torch.maximum(start.abs(), end.abs()), self.tolerance

        # No step can do better than the rounding of the state, the time and the tangent.
        eps = torch.finfo(u.dtype).eps
        floor = torch.add(self.strict.atol, u.abs().amax(1, keepdim=True), alpha=eps)
        floor = floor.minimum(tolerance.atol)
        floor = torch.addcmul(floor, self.clock.resolution(t).to(u.dtype).unsqueeze(1), turn.abs())
        floor = torch.add(floor, size.amax(-1, keepdim=True), alpha=4 * eps)
        # The estimate has rounding of its own, which would keep short steps from growing.
        change, error = (end - start).abs(), error.abs()
        error = torch.sub(error, change.amax(-1, keepdim=True), alpha=4 * eps).maximum(error / 30)

        if self.has_kinks:  # No step resolves a jump in the slope relative to that step's change.
            allowed = torch.addcmul(floor, tolerance.rtol, size, value=_KINKED_SLACK)
        else:
            allowed = torch.addcmul(floor, self.strict.rtol, size, value=_SLACK)
            allowed = torch.addcmul(allowed, tolerance.rtol, change, value=_SLACK)
        ratio = tolerance.norm(error / allowed)
        # A derivative that is singular must not end a solve whose state is not.
        has_room = interval.h.detach() > 1e3 * smallest_step(t)
        return (ratio.amax(0) if self.order > 1 else ratio).nan_to_num(0, 0) * has_room

    def jitter(self, interval: Interval, tangent: Tensor) -> Tensor:
        """Return a small perturbation, to add to the tangent after an explicit step.

        One that had come to rest, to the last bit, would let the steps outgrow their stability. The
        perturbation varies, or the step size would settle where it is undone.
        """
        phase = (2.4 * interval.first / interval.h).detach().cos().nan_to_num(0)
        share = (phase + phase.sign()).to(tangent.dtype).unsqueeze(1)
        least = 32 * torch.finfo(tangent.dtype).eps
        if self.has_kinks:  # One that is lost in the tolerance would only blur the test.
            size = (4 * _KINKED_SLACK * self.tolerance.rtol[:, :1]).clamp(least, 0.1)
            return share * size * tangent
        return share * least * tangent

    def bounded(self, tangent: Tensor, slope: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Scale down a tangent that would overflow, as it does in a long chaotic solve."""
        tangent = tangent.nan_to_num(0, 0, 0)
        factor = (_LARGEST / tangent.abs().amax(1, keepdim=True)).clamp(max=1)
        return tangent * factor, None if slope is None else slope * factor


def split(stages: StepResult, width: int) -> tuple[StepResult, StepResult]:
    """Part the state, which is the first `width` columns, from its tangents."""

    def part(columns: slice) -> StepResult:
        end, error, slopes, carried = stages
        parts = [each[:, columns] for each in slopes]
        own = None if carried is None else carried[:, columns]
        return StepResult(end[:, columns].clone(), error[:, columns], parts, own)

    return part(slice(width)), part(slice(width, None))

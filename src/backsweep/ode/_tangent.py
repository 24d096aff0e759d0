"""Error control on a derivative, so that the steps resolve it as well as the solution.

A state at rest allows steps that are far too long for its sensitivities. So the solver also
integrates one tangent, `δ' = ∂f/∂u δ + ∂f/∂p v`, for a fixed pseudo-random direction `v` in all
that the field captures, and tests its error too. That is CVODES's sensitivity error test
(Serban and Hindmarsh, 2005), with one column for any number of parameters. The tangent only chooses
steps: no gradient is taken from it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._controller import Tolerance, smallest_step
from backsweep.ode._directions import direction
from backsweep.ode._runge_kutta import Interval, Stages
from backsweep.ode._system import Function
from backsweep.ode._timetable import Clock

_SLACK, _KINKED_SLACK = 3, 10  # the tangent's tolerance over the state's
_LARGEST = 1e20


def _stricter(tolerance: Tensor, factor: float, enough: float) -> Tensor:
    """Return `factor * tolerance`, but tighten nothing past `enough`."""
    return torch.maximum(factor * tolerance, tolerance.clamp(max=enough))


class TangentControl(NamedTuple):
    """How a solve carries its tangent. For second derivatives it is three, side by side.

    Attributes:
        field: from `t` and the state beside its tangents, [B, 2^order D], to their slopes.
        start: 1 if derivatives in the initial state are wanted, and else 0.
        has_kinks: whether the tangent's slope may jump, as it does with ReLU.
        is_transposed: whether `field` applies the Jacobian's transpose, which has the same rates.
    """

    field: Function
    order: int
    start: Tensor | float
    has_kinks: bool
    is_transposed: bool = False

    def impulse(self, u: Tensor) -> Tensor:
        """Return what stands for the derivative of a start or an affect, as wide as the tangent."""
        return direction([(2**self.order - 1) * u.shape[1]], 0, u).expand(len(u), -1)

    def initial(self, u: Tensor) -> Tensor:
        return self.impulse(u) * (torch.zeros_like(u[:, 0]) + self.start).to(u.dtype).unsqueeze(1)

    def ratio(
        self,
        tolerance: Tolerance,
        clock: Clock,
        interval: Interval,
        tangent: Tensor,
        stages: Stages,
        u: Tensor,
    ) -> Tensor:
        """Return a step's error over the tolerance, [B]; 0 where the tangent is not finite."""
        start, end, error, turn = (
            each.detach().unflatten(1, (-1, tolerance.rtol.shape[1])).transpose(0, 1)
            for each in (tangent, stages.end, stages.error, stages.slopes[-1])
        )
        size = torch.maximum(start.abs(), end.abs())
        # Against its size alone, a steady part would hide a transient. But no step resolves a
        # jump in the slope relative to the change over that step.
        if self.has_kinks:
            relative = _KINKED_SLACK * tolerance.rtol * size
        else:
            of_size = _stricter(tolerance.rtol, 1e-2, 1e-7) * size
            relative = _SLACK * torch.addcmul(of_size, tolerance.rtol, (end - start).abs())
        # A derivative is in other units than the state, and may be far smaller.
        atol = _stricter(tolerance.atol, 1e-4, 1e-11)
        # No step can do better than the rounding of the state, the tangent and the time.
        eps, hair = torch.finfo(u.dtype).eps, clock.hair(interval.first.detach()).to(u.dtype)
        floor = torch.minimum(tolerance.atol, atol + eps * u.abs().amax(1, keepdim=True))
        floor = torch.addcmul(
            floor + 4 * eps * size.amax(2, keepdim=True), hair.unsqueeze(1), turn.abs()
        )
        ratio = tolerance.norm(error / (floor + relative)).amax(0)
        # A derivative that is singular must not end a solve whose state is not.
        has_room = interval.h.detach() > 1e3 * smallest_step(interval.first.detach())
        return ratio.nan_to_num(0, 0) * has_room

    def bounded(self, tangent: Tensor, slope: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Scale down a tangent that would overflow, as it does in a long chaotic solve."""
        tangent = tangent.nan_to_num(0, 0, 0)
        factor = (_LARGEST / tangent.abs().amax(1, keepdim=True)).clamp(max=1)
        return tangent * factor, None if slope is None else slope * factor


def split(stages: Stages, width: int) -> tuple[Stages, Stages]:
    """Part the state, which is the first `width` columns, from its tangents."""

    def part(columns: slice) -> Stages:
        end, error, slopes, last = stages
        parts = [each[:, columns] for each in slopes]
        return Stages(end[:, columns].clone(), error[:, columns], parts, last[:, columns])

    return part(slice(width)), part(slice(width, None))

"""How large a step's error may be, and how small the step."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

_Time = TypeVar("_Time", Tensor, float)


class Tolerance(NamedTuple):
    rtol: Tensor  # [B, D]
    atol: Tensor  # [B, D]
    sizes: Sequence[int]  # of the state's tensors, each of which must meet it alone

    def scale(self, u: Tensor, other: Tensor) -> Tensor:
        return torch.addcmul(self.atol, self.rtol, torch.maximum(u.abs(), other.abs()))

    def norm(self, scaled: Tensor) -> Tensor:
        """Return the largest root mean square of any of the state's tensors, [..., B], float64."""
        parts = scaled.split(list(self.sizes), -1) if len(self.sizes) > 1 else [scaled]
        norms = [
            torch.linalg.vector_norm(part, dim=-1, dtype=torch.float64) / math.sqrt(size)
            for part, size in zip(parts, self.sizes, strict=True)
            if size
        ]
        return torch.stack(norms).amax(0) if len(norms) > 1 else norms[0]

    def ratio(self, error: Tensor, u: Tensor, end: Tensor) -> Tensor:
        """Return a step's error over the tolerance; NaN if it did not end on finite numbers."""
        return self.norm(error.add(end, alpha=0) / self.scale(u, end))


class Controller(NamedTuple):
    """The settings of step-size control.

    Attributes:
        safety: the share that is taken of the step that would just meet the tolerance.
        shrink, grow: the least and the largest factor from one step to the next.
        min_step: a step this short is accepted, whatever its error, if it is finite.
        dtype: to which the ends of the steps are rounded.
    """

    safety: float = 0.9
    shrink: float = 0.2
    grow: float = 10.0
    min_step: float = 0.0
    dtype: torch.dtype = torch.float64

    def excused(self, ratio: Tensor, taken: Tensor, wanted: Tensor | float) -> Tensor:
        """Return the error ratio that counts. Rounding may make a step longer than was `wanted`."""
        if not self.min_step:
            return ratio
        is_shortest = (taken <= self.min_step) | (wanted <= self.min_step)
        return torch.where(is_shortest & ratio.isfinite(), ratio.clamp(max=1), ratio)

    def floored(self, h: Tensor, ratio: Tensor) -> Tensor:
        """Return the next step. One that was not finite may shrink further, or it would recur."""
        return torch.where(ratio.isfinite(), h.clamp(min=self.min_step), h) if self.min_step else h

    def end_of(self, t: Tensor, h: Tensor) -> Tensor:
        """Return `t + h`, rounded towards `t` so that a rejected step cannot come back."""
        end = t + h
        if self.dtype == torch.float64:
            return end
        near = end.to(self.dtype)
        near = torch.where(
            (near - end) * h > 0, near.nextafter(-h.sign().to(near) * math.inf), near
        )
        return torch.where((near - t) * h > 0, near, end)


def smallest_step(t: _Time) -> _Time:
    return abs(t) * (4 * torch.finfo(torch.float64).eps) + 1e-40

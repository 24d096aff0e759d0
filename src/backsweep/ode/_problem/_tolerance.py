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


def smallest_step(t: _Time) -> _Time:
    return abs(t) * (4 * torch.finfo(torch.float64).eps) + 1e-40

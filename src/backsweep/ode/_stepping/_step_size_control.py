"""Step sizes, for each sample. Hairer, Nørsett and Wanner, Solving ODEs I, section II.4."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from backsweep.ode._problem._system import RowFunction

_Time = TypeVar("_Time", Tensor, float)

_SAFETY, _SHRINK, _GROW = 0.9, 0.2, 10.0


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


def first_step(
    field: RowFunction,
    order: int,
    tolerance: Tolerance,
    t: Tensor,
    u: Tensor,
    slope: Tensor,
    room: Tensor,
) -> Tensor:
    """Guess a step from the first two derivatives, looking at most `room` ahead."""
    scale = tolerance.scale(u, u)
    size, speed = tolerance.norm(u / scale), tolerance.norm(slope / scale)
    trial = torch.where((size > 1e-5) & (speed > 1e-5), 0.01 * size / speed, 1e-6).minimum(room)
    turn = field(t + trial, torch.addcmul(u, trial.to(u.dtype)[:, None], slope)) - slope
    pace = torch.maximum(speed, tolerance.norm(turn / scale) / trial)
    guess = torch.minimum(100 * trial, (0.01 / pace) ** (1 / order))
    return guess.nan_to_num(1e-6, 1e-6).maximum(1e3 * smallest_step(t))


def next_step(order: int, ratio: Tensor, taken: Tensor, wanted: Tensor | float) -> Tensor:
    """Return the step after one of length `taken`. One cut short of `wanted` is no guide down."""
    factor = (_SAFETY * ratio ** (-1 / order)).nan_to_num(_SHRINK, _GROW).clamp(_SHRINK, _GROW)
    return torch.maximum(factor * taken, wanted * (factor >= 1))


def smallest_step(t: _Time) -> _Time:
    return abs(t) * (4 * torch.finfo(torch.float64).eps) + 1e-40

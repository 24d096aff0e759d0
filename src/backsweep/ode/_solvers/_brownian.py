"""Brownian motion on the grid `t0 + n dt`, as a pure function of a key for each row.

The increment of cell `n` is computed from the key and `n`, so no path is stored, and any part of a
solve can be repeated. A stop inside a cell takes its value from a Brownian bridge. Between those
points the path is straight, which is where saves and crossings read it.

The solver's state ends in the columns that place it on the path: how far the path is from the
cell's chord, the cell's number, and how many stops the cell has had. Derivatives in the time of a
crossing or a stop then follow from the steps.

References:
    Steele, Lea and Flood, Fast splittable pseudorandom number generators, OOPSLA 2014.
    Box and Muller, A note on the generation of random normal deviates, Annals of Mathematical
    Statistics 29, 1958.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

COUNTERS = 2  # columns
MOST_CELLS = 2**24  # that float32 can count

_UNIT = 2.0**-40  # of a counter, which must not look large beside the state
_GAMMA, _FIRST, _SECOND = (
    each - 2**64 for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def _shifted(bits: Tensor, places: int) -> Tensor:
    return torch.bitwise_right_shift(bits, places) & ((1 << 64 - places) - 1)


def split_mix(seed: Tensor, count: Tensor) -> Tensor:
    """Return SplitMix64's output number `count`. The products wrap around."""
    bits = seed + count * _GAMMA
    bits = (bits ^ _shifted(bits, 30)) * _FIRST
    bits = (bits ^ _shifted(bits, 27)) * _SECOND
    return bits ^ _shifted(bits, 31)


def normals(seeds: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Return `width` standard normal numbers for each of `seeds`, [..., 1]."""
    bits = split_mix(seeds, torch.arange(1, (width + 3) // 2, device=seeds.device))
    high, low = (
        (each.to(dtype) + 0.5) * 2.0**-32 for each in (_shifted(bits, 32), bits & 2**32 - 1)
    )
    radius, angle = (-2 * high.log()).sqrt(), 2 * math.pi * low
    return torch.cat([radius * angle.cos(), radius * angle.sin()], -1)[..., :width]


class PathStep(NamedTuple):
    rate: Tensor  # [B, M]: the path's slope over a step
    drift: Tensor  # [B, M + COUNTERS]: that of the state's own columns
    end: Tensor  # those columns after the step


class BrownianPath(NamedTuple):
    """
    Attributes:
        keys, start: [B or 1].
        direction: ±1 for each row, if any runs backwards.
        eps: the rounding of the given times, within which a stop is on the grid.
    """

    keys: Tensor
    width: int
    start: Tensor
    dt: Tensor | float
    direction: Tensor | None
    eps: Tensor | float

    def cell_end(self, u: Tensor) -> Tensor:
        """Return when the cell of each row's state ends."""
        return self.start + (u[:, -2].detach().double() / _UNIT + 1) * self.dt

    def tie(self, t: Tensor) -> Tensor:
        """Return how near to a point of the grid `t` must be to count as that."""
        rounding = 2 * self.eps * torch.maximum(t.detach().abs(), self.start.abs())
        return (rounding + 1e-6 * self.dt).clamp(max=0.05 * self.dt)

    def step(self, t: Tensor, h: Tensor, u: Tensor) -> PathStep:
        dtype, gap = u.dtype, u[:, -self.width - COUNTERS : -COUNTERS]
        cell, stops = (u[:, -COUNTERS:].detach() / _UNIT).long().unbind(1)
        room = self.cell_end(u) - t
        left = room - h
        is_last = (h > 0) & (left <= self.tie(t + h))
        is_inside = (h > 0) & ~is_last

        streams = torch.stack([cell, cell + (stops + 1) * 2**32], 1)
        seeds = split_mix(self.keys.unsqueeze(1), streams).unsqueeze(2)
        of_cell, of_stop = normals(seeds, self.width, dtype).unbind(1)
        room = torch.where(room > 0, room, 1)
        spread = (torch.where(is_inside, left, 1) / torch.where(is_inside, room * h, 1)).sqrt()
        pull, spread, scale = (
            each.to(dtype).unsqueeze(1)
            for each in (1 / room, spread * is_inside, (torch.zeros_like(t) + self.dt) ** -0.5)
        )
        bridge = spread * of_stop - pull * gap

        moved = torch.addcmul(gap, h.to(dtype).unsqueeze(1), bridge) * ~is_last.unsqueeze(1)
        counters = (
            torch.stack([cell + is_last, (stops + is_inside) * ~is_last], 1).to(dtype) * _UNIT
        )
        drift = torch.cat([bridge, torch.zeros_like(counters)], 1)
        return PathStep(
            torch.addcmul(bridge, scale, of_cell), drift, torch.cat([moved, counters], 1)
        )

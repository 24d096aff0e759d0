"""Brownian motion on the grid `t0 + n dt`, as a pure function of a key for each row.

The increment of cell `n` is computed from the key and `n`, so no path is stored, and any part of a
solve can be repeated. A stop inside a cell takes its value from a Brownian bridge. Between those
points the path is straight, which is where saves and crossings read it.

The solver's state ends in the columns that place it on the path: the cell's number, and if any stop
is off the grid, how many the cell has had and how far the path is from the cell's chord.
Derivatives in the time of a crossing or a stop then follow from the steps.

References:
    Steele, Lea and Flood, Fast splittable pseudorandom number generators, OOPSLA 2014.
    Box and Muller, A note on the generation of random normal deviates, Annals of Mathematical
    Statistics 29, 1958.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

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
    drift: Tensor  # that of the state's own columns
    end: Tensor  # those columns after the step


class BrownianPath(NamedTuple):
    """
    Attributes:
        keys, start: [B or 1].
        width: the number of Brownian motions, M.
        is_refined: whether any stop is off the grid.
        direction: ±1 for each row, if any runs backwards.
        eps: the rounding of the given times, within which a stop is on the grid.
    """

    keys: Tensor
    width: int
    is_refined: bool
    start: Tensor
    dt: Tensor | float
    direction: Tensor | None
    eps: Tensor | float

    @property
    def columns(self) -> int:
        return self.width + 2 if self.is_refined else 1

    def cell_end(self, u: Tensor) -> Tensor:
        """Return when the cell of each row's state ends."""
        return self.start + (u[:, -1].detach().double() / _UNIT + 1) * self.dt

    def tie(self, t: Tensor) -> Tensor:
        """Return how near to a point of the grid `t` must be to count as that."""
        rounding = 2 * self.eps * torch.maximum(t.detach().abs(), self.start.abs())
        return (rounding + 1e-6 * self.dt).clamp(max=0.05 * self.dt)

    def is_on_grid(self, times: Tensor) -> Tensor:
        """For `times` [..., B]."""
        cells = (times - self.start) / self.dt
        return (cells - cells.round()).abs() * self.dt <= self.tie(times)

    def chords(self, cells: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the slopes over whole `cells`, [..., B, M] for [..., B]."""
        scale = (torch.zeros_like(self.start) + self.dt).rsqrt().to(dtype).unsqueeze(1)
        return self._normals(cells, dtype) * scale

    def drive(self, rate: Tensor, h: Tensor) -> Tensor:
        """Return what the field is given: the path's slope, and the step and 1 with its sign."""
        sign = torch.ones_like(h) if self.direction is None else self.direction.expand_as(h)
        return torch.cat([rate, torch.stack([sign * h, sign], -1).to(rate.dtype)], -1)

    def step(self, t: Tensor, h: Tensor, u: Tensor) -> PathStep:
        cell, room = (u[:, -1].detach() / _UNIT).long(), self.cell_end(u) - t
        is_last, chord = (h > 0) & (room - h <= self.tie(t + h)), self.chords(cell, u.dtype)
        if not self.is_refined:
            counter = (cell + is_last).to(u.dtype).unsqueeze(1) * _UNIT
            return PathStep(chord, torch.zeros_like(counter), counter)

        gap, stops = u[:, -self.columns : -2], (u[:, -2].detach() / _UNIT).long()
        is_inside, room = (h > 0) & ~is_last, torch.where(room > 0, room, 1)
        variance = torch.where(is_inside, room - h, 1) / torch.where(is_inside, room * h, 1)
        length, pull, spread = (
            each.to(u.dtype).unsqueeze(1) for each in (h, 1 / room, variance.sqrt() * is_inside)
        )
        bridge = spread * self._normals(cell + (stops + 1) * 2**32, u.dtype) - pull * gap
        gap = torch.addcmul(gap, length, bridge) * ~is_last.unsqueeze(1)
        counts = torch.stack([(stops + is_inside) * ~is_last, cell + is_last], 1).to(u.dtype)
        drift = torch.cat([bridge, torch.zeros_like(counts)], 1)
        return PathStep(chord + bridge, drift, torch.cat([gap, counts * _UNIT], 1))

    def _normals(self, streams: Tensor, dtype: torch.dtype) -> Tensor:
        return normals(split_mix(self.keys, streams).unsqueeze(-1), self.width, dtype)

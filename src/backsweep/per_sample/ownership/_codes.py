"""A code for each sample, and the test of which one has multiplied a token's cotangent."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backsweep.kernels import send
from backsweep.per_sample._readback import Array, Readback
from backsweep.per_sample.jacobian._sample_index import NO_OWNER
from backsweep.per_sample.ownership._monitors import NodeMonitor, magnitudes


class Codes(NamedTuple):
    """A sample's index, written in digits. A digit's low bit is a sign and the rest a power."""

    samples: int
    digits: int
    levels: int

    @classmethod
    @functools.lru_cache(32)
    def of(cls, samples: int, most_levels: int) -> "Codes":
        digits = next(d for d in range(1, 64) if (2 * most_levels) ** d >= samples)
        levels = next(n for n in range(1, most_levels + 1) if (2 * n) ** digits >= samples)
        return cls(samples, digits, levels)

    @property
    def passes(self) -> int:
        return 1 + self.digits * (2 if self.levels > 1 else 1)

    def of_digits(self, digits: Array) -> list[Array]:
        """Return the codes of `digits`, and then their mirror images if those differ."""
        signs, powers = 1.0 - digits % 2 * 2, digits // 2
        codes = [signs * 2.0**powers, signs * 2.0 ** (self.levels - 1 - powers)]
        return codes if self.levels > 1 else codes[:1]


@functools.lru_cache(32)
def loss_factors(codes: Codes, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return what multiplies each loss in each pass, [passes, samples]. The first row is ones."""
    base, samples = 2 * codes.levels, np.arange(codes.samples)
    digits = np.stack([samples // base**place % base for place in range(codes.digits)])
    table = np.concatenate([np.ones((1, codes.samples)), *codes.of_digits(digits)])
    return send(table, device, dtype)


@functools.lru_cache(32)
def _nearest(codes: Codes, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the bounds between a digit's codes, and for each interval its codes and its digit."""
    digits = np.arange(2 * codes.levels)
    table = np.stack([*codes.of_digits(digits), digits])
    table = table[:, table[0].argsort()]
    bounds = (table[0, 1:] + table[0, :-1]) / 2
    return send(bounds, device, dtype), send(table, device, dtype)


class CodeTest:
    """The tokens of `monitors` side by side, so that a few operations test them all.

    Their sketches have one height, dtype and device. The arrays, with an entry for each token, are
    there once `readback` has waited.
    """

    sizes: Array  # [passes, N]: the magnitude of the sketch
    errors: Array  # how far the coded passes are from the nearest codes
    matched: Array
    owners: Array

    def __init__(
        self, monitors: Sequence[NodeMonitor], codes: Codes, tolerance: float, readback: Readback
    ) -> None:
        self.codes, self.tolerance = codes, tolerance
        self.spans: dict[NodeMonitor, slice] = {}
        total = 0
        for monitor in monitors:
            self.spans[monitor] = slice(total, total := total + monitor.sketches[0].shape[1])
        sketches = torch.cat([m.sketches[n] for n in range(codes.passes) for m in monitors], 1)
        sketches = sketches.view(len(sketches), codes.passes, total)
        self._plain, self.format = sketches[:, :1], torch.finfo(sketches.dtype)

        bounds, table = _nearest(codes, sketches.dtype, sketches.device)
        totals = (sketches[:, : 1 + codes.digits] * self._plain.sign()).sum(0)
        intervals = torch.bucketize((totals[1:] / totals[0]).view(-1), bounds)
        nearest = table.index_select(1, intervals).view(len(table) * codes.digits, total)
        factors, digits = nearest.split([codes.passes - 1, codes.digits])
        errors = magnitudes(torch.addcdiv(self._plain, sketches[:, 1:], factors, value=-1), (0, 1))
        readback.request(self._decode, magnitudes(sketches, 0), errors, digits)

    def _decode(self, sizes: Array, errors: Array, digits: Array) -> None:
        owners = digits[-1].astype(np.int64)
        for digit in digits[-2::-1]:
            owners = owners * (2 * self.codes.levels) + digit.astype(np.int64)
        self.sizes, self.errors = sizes, errors
        is_zero = sizes[0] == 0
        is_sample = (owners < self.codes.samples) | is_zero
        self.matched = (errors <= sizes[0] * self.tolerance) & is_sample
        owners[is_zero | ~self.matched] = NO_OWNER
        self.owners = owners

    def errors_of_latest(self, factors: Array) -> Tensor:
        """Return how far the latest pass is from the plain one times `factors`, [N]."""
        latest = torch.cat([monitor.sketches[-1] for monitor in self.spans], 1)
        expected = send(factors.astype(self.sizes.dtype), latest.device)
        return magnitudes(latest.addcmul_(self._plain[:, 0], expected, value=-1), 0)

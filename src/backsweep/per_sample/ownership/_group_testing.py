"""The second test of ownership: group testing, in which each pass keeps half of the losses.

It takes more passes than codes do, but asks only that zeros give zeros. The samples' sets of passes
are a Sperner family: none contains another, so what a second sample adds shows alone in some pass.
"""

import functools
import itertools
import math

import numpy as np
import torch
from torch import Tensor

from backsweep.per_sample._readback import Array, Readback
from backsweep.per_sample.jacobian._sample_index import NO_OWNER
from backsweep.per_sample.ownership._monitors import magnitudes

_NOISE = 16  # roundings of a sample's largest cotangent that may stray to another's tokens


@functools.lru_cache(32)
def sperner_family(count: int) -> Array:
    """Return a set of passes for each sample, as bits, in order. None contains another."""
    passes = next(n for n in itertools.count(2) if math.comb(n, n // 2) >= count)
    sets = itertools.islice(itertools.combinations(range(passes), passes // 2), count)
    return np.array(sorted(sum(1 << n for n in each) for each in sets), np.int64)


class GroupTest:
    """In which passes each token of a monitor has its plain cotangent, and in which it has none."""

    sizes: Array

    def __init__(
        self, plain: Tensor, tolerance: float, underflow: float, readback: Readback
    ) -> None:
        self.plain, self.tolerance, self.readback = plain, tolerance, readback
        self.eps, self.underflow = torch.finfo(plain.dtype).eps, underflow
        self.passes = np.zeros(plain.shape[1], np.int64)
        self.error, self.may_pass = 0.0, True
        readback.request(functools.partial(setattr, self, "sizes"), magnitudes(plain, 0))

    def observe(self, number: int, sketch: Tensor) -> None:
        distances = magnitudes(sketch, 0), magnitudes(sketch - self.plain, 0)
        self.readback.request(functools.partial(self._update, number), *distances)

    def _update(self, number: int, absent: Array, present: Array) -> None:
        self.passes += (present < absent).astype(np.int64) << number
        errors = np.minimum(absent, present - self.tolerance * self.sizes)
        self.error = float(errors.max(initial=self.error))
        self.may_pass &= self.error <= self._noise(self.sizes.max(initial=0))

    def owners(self, family: Array) -> Array | None:
        owners = np.minimum(np.searchsorted(family, self.passes), len(family) - 1)
        owners[family[owners] != self.passes] = NO_OWNER
        scales = np.zeros(len(family) + 1, self.sizes.dtype)  # The last is NO_OWNER's.
        np.maximum.at(scales, owners, self.sizes)
        # Terms that cancel, as those of a maximum subtracted from all logits, leave rounding noise.
        return owners if max(self.error, scales[-1]) <= self._noise(scales[:-1].min()) else None

    def _noise(self, size: float) -> float:
        return float(size) * _NOISE * self.eps + self.underflow

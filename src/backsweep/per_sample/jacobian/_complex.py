"""The block of a complex tensor whose real and imaginary parts are used as real weights."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from backsweep.per_sample.jacobian._blocks import (
    DenseBlock,
    JacobianBlock,
    row_norms,
    summed,
    uncancelled_norms_of,
)


class ComplexBlock(JacobianBlock):
    """The parts share no column, so each is reduced in its own form, and may stay factored.

    Args:
        parts: blocks of a tensor with at least one axis: at 0 for its real part, and at 1 for its
            imaginary part. One that is left out is zero.
    """

    def __init__(self, parts: Mapping[int, JacobianBlock]) -> None:
        first, *_ = blocks = list(parts.values())
        super().__init__(first.count, (*first.shape, 2), first.device)
        self.parts, self.splits_rows = parts, all(block.splits_rows for block in blocks)
        self.skips_tokens = any(block.skips_tokens for block in blocks)
        self.has_factored_norms = all(block.has_factored_norms for block in blocks)

    def fill(self, out: Tensor, samples: slice, rows: slice) -> None:
        for place in 0, 1:
            if place in self.parts:
                out[..., place::2] = self.parts[place].tile(out.dtype, samples, rows)
            else:
                out[..., place::2].zero_()

    def transposed(self) -> JacobianBlock | None:
        parts = {place: t for place, part in self.parts.items() if (t := part.transposed())}
        return ComplexBlock(parts) if len(parts) == len(self.parts) else None

    def weighted(self, weights: Tensor) -> Tensor:
        return self._interleaved(lambda part: part.weighted(weights))

    def norms(self, dtype: torch.dtype) -> Tensor:
        return row_norms(torch.stack([part.norms(dtype) for part in self.parts.values()], 1), dtype)

    def for_two_passes(self, dtype: torch.dtype) -> JacobianBlock:
        return ComplexBlock({n: part.for_two_passes(dtype) for n, part in self.parts.items()})

    def uncancelled_norms(self, dtype: torch.dtype) -> Tensor:
        return uncancelled_norms_of(self.parts.values(), dtype)

    def powers(self, dtype: torch.dtype, power: int) -> Tensor:
        return self._interleaved(lambda part: part.powers(dtype, power))

    def direct_gramian(self, other: JacobianBlock, dtype: torch.dtype) -> Tensor | None:
        if isinstance(other, ComplexBlock):
            theirs = other.parts
        elif isinstance(other, DenseBlock):
            theirs = {place: DenseBlock(other.values[..., place::2]) for place in self.parts}
        else:
            return None
        if not (shared := [place for place in self.parts if place in theirs]):
            return torch.zeros(self.count, other.count, dtype=dtype, device=self.device)
        return summed(self.parts[place].gramian(theirs[place], dtype) for place in shared)

    def _interleaved(self, reduce: Callable[[JacobianBlock], Tensor]) -> Tensor:
        """Return [R, C], given what reduces a part to [R, C / 2]."""
        found = {place: reduce(part) for place, part in self.parts.items()}
        some = next(iter(found.values()))
        both = [found[place] if place in found else torch.zeros_like(some) for place in (0, 1)]
        return torch.stack(both, -1).view(self.rows, self.columns)

"""The columns of the Jacobian that belong to one tensor, in whatever form is cheapest to hold.

A block sees its tensor as a matrix, R rows by C columns, and so stands for an array [count, R, C].
Every reduction works through that array in dense tiles, unless a subclass has a factored form.

Blocks are real. That of a complex tensor is the block of its real view, [*shape, 2].
"""

import abc
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from backsweep.kernels import prefer_huge_pages
from backsweep.per_sample._readback import unlikely
from backsweep.per_sample.jacobian._real_view import as_real, from_real
from backsweep.per_sample.jacobian._sample_index import by_owner

ALL = slice(None)
_FEWEST_ROWS = 64  # in a tile for all samples, each of which reads a whole factor again
_LONGEST_RUN = 2**11
_CANCELLATION = 32  # the most that the sizes of its summands may exceed a sum by


def tile_size(device: torch.device) -> int:
    """Return how many numbers to work on at once: near the cache, or enough to fill a GPU."""
    return 2**20 if device.type == "cpu" else 2**24


def spans(total: int, size: int) -> Iterator[slice]:
    """Split `range(total)` into slices of at most `size`, or of one, as even as can be."""
    pieces = math.ceil(total / max(size, 1))
    return (slice(total * i // pieces, total * (i + 1) // pieces) for i in range(pieces))


def abs_power(values: Tensor, power: int, out: Tensor | None = None) -> Tensor:
    return (torch.abs if power == 1 else torch.square)(values, out=out)


def widened(values: Tensor) -> Tensor:
    """Return `values` in at least float32."""
    return values if values.itemsize > 2 else values.float()


def row_norms(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the Euclidean norm of each of `values` [N, ...], in `dtype` or a wider one."""
    axes, dtype = tuple(range(1, values.ndim)), torch.promote_types(values.dtype, dtype)
    return torch.linalg.vector_norm(values, dim=axes, dtype=dtype)  # type: ignore[no-any-return]


def joined(pieces: Sequence[Tensor], axis: int = 0) -> Tensor:
    """`torch.cat`, which does not copy a single piece."""
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), axis)


def summed(pieces: Iterable[Tensor]) -> Tensor:
    """Return the sum of one or more new tensors, in the first."""
    return functools.reduce(Tensor.add_, pieces)


def cancelling(sums: Tensor, uncancelled: Tensor, slack: float = 1) -> Tensor | None:
    """Return which `sums` have lost too many digits to cancellation; None if none has."""
    limit = _CANCELLATION * slack
    has_any = unlikely(lambda sums, whole: (whole > limit * sums).any(), sums, uncancelled)
    return uncancelled > limit * sums if has_any else None


def _sums_accurately(tile: Tensor) -> bool:
    """Whether `row_norms` suits `tile`. On a CPU it adds in one run, which loses digits."""
    return not tile.is_cpu or tile.numel() <= _LONGEST_RUN * len(tile)


def tile_norms(tile: Tensor) -> Tensor:
    """Return the norm of each row of `tile` [N, numbers], which may be overwritten."""
    if _sums_accurately(tile):
        return row_norms(tile, tile.dtype)
    return tile.square_().sum(1).sqrt_()


class JacobianBlock(abc.ABC):
    # Whether a few rows for all samples cost less than the whole.
    splits_rows = True
    # Whether `fill` leaves out tokens that `weighted` reads, and so would miss a NaN in them.
    skips_tokens = False
    # Whether `norms` does without the dense gradients.
    has_factored_norms = False

    def __init__(self, count: int, shape: Sequence[int], device: torch.device) -> None:
        self.count, self.shape, self.device = count, tuple(shape), device
        self.rows, self.columns = math.prod(shape[:1]), math.prod(shape[1:])
        self.numbers = count * self.rows * self.columns  # when it is dense

    @abc.abstractmethod
    def fill(self, out: Tensor, samples: slice, rows: slice) -> None:
        """Write a tile into `out`, which is contiguous, [samples, rows, C]."""

    def transposed(self) -> "JacobianBlock | None":
        """Return the block of the matrix's transpose, if that takes no copy."""
        return None

    def weighted(self, weights: Tensor) -> Tensor:
        """Return the sum over samples of weight times gradient, [R, C], in the weights' dtype."""
        parts = (weights[samples] @ tile for samples, tile in self.by_samples(weights.dtype))
        return summed(parts).view(self.rows, self.columns)

    def norms(self, dtype: torch.dtype) -> Tensor:
        """Return the Euclidean norm of each sample's gradient, [count]."""
        return joined([tile_norms(tile) for _, tile in self.by_samples(dtype)])

    def for_two_passes(self, dtype: torch.dtype) -> "JacobianBlock":
        """Return the form in which `norms` and then `weighted` cost the least."""
        return self

    def uncancelled_norms(self, dtype: torch.dtype) -> Tensor | None:
        """Return roughly what `norms` would be if no parts of a gradient cancelled.

        None means that `weighted` adds up whole gradients, not their parts.
        """
        return None

    def powers(self, dtype: torch.dtype, power: int) -> Tensor:
        """Return the sum over samples of the gradient's magnitude (1) or square (2), [R, C]."""
        parts = (abs_power(tile, power, out=tile).sum(0) for _, tile in self.by_samples(dtype))
        return summed(parts).view(self.rows, self.columns)

    def gramian(self, other: "JacobianBlock", dtype: torch.dtype) -> Tensor:
        """Return the inner products with `other`, a block of the same tensor: [count, its count].

        `other` may be this block itself.
        """
        if (found := self.direct_gramian(other, dtype)) is not None:
            return found
        if other is not self and (found := other.direct_gramian(self, dtype)) is not None:
            return found.T
        return self.tiled_gramian(other, dtype)

    def direct_gramian(self, other: "JacobianBlock", dtype: torch.dtype) -> Tensor | None:
        """Return `gramian` without tiles of this block, if that is cheaper and as accurate."""
        return None

    def tiled_gramian(self, other: "JacobianBlock", dtype: torch.dtype) -> Tensor:
        def product(rows: slice) -> Tensor:
            tile = self.tile(dtype, ALL, rows).flatten(1)
            return tile @ (tile if other is self else other.tile(dtype, ALL, rows).flatten(1)).T

        larger = max(self, other, key=lambda block: (not block.splits_rows, block.count))
        return summed(map(product, larger.row_spans()))

    def row_spans(self) -> Iterable[slice]:
        """Split the rows into spans that fill a tile for all samples."""
        height = max(tile_size(self.device) // max(self.count * self.columns, 1), _FEWEST_ROWS)
        return spans(self.rows, height) if self.splits_rows and self.rows else [slice(0, self.rows)]

    def tile_spans(self, total: int, numbers: int) -> Iterator[slice]:
        """Split `total` items, of `numbers` each, into spans that fill a tile."""
        return spans(total, tile_size(self.device) // max(numbers, 1))

    def tile(self, dtype: torch.dtype, samples: slice = ALL, rows: slice = ALL) -> Tensor:
        """Return a new tensor, [samples, rows, C]."""
        shape = len(range(self.count)[samples]), len(range(self.rows)[rows]), self.columns
        out = torch.empty(shape, dtype=dtype, device=self.device)
        prefer_huge_pages(out)
        if out.numel():
            self.fill(out, samples, rows)
        return out

    def dense(self, dtype: torch.dtype, samples: slice = ALL) -> Tensor:
        """Return a new tensor, [samples, *shape]. A complex `dtype` takes up the last axis."""
        tile = self.tile(dtype.to_real(), samples)
        if dtype.is_complex:
            return from_real(tile, (len(tile), *self.shape[:-1]), dtype)
        return tile.view(len(tile), *self.shape)

    def by_samples(
        self, dtype: torch.dtype, wanted: Tensor | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield some samples and their gradients, [samples, R * C], in new tensors.

        Args:
            wanted: [count] booleans. Tiles that have none of these samples are left out.
        """
        flags = None if wanted is None else wanted.tolist()
        for samples in self.tile_spans(self.count, self.rows * self.columns):
            if flags is None or any(flags[samples]):
                yield samples, self.tile(dtype, samples).flatten(1)


class DenseBlock(JacobianBlock):
    """Gradients that are held in full, [count, *shape]."""

    def __init__(self, values: Tensor) -> None:
        values = as_real(values)
        super().__init__(len(values), values.shape[1:], values.device)
        self.values = values.reshape(self.count, self.rows, self.columns)

    def fill(self, out: Tensor, samples: slice, rows: slice) -> None:
        out.copy_(self.values[samples, rows])

    def norms(self, dtype: torch.dtype) -> Tensor:
        if self.values.dtype == dtype and _sums_accurately(self.values):
            return row_norms(self.values, dtype)
        if self.values.dtype != dtype or self.columns == 1:
            return super().norms(dtype)
        return row_norms(row_norms(self.values.flatten(0, 1), dtype).view(self.count, -1), dtype)

    def powers(self, dtype: torch.dtype, power: int) -> Tensor:
        if self.values.dtype != dtype or self.numbers > tile_size(self.device):
            return super().powers(dtype, power)
        return abs_power(self.values, power).sum(0)

    def weighted(self, weights: Tensor) -> Tensor:
        if self.values.dtype != weights.dtype:
            return super().weighted(weights)
        return (weights @ self.values.flatten(1)).view(self.rows, self.columns)

    def direct_gramian(self, other: JacobianBlock, dtype: torch.dtype) -> Tensor | None:
        if isinstance(other, DenseBlock) and self.values.dtype == other.values.dtype == dtype:
            return self.values.flatten(1) @ other.values.flatten(1).T
        return None


class MaskedBlock(JacobianBlock):
    """One tensor, of which each sample has the elements that `owners` gives to it."""

    def __init__(self, values: Tensor, owners: Tensor, count: int) -> None:
        super().__init__(count, values.shape, values.device)
        self.values, self.owners = (t.reshape(self.rows, self.columns) for t in (values, owners))

    def fill(self, out: Tensor, samples: slice, rows: slice) -> None:
        indices = torch.arange(*samples.indices(self.count), device=self.device).view(-1, 1, 1)
        out.copy_(self.values[rows]).masked_fill_(self.owners[rows] != indices, 0)

    def weighted(self, weights: Tensor) -> Tensor:
        return self.values * by_owner(weights, self.owners)


class SumBlock(JacobianBlock):
    """The sum of the blocks of a tensor that is used in several ways."""

    def __init__(self, blocks: Sequence[JacobianBlock]) -> None:
        super().__init__(blocks[0].count, blocks[0].shape, blocks[0].device)
        self.blocks, self.splits_rows = blocks, all(block.splits_rows for block in blocks)
        self.skips_tokens = any(block.skips_tokens for block in blocks)

    def fill(self, out: Tensor, samples: slice, rows: slice) -> None:
        self.blocks[0].fill(out, samples, rows)
        for block in self.blocks[1:]:
            out += block.tile(out.dtype, samples, rows)

    def weighted(self, weights: Tensor) -> Tensor:
        first, *others = (block.weighted(weights) for block in self.blocks)
        return sum(others, first)

    def uncancelled_norms(self, dtype: torch.dtype) -> Tensor:
        return uncancelled_norms_of(self.blocks, dtype)


def uncancelled_norms_of(blocks: Iterable[JacobianBlock], dtype: torch.dtype) -> Tensor:
    """Return the `uncancelled_norms` of a gradient that is made up of `blocks`."""
    parts = ((block, block.uncancelled_norms(dtype)) for block in blocks)
    norms = [block.norms(dtype) if found is None else found for block, found in parts]
    return row_norms(torch.stack(norms, 1), dtype)

"""Blocks that are a sum over tokens of outer products: matrix products, and embeddings.

With `a` and `x` the two factors of a token, the inner product of two samples' gradients is the sum
over pairs of their tokens of `(a . a') (x . x')`, which is cheaper when samples have few tokens.
This is the ghost norm of Li et al., "Large Language Models Can Be Strong Differentially Private
Learners", ICLR 2022.

That form squares before it adds, so where tokens cancel, as in a Siamese loss, it loses twice the
digits that the dense gradient does. Each use of it measures that, and falls back to dense tiles.
"""

import functools
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Self

import numpy as np
import torch
from torch import Tensor

from backsweep.kernels import requested_backend, send, try_cpu
from backsweep.per_sample._readback import Array, fetch, unlikely
from backsweep.per_sample.jacobian import _blocks
from backsweep.per_sample.jacobian._blocks import ALL, DenseBlock, JacobianBlock, SumBlock
from backsweep.per_sample.jacobian._complex import ComplexBlock
from backsweep.per_sample.jacobian._sample_index import NO_OWNER, SampleIndex

_GPU_TILES = 16  # of a dense table, that cost a GPU less than pairs of its rows do


class FactoredBlock(JacobianBlock):
    """A block that is kept as two factors for each token.

    Args:
        left: a row for each token, which picks among or mixes the gradient's rows.
        right: [N, C].
    """

    def __init__(self, rows: int, left: Tensor, right: Tensor, owners: SampleIndex) -> None:
        super().__init__(owners.count, (rows, right.shape[1]), right.device)
        self.left, self.right, self.owners = left, right, owners
        self.skips_tokens = not owners.is_grid

    @classmethod
    def concatenated(cls, blocks: Sequence[Self]) -> Self:
        """Return the sum of `blocks`, which is a block with all their tokens."""
        if len(blocks) == 1:
            return blocks[0]
        left, right = torch.cat([t.left for t in blocks]), torch.cat([t.right for t in blocks])
        of_token = np.concatenate([block.owners.on_host for block in blocks])
        owners = SampleIndex(of_token, blocks[0].count, right.device)
        return cls(blocks[0].rows, left, right, owners)


class OuterBlock(FactoredBlock):
    """A weight in a matrix product. `left` is [N, R]."""

    dense_share = 1 / 3  # of the factors' size, up to which the gradients are worth keeping

    def __init__(self, rows: int, left: Tensor, right: Tensor, owners: SampleIndex) -> None:
        super().__init__(rows, left, right, owners)
        self.has_factored_norms = owners.length * (rows + self.columns) < rows * self.columns

    @classmethod
    def of(cls, left: Tensor, right: Tensor, owners: SampleIndex) -> Self:
        return cls(left.shape[1], left, right, owners)

    def transposed(self) -> Self:
        return self.of(self.right, self.left, self.owners)

    def fill(self, out: Tensor, samples: slice, rows: slice) -> None:
        dtype = torch.promote_types(out.dtype, torch.float32)
        for place, left, right in self._factors(dtype, samples, rows):
            product = torch.mul if left.shape[1] == 1 else torch.bmm
            if dtype == out.dtype:
                product(left.mT, right, out=out[place])
            else:
                out[place] = product(left.mT, right)

    def weighted(self, weights: Tensor) -> Tensor:
        left, right = self.left.to(weights.dtype), self.right.to(weights.dtype)
        if self.rows < self.columns:
            return self.owners.scale(left, weights).T @ right
        return left.T @ self.owners.scale(right, weights)

    def for_two_passes(self, dtype: torch.dtype) -> JacobianBlock:
        # Norms form the gradients anyway. Where those are small, keeping them saves a product.
        factors = self.owners.length * (self.rows + self.columns)
        is_small = self.rows * self.columns < self.dense_share * factors
        return DenseBlock(self.tile(dtype)) if is_small else self

    def uncancelled_norms(self, dtype: torch.dtype) -> Tensor | None:
        if self.owners.length <= 1:
            return None
        key = self.left.data_ptr(), self.left.shape, self.left.stride(), dtype
        if key not in (known := self.owners.cotangent_norms):
            known[key] = _blocks.row_norms(self.left, dtype)
        return self.owners.norm(known[key] * _blocks.row_norms(self.right, dtype))

    def norms(self, dtype: torch.dtype) -> Tensor:
        if self.owners.length == 1:
            factors = map(self.owners.gather, (self.left, self.right))
            left, right = (_blocks.row_norms(factor, dtype) for factor in factors)
            if not unlikely(functools.partial(_exceed, dtype), left, right):
                return (left * right).to(dtype)
        if not self.has_factored_norms or (wide := self._squaring_dtype(dtype)) is None:
            return super().norms(dtype)
        squares, uncancelled = self._squared_norms(wide)
        norms = squares.sqrt().to(dtype)
        if (inexact := _blocks.cancelling(squares, uncancelled)) is not None:
            for samples, tile in self.by_samples(dtype, inexact):
                norms[samples] = _blocks.tile_norms(tile)
        return norms

    def powers(self, dtype: torch.dtype, power: int) -> Tensor:
        if self.owners.length > 1 or (wide := self._squaring_dtype(dtype)) is None:
            return super().powers(dtype, power)
        left, right = (_blocks.abs_power(factor, power) for factor in self._whole(wide))
        return (left.T @ right).to(dtype)

    def direct_gramian(self, other: JacobianBlock, dtype: torch.dtype) -> Tensor | None:
        if isinstance(other, DenseBlock):
            return self._gramian_with_dense(other, dtype)
        if not (isinstance(other, OuterBlock) and self._prefers_pairs(other)):
            return None
        dtypes = {block._squaring_dtype(dtype) for block in dict.fromkeys([self, other])}
        if None not in dtypes:
            narrowest = dtype if dtypes == {dtype} else torch.float64
            for wide in dict.fromkeys([narrowest, torch.float64]):
                if (gramian := self._factored_gramian(other, wide, dtype)) is not None:
                    return gramian.to(dtype)
        return None

    def _prefers_pairs(self, other: "OuterBlock") -> bool:
        """Whether pairs of tokens take less arithmetic than dense tiles do."""
        mine, theirs = (block.count * block.owners.length for block in (self, other))
        pairs, tiles = mine * theirs, mine + self.count * other.count
        if not pairs:
            return False
        if other is not self:  # Each sample's own pairs are formed too, to test for cancellation.
            pairs += mine * self.owners.length + theirs * other.owners.length
            tiles += theirs
        return pairs * (self.rows + self.columns) < tiles * self.rows * self.columns

    def _factored_gramian(
        self, other: "OuterBlock", wide: torch.dtype, dtype: torch.dtype
    ) -> Tensor | None:
        """Return the Gramian in `wide`, unless a sample's tokens cancel too far for `dtype`."""
        slack = torch.finfo(dtype).eps / torch.finfo(wide).eps
        if other is not self and (self._cancels(wide, slack) or other._cancels(wide, slack)):
            return None
        length, other_length = self.owners.length, other.owners.length
        left, right = self._whole(wide)
        other_left, other_right = (left, right) if other is self else other._whole(wide)
        if length == other_length == 1:
            return (left @ other_left.T).mul_(right @ other_right.T)
        pieces, uncancelled = [], []
        for samples in self.tile_spans(self.count, length * len(other_left)):
            tokens = slice(samples.start * length, samples.stop * length)
            pairs = (left[tokens] @ other_left.T).mul_(right[tokens] @ other_right.T)
            pairs = pairs.view(-1, length, other.count, other_length)
            pieces.append(pairs.sum((1, 3)))
            if other is self:  # Each sample's own pairs are among these.
                uncancelled.append(pairs.diagonal(samples.start, 0, 2).abs().sum((0, 1)))
        gramian = _blocks.joined(pieces)
        if other is not self:
            return gramian
        inexact = _blocks.cancelling(gramian.diagonal().clone(), _blocks.joined(uncancelled), slack)
        return gramian if inexact is None else None

    def _gramian_with_dense(self, other: DenseBlock, dtype: torch.dtype) -> Tensor | None:
        """Sum `a . (G x)` over tokens, for each gradient G of `other`. This squares no factor."""
        length = self.owners.length
        is_cheaper = length == 1 or (length and other.count == 1)
        if not is_cheaper or (wide := self._squaring_dtype(dtype)) is None:
            return None
        (left, right), pieces = self._whole(wide), []
        for samples in self.tile_spans(other.count, max(len(left), self.rows) * self.columns):
            products = (left @ other.values[samples].to(wide)).mul_(right)
            pieces.append(products.view(len(products), self.count, length * self.columns).sum(2))
        return _blocks.joined(pieces).T.to(dtype)

    def _cancels(self, dtype: torch.dtype, slack: float) -> bool:
        """Whether the tokens of any sample cancel too far for their pairs to stand for it."""
        if self.owners.length == 1:
            return False
        return _blocks.cancelling(*self._squared_norms(dtype), slack) is not None

    def _squared_norms(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the sum over each sample's pairs of tokens, and that of their magnitudes."""
        sums, uncancelled = [], []
        for _, left, right in self._factors(dtype, extra=2 * self.owners.length**2):
            pairs = (left @ left.mT).mul_(right @ right.mT)
            sums.append(pairs.sum((1, 2)))
            uncancelled.append(pairs.abs_().sum((1, 2)))
            del pairs  # before the next are formed
        return _blocks.joined(sums), _blocks.joined(uncancelled)

    def _squaring_dtype(self, dtype: torch.dtype) -> torch.dtype | None:
        """Return `dtype` or float64, whichever first has room to square the factors apart."""
        ends = [end for t in (self.left, self.right) if t.numel() for end in t.aminmax()]
        for wide in dtype, torch.float64:
            if not (ends and unlikely(functools.partial(_exceed, wide), *ends)):
                return wide
        return None

    def _whole(self, dtype: torch.dtype) -> list[Tensor]:
        """Return both factors, [count * tokens, width]."""
        return [self.owners.gather(f).to(dtype).flatten(0, 1) for f in (self.left, self.right)]

    def _factors(
        self, dtype: torch.dtype, samples: slice = ALL, rows: slice = ALL, extra: int = 0
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield places within `samples` and their factors, [samples, tokens, width].

        Args:
            extra: the numbers that the caller will make for each sample.
        """
        factors, chosen = (self.left[:, rows], self.right), range(self.count)[samples]
        if not self.owners.is_grid or any(factor.dtype != dtype for factor in factors):
            extra += self.owners.length * sum(factor.shape[1] for factor in factors)
        for place in self.tile_spans(len(chosen), extra):
            span = slice(chosen.start + place.start, chosen.start + place.stop)
            left, right = (self.owners.gather(factor, span).to(dtype) for factor in factors)
            yield place, left, right


def _exceed(dtype: torch.dtype, *sizes: Array) -> bool:
    """Whether any of `sizes`, of factors, leave `dtype` no room to square the factors apart.

    A large factor's square could overflow, or make up for a small one's that has underflowed.
    """
    limit = torch.finfo(dtype).max ** (1 / 7)
    return not all(float(abs(each).max()) <= limit for each in sizes)


class CompiledOuterBlock(OuterBlock):
    """A weight of a layer that ran on the CPU kernels, which can form its products too."""

    dense_share = 1.0

    def fill(self, out: Tensor, samples: slice, rows: slice) -> None:
        if (cpu := self._kernels(out.dtype)) is None:
            super().fill(out, samples, rows)
        else:
            for place, left, right in self._factors(out.dtype, samples, rows):
                cpu.outer_products(left, right, out[place])

    def norms(self, dtype: torch.dtype) -> Tensor:
        if self.has_factored_norms or (cpu := self._kernels(dtype)) is None:
            return super().norms(dtype)
        squares = [cpu.outer_norms(*factors) for _, *factors in self._factors(dtype)]
        return _blocks.joined(squares).sqrt_()

    def powers(self, dtype: torch.dtype, power: int) -> Tensor:
        if power != 2 or (cpu := self._kernels(dtype)) is None:
            return super().powers(dtype, power)
        return _blocks.summed(cpu.outer_squares(*factors) for _, *factors in self._factors(dtype))

    def _kernels(self, dtype: torch.dtype) -> ModuleType | None:
        form = dtype.itemsize, self.owners.length
        return try_cpu(requested_backend(), lambda cpu: cpu if cpu.serves_outer(*form) else None)


class LookupBlock(FactoredBlock):
    """An embedding table. `left` is [N], the row that each token took."""

    has_factored_norms = True

    @classmethod
    def concatenated(cls, blocks: Sequence[Self]) -> Self:
        whole = super().concatenated(blocks)
        whole.taken = np.concatenate([block.taken for block in blocks])
        return whole

    @functools.cached_property
    def taken(self) -> Array:
        """`left` on the host. Whoever has it already may set it."""
        return fetch(self.left)[0]

    @functools.cached_property
    def _entries(self) -> tuple[Array, Tensor]:
        """One token for each row that a sample took, in order of row; and every token's value.

        Those tokens hold the sum over the sample's tokens that took the row, and the rest zeros.
        """
        owners, total = self.owners.on_host, len(self.right)
        owned = np.flatnonzero(owners != NO_OWNER)
        keys = (self.taken * self.count + owners)[owned]
        order = keys.argsort()
        is_first = np.diff(keys[order], prepend=-1) != 0
        tokens = owned[order[is_first]]
        places = np.full(total, total)
        places[owned[order]] = tokens[is_first.cumsum() - 1]
        right = self.right.to(torch.promote_types(self.right.dtype, torch.float32))
        values = right.new_zeros(total + 1, self.columns)
        return tokens, values.index_add_(0, send(places, self.device), right)[:total]

    def fill(self, out: Tensor, samples: slice, rows: slice) -> None:
        sample, row = self.owners.on_host - (samples.start or 0), self.taken - (rows.start or 0)
        inside = (sample >= 0) & (sample < out.shape[0]) & (row >= 0) & (row < out.shape[1])
        places, values = sample * out.shape[1] + row, self.right
        if not (out.itemsize > 2 and inside.all()):
            tokens, values = self._entries
            tokens = tokens[inside[tokens]]
            places, values = places[tokens], values.index_select(0, send(tokens, self.device))
        table = out.zero_().view(-1, self.columns)
        table.index_add_(0, send(places, self.device), values.to(out.dtype))

    def weighted(self, weights: Tensor) -> Tensor:
        values = self.owners.scale(self._entries[1].to(weights.dtype), weights)
        return weights.new_zeros(self.shape).index_add_(0, self.left, values)

    def norms(self, dtype: torch.dtype) -> Tensor:
        return self.owners.norm(_blocks.row_norms(self._entries[1].to(dtype), dtype))

    def powers(self, dtype: torch.dtype, power: int) -> Tensor:
        values = _blocks.abs_power(self._entries[1].to(dtype), power)
        return values.new_zeros(self.shape).index_add_(0, self.left, values)

    def direct_gramian(self, other: JacobianBlock, dtype: torch.dtype) -> Tensor:
        if other is self:
            return self._own_gramian(dtype)
        tokens, values = self._entries
        rows = self.taken[tokens]
        if isinstance(other, LookupBlock):
            shared = np.intersect1d(rows, other.taken)
            tokens = tokens[np.isin(rows, shared)]
            rows, other = shared.searchsorted(self.taken[tokens]), other._compact(shared)
        # Each entry meets the row that it took, in all the gradients of `other`.
        total = values.new_zeros(self.count, other.count, dtype=dtype)
        for span in other.row_spans():
            start, stop = rows.searchsorted([span.start, span.stop])
            if start == stop:
                continue
            tile, inside = other.tile(dtype, ALL, span), tokens[start:stop]
            places = np.stack([inside, rows[start:stop] - span.start, self.owners.on_host[inside]])
            indices = send(places, self.device)
            for piece in self.tile_spans(len(inside), other.count * self.columns):
                chosen, met, owners = indices[:, piece]
                products = tile.index_select(1, met).mul_(torch.embedding(values, chosen))
                total.index_add_(0, owners, products.sum(2).T)
        return total

    def _compact(self, rows: Array) -> "LookupBlock":
        """Return the block of just `rows`, which are sorted, for its tiles alone."""
        compact = LookupBlock(len(rows), self.left, self.right, self.owners)
        compact.taken = np.where(
            np.isin(self.taken, rows), rows.searchsorted(self.taken), len(rows)
        )
        return compact

    def _own_gramian(self, dtype: torch.dtype) -> Tensor:
        if self.device.type != "cpu":
            compact = self._compact(np.unique(self.taken))
            if compact.numbers <= _GPU_TILES * _blocks.tile_size(self.device):
                return compact.tiled_gramian(compact, dtype)
        tokens, values = self._entries
        total = values.new_zeros(self.count * self.count, dtype=dtype)
        _, starts, sizes = np.unique(self.taken[tokens], return_index=True, return_counts=True)
        for size in np.unique(sizes).tolist():  # the rows that this many samples took
            entries = tokens[starts[sizes == size, None] + np.arange(size)]
            for span in self.tile_spans(len(entries), size**2):
                both = np.stack([entries[span], self.owners.on_host[entries[span]]])
                chosen, owners = send(both, self.device)
                vectors = torch.embedding(values, chosen).to(dtype)
                pairs = owners.unsqueeze(1).add(owners.unsqueeze(2), alpha=self.count)
                total.index_add_(0, pairs.view(-1), (vectors @ vectors.mT).view(-1))
        return total.view(self.count, self.count)


def add_blocks(blocks: Sequence[JacobianBlock]) -> JacobianBlock:
    """Return the sum of `blocks`, in factored form as far as it goes."""
    if len(blocks) == 1:
        return blocks[0]
    parts = [block for block in blocks if not isinstance(block, FactoredBlock | ComplexBlock)]
    if pairs := [block.parts for block in blocks if isinstance(block, ComplexBlock)]:
        by_place = {place: [pair[place] for pair in pairs if place in pair] for place in (0, 1)}
        parts.append(ComplexBlock({n: add_blocks(each) for n, each in by_place.items() if each}))
    for kind in OuterBlock, LookupBlock:
        if alike := [block for block in blocks if isinstance(block, kind)]:
            parts.append(type(alike[0]).concatenated(alike))  # type: ignore[arg-type]
    return parts[0] if len(parts) == 1 else SumBlock(parts)

"""The gradients of many losses, held as blocks and pullbacks, and the reductions over them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from backsweep.per_sample._readback import Array, speculative, unlikely
from backsweep.per_sample.jacobian._blocks import (
    DenseBlock,
    JacobianBlock,
    joined,
    row_norms,
    summed,
    tile_size,
    widened,
)
from backsweep.per_sample.jacobian._pullback import Pullback
from backsweep.per_sample.jacobian._real_view import from_real, real_numel

# Bytes of a pullback's gradients that a Gramian holds. Past this it repeats the pass for the rest.
MAX_DENSE_BYTES = 2**28
_LEAST_PRODUCT = 2.0**-80  # Much below this, the terms of an inner product have underflowed.
_TINY = 2.0**-36  # a little above the least norm that `_is_out_of_range` lets stand


class Jacobian:
    """`count` gradients of `parameters`. Those without a block or a pullback are zero."""

    def __init__(self, count: int, parameters: Sequence[Tensor], device: torch.device) -> None:
        self.count, self.parameters, self.device = count, parameters, device
        self.blocks: dict[int, JacobianBlock] = {}
        self.pullbacks: list[Pullback] = []
        is_double = any(parameter.dtype.to_real() == torch.float64 for parameter in parameters)
        self.dtype = torch.float64 if is_double else torch.float32
        self.first_dtype = self.dtype  # in which squares are tried

    def expect(self, scales: Array) -> None:
        """Go straight to float64 if gradients of these sizes would be done again in it."""
        sizes = scales[scales > 0]
        if not len(sizes) or sizes.min() < _TINY:
            self.first_dtype = torch.float64

    def dense(self) -> list[Tensor]:
        """Return [count, *shape] for each parameter, in its dtype."""
        results = {i: block.dense(self.parameters[i].dtype) for i, block in self.blocks.items()}
        for pullback in self.pullbacks:
            results |= zip(pullback.indices, pullback.dense(pullback.indices), strict=True)
        return [
            results[i] if i in results else p.new_zeros(self.count, *p.shape)
            for i, p in enumerate(self.parameters)
        ]

    def materialize(self, limit: float = torch.inf) -> None:
        """Run the pullbacks now and keep their results, if those fit in `limit` bytes."""
        indices = [index for pullback in self.pullbacks for index in pullback.indices]
        if self.count * sum(self.parameters[index].nbytes for index in indices) <= limit:
            while self.pullbacks:
                pullback = self.pullbacks.pop()
                self.blocks |= pullback.blocks(pullback.indices)

    @speculative
    def norms(self) -> Tensor:
        """Return [count], in float64 if the squares need its range."""

        def norms_in(dtype: torch.dtype) -> Tensor:
            parts = [block.norms(dtype) for _, block in self.packed(self.blocks, dtype)]
            for pullback in self.pullbacks:
                chunks = (gradients for _, gradients in pullback.chunks(pullback.indices))
                pieces = [self.whole_norms([DenseBlock(g).norms(dtype) for g in c]) for c in chunks]
                parts.append(joined(pieces))
            return self.whole_norms(
                parts or [torch.zeros(self.count, dtype=dtype, device=self.device)]
            )

        norms = norms_in(self.first_dtype)
        return norms_in(torch.float64) if norms_need_float64(norms) else norms

    def whole_norms(self, parts: Sequence[Tensor]) -> Tensor:
        """Return the norms of whole gradients, given those of their parts."""
        parts = [part.to(self.device) for part in parts]
        return parts[0] if len(parts) == 1 else row_norms(torch.stack(parts, 1), parts[0].dtype)

    def packed(
        self, blocks: Mapping[int, JacobianBlock], dtype: torch.dtype, read_twice: bool = False
    ) -> list[tuple[list[int], JacobianBlock]]:
        """Return `blocks` with their parameters' indices, the small ones side by side as one.

        Small factored ones are made dense too: on a GPU, where that takes fewer launches, and if
        they are `read_twice` and their norms would make them dense anyway.
        """
        room = tile_size(self.device)
        small: dict[int, Tensor] = {}
        for index, block in sorted(blocks.items(), key=lambda item: item[1].numbers):
            if block.device != self.device or block.numbers > room // 4:
                continue
            if isinstance(block, DenseBlock) and block.values.dtype == dtype:
                small[index] = block.values.flatten(1)
            elif read_twice and block.skips_tokens:
                continue
            elif self.device.type != "cpu" or (read_twice and not block.has_factored_norms):
                small[index] = block.tile(dtype).flatten(1)
            room -= block.numbers * (index in small)
        groups = [([index], block) for index, block in blocks.items() if index not in small]
        return [*groups, ([*small], DenseBlock(joined([*small.values()], 1)))] if small else groups

    def unpacked(self, indices: Sequence[int], values: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Pair the parameters of a `packed` block with their parts of a reduction's `values`."""
        chosen = [self.parameters[index] for index in indices]
        parts = [values] if len(chosen) == 1 else values.view(-1).split([*map(real_numel, chosen)])
        for index, part, parameter in zip(indices, parts, chosen, strict=True):
            yield index, from_real(part, parameter.shape, parameter.dtype)

    def powers(self, power: int, divisor: int = 1) -> Iterator[tuple[int, Tensor]]:
        """Yield a parameter's index, and the `powers` of some samples, in at least float32."""
        dtypes = [torch.promote_types(p.dtype.to_real(), torch.float32) for p in self.parameters]

        def pieces() -> Iterator[tuple[list[int], JacobianBlock]]:
            for dtype in dict.fromkeys(dtypes):
                blocks = {i: block for i, block in self.blocks.items() if dtypes[i] == dtype}
                yield from self.packed(blocks, dtype)
            for pullback in self.pullbacks:
                for _, gradients in pullback.chunks(pullback.indices):
                    for index, gradient in zip(pullback.indices, gradients, strict=True):
                        yield [index], DenseBlock(gradient)

        for indices, block in pieces():
            total = block.powers(dtypes[indices[0]], power)
            yield from self.unpacked(indices, total if divisor == 1 else total.div_(divisor))

    @speculative
    def second_moment(self) -> list[Tensor]:
        """Return the mean squared gradient of each parameter, in at least float32."""
        totals: dict[int, Tensor] = {}
        for index, squares in self.powers(2, self.count):
            totals[index] = totals[index].add_(squares) if index in totals else squares
        return [
            totals[i] if i in totals else widened(torch.zeros_like(p))
            for i, p in enumerate(self.parameters)
        ]

    @speculative
    def gramian(self) -> Tensor:
        """Return [count, count], in float64 if the products need its range."""
        if not self.count:
            return torch.zeros(0, 0, dtype=self.dtype, device=self.device)

        def blocks() -> Iterator[JacobianBlock]:
            yield from (block for _, block in self.packed(self.blocks, self.first_dtype))
            for index, block in enumerate(self.in_order() if self.pullbacks else ()):
                if block and index not in self.blocks:
                    yield block

        return gramian_of(self.count, blocks, self.first_dtype, self.device)

    @speculative
    def cross_gramian(self, other: "Jacobian") -> Tensor:
        """Return [count, its count] for other gradients of the same parameters, as `gramian`."""
        dtype = torch.promote_types(self.first_dtype, other.first_dtype)
        if not (shared := self._used() & other._used()):
            return torch.zeros(self.count, other.count, dtype=dtype, device=self.device)

        def total(dtype: torch.dtype) -> Tensor:
            if self.count >= other.count:
                pairs = self._paired(other, shared, dtype)
            else:
                pairs = ((mine, theirs) for theirs, mine in other._paired(self, shared, dtype))
            return summed(a.gramian(b, dtype).to(self.device) for a, b in pairs).contiguous()

        gramian = total(dtype)
        if dtype == torch.float64:
            return gramian
        largest = (torch.linalg.vector_norm(gramian, torch.inf, axis) for axis in (0, 1))
        return total(torch.float64) if unlikely(_is_cross_out_of_range, *largest) else gramian

    def _used(self) -> set[int]:
        return {*self.blocks, *(index for each in self.pullbacks for index in each.indices)}

    def _paired(
        self, other: "Jacobian", indices: Collection[int], dtype: torch.dtype
    ) -> Iterator[tuple[JacobianBlock, JacobianBlock]]:
        """Yield both blocks of the parameters at `indices`. `other` has no more gradients."""
        held = {i: block for i, block in self.blocks.items() if i in other.blocks}
        for group, block in self.packed(held, dtype):
            if block is held[group[0]]:
                yield block, other.blocks[group[0]]
            else:
                tiles = [other.blocks[index].tile(dtype).flatten(1) for index in group]
                yield block, DenseBlock(joined(tiles, 1))
        rest = {index for index in indices if index not in held}
        for mine, theirs in zip(self.in_order(rest), other.in_order(rest), strict=True):
            if mine and theirs:
                yield mine, theirs

    def weighted(self, weights: Tensor) -> list[Tensor | None]:
        """Return the gradients of `weights @ losses`; None for a parameter that is not used."""
        results: dict[int, Tensor] = {}
        for index, block in self.blocks.items():
            results.update(self.unpacked([index], block.weighted(weights.to(block.device))))
        for pullback in self.pullbacks:
            results |= zip(pullback.indices, pullback.weighted(weights), strict=True)
        return [results.get(index) for index in range(len(self.parameters))]

    def in_order(self, wanted: Collection[int] | None = None) -> Iterator[JacobianBlock | None]:
        """Yield each parameter's block, running the pullbacks for a few parameters at a time.

        Args:
            wanted: the indices of the parameters; by default, all.
        """
        indices = range(len(self.parameters)) if wanted is None else wanted
        sources = {i: each for each in self.pullbacks for i in each.indices if i in indices}
        ready: dict[int, JacobianBlock] = {}
        for index in sorted(indices):
            if index in sources and index not in ready:
                group, size = [], 0
                for later in (i for i in sources[index].indices if i >= index and i in sources):
                    size += self.count * self.parameters[later].nbytes
                    if later == index or size <= MAX_DENSE_BYTES:
                        group.append(later)
                ready |= sources[index].blocks(group)
            yield ready.pop(index, None) or self.blocks.get(index)


def gramian_of(
    count: int,
    blocks: Callable[[], Iterator[JacobianBlock]],
    dtype: torch.dtype,
    device: torch.device,
    agree: Callable[[Tensor], Tensor] = lambda gramian: gramian,
) -> Tensor:
    """Return the Gramian of all that `blocks` yields: in `dtype`, or in float64 if it must be.

    Args:
        agree: makes the results of several processes equal.
    """

    def total(dtype: torch.dtype) -> Tensor:
        parts = (block.gramian(block, dtype).to(device) for block in blocks())
        if (gramian := next(parts, None)) is None:
            gramian = torch.zeros(count, count, dtype=dtype, device=device)
        for part in parts:
            gramian += part
        gramian = agree(gramian)
        return gramian.maximum(gramian.T)  # The two halves may have rounded apart.

    gramian = total(dtype)
    if dtype == torch.float64:
        return gramian
    largest = torch.linalg.vector_norm(gramian, torch.inf, 1)
    is_out_of_range = unlikely(_is_out_of_range, gramian.diagonal(), largest)
    return total(torch.float64) if is_out_of_range else gramian


def norms_need_float64(norms: Tensor) -> bool:
    """Whether the squares that make up `norms` may have overflowed or underflowed."""
    if norms.dtype == torch.float64 or not norms.numel():
        return False
    return unlikely(lambda norms: _is_out_of_range(np.square(norms), norms), norms)


def _is_out_of_range(squares: Array, magnitudes: Array) -> bool:
    """Whether squared norms overflowed or underflowed. Some rows may be truly zero."""
    fine = (squares >= _LEAST_PRODUCT) | (magnitudes == 0)
    return not (fine.all() and np.isfinite(magnitudes).all() and squares.any())


def _is_cross_out_of_range(columns: Array, rows: Array) -> bool:
    """The same for a cross Gramian, given the largest magnitude in each column and each row."""
    if not (np.isfinite(rows).all() and rows.any()):
        return True
    # An entry is of the order of its row's largest times its column's, over the largest of all.
    least_row, least_column = (float(each[each > 0].min()) for each in (rows, columns))
    return least_row * least_column / float(rows.max()) < _LEAST_PRODUCT

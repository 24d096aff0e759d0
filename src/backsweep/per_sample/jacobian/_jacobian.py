"""The gradients of many losses, held as terms and pullbacks, and the reductions over them."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from backsweep.per_sample._readback import Array, optimistic, rarely
from backsweep.per_sample.jacobian._blocks import Dense, Term, block_numbers, joined, row_norms
from backsweep.per_sample.jacobian._pullback import Pullback

# Bytes of a pullback's gradients that a Gramian holds. Past this it repeats the pass for the rest.
HELD_BYTES = 2**28
_TINY = 2.0**-36  # a little above the least norm that `_is_out_of_range` lets stand


class Jacobian:
    """`count` gradients of `parameters`. Those without a term or a pullback are zero."""

    def __init__(self, count: int, parameters: Sequence[Tensor], device: torch.device) -> None:
        self.count, self.parameters, self.device = count, parameters, device
        self.terms: dict[int, Term] = {}
        self.pullbacks: list[Pullback] = []
        is_double = any(parameter.dtype == torch.float64 for parameter in parameters)
        self.dtype = torch.float64 if is_double else torch.float32
        self.first_dtype = self.dtype  # in which squares are tried

    def expect(self, scales: Array) -> None:
        """Go straight to float64 if gradients of these sizes would be done again in it."""
        sizes = scales[scales > 0]
        if not len(sizes) or sizes.min() < _TINY:
            self.first_dtype = torch.float64

    def dense(self) -> list[Tensor]:
        """Return [count, *shape] for each parameter, in its dtype."""
        results = {i: term.dense(self.parameters[i].dtype) for i, term in self.terms.items()}
        for pullback in self.pullbacks:
            results |= zip(pullback.indices, pullback.dense(pullback.indices), strict=True)
        return [
            results[i] if i in results else p.new_zeros(self.count, *p.shape)
            for i, p in enumerate(self.parameters)
        ]

    def hold(self, limit: float = torch.inf) -> None:
        """Run the pullbacks now and keep their results, if those fit in `limit` bytes."""
        indices = [index for pullback in self.pullbacks for index in pullback.indices]
        if self.count * sum(self.parameters[index].nbytes for index in indices) <= limit:
            while self.pullbacks:
                pullback = self.pullbacks.pop()
                self.terms |= self._run(pullback, pullback.indices)

    @optimistic
    def norms(self) -> Tensor:
        """Return [count], in float64 if the squares need its range."""

        def norms_in(dtype: torch.dtype) -> Tensor:
            parts = [term.norms(dtype) for _, term in self.packed(self.terms, dtype)]
            for pullback in self.pullbacks:
                chunks = (gradients for _, gradients in pullback.chunks(pullback.indices))
                pieces = [self.whole_norms([Dense(g).norms(dtype) for g in c]) for c in chunks]
                parts.append(joined(pieces))
            return self.whole_norms(parts) if parts else self._zeros(self.count, dtype=dtype)

        norms = norms_in(self.first_dtype)
        return norms_in(torch.float64) if norms_need_float64(norms) else norms

    def whole_norms(self, parts: Sequence[Tensor]) -> Tensor:
        """Return the norms of whole gradients, given those of their parts."""
        parts = [part.to(self.device) for part in parts]
        return parts[0] if len(parts) == 1 else row_norms(torch.stack(parts, 1), parts[0].dtype)

    def packed(
        self, terms: Mapping[int, Term], dtype: torch.dtype, read_twice: bool = False
    ) -> list[tuple[list[int], Term]]:
        """Return `terms` with their parameters' indices, the small ones side by side as one term.

        Small factored terms are written out too: on a GPU, where that takes fewer launches, and if
        they are `read_twice` and their norms would write them out anyway.
        """
        room = block_numbers(self.device)
        small: dict[int, Tensor] = {}
        for index, term in sorted(terms.items(), key=lambda item: item[1].numbers):
            if term.device != self.device or term.numbers > room // 4:
                continue
            if isinstance(term, Dense) and term.values.dtype == dtype:
                small[index] = term.values.flatten(1)
            elif read_twice and term.skips_tokens:
                continue
            elif self.device.type != "cpu" or (read_twice and not term.has_factored_norms):
                small[index] = term.block(dtype).flatten(1)
            room -= term.numbers * (index in small)
        groups = [([index], term) for index, term in terms.items() if index not in small]
        return [*groups, ([*small], Dense(joined([*small.values()], 1)))] if small else groups

    def unpacked(self, indices: Sequence[int], values: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield the parameters of a `packed` term, each with its part of a reduction's `values`."""
        parameters = [self.parameters[index] for index in indices]
        parts = values.view(-1).split([p.numel() for p in parameters]) if indices[1:] else [values]
        for index, parameter, part in zip(indices, parameters, parts, strict=True):
            yield (
                index,
                part.view(parameter.shape) if indices[1:] else part.reshape(parameter.shape),
            )

    def powers(self, power: int, divisor: int = 1) -> Iterator[tuple[int, Tensor]]:
        """Yield a parameter's index, and `Term.powers` of some samples, in at least float32."""
        dtypes = [torch.promote_types(p.dtype, torch.float32) for p in self.parameters]

        def pieces() -> Iterator[tuple[list[int], Term]]:
            for dtype in dict.fromkeys(dtypes):
                terms = {i: term for i, term in self.terms.items() if dtypes[i] == dtype}
                yield from self.packed(terms, dtype)
            for pullback in self.pullbacks:
                for _, gradients in pullback.chunks(pullback.indices):
                    for index, gradient in zip(pullback.indices, gradients, strict=True):
                        yield [index], Dense(gradient)

        for indices, term in pieces():
            total = term.powers(dtypes[indices[0]], power)
            yield from self.unpacked(indices, total if divisor == 1 else total.div_(divisor))

    @optimistic
    def second_moment(self) -> list[Tensor]:
        """Return the mean squared gradient of each parameter, in at least float32."""
        totals: dict[int, Tensor] = {}
        for index, squares in self.powers(2, self.count):
            totals[index] = totals[index].add_(squares) if index in totals else squares
        return [
            totals[i]
            if i in totals
            else torch.zeros_like(p, dtype=torch.promote_types(p.dtype, torch.float32))
            for i, p in enumerate(self.parameters)
        ]

    @optimistic
    def gramian(self) -> Tensor:
        """Return [count, count], in float64 if the products need its range."""
        if not self.count:
            return self._zeros(0, 0, dtype=self.dtype)

        def terms() -> Iterator[Term]:
            yield from (term for _, term in self.packed(self.terms, self.first_dtype))
            for index, term in enumerate(self.in_order() if self.pullbacks else ()):
                if term and index not in self.terms:
                    yield term

        return gramian_of(self.count, terms, self.first_dtype, self.device)

    def weighted(self, weights: Tensor) -> list[Tensor | None]:
        """Return the gradients of `weights @ losses`; None for a parameter that is not used."""
        results = {
            index: term.weighted(weights.to(term.device)).reshape(term.shape)
            for index, term in self.terms.items()
        }
        for pullback in self.pullbacks:
            results |= zip(pullback.indices, pullback.weighted(weights), strict=True)
        return [results.get(index) for index in range(len(self.parameters))]

    def in_order(self) -> Iterator[Term | None]:
        """Yield each parameter's term, running the pullbacks for a few parameters at a time."""
        sources = {index: pullback for pullback in self.pullbacks for index in pullback.indices}
        ready: dict[int, Term] = {}
        for index in range(len(self.parameters)):
            if index in sources and index not in ready:
                group, size = [], 0
                for later in (i for i in sources[index].indices if i >= index):
                    size += self.count * self.parameters[later].nbytes
                    if later == index or size <= HELD_BYTES:
                        group.append(later)
                ready |= self._run(sources[index], group)
            yield ready.pop(index, None) or self.terms.get(index)

    def _zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    @staticmethod
    def _run(pullback: Pullback, indices: Sequence[int]) -> dict[int, Term]:
        return dict(zip(indices, map(Dense, pullback.dense(indices)), strict=True))


def gramian_of(
    count: int,
    terms: Callable[[], Iterator[Term]],
    dtype: torch.dtype,
    device: torch.device,
    agree: Callable[[Tensor], Tensor] = lambda gramian: gramian,
) -> Tensor:
    """Return the Gramian of all that `terms` yields: in `dtype`, or in float64 if it must be.

    Args:
        agree: makes the results of several processes equal.
    """

    def total(dtype: torch.dtype) -> Tensor:
        parts = (term.gramian(dtype).to(device) for term in terms())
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
    return (
        total(torch.float64) if rarely(_is_out_of_range, gramian.diagonal(), largest) else gramian
    )


def norms_need_float64(norms: Tensor) -> bool:
    """Whether the squares that make up `norms` may have overflowed or underflowed."""
    if norms.dtype == torch.float64 or not norms.numel():
        return False
    return rarely(lambda norms: _is_out_of_range(np.square(norms), norms), norms)


def _is_out_of_range(squares: Array, signs_of_life: Array) -> bool:
    """Whether squared norms overflowed or underflowed. Some rows may be truly zero."""
    smallest = 2.0**-80  # Much below this, the terms of the sum have underflowed.
    fine = (squares >= smallest) | (signs_of_life == 0)
    return not (fine.all() and np.isfinite(signs_of_life).all() and squares.any())

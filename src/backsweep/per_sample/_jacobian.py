"""The gradients of many losses, held as terms and pullbacks, and the reductions over them."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from backsweep.per_sample._pullback import Pullback
from backsweep.per_sample._terms import Dense, Term

# Bytes of a pullback's gradients that a Gramian holds. Past this it repeats the pass for the rest.
HELD_BYTES = 2**28


class Jacobian:
    """`count` gradients of `parameters`. Those without a term or a pullback are zero."""

    def __init__(self, count: int, parameters: Sequence[Tensor], device: torch.device) -> None:
        self.count, self.parameters, self.device = count, parameters, device
        self.terms: dict[int, Term] = {}
        self.pullbacks: list[Pullback] = []
        is_double = any(parameter.dtype == torch.float64 for parameter in parameters)
        self.dtype = torch.float64 if is_double else torch.float32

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

    def norms(self) -> Tensor:
        """Return [count], in float64 if the squares need its range."""

        def squared(dtype: torch.dtype) -> Tensor:
            total = torch.zeros(self.count, dtype=dtype, device=self.device)
            for _, samples, term in self._pieces():
                total[samples] += term.squared_norms(dtype).to(self.device)
            return total

        squares = squared(self.dtype)
        return (squares if is_in_range(squares, squares) else squared(torch.float64)).sqrt_()

    def powers(self, power: int) -> Iterator[tuple[int, Tensor]]:
        """Yield a parameter's index, and `Term.powers` of some samples, in at least float32."""
        for index, _, term in self._pieces():
            dtype = torch.promote_types(self.parameters[index].dtype, torch.float32)
            yield index, term.powers(dtype, power).view(term.shape)

    def second_moment(self) -> list[Tensor]:
        """Return the mean squared gradient of each parameter, in at least float32."""
        totals: dict[int, Tensor] = {}
        dtypes = [torch.promote_types(p.dtype, torch.float32) for p in self.parameters]
        for index, squares in self.powers(2):
            totals[index] = totals[index].add_(squares) if index in totals else squares
        return [
            totals[i].div_(self.count) if i in totals else torch.zeros_like(p, dtype=dtypes[i])
            for i, p in enumerate(self.parameters)
        ]

    def gramian(self) -> Tensor:
        """Return [count, count], in float64 if the products need its range."""
        if not self.count:
            return torch.zeros(0, 0, dtype=self.dtype, device=self.device)
        return gramian_of(
            self.count, lambda: filter(None, self.in_order()), self.dtype, self.device
        )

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

    def _pieces(self) -> Iterator[tuple[int, slice, Term]]:
        """Yield a parameter's index, some samples, and the term for those samples alone."""
        for index, term in self.terms.items():
            yield index, slice(None), term
        for pullback in self.pullbacks:
            for samples, gradients in pullback.chunks(pullback.indices):
                for index, gradient in zip(pullback.indices, gradients, strict=True):
                    yield index, samples, Dense(gradient)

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
        gramian = torch.zeros(count, count, dtype=dtype, device=device)
        for term in terms():
            gramian += term.gramian(dtype).to(device)
        gramian = agree(gramian)
        return gramian.tril() + gramian.tril(-1).T

    gramian = total(dtype)
    fits = is_in_range(gramian.diagonal(), gramian.abs().amax(1))
    return gramian if fits else total(torch.float64)


def is_in_range(squares: Tensor, signs_of_life: Tensor) -> bool:
    """Whether squared norms neither overflowed nor underflowed. Some rows may be truly zero."""
    if squares.dtype == torch.float64:
        return True
    smallest = 2.0**-80  # Much below this, the terms of the sum have underflowed.
    fine = (squares >= smallest) | (signs_of_life == 0)
    return bool(fine.all() & signs_of_life.isfinite().all() & squares.any())

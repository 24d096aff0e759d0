"""Terms that are a sum over tokens of outer products: matrix products, and embeddings.

With `a` and `x` the two factors of a token, the inner product of two samples' gradients is the sum
over pairs of their tokens of `(a . a') (x . x')`, which is cheaper when samples have few tokens.

That form squares before it adds, so where tokens cancel, as in a Siamese loss, it loses twice the
digits that the written-out gradient does. Each use of it measures the loss, and gives way.
"""

import functools
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Self

import torch
from torch import Tensor

from backsweep.kernels import requested_backend, try_cpu
from backsweep.per_sample._owners import NOBODY, Owners
from backsweep.per_sample._terms import (
    ALL,
    Dense,
    Sum,
    Term,
    block_numbers,
    raised,
    row_squares,
    spans,
)

# The most that a squared norm's summands may exceed it by, for the factored form to stand.
_CANCELLATION = 32


class Factored(Term):
    """A term that is kept as two factors for each token.

    Args:
        left: a row for each token, which picks among or mixes the gradient's rows.
        right: [N, C].
    """

    def __init__(self, rows: int, left: Tensor, right: Tensor, owners: Owners) -> None:
        super().__init__(owners.count, (rows, right.shape[1]), right.device)
        self.left, self.right, self.owners = left, right, owners

    @classmethod
    def joined(cls, terms: Sequence[Self]) -> Self:
        """Return the sum of `terms`, which is a term with all their tokens."""
        if len(terms) == 1:
            return terms[0]
        fields = ((term.left, term.right, term.owners.of_token) for term in terms)
        left, right, of_token = map(torch.cat, zip(*fields, strict=True))
        return cls(terms[0].rows, left, right, Owners(of_token, terms[0].count))


class Outer(Factored):
    """A weight in a matrix product. `left` is [N, R]."""

    @classmethod
    def of(cls, left: Tensor, right: Tensor, owners: Owners) -> Self:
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
        scale = self.owners.spread(weights).unsqueeze(1)
        return (left * scale).T @ right if self.rows < self.columns else left.T @ (right * scale)

    def for_two_passes(self, dtype: torch.dtype) -> Term:
        # Norms form the gradients anyway. Where those are small, keeping them saves a product.
        factors = self.owners.length * (self.rows + self.columns)
        return Dense(self.block(dtype)) if 3 * self.rows * self.columns < factors else self

    def gross_squares(self, dtype: torch.dtype) -> Tensor | None:
        if self.owners.length <= 1:
            return None
        key = self.left.data_ptr(), self.left.shape, self.left.stride(), dtype
        if key not in (known := self.owners.cotangent_squares):
            known[key] = row_squares(self.left, dtype)
        return self.owners.sum(known[key] * row_squares(self.right, dtype))

    def squared_norms(self, dtype: torch.dtype) -> Tensor:
        if not self._has_few_tokens or (wide := self._squaring_dtype(dtype)) is None:
            return super().squared_norms(dtype)
        net, gross = [], []
        for _, left, right in self._factors(wide, extra=2 * self.owners.length**2):
            pairs = (left @ left.mT).mul_(right @ right.mT)
            net.append(pairs.sum((1, 2)))
            if self.owners.length > 1:
                gross.append(pairs.abs_().sum((1, 2)))
            del pairs  # before the next are formed
        squares = torch.cat(net).to(dtype)
        if gross:
            for samples, block in self.by_samples(
                dtype, torch.cat(gross) > _CANCELLATION * squares
            ):
                squares[samples] = block.square_().sum(1)
        return squares

    def powers(self, dtype: torch.dtype, power: int) -> Tensor:
        if self.owners.length > 1 or (wide := self._squaring_dtype(dtype)) is None:
            return super().powers(dtype, power)
        left, right = (raised(factor.flatten(0, 1), power) for factor in self._whole(wide))
        return (left.T @ right).to(dtype)

    def gramian(self, dtype: torch.dtype) -> Tensor:
        count, length = self.count, self.owners.length
        factored = count * length**2 * (self.rows + self.columns)
        is_cheaper = 0 < factored < (length + count) * self.rows * self.columns
        if is_cheaper and (narrowest := self._squaring_dtype(dtype)):
            for wide in dict.fromkeys([narrowest, torch.float64]):
                gramian, gross = self._factored_gramian(wide)
                allowed = _CANCELLATION * torch.finfo(dtype).eps / torch.finfo(wide).eps
                if not (gross > allowed * gramian.diagonal()).any():
                    return gramian.to(dtype)
        return super().gramian(dtype)

    def _factored_gramian(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the Gramian, and the sum of the magnitudes that make up its diagonal."""
        count, length = self.count, self.owners.length
        left, right = (factor.flatten(0, 1) for factor in self._whole(dtype))
        pieces, gross = [], []
        for samples in spans(count, block_numbers(self.device) // (count * length**2)):
            tokens = slice(samples.start * length, samples.stop * length)
            pairs = (left[tokens] @ left.T).mul_(right[tokens] @ right.T)
            pairs = pairs.view(-1, length, count, length)
            pieces.append(pairs.sum((1, 3)))
            gross.append(pairs.diagonal(samples.start, 0, 2).abs().sum((0, 1)))
        return torch.cat(pieces), torch.cat(gross)

    def _squaring_dtype(self, dtype: torch.dtype) -> torch.dtype | None:
        """Return `dtype` or float64, whichever first has room to square the factors apart.

        A large factor's square could overflow, or make up for a small one's that has underflowed.
        """
        ends = [end for t in (self.left, self.right) if t.numel() for end in t.aminmax()]
        largest = float(torch.stack(ends).abs().max()) if ends else 0.0
        fitting = (d for d in (dtype, torch.float64) if largest <= torch.finfo(d).max ** (1 / 7))
        return next(fitting, None)

    @property
    def _has_few_tokens(self) -> bool:
        return self.owners.length * (self.rows + self.columns) < self.rows * self.columns

    def _whole(self, dtype: torch.dtype) -> list[Tensor]:
        return [self.owners.gather(factor).to(dtype) for factor in (self.left, self.right)]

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
        for place in spans(len(chosen), block_numbers(self.device) // max(extra, 1)):
            span = slice(chosen.start + place.start, chosen.start + place.stop)
            left, right = (self.owners.gather(factor, span).to(dtype) for factor in factors)
            yield place, left, right


class CompiledOuter(Outer):
    """A weight of a layer that ran on the CPU kernels, which can form its products too."""

    def fill(self, out: Tensor, samples: slice, rows: slice) -> None:
        if (cpu := self._kernels(out.dtype)) is None:
            super().fill(out, samples, rows)
        else:
            for place, left, right in self._factors(out.dtype, samples, rows):
                cpu.outer_products(left, right, out[place])

    def squared_norms(self, dtype: torch.dtype) -> Tensor:
        if self._has_few_tokens or (cpu := self._kernels(dtype)) is None:
            return super().squared_norms(dtype)
        return torch.cat([cpu.outer_norms(left, right) for _, left, right in self._factors(dtype)])

    def powers(self, dtype: torch.dtype, power: int) -> Tensor:
        if power != 2 or (cpu := self._kernels(dtype)) is None:
            return super().powers(dtype, power)
        total = self.right.new_zeros(self.shape, dtype=dtype)
        for _, left, right in self._factors(dtype):
            total += cpu.outer_squares(left, right)
        return total

    def _kernels(self, dtype: torch.dtype) -> ModuleType | None:
        form = dtype.itemsize, self.owners.length
        return try_cpu(requested_backend(), lambda cpu: cpu if cpu.serves_outer(*form) else None)


class Lookup(Factored):
    """An embedding table. `left` is [N], the row that each token took."""

    @functools.cached_property
    def _entries(self) -> tuple[Tensor, Tensor, Tensor]:
        """The sample, row and value of each row that is not zero, in order of row."""
        owners = self.owners.of_token
        keys = (self.left * self.count + owners).masked_fill_(owners == NOBODY, -1)
        keys, places = keys.unique(return_inverse=True)
        values = self.right.to(torch.promote_types(self.right.dtype, torch.float32))
        values = values.new_zeros(len(keys), self.columns).index_add_(0, places, values)
        skipped = int((keys[:1] < 0).sum())
        keys, values = keys[skipped:], values[skipped:]
        return keys % self.count, keys // self.count, values

    def fill(self, out: Tensor, samples: slice, rows: slice) -> None:
        sample, row, values = self._entries
        sample, row = sample - (samples.start or 0), row - (rows.start or 0)
        inside = (sample >= 0) & (sample < out.shape[0]) & (row >= 0) & (row < out.shape[1])
        out.zero_()[sample[inside], row[inside]] = values[inside].to(out.dtype)

    def weighted(self, weights: Tensor) -> Tensor:
        sample, row, values = self._entries
        table = weights.new_zeros(self.shape)
        return table.index_add_(0, row, values.to(weights.dtype) * weights[sample, None])

    def squared_norms(self, dtype: torch.dtype) -> Tensor:
        sample, _, values = self._entries
        squares = values.to(dtype).square().sum(1)
        return squares.new_zeros(self.count).index_add_(0, sample, squares)

    def powers(self, dtype: torch.dtype, power: int) -> Tensor:
        _, row, values = self._entries
        values = raised(values.to(dtype), power)
        return values.new_zeros(self.shape).index_add_(0, row, values)

    def gramian(self, dtype: torch.dtype) -> Tensor:
        sample, row, values = self._entries
        total = values.new_zeros(self.count * self.count, dtype=dtype)
        sizes = row.unique_consecutive(return_counts=True)[1]
        starts = sizes.cumsum(0) - sizes
        for size in sizes.unique().tolist():  # the rows that this many samples took
            entries = starts[sizes == size, None] + torch.arange(size, device=self.device)
            for span in spans(len(entries), block_numbers(self.device) // size**2):
                vectors, owners = values[entries[span]].to(dtype), sample[entries[span]]
                pairs = owners.unsqueeze(2) * self.count + owners.unsqueeze(1)
                total.index_add_(0, pairs.view(-1), (vectors @ vectors.mT).view(-1))
        return total.view(self.count, self.count)


def add_terms(terms: Sequence[Term]) -> Term:
    """Return the sum of `terms`, in factored form as far as it goes."""
    if len(terms) == 1:
        return terms[0]
    parts = [term for term in terms if not isinstance(term, Factored)]
    for kind in Outer, Lookup:
        if alike := [term for term in terms if isinstance(term, kind)]:
            parts.append(type(alike[0]).joined(alike))  # type: ignore[arg-type]
    return parts[0] if len(parts) == 1 else Sum(parts)

"""One Jacobian whose parts are on several ranks.

Weightings are not linear, so the ranks cannot aggregate first and average afterwards. They form the
Gramian of the whole batch, a block at a time, and all apply the same weights.

- Per task, every rank has every row, from its own data: the Jacobian is the mean over the ranks.
- Per sample, every rank has its own rows: the Jacobian is their concatenation.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep._process_group import Team
from backsweep.per_sample.jacobian._blocks import ALL, Term
from backsweep.per_sample.jacobian._factored import Factored, Lookup, Outer
from backsweep.per_sample.jacobian._jacobian import Jacobian
from backsweep.per_sample.jacobian._sample_index import NOBODY, Owners


class Tokens(NamedTuple):
    """What a rank would send of a term in factored form."""

    kind: type[Factored] | None  # None if it has no term
    length: int


def tokens_of(jacobian: Jacobian) -> list[Tokens | None]:
    """Describe each parameter's term; None if it is not factored."""
    pulled = {index for pullback in jacobian.pullbacks for index in pullback.indices}
    tokens: list[Tokens | None] = []
    for index in range(len(jacobian.parameters)):
        term = jacobian.terms.get(index)
        if isinstance(term, Factored):
            tokens.append(Tokens(Lookup if isinstance(term, Lookup) else Outer, len(term.left)))
        else:
            tokens.append(None if term or index in pulled else Tokens(None, 0))
    return tokens


def averaged(team: Team, jacobian: Jacobian, used: Sequence[bool], share: float) -> Iterator[Term]:
    """Yield the terms of the sum over ranks of `share` times `jacobian`."""
    for parameter, term, is_used in zip(
        jacobian.parameters, jacobian.in_order(), used, strict=True
    ):
        if is_used:
            yield _Averaged(team, jacobian.count, parameter, term, share)


def concatenated(
    team: Team,
    jacobian: Jacobian,
    counts: Sequence[int],
    tokens: Sequence[Sequence[Tokens | None]],
) -> Iterator[Term]:
    """Yield the terms for all the ranks' samples. `counts` and `tokens` have an entry a rank."""
    for parameter, term, *forms in zip(
        jacobian.parameters, jacobian.in_order(), *tokens, strict=True
    ):
        kinds = {Term if form is None else form.kind for form in forms} - {None}
        if kinds in ({Outer}, {Lookup}):
            (kind,), lengths = kinds, [form.length for form in forms]
            width = parameter.shape[1] + (parameter.shape[0] if kind is Outer else 1)
            if sum(lengths) * width < sum(counts) * parameter.numel():
                yield _joined(team, kind, parameter, term, counts, lengths, jacobian.dtype)
                continue
        if kinds:
            yield _Concatenated(team, counts, parameter, term)


class _Averaged(Term):
    def __init__(
        self, team: Team, count: int, parameter: Tensor, local: Term | None, share: float
    ) -> None:
        super().__init__(count, parameter.shape, parameter.device)
        self.team, self.local, self.share = team, local, share

    def fill(self, out: Tensor, samples: slice, rows: slice) -> None:
        if self.local is None or not self.share:
            out.zero_()
        else:
            self.local.fill(out, samples, rows)
        self.team.add(out.mul_(self.share))


class _Concatenated(Term):
    def __init__(
        self, team: Team, counts: Sequence[int], parameter: Tensor, local: Term | None
    ) -> None:
        super().__init__(sum(counts), parameter.shape, parameter.device)
        self.team, self.counts, self.local = team, counts, local

    def fill(self, out: Tensor, samples: slice, rows: slice) -> None:
        if self.local is None:
            own = out.new_zeros(self.counts[self.team.rank], *out.shape[1:])
        else:
            own = self.local.block(out.dtype, ALL, rows)
        out.copy_(self.team.concatenate(own, self.counts)[samples])


def _joined(
    team: Team,
    kind: type[Factored],
    parameter: Tensor,
    local: Term | None,
    counts: Sequence[int],
    lengths: Sequence[int],
    dtype: torch.dtype,
) -> Term:
    """Exchange the factors, which are smaller than the gradients."""
    rows, columns = parameter.shape
    owners = parameter.new_empty(0, dtype=torch.long)
    left, right = parameter.new_empty(0, rows), parameter.new_empty(0, columns)
    if isinstance(local, Factored):
        owners, left, right = local.owners.of_token, local.left, local.right
        owners = torch.where(owners == NOBODY, NOBODY, owners + sum(counts[: team.rank]))
    elif kind is Lookup:
        left = owners
    left = left if kind is Lookup else left.to(dtype)
    owners, left, right = (team.concatenate(t, lengths) for t in (owners, left, right.to(dtype)))
    return kind(rows, left, right, Owners(owners, sum(counts)))

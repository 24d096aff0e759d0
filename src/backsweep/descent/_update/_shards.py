"""One Jacobian whose parts are on several ranks.

Weightings are not linear, so the ranks cannot aggregate first and average afterwards. They form the
Gramian of the whole batch, a tile at a time, and all apply the same weights.

- Per task, every rank has every row, from its own data: the Jacobian is the mean over the ranks.
- Per sample, every rank has its own rows: the Jacobian is their concatenation.
"""

import numbers
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep._process_group import ProcessGroup
from backsweep.per_sample.jacobian._blocks import ALL, JacobianBlock
from backsweep.per_sample.jacobian._factored import FactoredBlock, LookupBlock, OuterBlock
from backsweep.per_sample.jacobian._jacobian import Jacobian, gramian_of
from backsweep.per_sample.jacobian._real_view import real_shape
from backsweep.per_sample.jacobian._sample_index import NO_OWNER, SampleIndex


class RankRequest(NamedTuple):
    """What a rank was asked to do."""

    losses: int
    per_sample: bool
    shard_size: float | None
    form: object  # what else must be equal on all the ranks


def check_shard_size(shard_size: object) -> None:
    if shard_size is not None and not (
        isinstance(shard_size, numbers.Real) and 0 <= float(shard_size) < torch.inf
    ):
        raise ValueError(
            f"shard_size must be the number of samples on this rank, but it is {shard_size!r}."
        )


class FactorSize(NamedTuple):
    """What a rank would send of a block in factored form."""

    kind: type[FactoredBlock] | None  # None if it has no block
    length: int


def factor_sizes(jacobian: Jacobian) -> list[FactorSize | None]:
    """Describe each parameter's block; None if it is not factored."""
    pulled = {index for pullback in jacobian.pullbacks for index in pullback.indices}
    factors: list[FactorSize | None] = []
    for index in range(len(jacobian.parameters)):
        block = jacobian.blocks.get(index)
        if isinstance(block, FactoredBlock):
            kind = LookupBlock if isinstance(block, LookupBlock) else OuterBlock
            factors.append(FactorSize(kind, len(block.left)))
        else:
            factors.append(None if block or index in pulled else FactorSize(None, 0))
    return factors


class Shards:
    """How the whole batch's Jacobian is divided among the ranks.

    Attributes:
        count: its number of rows.
        start: the first of them that this rank has.
        share: what this rank's gradients count for.
    """

    def __init__(self, ranks: ProcessGroup, requests: Sequence[RankRequest]) -> None:
        self.ranks, self.per_sample = ranks, requests[0].per_sample
        self.counts = counts = [request.losses for request in requests]
        if any((r.form, r.per_sample) != (requests[0].form, self.per_sample) for r in requests):
            raise ValueError(
                "The ranks passed different params or kinds of weighting, or only some passed a "
                "tape. Make the same call on each, or pass distributed=False for a step of this "
                "rank alone."
            )
        if self.per_sample:
            if not any(counts):
                raise ValueError("losses is empty on every rank. Skip this batch.")
            self.count, self.start, self.share = sum(counts), sum(counts[: ranks.rank]), 1.0
            return
        if len(set(counts)) > 1:
            raise ValueError(
                f"The ranks have {counts} losses, but per task each needs the same ones. "
                "If there is a loss for each sample, pass tape= or per_sample=True."
            )
        sizes = [request.shard_size for request in requests]
        if sizes.count(None) != len(sizes) and (None in sizes or not any(sizes)):
            raise ValueError(
                f"The ranks passed shard_size {sizes}. Pass it on all or on none, and not zero on "
                "all."
            )
        shares = [1 if size is None else size for size in sizes]
        self.count, self.start, self.share = counts[0], 0, shares[ranks.rank] / sum(shares)

    def reduce(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` with the sum over the ranks of `share` times it."""
        return self.ranks.all_reduce(tensor.mul_(self.share) if self.share else tensor.zero_())

    def jacobian(self, own: Tensor) -> Tensor:
        """Return the whole batch's Jacobian, given this rank's."""
        if self.ranks.size == 1:
            return own
        return self.ranks.all_gather(own, self.counts) if self.per_sample else self.reduce(own)

    def gramian(self, own: Jacobian, sizes: Sequence[Sequence[FactorSize | None]]) -> Tensor:
        """Return the whole batch's Gramian, given each rank's `factor_sizes`."""
        if (ranks := self.ranks).size == 1:
            return own.gramian()

        def blocks() -> Iterator[JacobianBlock]:
            columns = zip(own.parameters, own.in_order(), *sizes, strict=True)
            for parameter, local, *forms in columns:
                block = _ShardedBlock(self, parameter, local)
                kinds = {JacobianBlock if form is None else form.kind for form in forms} - {None}
                if self.per_sample and kinds in ({OuterBlock}, {LookupBlock}):
                    yield block.factored(kinds.pop(), [form.length for form in forms], own.dtype)
                elif kinds:
                    yield block

        # The mean is the same on every rank to the last bit, and so is what they decide from it.
        return gramian_of(
            self.count, blocks, own.dtype, own.device, lambda g: ranks.all_reduce(g / ranks.size)
        )


class _ShardedBlock(JacobianBlock):
    """One parameter's columns of the whole Jacobian. Each tile is exchanged when it is read."""

    def __init__(self, shards: Shards, parameter: Tensor, local: JacobianBlock | None) -> None:
        super().__init__(shards.count, real_shape(parameter), parameter.device)
        self.shards, self.local = shards, local

    def fill(self, out: Tensor, samples: slice, rows: slice) -> None:
        shards, local = self.shards, self.local
        if shards.per_sample:
            shape = shards.counts[shards.ranks.rank], *out.shape[1:]
            own = out.new_zeros(shape) if local is None else local.tile(out.dtype, ALL, rows)
            out.copy_(shards.jacobian(own)[samples])
            return
        if local is None or not shards.share:
            out.zero_()
        else:
            local.fill(out, samples, rows)
        shards.reduce(out)

    def factored(
        self, kind: type[FactoredBlock], lengths: Sequence[int], dtype: torch.dtype
    ) -> JacobianBlock:
        """Return the block from all the ranks' factors, if those are smaller than the gradients."""
        shards, local, (rows, columns) = self.shards, self.local, self.shape
        width = columns + (rows if kind is OuterBlock else 1)
        if sum(lengths) * width >= self.numbers:
            return self
        if isinstance(local, FactoredBlock):
            owners, left, right = local.owners.of_token, local.left, local.right
            owners = torch.where(owners == NO_OWNER, NO_OWNER, owners + shards.start)
        else:
            owners = torch.empty(0, dtype=torch.long, device=self.device)
            left = owners if kind is LookupBlock else owners.new_empty(0, rows)
            right = owners.new_empty(0, columns)
        left, right = left if kind is LookupBlock else left.to(dtype), right.to(dtype)
        owners, left, right = (shards.ranks.all_gather(t, lengths) for t in (owners, left, right))
        return kind(rows, left, right, SampleIndex(owners.cpu().numpy(), self.count, owners.device))

"""Which sample each token belongs to. A token is one row of what a layer takes or gives."""

import functools
from typing import Literal

import torch
from torch import Tensor

NOBODY = -1


def by_owner(values: Tensor, owners: Tensor) -> Tensor:
    """Return each owner's entry of `values` [count], and zero for NOBODY."""
    return torch.cat([values, values.new_zeros(1)])[owners]


class Owners:
    """Groups tokens by their sample.

    Args:
        of_token: [N], a sample below `count`, or NOBODY for a token whose cotangent is zero.
    """

    def __init__(self, of_token: Tensor, count: int) -> None:
        self.of_token, self.count = of_token, count
        self.cotangent_squares: dict[object, Tensor] = {}  # which a layer's weights share

    @functools.cached_property
    def _axis(self) -> Literal[0, 1] | None:
        """Where the samples are if the tokens form a grid, so that a view can stand for a copy."""
        tokens, count = self.of_token, self.count
        if not len(tokens) or len(tokens) % count:
            return None
        samples, unowned = torch.arange(count, device=tokens.device), tokens == NOBODY
        if 4 * int(unowned.sum()) > 3 * len(tokens):  # A copy leaves less to multiply.
            return None
        if ((tokens.view(-1, count) == samples).view(-1) | unowned).all():
            return 1
        if ((tokens.view(count, -1) == samples.unsqueeze(1)).view(-1) | unowned).all():
            return 0
        return None

    @functools.cached_property
    def _sorted(self) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens in order of owner; for each sample, where its own start and how many."""
        sizes = torch.bincount(self.of_token + 1, minlength=self.count + 1)
        return self.of_token.argsort(stable=True), sizes.cumsum(0)[:-1], sizes[1:]

    @property
    def is_grid(self) -> bool:
        return self._axis is not None

    @functools.cached_property
    def length(self) -> int:
        """The most tokens that `gather` returns for a sample."""
        return len(self.of_token) // self.count if self.is_grid else int(self._sorted[2].max())

    def gather(self, values: Tensor, samples: slice = slice(None)) -> Tensor:
        """Turn `values` [N, ...] into [samples, tokens, ...], padded with zeros."""
        if self._axis == 0:
            return torch.unflatten(values, 0, (self.count, self.length))[samples]
        if self._axis == 1:
            return torch.unflatten(values, 0, (self.length, self.count)).transpose(0, 1)[samples]
        order, starts, sizes = self._sorted
        starts, sizes = starts[samples, None], sizes[samples, None]
        places = torch.arange(int(sizes.max()), device=order.device)
        padding = places >= sizes
        index = order[(starts + places).masked_fill_(padding, 0)]
        gathered = values.index_select(0, index.view(-1))
        gathered.index_fill_(0, padding.view(-1).nonzero().view(-1), 0)
        return torch.unflatten(gathered, 0, padding.shape)

    def sum(self, values: Tensor) -> Tensor:
        """Turn `values` [N, ...] into each sample's sum, [count, ...], in at least float32."""
        dtype = torch.promote_types(values.dtype, torch.float32)
        if self.is_grid:
            return self.gather(values).sum(1, dtype=dtype)
        sums = values.new_zeros((self.count + 1, *values.shape[1:]), dtype=dtype)
        return sums.index_add_(0, self.of_token + 1, values.to(dtype))[1:]

    def spread(self, weights: Tensor) -> Tensor:
        """Turn `weights` [count] into one for each token, [N], as `gather` assigns them."""
        if self._axis == 0:
            return weights.repeat_interleave(self.length)
        return weights.repeat(self.length) if self.is_grid else by_owner(weights, self.of_token)

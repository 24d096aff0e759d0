"""Gathers and sums tokens by the sample that owns them. A token is a row of a layer's input."""

import functools
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from backsweep.kernels import send
from backsweep.per_sample._readback import Array

NO_OWNER = -1

_LONGEST_PRODUCT = 1024  # tokens; BLAS adds them in one run, which loses digits


def by_owner(values: Tensor, owners: Tensor) -> Tensor:
    """Return each owner's entry of `values` [count], and zero for NO_OWNER."""
    return torch.nn.functional.pad(values, (0, 1))[owners]


class SampleIndex:
    """Groups tokens by their sample. The host works out the layout, so no method waits for a GPU.

    Args:
        of_token: [N], a sample below `count`, or NO_OWNER for a token whose cotangent is zero.
        device: where the tokens are.
    """

    def __init__(self, of_token: Array, count: int, device: torch.device) -> None:
        self.on_host, self.count, self.device = of_token, count, device
        self.cotangent_norms: dict[object, Tensor] = {}  # which a layer's weights share
        self._axis = _axis_of(of_token, count)
        self.is_grid = self._axis is not None
        # The most tokens that `gather` returns for a sample.
        self.length = len(of_token) // count if self.is_grid else int(self._sizes.max())
        self._gathered: tuple[slice, Tensor, Tensor] | None = None

    @functools.cached_property
    def of_token(self) -> Tensor:
        return send(self.on_host, self.device)

    def gather(self, values: Tensor, samples: slice = slice(None)) -> Tensor:
        """Turn `values` [N, ...] into [samples, tokens, ...], padded with zeros."""
        if self.is_grid:
            grid = self._as_grid(values)
            grid = grid.transpose(0, 1) if self._axis else grid
            return grid if samples.indices(self.count) == (0, self.count, 1) else grid[samples]
        if self._gathered is None or self._gathered[0] != samples:
            self._gathered = samples, *self._places(samples)
        _, index, padding = self._gathered
        gathered = values.index_select(0, index.view(-1))
        if len(padding):
            gathered.index_fill_(0, padding, 0)
        return torch.unflatten(gathered, 0, index.shape)

    def sum(self, values: Tensor) -> Tensor:
        """Turn `values` [N, ...] into each sample's sum, [count, ...], in at least float32.

        The result may be `values` itself.
        """
        dtype = torch.promote_types(values.dtype, torch.float32)
        if self._axis is not None:
            if self.length == 1:
                return values.to(dtype)
            if self._axis and self._suits_blas(values, dtype):
                sums = torch.mv(values.view(self.length, -1).T, values.new_ones(self.length))
                return sums.view(self.count, *values.shape[1:])
            return self._as_grid(values).sum(1 - self._axis, dtype=dtype)
        sums = values.new_zeros((self.count + 1, *values.shape[1:]), dtype=dtype)
        return sums.index_add_(0, self._rows, values.to(dtype))[1:]

    def norm(self, values: Tensor) -> Tensor:
        """Turn `values` [N] into the Euclidean norm of each sample's, [count]."""
        if self._axis is None:
            return self.sum(values.square()).sqrt_()
        return torch.linalg.vector_norm(self._as_grid(values), dim=1 - self._axis)  # type: ignore[no-any-return]

    def scale(self, values: Tensor, weights: Tensor) -> Tensor:
        """Multiply `values` [N, ...] by `weights` [count], as `gather` assigns the tokens."""
        ones = [1] * (values.ndim - 1)
        if self._axis is None:
            return values * by_owner(weights, self.of_token).view(-1, *ones)
        return (self._as_grid(values) * weights.view(-1, *ones, *[1][self._axis :])).flatten(0, 1)

    def _suits_blas(self, values: Tensor, dtype: torch.dtype) -> bool:
        """Whether a product with ones may sum over time, which a CPU does three times as fast."""
        is_plain = values.is_cpu and values.dtype == dtype and values.is_contiguous()
        return is_plain and self.length <= _LONGEST_PRODUCT

    def _as_grid(self, values: Tensor) -> Tensor:
        shape = (self.length, self.count) if self._axis else (self.count, self.length)
        return torch.unflatten(values, 0, shape)

    @functools.cached_property
    def _rows(self) -> Tensor:
        return send(self.on_host + 1, self.device)

    @functools.cached_property
    def _sizes(self) -> Array:
        return np.bincount(self.on_host + 1, minlength=self.count + 1)[1:]

    @functools.cached_property
    def _sorted(self) -> tuple[Array, Array]:
        """The owned tokens in order of owner, and where each sample's start."""
        owned = np.flatnonzero(self.on_host != NO_OWNER)
        return owned[self.on_host[owned].argsort(kind="stable")], self._sizes.cumsum() - self._sizes

    def _places(self, samples: slice) -> tuple[Tensor, Tensor]:
        """Return the tokens of `samples`, [samples, most], and the places that are padding."""
        (order, starts), sizes = self._sorted, self._sizes[samples, None]
        places = np.arange(sizes.max())
        is_padding = places >= sizes
        index = order[np.where(is_padding, 0, starts[samples, None] + places)]
        both = send(np.concatenate([index.ravel(), np.flatnonzero(is_padding)]), self.device)
        return both[: index.size].view(index.shape), both[index.size :]


def _axis_of(owners: Array, count: int) -> Literal[0, 1] | None:
    """Return the samples' axis if the tokens form a grid, so that a view can stand for a copy."""
    if not len(owners) or len(owners) % count:
        return None
    unowned = np.count_nonzero(owners == NO_OWNER)
    if 4 * unowned > 3 * len(owners):  # A copy leaves less to multiply.
        return None
    samples = np.arange(count)
    if np.count_nonzero(owners.reshape(-1, count) != samples) == unowned:
        return 1
    if np.count_nonzero(owners.reshape(count, -1) != samples[:, None]) == unowned:
        return 0
    return None

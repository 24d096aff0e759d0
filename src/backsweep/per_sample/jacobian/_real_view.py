"""A complex tensor as real numbers, with a last axis for its two parts. A real one is unchanged.

The real view of a gradient, as `.grad` holds it, is the gradient of the real view. So all that is
not linear, such as a norm or a square, is computed on that view and has no complex case.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def as_real(values: Tensor) -> Tensor:
    """Return the real view of `values`, or of a copy if they are conjugated lazily."""
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def real_shape(tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.shape, 2) if tensor.is_complex() else tensor.shape


def real_numel(tensor: Tensor) -> int:
    return math.prod(real_shape(tensor))


def from_real(values: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Undo `as_real` for a tensor of `shape` and `dtype`. `values` keep their own precision."""
    if dtype.is_complex:
        pairs = values.contiguous().view(-1).view(-1, 2)
        values = torch.view_as_complex(pairs.clone() if pairs.storage_offset() % 2 else pairs)
    return values.reshape(shape)


def partwise(function: Callable[..., Tensor], first: Tensor, *others: Tensor) -> Tensor:
    """Apply an elementwise `function` to the real parts, and apart from them to the imaginary."""
    if not first.is_complex():
        return function(first, *others)
    return from_real(function(as_real(first), *map(as_real, others)), first.shape, first.dtype)

"""Torch functions that have no rule here, in terms of those that do, or `NotImplemented`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _glu(input: Tensor, dim: int = -1) -> Any:
    if input.shape[dim] % 2:
        return NotImplemented
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()


def _by_channel(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    shape = -1, *[1] * (x.ndim - 2)
    x = x if scale is None else x * scale.view(shape)
    return x if shift is None else x + shift.view(shape)


def _batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if training:
        return NotImplemented
    centred = _by_channel(input, None, -running_mean)
    return _by_channel(_by_channel(centred, (running_var + eps).rsqrt(), None), weight, bias)


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    groups = input.unflatten(1, (num_groups, -1)).flatten(2)
    normalised = torch.layer_norm(groups, groups.shape[2:], eps=eps)
    return _by_channel(normalised.reshape(input.shape), weight, bias)


def _cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    (a, b, c), (x, y, z) = input.unbind(dim), other.unbind(dim)
    return torch.stack([b * z - c * y, c * x - a * z, a * y - b * x], dim)


REWRITES: dict[Callable[..., Tensor], Callable[..., Tensor]] = {
    functional.glu: _glu,
    functional.batch_norm: _batch_norm,
    functional.group_norm: _group_norm,
    torch.linalg.cross: _cross,
}

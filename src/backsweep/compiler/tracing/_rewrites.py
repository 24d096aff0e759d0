"""Torch functions that have no rule here, in terms of those that do, or `NotImplemented`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

_ATTENTION = functional.scaled_dot_product_attention
_MULTI_HEAD: Callable[..., Any] = functional.multi_head_attention_forward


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


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=dim, keepdim=True)
        return x / (norm + (eps - norm).clamp(min=0).detach())  # type: ignore[no-any-return]

    first, second = map(unit, torch.broadcast_tensors(x1, x2))
    return (first * second).sum(dim)


def _rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    square = x.square().mean([*range(-len(normalized_shape), 0)], keepdim=True)
    x = x * (square + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return (x if weight is None else x * weight).to(input.dtype)


def _lstm_cell(
    input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    gates = functional.linear(input, w_ih, b_ih) + functional.linear(hx[0], w_hh, b_hh)
    i, f, g, o = gates.chunk(4, 1)
    c = f.sigmoid() * hx[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru_cell(
    input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Tensor:
    xr, xz, xn = functional.linear(input, w_ih, b_ih).chunk(3, 1)
    hr, hz, hn = functional.linear(hx, w_hh, b_hh).chunk(3, 1)
    new = (xn + (xr + hr).sigmoid() * hn).tanh()
    return new + (xz + hz).sigmoid() * (hx - new)


def _if_fused(rewrite: Callable[..., Any]) -> Callable[..., Any]:
    """For what a CPU computes in plain operations, and CUDA in a kernel of its own."""
    return lambda input, *rest, **named: (
        NotImplemented if input.is_cpu else rewrite(input, *rest, **named)
    )


REWRITES: dict[Callable[..., Any], Callable[..., Tensor]] = {
    functional.rms_norm: _if_fused(_rms_norm),
    torch.rms_norm: _if_fused(_rms_norm),
    torch.lstm_cell: _if_fused(_lstm_cell),
    torch.gru_cell: _if_fused(_gru_cell),
    functional.cosine_similarity: _cosine_similarity,
    functional.glu: _glu,
    functional.batch_norm: _batch_norm,
    functional.group_norm: _group_norm,
    torch.linalg.cross: _cross,
}


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Any:
    if num_classes < 1:
        return NotImplemented
    return torch.embedding(torch.eye(num_classes, device=tensor.device), tensor).long()


def _bernoulli(input: Tensor, *p: float, **options: Any) -> Any:
    if p or "p" in options or "out" in options:
        return NotImplemented
    return (torch.empty_like(input).uniform_(**options) < input).to(input.dtype)


def _normal(mean: Any, std: Any = 1.0, *size: Any, **options: Any) -> Any:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    if not tensors or size or "out" in options:
        return NotImplemented
    noise = tensors[0].new_empty(torch.broadcast_shapes(*(each.shape for each in tensors)))
    return (noise.normal_(**options) * std + mean).detach()


def _in_plain_operations(attention: Callable[..., Any]) -> Callable[..., Any]:
    def attend(*args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH):
            return attention(*args, **kwargs)

    return attend


# In a cell, whose random numbers are drawn beforehand, and so must not depend on its values.
CELL_REWRITES: dict[Callable[..., Tensor], Callable[..., Tensor]] = {
    **REWRITES,
    functional.one_hot: _one_hot,
    _ATTENTION: _in_plain_operations(_ATTENTION),
    _MULTI_HEAD: _in_plain_operations(_MULTI_HEAD),
    torch.bernoulli: _bernoulli,
    Tensor.bernoulli: _bernoulli,
    torch.normal: _normal,
}

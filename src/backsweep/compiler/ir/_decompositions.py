"""Operations in terms of simpler ones, where torch has no decomposition, or one that ends at a
primitive without a kernel, or takes more instructions.

Each has the arguments of its ATen operation, and may return `NotImplemented`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

_Axes: TypeAlias = int | Sequence[int] | None


def _lines(x: Tensor, dim: _Axes, keepdim: bool) -> tuple[Tensor, list[int]]:
    """Return `x` with the axes to reduce as its last one, and the shape of the result."""
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    axes = sorted(axis % x.ndim for axis in listed) if x.ndim else []
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keepdim or a not in axes]
    return x.permute([*kept, *axes]).reshape(*(x.shape[axis] for axis in kept), -1), shape


def _fold(
    combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: _Axes = None, keepdim: bool = False
) -> Tensor:
    """Reduce by halves, which rounds little and takes few statements."""
    lines, shape = _lines(x, dim, keepdim)
    if (reduced := lines.reduce_lines(combine.__name__)) is not None:  # type: ignore[attr-defined]
        return reduced.reshape(shape)  # type: ignore[no-any-return]
    while (size := lines.shape[-1]) > 1:
        half = size // 2
        pairs = combine(lines[..., :half], lines[..., half : 2 * half])
        lines = torch.cat([pairs, lines[..., 2 * half :]], -1)
    return lines.reshape(shape).clone()


def _accumulated(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))


def _sum(x: Tensor, dim: _Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _fold(torch.add, _accumulated(x, dtype), dim, keepdim)


def _mean(x: Tensor, dim: _Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = _sum(x, dim, keepdim, dtype)
    return total / (x.numel() // total.numel())


def _var(x: Tensor, dim: _Axes = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    squares = _sum((x - _mean(x, dim, True)).square(), dim, keepdim)
    count = x.numel() // squares.numel()
    return squares / max(count - (1 if correction is None else correction), 0)


def _vector_norm(
    x: Tensor, ord: float = 2, dim: _Axes = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    """Only for lines of one number, to which torch 2.11's decomposition gives a wrong shape."""
    lines, shape = _lines(x, dim, keepdim)
    if lines.shape[-1] != 1 or not ord:
        return NotImplemented
    return lines.abs().to(dtype or x.dtype).reshape(shape)


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    mean = _mean(x, -1, True)
    scale = (_mean((x - mean).square(), -1, True) + eps).rsqrt()
    return (x - mean) * scale, mean, scale


def _cumulative(combine: Callable[..., Tensor], x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    parts = list(_accumulated(x, dtype).unbind(dim))
    for position in range(1, len(parts)):
        parts[position] = combine(parts[position - 1], parts[position])
    return torch.stack(parts, dim)


def _extreme(
    beats: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the best value and the first index that has it. NaN beats all."""
    lines, shape = _lines(x, dim, keepdim)
    best, *others = lines.unbind(-1)
    index = torch.zeros_like(best, dtype=torch.int64)
    for position, other in enumerate(others, 1):
        wins = beats(other, best) | (other.isnan() & ~best.isnan())
        best, index = torch.where(wins, other, best), torch.where(wins, position, index)
    return best.reshape(shape), index.reshape(shape)


def _max_or_min(beats: Callable[..., Tensor], pair: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda x, other, *rest: (
        pair(x, other) if isinstance(other, Tensor) else _extreme(beats, x, other, *rest)
    )


def _gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    result, *others = x.split(1, dim)
    for position, other in enumerate(others, 1):
        result = torch.where(index == position, other, result)
    return result.expand(index.shape).clone()  # type: ignore[no-any-return]


def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if index.shape[dim] != 1:
        return NotImplemented
    positions = torch.arange(x.shape[dim]).view(-1, *[1] * (x.ndim - dim % x.ndim - 1))
    return torch.where(index == positions, source, x)


def _pad(x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        x = x.movedim(-axis, 0)[max(-before, 0) : x.shape[-axis] + min(after, 0)]
        ends = (x.new_full((max(count, 0), *x.shape[1:]), value) for count in (before, after))
        x = torch.cat([next(ends), x, next(ends)]).movedim(0, -axis)
    return x


def _pow(x: Any, exponent: Any) -> Any:
    """Torch's kernels have these shortcuts too, and with them other results at infinity."""
    if isinstance(exponent, Tensor) or exponent not in (0, 1, 2, 3, 0.5, -0.5, -1, -2):
        return NotImplemented
    x = x.to(torch.result_type(x, exponent))
    if exponent < 0:
        return _pow(x, -exponent).reciprocal()
    if exponent == 0.5:
        return x.sqrt()
    factors = [x] * int(exponent) or [torch.ones_like(x)]
    return functools.reduce(torch.mul, factors).clone()


def _scaled(combine: Callable[..., Tensor], x: Any, other: Any, *given: Any, **named: Any) -> Any:
    scales = [*given, *named.values()]
    if not scales:
        return NotImplemented
    return combine(x, other if scales == [1] else other * scales[0])


def _fmod(x: Tensor, divisor: Any) -> tuple[Tensor, Tensor]:
    """Return the remainder of truncated division, and where that of floor division differs."""
    rest = torch.fmod(x, divisor)
    return rest, (rest != 0) & ((rest < 0) != (divisor < 0))


def _remainder(x: Tensor, divisor: Any) -> Tensor:
    rest, differs = _fmod(x, divisor)
    return torch.where(differs, rest + divisor, rest)


def _div(x: Any, divisor: Any, **named: Any) -> Any:
    if not named or not torch.result_type(x, divisor).is_floating_point:
        return NotImplemented
    if named["rounding_mode"] == "floor":
        rest, differs = _fmod(x, divisor)
        whole = ((x - rest) / divisor).round() - differs.to(rest.dtype)
        return torch.where(divisor == torch.zeros_like(x), x / divisor, whole)
    return (x / divisor).trunc() if named["rounding_mode"] else x / divisor


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "add": functools.partial(_scaled, torch.add),
    "sub": functools.partial(_scaled, torch.sub),
    "div": _div,
    "remainder": _remainder,
    "pow": _pow,
    "reciprocal": lambda x: torch.ones_like(x) / x,
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "isnan": lambda x: x != x,
    "fmax": lambda x, other: torch.where(other.isnan() | (x > other), x, other),
    "fmin": lambda x, other: torch.where(other.isnan() | (x < other), x, other),
    "logical_or": lambda x, other: x.bool() | other.bool(),
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x).to(x.dtype),
    "constant_pad_nd": _pad,
    "gather": _gather,
    "scatter": _scatter,
    "sum": _sum,
    "prod": lambda x, *axes, dtype=None: _fold(torch.mul, _accumulated(x, dtype), *axes),
    "mean": _mean,
    "var": _var,
    "linalg_vector_norm": _vector_norm,
    "native_layer_norm": _layer_norm,
    "amax": functools.partial(_fold, torch.maximum),
    "amin": functools.partial(_fold, torch.minimum),
    "any": lambda x, *rest: _fold(torch.bitwise_or, x.bool(), *rest),
    "all": lambda x, *rest: _fold(torch.bitwise_and, x.bool(), *rest),
    "cumsum": functools.partial(_cumulative, torch.add),
    "cumprod": functools.partial(_cumulative, torch.mul),
    "max": _max_or_min(torch.gt, torch.maximum),
    "min": _max_or_min(torch.lt, torch.minimum),
    "argmax": lambda *given: _extreme(torch.gt, *given)[1],
    "argmin": lambda *given: _extreme(torch.lt, *given)[1],
}

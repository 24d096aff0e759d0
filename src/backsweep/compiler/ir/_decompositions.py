"""Operations in terms of simpler ones, where torch has no decomposition or one that ends nowhere.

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
    while (size := lines.shape[-1]) > 1:
        half = size // 2
        pairs = combine(lines[..., :half], lines[..., half : 2 * half])
        lines = torch.cat([pairs, lines[..., 2 * half :]], -1)
    return lines.reshape(shape).clone()


def _accumulated(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))


def _sum(x: Tensor, dim: _Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _fold(torch.add, _accumulated(x, dtype), dim, keepdim)


def _prod(x: Tensor, dim: _Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _fold(torch.mul, _accumulated(x, dtype), dim, keepdim)


def _mean(x: Tensor, dim: _Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = _sum(x, dim, keepdim, dtype)
    return total / (x.numel() // total.numel())


def _var(x: Tensor, dim: _Axes = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    squares = _sum((x - _mean(x, dim, True)).square(), dim, keepdim)
    count = x.numel() // squares.numel()
    return squares / max(count - (1 if correction is None else correction), 0)


def _norm(
    x: Tensor, order: float = 2, dim: _Axes = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    size = _accumulated(x, dtype).abs()
    if abs(order) == torch.inf:
        return _fold(torch.maximum if order > 0 else torch.minimum, size, dim, keepdim)
    if order == 0:
        return _sum(size != 0, dim, keepdim, size.dtype)
    return _sum(size**order, dim, keepdim) ** (1 / order)


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    mean = _mean(x, -1, True)
    scale = (_mean((x - mean).square(), -1, True) + eps).rsqrt()
    return (x - mean) * scale, mean, scale


def _scan(combine: Callable[..., Tensor], x: Tensor, dim: int, dtype: Any = None) -> Tensor:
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
    places = torch.arange(x.shape[dim]).view(-1, *[1] * (x.ndim - dim % x.ndim - 1))
    return torch.where(index == places, source, x)


def _pad(x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        x = x.movedim(-axis, 0)
        ends = (x.new_full((count, *x.shape[1:]), value) for count in (before, after))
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
    return (
        functools.reduce(torch.mul, [x] * int(exponent)).clone() if exponent else torch.ones_like(x)
    )


def _bounded(x: Tensor, bound: Any, limit: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    if bound is None:
        return x
    dtype = torch.result_type(x, bound)
    return limit(x, bound if isinstance(bound, Tensor) else torch.tensor(bound, dtype=dtype))


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return _bounded(_bounded(x, min, torch.maximum), max, torch.minimum)


def _scaled(combine: Callable[..., Tensor]) -> Callable[..., Any]:
    def apply(x: Any, other: Any, *given: Any, **named: Any) -> Any:
        scales = [*given, *named.values()]
        return (
            combine(x, other if scales == [1] else other * scales[0]) if scales else NotImplemented
        )

    return apply


def _remainder(x: Tensor, divisor: Any) -> Tensor:
    rest = torch.fmod(x, divisor)
    return torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


def _floor_divide(x: Tensor, divisor: Any) -> Tensor:
    whole = ((x - _remainder(x, divisor)) / divisor).round()
    return torch.where(divisor == torch.zeros_like(x), x / divisor, whole)


def _div(x: Any, divisor: Any, **named: Any) -> Any:
    if not named or not torch.result_type(x, divisor).is_floating_point:
        return NotImplemented
    if named["rounding_mode"] == "floor":
        return _floor_divide(x, divisor)
    return (x / divisor).trunc() if named["rounding_mode"] else x / divisor


def _sign(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "add": _scaled(torch.add),
    "sub": _scaled(torch.sub),
    "rsub": lambda x, other, alpha=1: -(x if alpha == 1 else x * alpha) + other,
    "div": _div,
    "floor_divide": lambda x, divisor: _div(x, divisor, rounding_mode="floor"),
    "remainder": _remainder,
    "pow": _pow,
    "reciprocal": lambda x: torch.ones_like(x) / x,
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "sign": _sign,
    "sgn": _sign,
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == torch.inf,
    "fmax": lambda x, other: torch.where(other.isnan() | (x > other), x, other),
    "fmin": lambda x, other: torch.where(other.isnan() | (x < other), x, other),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "logical_not": lambda x: ~x.bool(),
    "logical_and": lambda x, other: x.bool() & other.bool(),
    "logical_or": lambda x, other: x.bool() | other.bool(),
    "logical_xor": lambda x, other: x.bool() ^ other.bool(),
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x).to(x.dtype),
    "zero": torch.zeros_like,
    "constant_pad_nd": _pad,
    "gather": _gather,
    "scatter": _scatter,
    "sum": _sum,
    "prod": _prod,
    "mean": _mean,
    "var": _var,
    "std": lambda *given, **named: _var(*given, **named).sqrt(),
    "linalg_vector_norm": _norm,
    "native_layer_norm": _layer_norm,
    "amax": functools.partial(_fold, torch.maximum),
    "amin": functools.partial(_fold, torch.minimum),
    "any": lambda x, *rest: _fold(torch.bitwise_or, x.bool(), *rest),
    "all": lambda x, *rest: _fold(torch.bitwise_and, x.bool(), *rest),
    "cumsum": functools.partial(_scan, torch.add),
    "cumprod": functools.partial(_scan, torch.mul),
    "max": _max_or_min(torch.gt, torch.maximum),
    "min": _max_or_min(torch.lt, torch.minimum),
    "argmax": lambda *given: _extreme(torch.gt, *given)[1],
    "argmin": lambda *given: _extreme(torch.lt, *given)[1],
}

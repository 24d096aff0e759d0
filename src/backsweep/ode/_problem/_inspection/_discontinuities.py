"""The torch functions that jump, each in terms of a mode that the solver can hold.

A *mode* is the discrete part of a result: a comparison's boolean, a floor, an index. Its *margins*
are smooth in the operands, and are not negative while it is the mode that torch would give. With
the modes held, as Modelica holds its relations between events, the field is smooth.

A rule takes `hold`, and then the arguments of its torch function, under their names there.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

# `hold(true_mode, margins)` returns the mode in force, [..., k], in float64. `true_mode()` is
# torch's own, and `margins(mode)` has the same shape. The last axis changes as a whole.
Hold: TypeAlias = Callable[[Callable[[], Tensor], Callable[[Tensor], Tensor]], Tensor]
_Bounds: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]


def _compare(relation: str, hold: Hold, input: Tensor, other: Any) -> Tensor:
    def margins(mode: Tensor) -> Tensor:
        excess = (input - other).unsqueeze(-1)
        return torch.where((mode > 0.5) == (relation[0] == "g"), excess, -excess)

    return hold(lambda: getattr(input, relation)(other).unsqueeze(-1), margins)[..., 0] > 0.5


_gt, _ge, _lt, _le = (functools.partial(_compare, each) for each in ("gt", "ge", "lt", "le"))


def _sign(hold: Hold, input: Tensor) -> Tensor:
    return _gt(hold, input, 0).to(input.dtype) - _lt(hold, input, 0).to(input.dtype)


def _isclose(
    hold: Hold,
    input: Tensor,
    other: Tensor,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Tensor:
    allowed = atol + rtol * other.abs()
    return _le(hold, input - other, allowed) & _ge(hold, input - other, -allowed)


def _heaviside(hold: Hold, input: Tensor, values: Tensor) -> Tensor:
    return torch.where(_gt(hold, input, 0), 1, torch.where(_lt(hold, input, 0), 0, values))


def _copysign(hold: Hold, input: Tensor, other: Any) -> Tensor:
    return torch.where(_lt(hold, torch.as_tensor(other), 0), -input.abs(), input.abs())


def _atan2(hold: Hold, input: Tensor, other: Tensor) -> Tensor:
    """Go on past the branch cut, on the side that is held."""
    angle, is_above = torch.atan2(input, other), _ge(hold, input, 0)
    turns = is_above.to(angle.dtype) - (angle >= 0).to(angle.dtype)
    return angle + 2 * math.pi * turns * (other < 0)


def _threshold(hold: Hold, input: Tensor, threshold: float, value: float) -> Tensor:
    return torch.where(_gt(hold, input, threshold), input, value)


def _hardshrink(hold: Hold, input: Tensor, lambd: float = 0.5) -> Tensor:
    return torch.where(_gt(hold, input, lambd) | _lt(hold, input, -lambd), input, 0)


def _interval(hold: Hold, x: Tensor, true_mode: Callable[[], Tensor], bounds: _Bounds) -> Tensor:
    """Hold the number of the interval that `x` lies in."""

    def margins(mode: Tensor) -> Tensor:
        low, high = bounds(mode[..., 0])
        return torch.stack([x - low, high - x], -1)

    return hold(lambda: torch.stack([true_mode()] * 2, -1), margins)[..., 0]


_INTERVALS: dict[str, _Bounds] = {
    "floor": lambda n: (n, n + 1),
    "ceil": lambda n: (n - 1, n),
    "round": lambda n: (n - 0.5, n + 0.5),
    "trunc": lambda n: (torch.where(n > 0, n, n - 1), torch.where(n < 0, n, n + 1)),
}


def _rounded(rounding: str, hold: Hold, input: Tensor, decimals: int = 0) -> Tensor:
    if decimals:
        return _rounded(rounding, hold, input * 10.0**decimals) / 10.0**decimals
    return _interval(hold, input, getattr(input, rounding), _INTERVALS[rounding]).to(input.dtype)


def _div(hold: Hold, input: Any, other: Any, rounding_mode: str = "floor") -> Tensor:
    return _rounded(rounding_mode, hold, input / other)


def _remainder(rounding: str, hold: Hold, input: Any, other: Any = 1) -> Any:
    return input - other * _div(hold, input, other, rounding)


def _bucketize(
    hold: Hold,
    input: Tensor,
    boundaries: Tensor,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    knots = boundaries if sorter is None else boundaries.gather(-1, sorter)
    is_right = right or side == "right"

    def bounds(mode: Tensor) -> tuple[Tensor, Tensor]:
        end = knots.new_full((*knots.shape[:-1], 1), math.inf)
        edges, index = torch.cat([-end, knots, end], -1), mode.long().clamp(0, knots.shape[-1])
        low, high = (
            edges[at] if knots.ndim == 1 else edges.gather(-1, at) for at in (index, index + 1)
        )
        return low, high

    def true_mode() -> Tensor:
        return torch.searchsorted(knots.contiguous(), input.contiguous(), right=is_right)

    index = _interval(hold, input, true_mode, bounds).clamp(0, knots.shape[-1])
    return index.to(torch.int32 if out_int32 else torch.int64)


def _searchsorted(hold: Hold, sorted_sequence: Tensor, input: Any, **options: Any) -> Tensor:
    return _bucketize(hold, torch.as_tensor(input), sorted_sequence, **options)


def _extreme(
    kind: str, hold: Hold, input: Tensor, dim: int | None = None, keepdim: bool = False
) -> Any:
    """`max` or `min` along an axis, with its index."""
    lines = input.flatten() if dim is None else input.movedim(dim, -1)
    places = torch.arange(lines.shape[-1], device=lines.device)

    def pick(mode: Tensor) -> tuple[Tensor, Tensor]:
        index = mode[..., :1].clamp(0, lines.shape[-1] - 1)
        return torch.where(places == index, lines, 0).sum(-1, keepdim=True), index.long()

    def margins(mode: Tensor) -> Tensor:
        value, index = pick(mode)
        return torch.where(places == index, 1, (value - lines) * (1 if kind == "max" else -1))

    mode = hold(lambda: getattr(lines, f"arg{kind}")(-1, keepdim=True).expand(lines.shape), margins)
    shape = [1] * input.ndim if keepdim else []
    parts = (
        each.reshape(shape) if dim is None else each.movedim(-1, dim) if keepdim else each[..., 0]
        for each in pick(mode)
    )
    return getattr(torch.return_types, kind)(tuple(parts))


def _max_or_min(kind: str, hold: Hold, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    given = [*args, *kwargs.values()]
    if given and isinstance(given[0], Tensor):
        return _pairwise(kind, hold, input, given[0])
    pair = _extreme(kind, hold, input, *args, **kwargs)
    return pair if given else pair[0]


def _sort(
    hold: Hold, input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False
) -> Any:
    lines = input.movedim(dim, -1)

    def order(mode: Tensor) -> Tensor:  # It is a permutation, whatever the mode.
        return mode.argsort(-1).argsort(-1)

    def margins(mode: Tensor) -> Tensor:
        gaps = lines.gather(-1, order(mode)).diff() * (-1 if descending else 1)
        return torch.nn.functional.pad(gaps, (0, 1), value=1)

    mode = hold(lambda: lines.argsort(dim=-1, descending=descending, stable=True), margins)
    index = order(mode).movedim(-1, dim)
    return torch.return_types.sort((input.gather(dim, index), index))


def _topk(
    hold: Hold, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    pair = _sort(hold, input, dim, largest)
    return torch.return_types.topk(tuple(each.narrow(dim, 0, k) for each in pair))


def _reversed(rule: Callable[..., Any]) -> Callable[..., Any]:
    return lambda hold, input, other: rule(hold, other, input)


def _indices(rule: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: rule(*args, **kwargs)[1]


def _cast(name: str, hold: Hold, input: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(_rounded("trunc", hold, input), name)(*args, **kwargs)


CASTS = {"to", "type", "type_as", "long", "int", "short"}
COMPARISONS = {"gt": _gt, "ge": _ge, "lt": _lt, "le": _le}

# Their results are constant between their jumps.
STEPS: dict[str, Callable[..., Any]] = {
    **COMPARISONS,
    **{name: functools.partial(_rounded, name) for name in _INTERVALS},
    **{name: functools.partial(_cast, name) for name in CASTS},
    "int_of": lambda hold, input: int(_rounded("trunc", hold, input)),
    "sign": _sign,
    "isclose": _isclose,
    "signbit": lambda hold, input: _lt(hold, input, 0),
    "heaviside": _heaviside,
    "div": _div,
    "floor_divide": _div,
    "rfloordiv": _reversed(_div),
    "bucketize": _bucketize,
    "searchsorted": _searchsorted,
    "argmax": _indices(functools.partial(_extreme, "max")),
    "argmin": _indices(functools.partial(_extreme, "min")),
    "argsort": _indices(_sort),
}

# These return values that have kinks, and indices that jump.
ORDERINGS: dict[str, Callable[..., Any]] = {
    "max": functools.partial(_max_or_min, "max"),
    "min": functools.partial(_max_or_min, "min"),
    "sort": _sort,
    "topk": _topk,
}

JUMPS: dict[str, Callable[..., Any]] = {
    **STEPS,
    **ORDERINGS,
    "remainder": functools.partial(_remainder, "floor"),
    "rmod": _reversed(functools.partial(_remainder, "floor")),
    "fmod": functools.partial(_remainder, "trunc"),
    "frac": functools.partial(_remainder, "trunc"),
    "copysign": _copysign,
    "atan2": _atan2,
    "threshold": _threshold,
    "hardshrink": _hardshrink,
}


def _leaky_relu(hold: Hold, input: Tensor, negative_slope: Any = 0.01) -> Tensor:
    return torch.where(_gt(hold, input, 0), input, negative_slope * input)


def _prelu(hold: Hold, input: Tensor, weight: Tensor) -> Tensor:
    return _leaky_relu(hold, input, -torch.prelu(-torch.ones_like(input), weight))


def _pairwise(kind: str, hold: Hold, input: Tensor, other: Any) -> Tensor:
    return torch.where((_lt if kind == "max" else _gt)(hold, input, other), other, input)


def _clamp(hold: Hold, input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    input = input if min is None else _pairwise("max", hold, input, min)
    return input if max is None else _pairwise("min", hold, input, max)


def _amax_or_amin(
    kind: str, hold: Hold, input: Tensor, dim: Any = (), keepdim: bool = False
) -> Any:
    axes = [dim] if isinstance(dim, int) else dim or range(input.ndim)
    for axis in sorted((each % input.ndim for each in axes), reverse=True):
        input = _extreme(kind, hold, input, axis, keepdim)[0]
    return input


# Continuous, with derivatives that jump.
KINKS: dict[str, Callable[..., Any]] = {
    "abs": lambda hold, input: torch.where(_lt(hold, input, 0), -input, input),
    "relu": lambda hold, input: _threshold(hold, input, 0, 0),
    "relu6": lambda hold, input: _clamp(hold, input, 0, 6),
    "leaky_relu": _leaky_relu,
    "prelu": _prelu,
    "hardtanh": lambda hold, input, min_val=-1, max_val=1: _clamp(hold, input, min_val, max_val),
    "hardsigmoid": lambda hold, input: _clamp(hold, input + 3, 0, 6) / 6,
    "hardswish": lambda hold, input: input * _clamp(hold, input + 3, 0, 6) / 6,
    "softshrink": lambda hold, input, lambd=0.5: input - _clamp(hold, input, -lambd, lambd),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda hold, input, max: _clamp(hold, input, None, max),
    "maximum": functools.partial(_pairwise, "max"),
    "minimum": functools.partial(_pairwise, "min"),
    "amax": functools.partial(_amax_or_amin, "max"),
    "amin": functools.partial(_amax_or_amin, "min"),
}

RULES = JUMPS | KINKS
OTHER_KINKS = {"selu", "fmax", "fmin", "grid_sample", "max_pool1d", "max_pool2d", "max_pool3d"}
KINKED = {*KINKS, *ORDERINGS, *OTHER_KINKS, "_prelu_kernel"}


def apply_rule(hold: Hold, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return `function(*args, **kwargs)`, with its modes from `hold`."""
    named = {{"axis": "dim", "keepdims": "keepdim"}.get(k, k): v for k, v in kwargs.items()}
    spelling, target = function.__name__, named.pop("out", None)
    is_in_place = spelling.startswith("__i") and spelling not in ("__int__", "__index__")
    if named.pop("inplace", False) or is_in_place or spelling[-2:].count("_") == 1:
        target, args = args[0], (args[0].clone(), *args[1:])
    result = RULES[name](hold, *args, **named)
    return result if target is None else target.copy_(result)

"""What a function does with numbers that it reads from `u` into Python, unseen by autograd.

Call it at one point, with its reads answered as they were at another. The gap to its true result is
what those numbers add: a slope that the gradient would lack, or a jump whose time it would.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backsweep import _torch
from backsweep._dynamo import force_eager
from backsweep.ode._autodiff._directions import direction
from backsweep.ode._host_sync import largest
from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._inspection._dataflow import dataflow
from backsweep.ode._problem._inspection._trace import (
    READS,
    CallSite,
    CallTrace,
    SiteCounter,
    name_of,
)

_NUMBERS = {"item", "float_of", "tolist", "numpy", "array"}
_STEP, _ROUNDINGS = 1e-3, 16
_LEAST = 1e-3  # A slope or a jump counts from this share of the function's own.
_BISECTIONS, _WIDER = 30, 64


def may_read_state(traced: CallTrace) -> bool:
    """Whatever Python has been told of `t` or `u`, another branch may read more."""
    flow = dataflow(traced)
    return bool(flow.escapes or flow.branches) and not traced.has_effects


class _Reads(TorchFunctionMode):
    """Notes the numbers that one call reads, and answers with those `held` where it has them."""

    def __init__(self, held: dict[CallSite, Any]) -> None:
        super().__init__()
        self.sites, self.numbers, self._held = SiteCounter(), dict[CallSite, Any](), held

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **kwargs or {}), name_of(function)
        # A custom function brings its own derivative.
        if name not in READS or _torch.in_custom_forward():
            return result
        site = self.sites.enter(name)
        self.sites.leave(name, result)
        if name not in _NUMBERS or isinstance(result, int):
            return result
        self.numbers[site] = copy.deepcopy(result)
        return copy.deepcopy(self._held[site]) if site in self._held else result


class _Call:
    """One call of a function, with its own numbers or with those of the call `held`."""

    def __init__(
        self, function: RowFunction, arguments: Sequence[Tensor], held: "_Call | None" = None
    ) -> None:
        self.function, self.arguments = function, arguments
        with force_eager(), _Reads(held.numbers if held else {}) as reads:
            self.result: Tensor = function(*(each.detach().clone() for each in arguments)).detach()
        self.numbers: dict[CallSite, Any] = reads.numbers
        self.branch = reads.sites.branch

    def at(self, u: Tensor, held: "_Call | None" = None) -> "_Call":
        return _Call(self.function, [self.arguments[0], u, *self.arguments[2:]], held)

    def gap(self, held: "_Call") -> Tensor:
        return self.result - self.at(self.arguments[1], held).result

    def has_numbers_of(self, other: "_Call") -> bool:
        return self.numbers.keys() == other.numbers.keys() and all(
            np.array_equal(value, other.numbers[site]) for site, value in self.numbers.items()
        )


class Point(NamedTuple):
    t: Tensor
    u: Tensor

    def toward(self, other: "Point", share: float) -> "Point":
        return Point(self.t.lerp(other.t, share), self.u.lerp(other.u, share))


class NumberWatch:
    """Follows one of the user's functions along a solve that is being differentiated.

    Args:
        values: its arguments after `t` and `u`.
    """

    def __init__(self, name: str, function: RowFunction, values: Sequence[Tensor]) -> None:
        self._name, self._function, self._values = name, function, values
        self._size: Any = 0.0  # the largest that each entry of its result has been
        self._last: Point | None = None
        self._reads_state = False  # so far

    def check(self, point: Point) -> None:
        """Raise if the result varies with a number that is read from the state at `point`."""
        if self._hides_slope(point):
            raise ValueError(
                f"{self._name} takes u into Python, by .item(), float(), math or NumPy, and its "
                "result varies with those numbers, so the gradient would lack that part. Write it "
                "in torch's operations, or as an autograd.Function. To leave that part out on "
                "purpose, compute it in torch from u.detach()."
            )

    def check_path(self, point: Point, is_joined: bool) -> None:
        """The same, and if `is_joined` to the last point, raise at a jump between the two."""
        self.check(point)
        last, self._last, has_jump = self._last, point, False
        if last is not None and is_joined and self._reads_state:
            with contextlib.suppress(Exception):  # No step has been to the points between them.
                has_jump = self._jumps_between(last, point)
        if has_jump:
            raise ValueError(
                f"{self._name} jumps where a number that it read from u passes a threshold, as in "
                "`if u.item() < 1`. The solver cannot find that switch, so the gradient would lack "
                "the movement of its time. Compare the tensor: `if u < 1`, or torch.where."
            )

    def _call(self, point: Point) -> _Call:
        return _Call(self._function, [*point, *self._values])

    def _hides_slope(self, point: Point) -> bool:
        with contextlib.suppress(Exception):  # A callback need not suit a state where it is idle.
            middle = self._call(point)
            if middle.numbers and middle.result.is_floating_point():
                for step in _steps(point.u.detach(), middle.result):
                    with contextlib.suppress(Exception):
                        return self._varies(middle, step)
        return False

    def _varies(self, middle: _Call, step: Tensor) -> bool:
        u, own = middle.arguments[1], middle.result
        if (above := middle.at(u + step)).has_numbers_of(middle):
            return False
        self._reads_state, below = True, middle.at(u - step)
        rise = ((above.result - own).abs() + (below.result - own).abs()) / 2
        least = _LEAST * rise + _ROUNDINGS * torch.finfo(own.dtype).eps * own.abs()
        up, down = above.gap(middle), below.gap(middle)
        # At a kink one side agrees, and a curvature alone has one sign on both.
        found = (up.abs() > least) & (down.abs() > least) & (up * down < 0)
        return has_any(found) and not has_any(middle.gap(middle).abs() > least)  # as if random

    def _jumps_between(self, start: Point, end: Point) -> bool:
        first, last = self._call(start), self._call(end)
        self._size = last.result.abs().maximum(first.result.abs()).clamp(min=self._size)
        low, high, at_low, at_high = start, end, torch.zeros_like(last.result), last.gap(first)
        for _ in range(_BISECTIONS):
            if not self._is_jump(at_high - at_low):
                return False
            gap = self._call(middle := low.toward(high, 0.5)).gap(first)
            if has_any(self._share(gap - at_low) > self._share(at_high - gap)):
                high, at_high = middle, gap
            else:
                low, at_low = middle, gap
        return self._is_hidden_switch(low, high, start.u, end.u)

    def _is_hidden_switch(self, low: Point, high: Point, *elsewhere: Tensor) -> bool:
        """Tell it from a kink, from a switch on tensors, and from a jump in time alone."""
        below, above = self._call(low), self._call(high)
        if below.branch != above.branch or not self._is_jump(rise := above.gap(below)):
            return False
        ends = low.toward(high, _WIDER), high.toward(low, _WIDER)
        wider = self._call(ends[0]).result - self._call(ends[1]).result
        in_time = (above.at(u).result - below.at(u).result for u in elsewhere)
        is_steep = has_any(self._share(wider) > 4 * self._share(rise))
        return not (is_steep or all(map(self._is_jump, in_time)))

    def _share(self, change: Tensor) -> Tensor:
        return torch.div(change.abs(), self._size).nan_to_num(0).amax()

    def _is_jump(self, change: Tensor) -> bool:
        return has_any(self._share(change) > _LEAST)


def _steps(u: Tensor, result: Tensor) -> Iterator[Tensor]:
    """Yield a small step in any direction, then one along the field, which may assert that a sum
    is conserved."""
    yield _STEP * (u.abs() + _STEP) * direction(u.shape[1:], 1, u)
    yield _STEP * result * (u.abs().amax() / result.abs().amax())


def has_any(found: Tensor) -> bool:
    return bool(found.numel() and largest(found.flatten())[0])

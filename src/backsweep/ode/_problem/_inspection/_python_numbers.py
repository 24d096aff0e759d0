"""What a function does with numbers that it reads from `u` into Python, unseen by autograd.

In its trace those numbers are frozen. So the gap between the function and its trace, run at another
point, is what they add: a slope that the gradient would lack, or a jump whose time it would.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep.ode._autodiff._directions import direction
from backsweep.ode._host_sync import largest
from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._inspection._dataflow import STATE, dataflow
from backsweep.ode._problem._inspection._trace import READS, CallTrace, trace

_STEP, _ROUNDINGS = 1e-3, 16
_LEAST_JUMP = 1e-3  # of the largest value that the field has had
_BISECTIONS, _WIDER = 30, 64


def reads_state(traced: CallTrace) -> bool:
    """A custom function may read it, since that brings its own derivative."""
    if not (flow := dataflow(traced)).escapes & STATE or traced.has_effects:
        return False
    pairs = zip(traced.calls, flow.operands, strict=True)
    reads = [call for call, operands in pairs if call.name in READS and operands.smooth & STATE]
    return traced.is_replayable and bool(reads) and not any(call.is_custom for call in reads)


class _Frozen:
    """A function, with the Python numbers and the branches of one call."""

    def __init__(self, function: RowFunction, *arguments: Tensor) -> None:
        self.trace, self._tensors = trace(function, *map(_copy, arguments))
        self.result = self._tensors[self.trace.result].detach()

    def __call__(self, *arguments: Tensor) -> Tensor:
        traced = self.trace
        values = {n: _copy(self._tensors[n]) for n, x in enumerate(traced.tensors) if x.is_given}
        values |= dict(enumerate(map(_copy, arguments)))
        for call in (each for each in traced.calls if each.name not in READS):
            call.run(values)
        return values[traced.result].detach()


def hides_slope(function: RowFunction, t: Tensor, u: Tensor, *values: Tensor) -> bool:
    """Whether the result varies with the numbers that are read at `u`."""
    step = _STEP * (u.abs() + _STEP) * direction(u.shape[1:], 1, u)
    try:
        frozen, rises, gaps = _Frozen(function, t, u, *values), [], []
        for shifted in u + step, u - step:
            result = function(*map(_copy, (t, shifted, *values))).detach()
            rises.append(result - frozen.result)
            gaps.append(result - frozen(t, shifted, *values))
    except Exception:  # No step of the solve has been to these states.
        return False
    if not (middle := frozen.result).is_floating_point():
        return False
    rounding = _ROUNDINGS * torch.finfo(middle.dtype).eps * middle.abs()
    least = 0.01 * (rises[0].abs() + rises[1].abs()) / 2 + rounding
    # At a kink one side agrees, and a curvature alone has one sign on both.
    return has_any((gaps[0].abs() > least) & (gaps[1].abs() > least) & (gaps[0] * gaps[1] < 0))


class Point(NamedTuple):
    t: Tensor
    u: Tensor

    def toward(self, other: "Point", share: float) -> "Point":
        return Point(self.t.lerp(other.t, share), self.u.lerp(other.u, share))


class JumpWatch:
    """Follows the steps of a solve, for a jump of the field such as that of `if u.item() < 1`."""

    def __init__(self, field: RowFunction) -> None:
        self._field = field
        self._frozen: _Frozen | None = None
        self._size: Any = 0.0  # the largest that each entry of the field has been

    def check(self, start: Point, end: Point) -> None:
        try:
            has_jump = self._jumps_between(start, end)
        except Exception:  # No step has been to the points between them.
            has_jump, self._frozen = False, None
        if has_jump:
            raise ValueError(
                "f jumps where a number that it read from u passes a threshold, as in "
                "`if u.item() < 1`. The solver cannot find that switch, so the gradient would lack "
                "the movement of its time. Compare the tensor: `if u < 1`, or torch.where."
            )

    def restart(self) -> None:
        """The next step does not begin where the last one ended."""
        self._frozen = None

    def _jumps_between(self, low: Point, high: Point) -> bool:
        frozen = self._frozen = self._frozen or _Frozen(self._field, *low)
        last = self._at(high)
        self._size = last.abs().maximum(frozen.result.abs()).clamp(min=self._size)
        start, end, at_low, at_high = low, high, torch.zeros_like(last), last - frozen(*high)
        if has_any(at_high != 0):
            self.restart()
        for _ in range(_BISECTIONS):
            if not self._is_jump(at_high - at_low):
                return False
            gap = self._at(middle := low.toward(high, 0.5)) - frozen(*middle)
            if has_any(self._share(gap - at_low) > self._share(at_high - gap)):
                high, at_high = middle, gap
            else:
                low, at_low = middle, gap
        return self._is_hidden_switch(low, high, start.u, end.u)

    def _is_hidden_switch(self, low: Point, high: Point, *elsewhere: Tensor) -> bool:
        """Tell it from a kink, from a branch on a tensor, and from a jump in time alone."""
        below, above = _Frozen(self._field, *low), _Frozen(self._field, *high)
        rise = above.result - below.result
        wider = self._at(low.toward(high, _WIDER)) - self._at(high.toward(low, _WIDER))
        if below.trace.branch != above.trace.branch or not self._is_jump(rise):
            return False
        in_time = (self._at(Point(high.t, u)) - self._at(Point(low.t, u)) for u in elsewhere)
        is_steep = has_any(self._share(wider) > 4 * self._share(rise))
        return not (is_steep or all(map(self._is_jump, in_time)))

    def _at(self, point: Point) -> Tensor:
        return self._field(*map(_copy, point)).detach()

    def _share(self, change: Tensor) -> Tensor:
        return torch.div(change.abs(), self._size).nan_to_num(0).amax()

    def _is_jump(self, change: Tensor) -> bool:
        return has_any(self._share(change) > _LEAST_JUMP)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def has_any(found: Tensor) -> bool:
    return bool(found.numel() and largest(found.flatten())[0])

"""Each sample's span, and the reading of the user's times into solver time.

Solver time is float64 and always increases: it is the user's time, negated in rows that run
backwards. Times that differ by the rounding of the dtype they came in are tied.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep.kernels import to_device
from backsweep.ode._arguments import as_tensor
from backsweep.ode._host_sync import largest
from backsweep.ode._problem._layout import StateLayout

FOREVER = 1e30  # stands for an infinite t1


class Clock(NamedTuple):
    """The span, and the precision of the times in it.

    Attributes:
        dtype: in which the user's functions get the time.
        eps, period_eps: the coarsest rounding among the times that were given, and the periods.
        coarseness: the resolution of the state's dtype over the span, in the worst row.
    """

    start: Tensor  # [B or 1, 1]
    end: Tensor  # [B or 1, 1]
    direction: Tensor | None  # ±1 for each row, if any runs backwards
    dtype: torch.dtype
    eps: float | Tensor
    period_eps: float | Tensor | None = None
    is_endless: bool = False
    coarseness: float = 0.0

    def orient(self, times: Tensor) -> Tensor:
        """Turn the user's times [B or 1, N] into solver time, or back."""
        return times if self.direction is None else times * self.direction.unsqueeze(1)

    def as_given(self, t: Tensor) -> Tensor:
        """Turn solver times [B] into those that the user's functions get."""
        return (t if self.direction is None else t * self.direction).to(self.dtype)

    def slack(self, times: Tensor) -> Tensor:
        """Return how near another time must be to tie with each of `times`, [B or 1, N]."""
        scale = torch.maximum(times.detach().abs(), self.start.detach().abs())
        rounding = self.eps * scale
        if self.period_eps is not None:
            rounding = rounding + self.period_eps * (times - self.start).detach().abs()
        return (2 * rounding).nan_to_num(0, 0) + 1e-300

    def resolution(self, times: Tensor) -> Tensor:
        """Return the least change in `times` that is sure to show in `dtype`."""
        info = torch.finfo(self.dtype)
        return info.eps * times.abs() + info.tiny

    def covers(self, times: Tensor) -> Tensor:
        slack = self.slack(times)
        return (times + slack >= self.start) & (times - slack <= self.end)


class TimeReader:
    """Reads the span and then the other times. `clock` has the coarsest dtype among them so far."""

    def __init__(self, span: Any, layout: StateLayout, dtype: torch.dtype | None = None) -> None:
        self._layout, self._eps = layout, torch.finfo(torch.float64).eps
        try:
            t0, t1 = span
        except (TypeError, ValueError):
            raise TypeError(
                "The span must be a pair (t0, t1). Give the times to save as saveat=."
            ) from None
        t0, t1 = torch.broadcast_tensors(self._read_one(t0, "t0"), self._read_one(t1, "t1"))
        unusable = ~t0.isfinite() | t1.isnan()
        length = (t1 - t0).detach().abs().nan_to_num(0, 10)  # a guess, for an endless one
        distance = (t0.detach().abs() / length).nan_to_num(0, 0)
        is_unusable, reverses, is_endless, farthest, is_late = largest(
            unusable, t1 < t0, t1.isinf(), distance, t0.abs() >= 2**24
        )
        if is_late and self._eps > 1e-10 and farthest * self._eps > 1e-3:
            raise ValueError(
                f"The span is given in float32, which holds times as large as these only to "
                f"{farthest * self._eps:.2g} of its length. Give the times in float64, or count "
                "them from t0."
            )
        if is_unusable:
            raise ValueError("t0 must be finite and t1 must not be NaN, for every sample.")
        direction = 1 - 2 * (t1 < t0).double() if reverses else None
        t1 = t1.nan_to_num(0, FOREVER, -FOREVER) if is_endless else t1
        start, end = ((t if direction is None else t * direction).unsqueeze(1) for t in (t0, t1))
        coarseness = farthest * torch.finfo(layout.dtype).eps * (layout.dtype.itemsize < 8)
        clock = Clock(start, end, direction, dtype or layout.dtype, self._eps)
        self.clock = clock._replace(is_endless=bool(is_endless), coarseness=coarseness)

    def read_many(self, value: object, name: str) -> Tensor:
        """Return [N] or [N, B] as [B or 1, N], in solver time."""
        times, batch = self._read(value, name), self._layout.batch
        if times.shape[1:] not in ((), (1,), (batch,)):
            raise ValueError(
                f"{name} must have shape [N], or [N, {batch}] with a column for each sample, but "
                f"has shape {list(times.shape)}. Time comes first."
            )
        self.clock = self.clock._replace(eps=self._eps)
        return self.clock.orient(times.T if times.ndim == 2 else times.reshape(1, times.numel()))

    def read_period(self, value: object, name: str) -> Tensor:
        """Return [B or 1]. Its rounding counts only on the time since `t0`."""
        eps, period = self._eps, self._read_one(value, name)
        self.clock = self.clock._replace(
            period_eps=max(float(self.clock.period_eps or 0), self._eps)
        )
        self._eps = eps
        return period

    def _read_one(self, value: object, name: str) -> Tensor:
        """Return a scalar or [B] as [B or 1]."""
        time, batch = self._read(value, name), self._layout.batch
        if time.shape not in ((), (1,), (batch,)):
            raise ValueError(
                f"{name} must be a scalar, or have a value for each of the {batch} samples, but "
                f"has shape {list(time.shape)}."
            )
        return time.reshape(-1)

    def _read(self, value: object, name: str) -> Tensor:
        times = as_tensor(value, name)
        if times.is_complex() or (times.is_floating_point() and times.itemsize < 4):
            raise TypeError(f"{name} is {times.dtype}, but times must be float32 or float64.")
        listed = [each for each in value if hasattr(each, "dtype")] if type(value) is list else []
        for each in (times, *map(torch.as_tensor, listed)):
            if each.is_floating_point() and each.numel():
                self._eps = max(self._eps, torch.finfo(each.dtype).eps)
        return to_device(times.to(torch.float64, copy=True), self._layout.device)

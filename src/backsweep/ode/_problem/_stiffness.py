"""How many derivatives in time a stiff field leaves right.

Each one multiplies the state's error by the field's fastest rate. Where that rate does not show in
the solution, the error outgrows the derivative. The rate comes from a power iteration on finite
differences, carried from step to step. This is an estimate, not a bound.
"""

import torch
from torch import Tensor

from backsweep.ode._autodiff._directions import direction
from backsweep.ode._host_sync import largest
from backsweep.ode._indexing import RowFunction, select
from backsweep.ode._problem._time_derivatives import ADAPTIVE, TimeLimit
from backsweep.ode._problem._tolerance import Tolerance

_ERROR = 0.5  # the state's error, over the estimate of a step's


class Stiffness:
    """Allows an order that keeps half of the tolerance's digits in all the steps observed."""

    def __init__(self, tolerance: Tolerance) -> None:
        rtol, self._atol = tolerance.rtol, tolerance.atol
        self._eps = torch.finfo(rtol.dtype).eps
        self._rtol = rtol.clamp(min=self._eps)
        self._start = self._vector = direction([rtol.shape[1]], 0, rtol).expand_as(rtol)
        self._rates: list[Tensor] = []  # [2, B]: where orders 2 and 3 fail, and else 0

    def observe(
        self, field: RowFunction, t: Tensor, u: Tensor, slope: Tensor, h: Tensor, error: Tensor
    ) -> None:
        """Note a step of `h` from `t` and `u`. Nothing here has a graph.

        Args:
            error: over the tolerance, in this step or the last; 0 in the rows to leave out.
        """
        length = h.to(u.dtype).unsqueeze(1)
        size = torch.addcmul(u.abs(), length, slope.abs())
        nudge = torch.addcmul(self._atol, self._rtol.clamp(min=self._eps**0.5), size)
        growth = []
        for _ in range(2 if self._rates else 4):
            change = (field(t, torch.addcmul(u, nudge, self._vector)) - slope) / nudge
            growth.append(norm := change.abs().amax(1))
            self._vector = select(norm.isfinite() & (norm > 0), change / norm[:, None], self._start)
        rate = (growth[-1].double() * growth[-2]).sqrt()  # An oscillation alternates.

        ahead = field(t + h / 16, torch.addcmul(u, length, slope, value=1 / 16))
        curvature = ((ahead - slope) / (length / 16)).nan_to_num(0)
        unit, rtol = torch.addcmul(self._atol, self._rtol, size), self._rtol.amax(1)
        first, second = ((each.abs() / unit).amax(1).double() for each in (slope, curvature))
        third = second * (second / first).nan_to_num(0).minimum(rate)
        sizes = torch.stack([second, third]).maximum(first.maximum(1 / rtol))
        is_wrong = _ERROR * error * torch.stack([rate**2, rate**3]) > rtol.sqrt() * sizes
        self._rates.append(torch.where(is_wrong, rate, 0))

    def limit(self) -> TimeLimit:
        """Waits once."""
        rates = largest(*torch.stack(self._rates).amax(0)) if self._rates else []
        for order, rate in enumerate(rates, 1):
            if rate:
                return TimeLimit.because(
                    order,
                    "the problem is stiff, and each order multiplies the state's error by about "
                    f"{rate:.2g}",
                    f"Tighten the tolerances, or set max_step to {0.2 / rate:.1g} or less",
                )
        return ADAPTIVE

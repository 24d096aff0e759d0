"""Tests for stiffness: whether it limits the steps, and the order of derivatives in time.

Each order multiplies the state's error by the field's fastest rate. Where that rate does not show
in the solution, the error outgrows the derivative. The rate comes from a power iteration on finite
differences, carried from step to step. This is an estimate, not a bound.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from backsweep.ode._autodiff._directions import direction
from backsweep.ode._host_sync import largest
from backsweep.ode._indexing import RowFunction, select
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._time_derivatives import ADAPTIVE, TimeLimit
from backsweep.ode._problem._tolerance import Tolerance
from backsweep.ode._solvers._interface import Interval, VectorField

_ERROR = 0.5  # the state's error, over the estimate of a step's
_NEAR_THE_EDGE = 0.4  # of an explicit method's stable steps. Accuracy keeps them shorter.


def limiting_rate(problem: Problem, t: Tensor, u: Tensor, h: Tensor) -> Tensor:
    """Return the field's fastest rate in the rows where stability keeps a step `h` short, else 0.

    References:
        Hairer and Wanner, Solving Ordinary Differential Equations II, section IV.2.
    """
    if not (problem.is_adaptive and problem.method.is_explicit):
        return torch.zeros_like(t)
    if (switches := problem.frozen.switches) is not None:
        blank = t.new_zeros(len(t), switches.width)
        problem = problem.holding(switches.refresh(t, u, blank, blank + torch.nan))
    field = problem.frozen.field
    rate = Stiffness(problem.tolerance).rate(field, t, u, field(t, u), u.abs(), 48)

    # The edge of stability is where a step on `u' = -u` stops shrinking `u`.
    lengths = torch.linspace(0.1, 20, 200, dtype=t.dtype, device=t.device)
    ones, decay = torch.ones_like(lengths, dtype=u.dtype).unsqueeze(1), lambda t, u: -u
    interval = Interval(lengths, 0 * lengths, lengths)
    ends = problem.method.step(VectorField(decay, decay, 0), interval, ones, -ones, True).end
    edge = torch.where(ends[:, 0].abs() > 1, lengths, lengths[-1]).amin()
    return torch.where(h * rate > _NEAR_THE_EDGE * edge, rate, 0)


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
    ) -> Tensor:
        """Note a step of `h` from `t` and `u`, and return its rates. Nothing here has a graph.

        Args:
            error: over the tolerance, in this step or the last; 0 in the rows to leave out.
        """
        length = h.to(u.dtype).unsqueeze(1)
        size = torch.addcmul(u.abs(), length, slope.abs())
        rate = self.rate(field, t, u, slope, size, 2 if self._rates else 4)
        ahead = field(t + h / 16, torch.addcmul(u, length, slope, value=1 / 16))
        curvature = ((ahead - slope) / (length / 16)).nan_to_num(0)
        unit, rtol = torch.addcmul(self._atol, self._rtol, size), self._rtol.amax(1)
        first, second = ((each.abs() / unit).amax(1).double() for each in (slope, curvature))
        third = second * (second / first).nan_to_num(0).minimum(rate)
        sizes = torch.stack([second, third]).maximum(first.maximum(1 / rtol))
        is_wrong = _ERROR * error * torch.stack([rate**2, rate**3]) > rtol.sqrt() * sizes
        self._rates.append(torch.where(is_wrong, rate, 0))
        return self._rates[-1]

    def rate(
        self, field: RowFunction, t: Tensor, u: Tensor, slope: Tensor, size: Tensor, count: int
    ) -> Tensor:
        """Return the fastest rate after `count` more iterations, for a state of about `size`."""
        nudge, growth = torch.addcmul(self._atol, self._rtol.clamp(min=self._eps**0.5), size), []
        for _ in range(count):
            change = (field(t, torch.addcmul(u, nudge, self._vector)) - slope) / nudge
            growth.append(norm := change.abs().amax(1))
            self._vector = select(norm.isfinite() & (norm > 0), change / norm[:, None], self._start)
        # An oscillation's growth goes round in a cycle, so only the mean of many is its rate.
        return torch.stack(growth[-max(2, count - 8) :]).double().log().mean(0).exp()

    def limit(self) -> TimeLimit:
        """Waits once."""
        return stiff_limit(largest(*torch.stack(self._rates).amax(0)) if self._rates else [])


def stiff_limit(rates: Sequence[float]) -> TimeLimit:
    for order, rate in enumerate(rates, 1):
        if rate:
            return TimeLimit.because(
                order,
                "the problem is stiff, and each order multiplies the state's error by about "
                f"{rate:.2g}",
                f"Tighten the tolerances, or set max_step to {0.2 / rate:.1g} or less",
            )
    return ADAPTIVE

"""Derivatives above the first in the time of a save, an event or an end of a step.

A step and its dense output are polynomials in time, which lose a digit with each derivative. So
those are read at a frozen time, and a step of length zero goes on from there. Its derivatives in
its length are the equation's own, up to its order, 3. First derivatives stay those of the
polynomials, as in the discrete adjoint.

That needs a field that can be called again, shows autograd its time, and is not stiff. `TimeLimit`
refuses the orders that are left. Fixed steps keep their polynomials, up to their order.
"""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._autodiff._higher_orders import Split, by_order, may_differentiate_twice
from backsweep.ode._autodiff._implicit_function import HIGHEST_ORDER, OrderLimit, straight_through
from backsweep.ode._indexing import RowFunction, select
from backsweep.ode._problem._definition import Problem
from backsweep.ode._solvers._dense_output import DenseOutput
from backsweep.ode._solvers._interface import Interval

_TIMES = "the time of a save, an event or the span"
_IF_UNWANTED = "If that derivative is not wanted, leave the time out, as by backward(inputs=...)."


class TimeLimit(NamedTuple):
    """The highest derivative in a time that is right, and the error for the next."""

    order: int
    message: str

    @classmethod
    def because(cls, order: int, cause: str, remedy: str) -> "TimeLimit":
        finding = f"Derivatives above order {order} in {_TIMES} would be wrong"
        return cls(order, f"{finding}: {cause}. {remedy}. {_IF_UNWANTED}")

    def __call__(self, time: Tensor) -> Tensor:
        if not may_differentiate_twice(time):
            return time
        return time + OrderLimit.apply(time, *self)  # type: ignore[no-any-return]

    def on(self, problem: Problem, of_saves: "TimeLimit | None" = None) -> Problem:
        """Return the problem with its given times limited."""
        clock, stops, saves = problem.clock, problem.stops, problem.saves
        return dataclasses.replace(
            problem,
            clock=clock._replace(start=self(clock.start)),
            stops=stops._replace(given=self(stops.given)),
            saves=saves._replace(given=(of_saves or self)(saves.given)),
        )


ADAPTIVE = TimeLimit.because(
    HIGHEST_ORDER, "a solve carries no more", "Take finite differences of a lower derivative"
)
HIDDEN_TIME = TimeLimit.because(
    1,
    "the field takes t into Python by .item(), float() or math, where autograd cannot follow",
    "Use torch's functions on t",
)


def has_moving_times(problem: Problem) -> bool:
    """Whether the span, a stop or a save may be differentiated twice."""
    times = problem.clock.start, problem.stops.given, problem.saves.given
    return any(map(may_differentiate_twice, times))


def dense_limit(problem: Problem) -> TimeLimit:
    """Return the limit for a save or a root between fixed steps."""
    return _fixed_limit(problem.method.dense_order, "the dense output")


def with_fixed_step_limits(problem: Problem, saves_are_stops: bool = False) -> Problem:
    """Refuse the derivatives that a fixed step's polynomials lack."""
    of_steps = _fixed_limit(problem.method.order, "a step")
    return of_steps.on(problem, None if saves_are_stops else dense_limit(problem))


def _fixed_limit(order: int, polynomial: str) -> TimeLimit:
    cause = f"{polynomial} of this fixed-step solver has order {order}"
    remedy = "Use an adaptive one, such as bs.ode.Tsit5(), or method='dopri5' in odeint"
    return TimeLimit.because(order, cause, remedy)


def zero_step(field: RowFunction, t: Tensor, u: Tensor, h: Tensor) -> Tensor:
    """Return `u`, with the derivatives of a step by `h`, which is zero."""
    slope = _mean_slope(field, t, u, h, field(t, u))
    return torch.addcmul(u, h.to(u.dtype).unsqueeze(1), slope)


def _mean_slope(field: RowFunction, t: Tensor, u: Tensor, h: Tensor, first: Tensor) -> Tensor:
    """Heun's method of order 3. Whatever the solver, these are the fewest stages that will do."""
    length = h.to(u.dtype).unsqueeze(1)
    second = field(torch.add(t, h, alpha=1 / 3), torch.addcmul(u, length, first, value=1 / 3))
    third = field(torch.add(t, h, alpha=2 / 3), torch.addcmul(u, length, second, value=2 / 3))
    return torch.lerp(first, third, 3 / 4)


def leave(
    field: RowFunction, t: Tensor, t_read: Tensor, u: Tensor, split: Split = by_order
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the arguments, for a step that need give only the first derivative in its start, `t`.

    Args:
        t_read: when the field is read, which may be just beside `t`.
    """
    start, shift = split(t)
    t_read = t_read.detach() + (start - start.detach())
    return start, t_read, zero_step(field, t_read + shift, u, -shift)


class LocalSolution(NamedTuple):
    """The solution about one time of each row, which is frozen."""

    field: RowFunction
    t_read: Tensor  # [B]
    u: Tensor  # [B, D]
    u_read: Tensor  # where the field is read
    slope: Tensor
    defect: Tensor  # the dense output's slope less the field's, as a constant

    @classmethod
    def around(
        cls, problem: Problem, dense: DenseOutput, interval: Interval, offsets: Tensor
    ) -> list["LocalSolution"]:
        """Return one for each column of `offsets`, [B, n], from the start of the step."""
        field, method, offsets = problem.differentiable_slope, problem.method, offsets.detach()
        t, first, last = (each.detach().unsqueeze(1) for each in (dense.t, *interval[1:3]))
        times = (t + offsets).minimum(last).maximum(first)  # The field may jump at either end.
        states = dense.at(method, offsets - (dense.t.unsqueeze(1) - t))
        # A step of length zero may reach past a switch, where the field has no value.
        starts = straight_through(dense.u.detach().unsqueeze(1), states)
        parts = (
            times,
            states,
            select(dense.h == 0, starts, states),
            dense.slopes_at(method, offsets),
        )
        return [
            cls(field, time, u, read, slope := field(time, read.clone()), rate - slope.detach())
            for time, u, read, rate in zip(*(each.unbind(1) for each in parts), strict=True)
        ]

    def at(self, t: Tensor) -> Tensor:
        """Return the state, with the derivatives of `t`, whose value is ignored."""
        shift = t - t.detach()
        slope = _mean_slope(self.field, self.t_read, self.u_read, shift, self.slope) + self.defect
        return torch.addcmul(self.u, shift.to(slope.dtype).unsqueeze(1), slope)

    def point(self, start: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """As `DenseOutput.point`, in a step from `start`."""
        return (t := start + offset), self.at(t)

"""What `solve` returns."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from backsweep._torch import Nested
from backsweep.ode._arguments import ArrayLike


class Status(enum.IntEnum):
    """How a sample's solve ended. A failed sample keeps what it had reached.

    Example:
        >>> sol = bs.ode.solve(lambda t, u: u**2, torch.tensor([0.1, 1.0]), (0, 2), throw=False)
        >>> sol.status == bs.ode.Status.OK  # The second blows up at t = 1.
        tensor([ True, False])

    Attributes:
        OK: at `t1`, or at a terminal event.
        STEP_UNDERFLOW: the step shrank to nothing, as where the solution blows up.
        NOT_FINITE: the state, the field or a callback gave NaN or infinity.
        TOO_MANY_STEPS: it passed `max_steps`.
        TOO_MANY_EVENTS: it passed `max_events`.
        EVENTS_PILE_UP: endless events in a finite time.
        FLAT_CROSSING: a gradient is wanted of a crossing that has no slope, or is a moving jump.
        NEVER_ENDS: `t1` is infinite, and no terminal event came.
        SLIDING: both sides of a switch in the field lead into it.
        INCONSISTENT: the algebraic equations have no solution near the start, or after an event.
        HIGHER_INDEX: they do not decide the algebraic states there.
    """

    OK = 0
    STEP_UNDERFLOW = 1
    NOT_FINITE = 2
    TOO_MANY_STEPS = 3
    TOO_MANY_EVENTS = 4
    EVENTS_PILE_UP = 5
    FLAT_CROSSING = 6
    NEVER_ENDS = 7
    SLIDING = 8
    INCONSISTENT = 9
    HIGHER_INDEX = 10


class SolveError(RuntimeError):
    """A sample's solve failed, forwards or backwards. It names the time, the cause and a remedy.

    Example:
        >>> bs.ode.solve(lambda t, u: u.log(), -torch.ones(1), (0, 1))
        Traceback (most recent call last):
        backsweep.ode.SolveError: Sample 0 failed at t = 0: the state, the field or a callback ...
    """


@dataclass(frozen=True, eq=False)
class Events:
    """Each sample's events in order, padded with zeros to the most that any had, E.

    Example:
        >>> tick = bs.ode.PeriodicCallback([1.0, 2.0], lambda t, u: u + 1)
        >>> sol = bs.ode.solve(lambda t, u: -u, torch.ones(2), (0, 2), callbacks=tick)
        >>> sol.events.times.tolist()
        [[1.0, 2.0], [2.0, 0.0]]

    Attributes:
        times: [E, B], in float64.
        before: the state that the affect got, [E, B, ...].
        after: the state that it returned.
        callback: [E, B], the index in `callbacks`, or -1 for padding.
        valid: [E, B], false for padding.
        rate: [E, B], how fast a continuous callback's condition crossed zero. Gradients grow as
            its inverse. It has no gradient itself, and is infinite for a jump at a fixed time.
        fired: [E, B, K], which of a callback's K conditions crossed; false for any other event.
            K is the most that any callback has. None if each has only one.
    """

    times: Tensor
    before: Nested
    after: Nested
    callback: Tensor
    valid: Tensor
    rate: Tensor
    fired: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Stats:
    """The steps that each sample tried, and how the solve ran.

    Example:
        >>> bs.ode.solve(lambda t, u: -u, torch.ones(1), (0, 1), solver=bs.ode.RK4(0.25)).stats
        Stats(accepted=tensor([4]), rejected=tensor([0]), compiled=False)

    Attributes:
        accepted: [B].
        rejected: [B].
        compiled: whether it ran as a kernel.
    """

    accepted: Tensor
    rejected: Tensor
    compiled: bool

    @property
    def steps(self) -> Tensor:
        """Accepted and rejected together, [B]."""
        return self.accepted + self.rejected


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of `solve`. States are nested as `u0` is.

    Example:
        >>> sol = bs.ode.solve(lambda t, u: -u, torch.ones(2, 3), (0, 1), saveat=[0, 0.5, 0.7, 1])
        >>> sol.ys.shape, sol.u_final.shape
        (torch.Size([4, 2, 3]), torch.Size([2, 3]))

    Attributes:
        ys: the states at the save times, [T, B, ...].
        valid: [T, B]. It is false, and `ys` is zero, where a slot is unused or was not reached.
        t_final: where each sample ended, [B], in float64.
        u_final: its state there, [B, ...], after any callback.
        events: the callbacks that fired.
        status: a `Status` for each sample, [B].
        stats: the counts of steps.
        ts: the save times, [T, B], in float64, with NaN in the unused slots.
    """

    ys: Nested
    valid: Tensor
    t_final: Tensor
    u_final: Nested
    events: Events
    status: Tensor
    stats: Stats
    ts: Tensor

    def __call__(self, t: ArrayLike) -> Nested:
        """Return the states at `t`, [T, B, ...], as `saveat=t` would have. It needs `dense=True`.

        Example:
            >>> sol = bs.ode.solve(lambda t, u: -u, torch.ones(1), (0, 1), dense=True)
            >>> sol([0.5, 0.1])
            tensor([[0.6065],
                    [0.9048]])

        Args:
            t: [T] or [T, B], in any order, or a number for a result without the axis T. NaN is an
                unused slot, whose state is zero.

        Raises:
            ValueError: if a time is outside the span, or past a sample's `t_final`.
        """
        if (dense := vars(self).get("_dense")) is None:
            raise ValueError(
                "sol(t) needs the steps' dense output, which this solution does not have. Pass "
                "dense=True to solve, or give the times as saveat."
            )
        return dense(t)


def with_dense_output(solution: Solution, dense: Callable[[ArrayLike], Nested]) -> Solution:
    """It is no field, so that a solution's fields stay tensors."""
    vars(solution)["_dense"] = dense
    return solution

"""A step of a kernel's tape, as the differentiable functions that each derivative is made of."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.compiler import Buffer, leaf, masked_index
from backsweep.ode._adjoints._moving_times import Moving
from backsweep.ode._adjoints._replay import Replayed, Replayer
from backsweep.ode._autodiff._implicit_function import straight_through
from backsweep.ode._compiled.bodies._problem import KernelSettings, TapeEntry
from backsweep.ode._events._derivatives import RecordedEvent, RecordedRoot
from backsweep.ode._events._location import Path
from backsweep.ode._indexing import take_one
from backsweep.ode._problem._consistency import Restart
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._time_derivatives import LocalSolution
from backsweep.ode._solvers._dense_output import DenseOutput
from backsweep.ode._solvers._interface import Interval


class ReplaySettings(NamedTuple):
    """
    Attributes:
        order: of the derivative.
        moves: whether its order in time is above 1, so that the field must give that part.
        has_times: whether any time has a derivative. If not, the last stage's value is not needed.
    """

    solve: KernelSettings
    order: int = 1
    moves: bool = False
    has_times: bool = True


class Reached(NamedTuple):
    """Where a step ended, before any root or callback."""

    start: Tensor  # its first time
    t: Tensor
    u: Tensor
    dense: DenseOutput


def _shift_alone(time: Tensor) -> tuple[Tensor, Tensor]:
    """A kernel has one order, so unlike `by_order` it needs only one of the two paths."""
    return time.detach(), time - time.detach()


class TapedStep:
    """Each row's step number `index`. Rows whose index is negative have none."""

    def __init__(
        self,
        problem: Problem,
        settings: ReplaySettings,
        buffers: Mapping[str, Buffer],
        index: Tensor,
    ) -> None:
        self._buffers, self._index, self._settings = buffers, index, settings
        self.is_active, self.entry = index >= 0, TapeEntry(*buffers["steps"].load(index).unbind(1))
        self.problem = problem.holding(self._modes(index), self.entry.slot.long())
        moving = Moving(start=settings.moves, end=settings.moves)
        self._replayer = Replayer(self.problem, settings.order, moving, _shift_alone)
        self.callbacks = len(settings.solve.callbacks)

    def _modes(self, index: Tensor) -> Tensor | None:
        return self._buffers["modes"].load(index) if self._settings.solve.modes else None

    @property
    def state(self) -> Tensor:
        return self._buffers["states"].load(self._index)

    @property
    def stop_slot(self) -> Tensor:
        return masked_index(self.entry.to_stop != 0, self.entry.stop.long())

    @property
    def stop_time(self) -> Tensor:
        return straight_through(self.entry.t_step, self._buffers["at"].load(self.stop_slot))

    @property
    def has_event(self) -> Tensor:
        return self.is_active & ((self.entry.priority < self.callbacks) | (self.entry.located != 0))

    @property
    def log_slots(self) -> dict[str, Tensor]:
        """Where its time and its states before and after an event are in the log."""
        entry = self.entry
        first, last = (
            masked_index(self.is_active, x.long()) for x in (entry.event, entry.event_end)
        )
        return {"times": first, "before": first, "after": last}

    def take(self, t: Tensor, u: Tensor, stop: Tensor) -> Reached:
        """Step from `t` and `u`, which have the tape's values, to `stop` if it ends on one."""
        entry = self.entry
        times = t, entry.t_step, entry.t_first, entry.t_last
        t_to, end, dense, _ = self._replayer.step(times, (entry.to_stop != 0, stop), u, False)
        assert dense is not None
        return Reached(t, t_to, end, dense)

    def frozen_dense(self) -> DenseOutput:
        entry, u = self.entry, self.state
        interval = Interval(entry.t_step - entry.t, entry.t_first, entry.t_last)
        stages = self.problem.step(interval, u, self.problem.frozen.field(entry.t_first, u))
        return DenseOutput.spanning(entry.t, interval.h, u, stages)

    def values(self) -> dict[int, Tensor]:
        slot = self.entry.slot.long()
        return {each: leaf(take_one(table, slot)) for each, table in self.problem.values.items()}

    def event(
        self, reached: Reached, values: Mapping[int, Tensor], path: Path | None = None
    ) -> Replayed:
        """Go on to each row's root, along `path` or the dense output, and through its affect."""
        entry, root, restart = self.entry, None, None
        if self._settings.solve.monitored:
            root = RecordedRoot(entry.offset, entry.rate, entry.located != 0)
            if self._settings.moves:
                path = functools.partial(
                    self._near(reached.dense, root.offset).point, reached.start
                )
        if self.problem.has_constraints:
            after = self._buffers["states"].load(self._index + 1).detach()
            rows = self.is_active & (entry.restarts != 0)
            restart = Restart(rows, entry.t_after, after, self._modes(self._index + 1))
        fired = dict.fromkeys(range(self.callbacks), False)
        crossed = self._buffers["crossed"].load(self._index) if self.problem.system.widest else None
        event = RecordedEvent(fired, entry.priority.long(), entry.t_end, values, crossed)
        return self._replayer.event(event, root, reached.dense, reached.t, reached.u, path, restart)

    def save(self, dense: DenseOutput, slot: Tensor, time: Tensor) -> Tensor:
        offset = torch.where(slot >= 0, time - dense.t, 0)
        if self._settings.moves:
            return self._near(dense, offset).at(time)
        return dense.at_one(self.problem.method, offset)

    def _near(self, dense: DenseOutput, offset: Tensor) -> LocalSolution:
        interval = Interval(dense.h, self.entry.t_first, self.entry.t_last)
        return LocalSolution.around(self.problem, dense, interval, offset.unsqueeze(1))[0]

    def consistent_start(self, t: Tensor, u0: Tensor) -> Tensor:
        """For the first step, return the state that it begins at."""
        restart = Restart(
            self.is_active, self.entry.t, self.state.detach(), self._modes(self._index)
        )
        return restart.of(self.problem, t, u0, self._settings.order)

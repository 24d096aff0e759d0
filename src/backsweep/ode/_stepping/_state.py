"""Where a solve stands, and what it did in one step.

In each iteration every row tries a step of the solver, and then fires at most one callback. What
else is due at that time follows in steps of length zero, so a tie needs no derivative rule.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from backsweep.ode._events._location import Sides
from backsweep.ode._events._root_finding import Bracket
from backsweep.ode._problem._consistency import Consistent
from backsweep.ode._solution import Status
from backsweep.ode._solvers._dense_output import DenseOutput

LAST_EVENT, NOTHING = -1, -2  # Before any event, the first stands for t0.


class ConditionMonitor(NamedTuple):
    """What the continuous callbacks remember."""

    sides: Sides
    fired_at: Tensor  # [B, columns], for the user's conditions
    resumes: Tensor  # [B]: the rows that repeat their step, to go on tightening `bracket`
    bracket: Bracket
    waiting: Tensor | None  # [B, columns]: crossed and not yet fired, if any callback has a vector
    goes_on: Tensor  # [B]: the rows in which only a part of such a vector has fired

    def with_waiting(self, crossed: Tensor) -> Self:
        return self if self.waiting is None else self._replace(waiting=self.waiting | crossed)


class SolverState(NamedTuple):
    """All that the rest of a solve depends on. Tensors are [B] unless they say otherwise."""

    steps: int
    t: Tensor
    u: Tensor  # [B, D]
    slope: Tensor | None  # [B, D]: `f`, if it is known
    t_slope: Tensor  # when the field is read for it: `t`, or just to one side of a stop
    h: Tensor
    stop: Tensor  # the next one
    anchor: Tensor  # what `t` moves with: a stop, `LAST_EVENT` or `NOTHING`
    saved: Tensor
    events: Tensor
    pending: Tensor | None  # [B, callbacks]: due now, and waiting for their turn
    closing: Tensor  # at the end, with only ties left to do
    active: Tensor
    status: Tensor
    culprit: Tensor  # the callback behind a failure, or the last to fire; else -1
    monitor: ConditionMonitor | None
    modes: Tensor | None  # [B, M], of the field's switches
    unlogged: Tensor  # how many of the events were theirs, or only a part of a vector's
    tangent: Tensor | None  # [B, (2^order - 1) D]
    tangent_slope: Tensor | None  # if it is known
    equation: Tensor | None = None  # the algebraic one that a failure is blamed on

    def made_consistent(self, found: Consistent) -> Self:
        assert self.equation is not None
        failed = found.status != Status.OK
        equation = torch.where(failed, found.equation, self.equation)
        return self._replace(u=found.u, equation=equation).fail(failed, found.status)

    def fail(self, rows: Tensor, status: Tensor | int, culprit: Tensor | None = None) -> Self:
        return self._replace(
            active=self.active & ~rows,
            status=torch.where(rows, status, self.status),
            culprit=self.culprit if culprit is None else torch.where(rows, culprit, self.culprit),
        )


class EventRecord(NamedTuple):
    """The callbacks of a step."""

    candidates: list[int]  # the priorities that may have fired
    priority: Tensor  # the number of callbacks in rows where none did
    slot: Tensor  # in the callback's values; for a switch or a vector, its column
    anchor: Tensor
    before: Tensor  # [B, D]
    located: Tensor  # the rows that ended at a root
    rate: Tensor  # of the condition, in the rows whose time it decides; else 0
    is_flat: Tensor  # the rows that crossed at a rate of zero
    offset: Tensor | None = None  # from the start of the step, in the `located` rows
    crossed: Tensor | None = None  # [B, K], as in `RecordedEvent`


class StepRecord(NamedTuple):
    start: SolverState
    end: SolverState
    t_step: Tensor  # where the step ended, which is past any root
    t_last: Tensor  # when its last stage read the field
    to_stop: Tensor
    moved: Tensor  # the rows whose step was accepted
    all_moved: bool
    saves: int  # no row made more
    instant_saves: int  # nor more in a step of length zero
    most_events: int  # in any row after this step, or one more
    event: EventRecord | None
    dense: DenseOutput | None
    is_last: bool
    error: Tensor  # of the state, over the tolerance

    def save_slots(self, size: int) -> tuple[Tensor, Tensor]:
        """Return the slots, [B, saves], and which of them are the step's."""
        slots = self.start.saved.unsqueeze(1) + torch.arange(self.saves, device=self.moved.device)
        return slots.clamp(max=size - 1), slots < self.end.saved.unsqueeze(1)

    def event_slots(self) -> tuple[Tensor, Tensor]:
        """Return the slot in the log, [B, 1], and whether the row fired."""
        return self.start.events.unsqueeze(1), (self.end.events > self.start.events).unsqueeze(1)

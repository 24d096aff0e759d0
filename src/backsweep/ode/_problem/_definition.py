"""What a solve is given, where it stands, and what it did in one step.

A step is one try at a step for every row, and then at most one callback for each. Whatever else is
due at that time follows in moves of length zero. A tie so needs no derivative rule of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._events._location import Sides
from backsweep.ode._events._root_finding import Bracket
from backsweep.ode._problem._stops import Clock, Saves, Stops
from backsweep.ode._problem._system import RowFunction, System, detached_call, hold
from backsweep.ode._problem._tangent_control import TangentControl
from backsweep.ode._solvers._implicit import Blocks, implicit_step
from backsweep.ode._solvers._runge_kutta import (
    DenseOutput,
    Interval,
    Method,
    StepResult,
    explicit_step,
)
from backsweep.ode._stepping._step_size_control import Tolerance

LAST_EVENT, NOTHING = -1, -2  # Before any event, the first stands for t0.


@dataclass(frozen=True)
class Problem:
    given: System  # in the user's time
    system: System
    frozen: System  # the same, returning no graph
    method: Method
    tolerance: Tolerance
    clock: Clock
    stops: Stops
    saves: Saves
    schedules: dict[int, Tensor]  # [B or 1, K], by priority
    values: dict[int, Tensor]  # [B, K, ...], by priority
    directions: Tensor  # [C], of the continuous callbacks and then the margins
    terminal: Tensor  # booleans by priority, and one for no callback
    follows_steps: Tensor | None  # booleans by priority, if any callback can wait for its turn
    first_step: float | None
    max_step: float  # the very step of a solver without error control
    least_steps: int | None  # in the span, unless the user has set the longest
    max_steps: int
    max_events: int
    throw: bool
    timed: Tensor | None = None  # [M]: the switches whose times have derivatives
    trained: Tensor | None = None  # [M]: those that count as inside the span, if they are at t0
    uses_time: bool = False  # whether the field does
    hides_time: bool = False  # whether it does so in Python, where autograd cannot see
    tangent: TangentControl | None = None

    @property
    def is_adaptive(self) -> bool:
        return self.method.tableau.error is not None

    @property
    def longest_step(self) -> Tensor | float:
        if self.least_steps is None or (type(self.least_steps) is int and not self.least_steps):
            return self.max_step
        span = (self.clock.end - self.clock.start).detach()[:, 0]
        return (torch.where(span > 0, span, torch.inf) / self.least_steps).clamp(max=self.max_step)

    def with_functions(self, given: System) -> "Problem":
        system = given.oriented(self.clock.direction, self.clock.dtype)
        return replace(self, given=given, system=system, frozen=system.through(detached_call))

    def through(self, call: Callable[..., Tensor]) -> "Problem":
        """Return the problem whose functions run as `call(function, *arguments)`."""
        return replace(self, given=self.given.through(call), system=self.system.through(call))

    def without_graph(self, call: Callable[..., Tensor] = detached_call) -> "Problem":
        """`through`, for a `call` that returns values alone."""
        problem = self.through(call)
        return replace(problem, system=replace(problem.system, skips_idle_rows=True))

    def oriented(self, field: RowFunction) -> RowFunction:
        """Take another field from the user's time to solver time."""
        return System(field, [], 0).oriented(self.clock.direction, self.clock.dtype).field

    def holding(self, modes: Tensor | None, column: Tensor | None = None) -> "Problem":
        """As `System.holding`."""
        if modes is None:
            return self
        system, frozen = (each.holding(modes, column) for each in (self.system, self.frozen))
        tangent = self.tangent and self.tangent._replace(field=hold(self.tangent.field, modes))
        return replace(self, system=system, frozen=frozen, tangent=tangent)

    def step_with_tangent(self, interval: Interval, both: Tensor, first: Tensor) -> StepResult:
        """Step the state and its tangents, side by side, without a graph."""
        assert self.tangent is not None
        if not self.method.tableau.diagonal:
            return explicit_step(self.method, self.tangent.field, interval, both, first)
        blocks = Blocks(2**self.tangent.order, self.tangent.is_transposed)
        fields = self.system.field, self.tangent.field
        return implicit_step(self.method, *fields, interval, both, first, 0, blocks)

    def step(
        self,
        interval: Interval,
        u: Tensor,
        first: Tensor,
        order: int = 0,
        end_only: bool = False,
    ) -> StepResult:
        """Take one step, with derivatives up to `order`."""
        if self.method.tableau.diagonal:
            fields = self.system.field, self.frozen.field
            return implicit_step(self.method, *fields, interval, u, first, order)
        field = (self.system if order else self.frozen).field
        return explicit_step(self.method, field, interval, u, first, end_only)

    def slack(self, t: Tensor) -> Tensor:
        return self.clock.slack(t.unsqueeze(1)).squeeze(1)

    def root_slack(self, h: Tensor) -> Tensor:
        """Return how much rounding may move a root that lies in a step of `h`."""
        return h * (4 * torch.finfo(self.clock.layout.dtype).eps)


class ConditionMonitor(NamedTuple):
    """What the continuous callbacks remember."""

    sides: Sides
    fired_at: Tensor  # [B, monitored]
    resumes: Tensor  # [B]: the rows that repeat their step, to go on tightening `bracket`
    bracket: Bracket


class SolverState(NamedTuple):
    """All that the rest of a solve depends on. Tensors are [B] unless they say otherwise."""

    steps: int
    t: Tensor
    u: Tensor  # [B, D]
    slope: Tensor | None  # [B, D], if it is known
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
    culprit: (
        Tensor  # the priority of the callback behind a failure, or of the last to fire; else -1
    )
    monitor: ConditionMonitor | None
    modes: Tensor | None  # [B, M], of the field's switches
    switched: Tensor  # how many of the events were theirs
    tangent: Tensor | None  # [B, (2^order - 1) D]
    tangent_slope: Tensor | None  # if it is known


class EventRecord(NamedTuple):
    """The callbacks of a step."""

    candidates: list[int]  # the priorities that may have fired
    priority: Tensor  # the number of callbacks in rows where none did
    slot: Tensor  # in the callback's values; for a switch, its column
    offset: Tensor | None  # from the start of the step, in the `located` rows
    located: Tensor  # the rows that ended at a root
    rate: Tensor  # of the condition, in the rows whose time it decides; else 0
    is_flat: Tensor  # the rows that crossed at a rate of zero
    anchor: Tensor
    before: Tensor  # [B, D]
    most_events: int  # in any row after this step, or one more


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
    event: EventRecord | None
    dense: DenseOutput | None
    is_last: bool

    def save_slots(self, size: int) -> tuple[Tensor, Tensor]:
        """Return the slots, [B, saves], and which of them are the step's."""
        slots = self.start.saved.unsqueeze(1) + torch.arange(self.saves, device=self.moved.device)
        return slots.clamp(max=size - 1), slots < self.end.saved.unsqueeze(1)

    def event_slots(self) -> tuple[Tensor, Tensor]:
        """Return the slot in the log, [B, 1], and whether the row fired."""
        return self.start.events.unsqueeze(1), (self.end.events > self.start.events).unsqueeze(1)

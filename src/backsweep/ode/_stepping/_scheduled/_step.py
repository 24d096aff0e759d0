"""One scheduled step, with its saves and its event."""

from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._events._derivatives import apply_affects
from backsweep.ode._problem._system import System
from backsweep.ode._rows import RowFunction
from backsweep.ode._solvers._explicit import ExplicitRungeKutta
from backsweep.ode._stepping._scheduled._window import ScheduledStep


class Stepped(NamedTuple):
    ys: Tensor | None  # [B, saves, D]
    before: Tensor  # the state before any affect
    u: Tensor


class Stepper(NamedTuple):
    """Calls `field` in the user's time, and the affects of `system`."""

    method: ExplicitRungeKutta
    field: RowFunction
    system: System
    idle: Tensor  # the state at which the field is read in rows that have ended
    copies_times: bool  # for the field to change, since theirs have derivatives

    def __call__(self, step: ScheduledStep, u: Tensor) -> Stepped:
        start = u if step.moves is None else torch.where(step.moves, u, self.idle)
        times = [t.clone() for t in step.times] if self.copies_times else step.times
        end_only = step.weights is None
        state, slopes = self.method.scheduled_step(self.field, times, step.h, start, end_only)
        ys = state.unsqueeze(1) if step.saves else None
        if step.weights is not None:
            stacked = torch.stack(slopes, 1) if len(slopes) > 1 else slopes[0].unsqueeze(1)
            changes = step.weights * stacked.unsqueeze(1)
            ys = start.unsqueeze(1) + (changes.sum(2) if len(slopes) > 1 else changes.squeeze(2))
        u = before = state if step.moves is None else torch.where(step.moves, state, u)
        if (event := step.event) is not None:
            u = apply_affects(
                self.system, event.fired, event.priority, event.t, before, event.values
            )
        return Stepped(ys, before, u)

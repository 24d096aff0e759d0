"""One scheduled step, with its saves and its event."""

from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._events._derivatives import apply_affects
from backsweep.ode._problem._definition import Problem
from backsweep.ode._stepping._scheduled._schedule import StepSchedule
from backsweep.ode._stepping._scheduled._window import ScheduledStep


class Stepped(NamedTuple):
    ys: Tensor | None  # [B, saves, D]
    before: Tensor  # the state before any affect
    u: Tensor


class Stepper(NamedTuple):
    """It calls the field in the user's time."""

    problem: Problem
    schedule: StepSchedule
    u0: Tensor  # at which the field is read in rows that have ended

    def __call__(self, step: ScheduledStep, u: Tensor) -> Stepped:
        start = u if step.moves is None else torch.where(step.moves, u, self.u0.detach())
        # The field may change its time in place, which must spare one with a derivative.
        times = [t.clone() for t in step.times] if self.schedule.is_timed else step.times
        f, end_only = self.problem.given.field, step.weights is None
        state, slopes = self.schedule.method.scheduled_step(f, times, step.h, start, end_only)
        ys = state.unsqueeze(1) if step.saves else None
        if step.weights is not None:
            stacked = torch.stack(slopes, 1) if len(slopes) > 1 else slopes[0].unsqueeze(1)
            changes = step.weights * stacked.unsqueeze(1)
            ys = start.unsqueeze(1) + (changes.sum(2) if len(slopes) > 1 else changes.squeeze(2))
        u = before = state if step.moves is None else torch.where(step.moves, state, u)
        if (event := step.event) is not None:
            system = self.problem.system
            u = apply_affects(system, event.fired, event.priority, event.t, before, event.values)
        return Stepped(ys, before, u)

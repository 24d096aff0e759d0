"""One scheduled step, in as few operations as its method allows."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._events._derivatives import apply_affects
from backsweep.ode._problem._system import RowFunction, System
from backsweep.ode._solvers._tableaus import Tableau
from backsweep.ode._stepping._scheduled._window import ScheduledStep


class Stepped(NamedTuple):
    ys: Tensor | None  # [B, saves, D]
    before: Tensor  # the state before any affect
    u: Tensor


class Stepper(NamedTuple):
    """Calls `field` in the user's time, and the affects of `system`."""

    tableau: Tableau
    field: RowFunction
    system: System
    idle: Tensor  # the state at which the field is read in rows that have ended
    copies_times: bool  # for the field to change, since theirs have derivatives

    def __call__(self, step: ScheduledStep, u: Tensor) -> Stepped:
        start = state = u if step.moves is None else torch.where(step.moves, u, self.idle)
        slopes = []
        for t, terms in zip(step.times, _terms(self.tableau), strict=True):
            slopes.append(self.field(t.clone() if self.copies_times else t, state))
            state = _advanced(start, step.h, terms, slopes)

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


_Terms = Sequence[tuple[int, float]]  # stages, and their weights


@functools.cache
def _terms(tableau: Tableau) -> list[_Terms]:
    """Return the nonzero terms of each stage after the first, and of the end."""
    rows = *tableau.a, tableau.b
    return [[(stage, weight) for stage, weight in enumerate(row) if weight] for row in rows]


def _advanced(u: Tensor, h: Tensor | float, terms: _Terms, slopes: Sequence[Tensor]) -> Tensor:
    """Return `u + h Σ weight slope`, rounded to the size of `u` only once."""
    (first, scale), *others = terms
    total = slopes[first]
    for stage, weight in others:
        total = torch.add(total, slopes[stage], alpha=weight / scale)
    if isinstance(h, Tensor):
        return torch.addcmul(u, h, total, value=scale)
    return torch.add(u, total, alpha=h * scale)

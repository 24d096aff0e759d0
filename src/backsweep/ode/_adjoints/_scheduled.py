"""The discrete adjoint of a schedule: repeat each step, last first, and take its vjp.

It is a second copy for speed. With RK4 on a small network, `_discrete.py` takes 1.5 times as long.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._adjoints._backward_pass import BackwardPass
from backsweep.ode._adjoints._checkpoints import differs, refuse_changes
from backsweep.ode._indexing import take_where
from backsweep.ode._stepping._scheduled._loop import Stepper, times_of
from backsweep.ode._stepping._scheduled._schedule import StepSchedule
from backsweep.ode._stepping._scheduled._window import Sources, Window, window, window_length

_SHORTEST_SEGMENT = 16  # steps, which share the cost of their window


class ScheduledCheckpoints:
    """The states kept of the steps from number `first` up to `stop`, and the one after them.

    Args:
        limit: the most to keep, evenly spaced. The steps between two are solved again and treated
            alike, so `limit²` steps are each repeated once. With None, every state is kept.
    """

    def __init__(self, first: int, stop: int, limit: int | None) -> None:
        self.first, self.stop, self.limit = first, stop, limit and max(limit, 2)
        self.stride, self.states, count = 1, list[Tensor](), stop - first
        if self.limit:  # The stride is a multiple of the last level's segment, which is then full.
            segment = min(self.limit, max(math.isqrt(count) + 1, _SHORTEST_SEGMENT))
            if count > segment:
                self.stride = segment * math.ceil(count / (segment * self.limit))

    def visit(self, number: int, u: Tensor) -> None:
        if (number - self.first) % self.stride == 0 or number == self.stop:
            self.states.append(u)


class _Segment(NamedTuple):
    first: int
    states: Sequence[Tensor]  # before each of a window's steps, and after the last


def fixed_step_adjoint(
    schedule: StepSchedule, checkpoints: ScheduledCheckpoints, backward: BackwardPass
) -> list[Tensor]:
    adjoint = _ScheduledAdjoint(schedule, backward)
    for segment in adjoint.segments(checkpoints):
        adjoint.step_back(segment)
    return adjoint.finish()


class _ScheduledAdjoint:
    def __init__(self, schedule: StepSchedule, backward: BackwardPass) -> None:
        self._schedule, self._backward, self._problem = schedule, backward, backward.problem
        start = backward.record.start
        self._constants = Sources(start.t, backward.tables).detach()
        self._sources = t0, tables = self._constants.detach()
        t0.requires_grad_(backward.problem.clock.start.requires_grad)
        for key in backward.of_tables:
            tables[key].requires_grad_()
        self._stepper = Stepper(backward.problem, schedule, start.u)
        self._of_u, self._of_t0 = backward.cotangents.u, torch.zeros_like(backward.cotangents.t)
        self._changed = torch.zeros_like(start.active)

    def segments(self, kept: ScheduledCheckpoints) -> Iterator[_Segment]:
        """Yield every state, the last segment first, solving again between checkpoints."""
        length, states = window_length(kept.states[0]), kept.states
        if kept.stride == 1:
            for place in reversed(range(0, len(states) - 1, length)):
                yield _Segment(kept.first + place, states[place : place + length + 1])
            return
        for place in reversed(range(len(states) - 1)):
            first = kept.first + place * kept.stride
            inner = ScheduledCheckpoints(first, min(first + kept.stride, kept.stop), kept.limit)
            self._solve_again(inner, states[place], states[place + 1])
            yield from self.segments(inner)

    def _solve_again(self, kept: ScheduledCheckpoints, u: Tensor, end: Tensor) -> None:
        """Fill `kept`. It ends on the known `end`, against which the last step will be checked."""
        problem, length = self._backward.record.problem.without_graph(), window_length(u)
        stepper = Stepper(problem, self._schedule, self._backward.record.start.u)
        kept.visit(kept.first, u)
        last = kept.stop - 1 - (kept.stop - 1 - kept.first) % kept.stride
        for first in range(kept.first, last, length):
            stop = min(first + length, last)
            steps = window(problem, self._schedule, self._constants, first, stop).steps
            for number, step in enumerate(steps, first + 1):
                kept.visit(number, u := stepper(step, u).u)
        kept.visit(kept.stop, end)

    def step_back(self, segment: _Segment) -> None:
        stop, starts = segment.first + len(segment.states) - 1, segment.states[:-1]
        part = window(self._problem, self._schedule, self._sources, segment.first, stop)
        of_saves, of_events = self._cotangents(part)
        ends, of_steps = [], list[tuple[Tensor, Tensor]]()
        steps = zip(part.steps, starts, segment.states[1:], strict=True)
        for step, start, end in reversed(list(steps)):
            if hooks := self._problem.adjoint_options.hooks:
                hooks.before(step.span[1], step.span[0], end, self._of_u, self._backward)
            u, read = start.detach().requires_grad_(), step.differentiable()
            stepped = self._stepper(step, u)
            ends.append(stepped.u.detach())
            pairs = [(stepped.u, self._of_u)]
            if stepped.ys is not None:
                pairs.append((stepped.ys, of_saves.pop()))
            if step.event is not None:
                pairs += zip((stepped.before, stepped.u), of_events.pop(), strict=True)
            self._of_u, *found = self._backward.vjp(pairs, [u, *read], {}, {})
            of_steps += zip(read, found, strict=True)
        self._add_to_sources(of_steps)
        states, repeated = torch.stack(list(segment.states), 1), torch.stack(ends[::-1], 1)
        self._changed |= differs(repeated, states[:, 1:], states[:, :-1]).any(1)

    def _cotangents(self, part: Window) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]]]:
        """Return those of each step's saves, and of the states on either side of each event."""
        given, of_saves, of_events = self._backward.cotangents, [], []
        if part.saves is not None:
            counts = [step.saves for step in part.steps if step.saves]
            of_saves = list(take_where(given.ys, *part.saves).split(counts, 1))
        if part.events is not None:
            sides = (take_where(x, *part.events).unbind(1) for x in (given.before, given.after))
            of_events = list(zip(*sides, strict=True))
        return of_saves, of_events

    def _add_to_sources(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        if not any(output.requires_grad for output, _ in pairs):
            return
        (start, tables), totals = self._sources, self._backward.of_tables
        wanted = [(tables[key], total) for key, total in totals.items()]
        wanted += [(start, self._of_t0)] if start.requires_grad else []
        found = self._backward.vjp(pairs, [source for source, _ in wanted], {}, {})
        for (_, total), gradient in zip(wanted, found, strict=True):
            total.add_(gradient)

    def finish(self) -> list[Tensor]:
        if self._schedule.is_timed:
            times = times_of(self._problem, self._schedule, self._sources)
            given = self._backward.cotangents
            self._add_to_sources(list(zip(times, (given.t, given.times), strict=True)))
        refuse_changes(self._changed)
        return self._backward.gradients(self._of_t0, self._of_u)

"""From where each row ended to a `Solution`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from backsweep.ode._host_sync import largest
from backsweep.ode._indexing import select, take
from backsweep.ode._problem._definition import Problem
from backsweep.ode._solution import Events, Solution, Stats
from backsweep.ode._stepping._outputs import Outputs, Summary


def as_logged(problem: Problem, end: Summary, outputs: Outputs) -> tuple[Summary, Outputs]:
    """Return the user's own log: without switches, and with a vector's parts as one event."""
    system = problem.system
    if system.switches is None and not system.widest:
        return end, outputs
    slots = torch.arange(end.priority.shape[1], device=end.events.device)
    is_first = is_last = slots < end.events.unsqueeze(1)
    if system.switches is not None:
        is_first = is_last = is_first & (end.priority != system.crossings)
        end = end._replace(priority=end.priority - (end.priority > system.crossings).long())
    if system.widest and end.goes_on is not None:
        goes_on = end.goes_on > 0
        is_first, is_last = is_first & ~pad(goes_on, (1, 0))[:, :-1], is_last & ~goes_on
    [most] = largest(events := is_last.sum(1))
    firsts, lasts = ((~x).int().argsort(dim=1, stable=True)[:, :most] for x in (is_first, is_last))

    def kept(log: Tensor, order: Tensor = firsts) -> Tensor:
        return select(take(is_last, lasts), take(log, order), 0)

    if system.widest and end.crossed is not None:
        total = end.crossed.cumsum(1)
        crossed = kept(total, lasts) - kept(total - end.crossed.long())
        end = end._replace(crossed=crossed > 0)
    end = end._replace(events=events, priority=kept(end.priority), rate=kept(end.rate))
    sides = kept(outputs.before), kept(outputs.after, lasts)
    return end, Outputs(*outputs[:3], kept(outputs.times), *sides)


def to_solution(problem: Problem, end: Summary, outputs: Outputs, stats: Stats) -> Solution:
    """Put time first, in the user's direction, and nest the states."""
    clock, device = problem.clock, end.events.device

    def nest(states: Tensor) -> Any:
        return problem.layout.nest(states.transpose(0, 1).contiguous())

    ys, places = outputs.ys, problem.saves.places
    slots = torch.arange(ys.shape[1], device=device)[:, None] if places is None else places.T
    fired = torch.arange(end.priority.shape[1], device=device)[:, None] < end.events
    indices = torch.tensor(
        [*(callback.place for callback in problem.system.callbacks), -1], device=device
    )
    events = Events(
        times=clock.orient(outputs.times).T.contiguous(),
        before=nest(outputs.before),
        after=nest(outputs.after),
        callback=torch.where(fired, indices[end.priority.T], -1).contiguous(),
        valid=fired,
        rate=end.rate.abs().T.contiguous(),
        fired=end.crossed.transpose(0, 1).contiguous() if problem.system.widest else None,  # type: ignore[union-attr]
    )
    return Solution(
        ys=nest(ys if places is None else take(ys, places)),
        valid=(slots < end.saved).contiguous(),
        t_final=outputs.t if clock.direction is None else outputs.t * clock.direction,
        u_final=problem.layout.nest(outputs.u),
        events=events,
        status=end.final.status.clone(),
        stats=stats,
        ts=problem.saves.ts.clone(),
    )

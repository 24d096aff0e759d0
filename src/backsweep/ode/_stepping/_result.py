"""From where each row ended to a `Solution`."""

from typing import Any

import torch
from torch import Tensor

from backsweep.ode._host_sync import largest
from backsweep.ode._indexing import select, take
from backsweep.ode._problem._definition import Problem
from backsweep.ode._solution import Events, Solution, Stats
from backsweep.ode._stepping._outputs import Outputs, Summary


def without_switches(problem: Problem, end: Summary, outputs: Outputs) -> tuple[Summary, Outputs]:
    """Return the log of the user's own events, numbered as they are without switches."""
    if problem.system.switches is None:
        return end, outputs
    priority = problem.system.crossings
    slots = torch.arange(end.priority.shape[1], device=end.events.device)
    is_kept = (slots < end.events.unsqueeze(1)) & (end.priority != priority)
    [most] = largest(events := is_kept.sum(1))
    order = (~is_kept).int().argsort(dim=1, stable=True)[:, :most]

    def kept(log: Tensor) -> Tensor:
        return select(take(is_kept, order), take(log, order), 0)

    times, before, after = map(kept, (outputs.times, outputs.before, outputs.after))
    renumbered = end.priority - (end.priority > priority).long()
    end = end._replace(events=events, priority=kept(renumbered), rate=kept(end.rate))
    return end, outputs._replace(times=times, before=before, after=after)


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
    )
    return Solution(
        ys=nest(ys if places is None else take(ys, places)),
        valid=(slots < end.saved).contiguous(),
        t_final=outputs.t if clock.direction is None else outputs.t * clock.direction,
        u_final=problem.layout.nest(outputs.u),
        events=events,
        status=end.final.status.clone(),
        stats=stats,
    )

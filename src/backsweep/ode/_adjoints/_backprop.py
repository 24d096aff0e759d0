"""The whole solve as one autograd graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from backsweep.ode._adjoints._checkpoints import differs, refuse_changes
from backsweep.ode._adjoints._moving_times import plan_times
from backsweep.ode._adjoints._replay import IdlePoint, Replayer, ReplayPlan, plan_replays
from backsweep.ode._autodiff._implicit_function import HIGHEST_ORDER
from backsweep.ode._indexing import take
from backsweep.ode._problem._definition import Problem
from backsweep.ode._stepping._outputs import OutputCollector, Outputs
from backsweep.ode._stepping._state import StepRecord


def backprop(
    problem: Problem,
    steps: Sequence[StepRecord],
    u0: Tensor,
    captured: Sequence[Tensor],
    events: int,
) -> Outputs:
    """Replay `steps` from `u0`. All that was `captured` or scheduled gets a gradient, if zero."""
    start = steps[0].start
    limited, moving = plan_times(problem, steps)
    tables, plans, idle = limited.tables, plan_replays(problem, steps), IdlePoint.near(start)
    t, u = limited.clock.start[:, 0].expand(len(u0)), u0

    collector = OutputCollector(problem, start, deferred=True)
    changed = torch.zeros_like(start.active)
    for plan, read, times in zip(plans, _read_all(tables, plans), moving, strict=True):
        step, replay = plan.step, Replayer(problem, HIGHEST_ORDER, times)
        (t, before, u), ys = replay(plan, idle, t, u, read)
        changed = changed | differs(u.detach(), step.end.u, step.start.u)
        if ys is not None:
            collector.add_saves(*step.save_slots(problem.saves.at.shape[1]), ys)
        if plan.fired:
            collector.add_event(step, t, before, u)
    refuse_changes(changed)
    return depending_on(problem, u0, captured, collector.outputs(t, u, events))


def depending_on(
    problem: Problem, u0: Tensor, captured: Sequence[Tensor], outputs: Outputs
) -> Outputs:
    """Return `outputs`, from each of which every input gets a gradient, if only zero."""
    inputs = u0, problem.clock.start, *problem.tables.values(), *captured
    u, wanted = outputs.u, (each for each in inputs if each.requires_grad)
    nothing = sum((each.unsqueeze(0)[:0].real.sum().to(u) for each in wanted), u.new_zeros(()))
    return Outputs(*(each + nothing for each in outputs))


def _read_all(tables: dict[int, Tensor], plans: Sequence[ReplayPlan]) -> list[dict[int, Tensor]]:
    """Read each table once: the backward pass of every read is as large as the table."""
    reads: list[dict[int, Tensor]] = [{} for _ in plans]
    for key, table in tables.items():
        slots = {n: plan.slots[key] for n, plan in enumerate(plans) if key in plan.slots}
        if slots:
            whole = take(table, torch.cat(list(slots.values()), 1))
            parts = whole.split([each.shape[1] for each in slots.values()], 1)
            for n, part in zip(slots, parts, strict=True):
                reads[n][key] = part
    return reads

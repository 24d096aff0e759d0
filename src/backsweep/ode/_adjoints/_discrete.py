"""The discrete adjoint: replay each step, last first, and take its vector-Jacobian product."""

import torch
from torch import Tensor

from backsweep.ode._adjoints._backward_pass import BackwardPass, History
from backsweep.ode._adjoints._checkpoints import differs, refuse_changes
from backsweep.ode._adjoints._replay import Replayer, plan_replays
from backsweep.ode._indexing import take_where
from backsweep.ode._problem._definition import SAVES, STOPS


def discrete_adjoint(history: History, backward: BackwardPass) -> list[Tensor]:
    problem, given = backward.problem, backward.cotangents
    of_t, of_u = given.t, given.u
    changed = torch.zeros_like(backward.record.start.active)
    for segment in history.checkpoints.segments(problem):
        for plan in reversed(plan_replays(problem, segment)):
            step, slots = plan.step, plan.slots
            if hooks := problem.adjoint_options.hooks:
                hooks.before(step.end.t, step.start.t, step.end.u, of_u, backward)
            t = step.start.t.detach().requires_grad_(backward.is_timed)
            u = step.start.u.detach().requires_grad_()
            read = backward.read(
                {k: x for k, x in slots.items() if backward.is_timed or k != STOPS}
            )
            replayed, ys = Replayer(problem, order=1)(plan, backward.idle, t, u, read)
            changed |= differs(replayed.u.detach(), step.end.u, step.start.u)

            log = [given.times, given.before, given.after] if plan.fired else []
            place = step.event_slots() if log else ()
            pairs = replayed.pairs(of_t, of_u, [take_where(x, *place).squeeze(1) for x in log])
            if ys is not None and plan.saving is not None:
                pairs.append((ys, take_where(given.ys, slots[SAVES], plan.saving)))
            if backward.is_timed:
                of_u, of_t = backward.vjp(pairs, [u, t], read, slots)
            else:
                [of_u] = backward.vjp(pairs, [u], read, slots)
    refuse_changes(changed)
    return backward.gradients(of_t, of_u)

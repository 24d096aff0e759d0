"""The exact gradient of the steps taken: replay each move, last first, and pull back through it."""

import torch
from torch import Tensor

from backsweep.ode._adjoints._backward_pass import History, Sweep
from backsweep.ode._adjoints._checkpoints import differs, refuse_changes
from backsweep.ode._adjoints._replay import SAVES, STOPS, replay, scripts_for
from backsweep.ode._rows import take, take_where


def discrete_adjoint(history: History, sweep: Sweep) -> list[Tensor]:
    problem, given = sweep.problem, sweep.cotangents
    of_t, of_u = given.t, given.u
    tables = {key: table.detach() for key, table in sweep.tables.items()}
    if not sweep.is_timed:
        del tables[STOPS]
    changed = torch.zeros_like(sweep.record.start.active)
    for run in history.trail.runs(problem):
        for script in reversed(scripts_for(problem, run)):
            move, slots = script.move, script.slots
            t = move.start.t.detach().requires_grad_(sweep.is_timed)
            u = move.start.u.detach().requires_grad_()
            read = {
                key: take(tables[key], slots[key]).requires_grad_(key in sweep.of_tables)
                for key in slots.keys() & tables.keys()
            }
            replayed = replay(problem, script, sweep.rest, t, u, read, order=1)
            changed |= differs(replayed.u.detach(), move.end.u, move.start.u)

            pairs = []
            if replayed.ys is not None and script.saving is not None:
                pairs.append((replayed.ys, take_where(given.ys, slots[SAVES], script.saving)))
            if script.fired:
                place = move.event_slots()
                times, before, after = (
                    take_where(table, *place).squeeze(1)
                    for table in (given.times, given.before, given.after)
                )
                of_t, of_u = of_t + times, of_u + after
                pairs.append((replayed.before, before))
            pairs += [(replayed.t, of_t), (replayed.u, of_u)]
            if sweep.is_timed:
                of_u, of_t = sweep.pull(pairs, [u, t], read, slots)
            else:
                [of_u] = sweep.pull(pairs, [u], read, slots)
    refuse_changes(changed)
    return sweep.gradients(of_t, of_u)

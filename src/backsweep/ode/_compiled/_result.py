"""From a kernel's results to a `Solution`. They have its layout already, since each call of torch
here would show in the time of a small solve."""

from collections.abc import Mapping

import torch
from torch import Tensor

from backsweep.ode._compiled.bodies._forward import COUNTS
from backsweep.ode._indexing import take
from backsweep.ode._problem._definition import Problem
from backsweep.ode._solution import Events, Solution, Stats
from backsweep.ode._stepping._failures import check_status
from backsweep.ode._stepping._outputs import FinalStatus


def status_of(problem: Problem, found: Mapping[str, Tensor], has_failed: bool) -> Tensor:
    """Raise for a failure, if the user wants that."""
    counts = found["counts"]
    status = counts.select(1, COUNTS["status"])
    if not (has_failed or problem.clock.is_endless):
        return status
    (t, h), named = found["totals"].unbind(1), dict(zip(COUNTS, counts.unbind(1), strict=True))
    end = FinalStatus(t, status, named["culprit"], h=h, equation=named["equation"])
    return check_status(problem, end, found["u"]).status


def to_solution(problem: Problem, found: Mapping[str, Tensor], status: Tensor) -> Solution:
    nest, direction, places = problem.layout.nest, problem.clock.direction, problem.saves.places
    ys, valid, t, times, counts = (found[x] for x in ("ys", "valid", "t", "times", "counts"))
    if places is not None:
        ys, valid = (
            take(x.transpose(0, 1), places).transpose(0, 1).contiguous() for x in (ys, valid)
        )
    if direction is not None:
        t, times = t * direction, times * direction
    callback, sides = found["callback"], (nest(found["before"]), nest(found["after"]))
    events = Events(
        times, *sides, callback, torch.ge(callback, 0), found["rate"], found.get("fired")
    )
    stats = Stats(counts.select(1, COUNTS["accepted"]), counts.select(1, COUNTS["rejected"]), True)
    if problem.step_times is not None:
        problem.step_times[:] = [found["step_times"]]
    final, ts = nest(found["u"]), problem.saves.ts.clone()
    return Solution(nest(ys), valid, t, final, events, status, stats, ts)

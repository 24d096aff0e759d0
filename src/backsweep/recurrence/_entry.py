"""The way in, for eager code and for tracers."""

import torch
from torch import Tensor

from backsweep.kernels import Inputs, Schedule
from backsweep.recurrence._operators import Plan
from backsweep.recurrence._rules import ForwardSweep


def run_recurrence(
    plan: Plan, schedule: Schedule, inputs: Inputs
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return `y`, `h_n` and `c_n` of a forward sweep."""
    if torch.compiler.is_compiling():
        # Imported while tracing: marking a function for Dynamo imports it, which takes seconds.
        from backsweep.recurrence._traced import traced_sweep

        y, h_n, c_n = traced_sweep(*plan.arguments(), *schedule, *inputs)
    else:
        y, h_n, c_n, *_ = ForwardSweep.run(plan, schedule, inputs)
    return y, h_n, c_n

"""The entry point of a forward sweep, for eager code and for tracers."""

import torch
from torch import Tensor

from backsweep.kernels import Schedule, SweepInputs
from backsweep.recurrence._operators import SweepConfig
from backsweep.recurrence._rules import ForwardSweep


def run_recurrence(
    config: SweepConfig, schedule: Schedule, inputs: SweepInputs
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return `y`, `h_n` and `c_n` of a forward sweep."""
    if torch.compiler.is_compiling():
        # Imported while tracing: marking a function for Dynamo imports it, which takes seconds.
        from backsweep.recurrence._dynamo import traced_sweep

        y, h_n, c_n = traced_sweep(*config.arguments(), *schedule, *inputs)
    else:
        y, h_n, c_n, *_ = ForwardSweep.run(config, schedule, inputs)
    return y, h_n, c_n

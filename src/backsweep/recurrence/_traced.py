"""The forward sweep, as one call that Dynamo does not look into."""

from typing import Any

import torch

from backsweep.recurrence._operators import Plan, Tensors
from backsweep.recurrence._rules import ForwardSweep


@torch.compiler.allow_in_graph  # Dynamo refuses a Function with a jvp; AOTAutograd does not.
def traced_sweep(*arguments: Any) -> Tensors:
    y, h_n, c_n, *_ = ForwardSweep.run(Plan(*arguments[:5]), arguments[5:])
    return y, h_n, c_n

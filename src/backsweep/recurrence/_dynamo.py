"""The forward sweep, as one call that Dynamo does not look into."""

from typing import Any

import torch

from backsweep.recurrence._operators import Tensors, split_config
from backsweep.recurrence._rules import ForwardSweep


@torch.compiler.allow_in_graph  # Dynamo refuses a Function with a jvp; AOTAutograd does not.
def traced_sweep(*arguments: Any) -> Tensors:
    config, tensors = split_config(arguments)
    # Always through the Function: a compiled graph does not say whether tangents are about.
    y, h_n, c_n, *_ = ForwardSweep.apply(config.recording(torch.is_grad_enabled()), *tensors)
    return y, h_n, c_n

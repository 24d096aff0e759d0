"""A stack of layers, with dropout between them, on the route that serves it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from backsweep.nn._dispatch._route import route_of
from backsweep.nn._dispatch._sweeps import Job, Weights, cast, sweep_layers
from backsweep.nn._dispatch._vendor import vendor_layers
from backsweep.nn._inputs._tokens import TokenInput
from backsweep.recurrence import autocast_dtype, without_autocast


def run_stack(
    owner: nn.Module,
    mode: str,
    layout: TokenInput,
    weights: Sequence[Weights],
    initial: Sequence[Tensor],
    directions: int,
    dropout: float,
) -> list[Tensor]:
    """Return what `sweep_layers` does, in the dtype that the caller expects."""
    x = layout.tokens
    dtype = x.dtype if x.dtype == torch.float64 else autocast_dtype(x.device) or x.dtype
    route = route_of(owner, x.device, dtype)
    job = Job(mode, directions, route.backend, dtype, layout.batch, layout.schedule)
    run = (route.vendor and vendor_layers(layout, weights, initial)) or sweep_layers
    with without_autocast(x.device):
        if not dropout:  # cuDNN overlaps the layers that it is given together
            return [cast(result, dtype) for result in run(job, x, weights, initial)]
        finals = []
        for first in range(0, len(weights), directions):
            layer = slice(first, first + directions)
            x = functional.dropout(x, dropout) if first else x
            x, *final = run(job, x, weights[layer], [state[layer] for state in initial])
            finals.append(final)
        results = x, *[torch.cat(states) for states in zip(*finals, strict=True)]
        return [cast(result, dtype) for result in results]

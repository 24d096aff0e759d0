"""The default back end: one sweep over time for each layer and direction."""

import dataclasses

import torch
from torch import Tensor

from backsweep.kernels import CELLS, Schedule, SweepInputs
from backsweep.nn._dispatch._stack import Stack, Tensors, cast
from backsweep.recurrence import SweepConfig, reconstruct_recurrence, run_recurrence


def sweep_layers(
    config: SweepConfig, schedule: Schedule, x: Tensor, stack: Stack, output: Tensor | None = None
) -> Tensors:
    """Run `stack` on tokens [N, I]. If its `output` is known, the last layer is reconstructed."""
    # Rounding the state to 16 bits at every step would lose what a long sequence accumulates.
    dtype = torch.float64 if config.precision == torch.float64 else torch.float32

    def sweep(x: Tensor, index: int, initial: Tensors) -> Tensors:
        state = [cast(part, dtype) for part in initial] or [None]
        carry = state[-1] if CELLS[stack.mode].carries else None  # a GRU's is its h
        weights = [cast(weight, dtype) for weight in stack.weights[index]]
        inputs = SweepInputs._make([x, *weights, state[0], carry])
        direction = index % stack.directions
        own = dataclasses.replace(config, reverse=True) if direction else config
        if output is None or index + stack.directions < len(stack.weights):
            y, h_n, c_n = run_recurrence(own, schedule, inputs)
        else:
            known = cast(output.chunk(stack.directions, 1)[direction], dtype)
            y, h_n, c_n = reconstruct_recurrence(own, schedule, inputs, known)
        return [y, h_n, c_n] if stack.mode == "LSTM" and c_n is not None else [y, h_n]

    return stack.by_direction(sweep, cast(x, dtype))

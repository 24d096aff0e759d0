"""The default back end: one sweep over time for each layer and direction."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from backsweep.kernels import CELLS, Schedule, SweepInputs
from backsweep.nn._dispatch._stack import Stack, Tensors, cast
from backsweep.recurrence import (
    SweepConfig,
    reconstruct_recurrence,
    run_checkpointed_sweeps,
    run_recurrence,
)


def sweep_layers(
    config: SweepConfig, schedule: Schedule, x: Tensor, stack: Stack, output: Tensor | None = None
) -> Tensors:
    """Run `stack` on tokens [N, I]. If its `output` is known, the last layer is reconstructed."""
    dtype = _working_dtype(config)

    def sweep(x: Tensor, index: int, initial: Tensors) -> Tensors:
        inputs = SweepInputs._make([x, *_operands(stack, index, initial, dtype)])
        direction = index % stack.directions
        own = dataclasses.replace(config, reverse=True) if direction else config
        if output is None or index + stack.directions < len(stack.weights):
            y, h_n, c_n = run_recurrence(own, schedule, inputs)
        else:
            known = cast(output.chunk(stack.directions, 1)[direction], dtype)
            y, h_n, c_n = reconstruct_recurrence(own, schedule, inputs, known)
        return [y, h_n, c_n] if stack.mode == "LSTM" and c_n is not None else [y, h_n]

    return stack.by_direction(sweep, cast(x, dtype))


def sweep_with_checkpoints(
    config: SweepConfig, schedule: Schedule, x: Tensor, stack: Stack, every: int
) -> Tensors:
    """Do what `sweep_layers` does, with a graph that keeps one state `every` so many steps."""
    dtype, parts = _working_dtype(config), 2 if stack.mode == "LSTM" else 1

    def sweep(x: Tensor, index: int, initial: Tensors) -> Any:
        own = dataclasses.replace(config, reverse=bool(index % stack.directions))
        layer = _operands(stack, index, initial, dtype)
        y, (state,) = run_checkpointed_sweeps(own, schedule, x, [layer], every)
        return [y, *state[:parts]]

    # The other direction, or dropout's one mask, needs the whole output of the layer below.
    if stack.directions > 1 or stack.dropout:
        return stack.by_direction(sweep, cast(x, dtype))
    layers = [
        _operands(stack, index, [part[index] for part in stack.initial], dtype)
        for index in range(len(stack.weights))
    ]
    y, states = run_checkpointed_sweeps(config, schedule, cast(x, dtype), layers, every)
    finals: list[Any] = list(zip(*states, strict=True))
    return [y, *map(torch.stack, finals[:parts])]


def _working_dtype(config: SweepConfig) -> torch.dtype:
    # Rounding the state to 16 bits at every step would lose what a long sequence accumulates.
    return torch.float64 if config.precision == torch.float64 else torch.float32


def _operands(stack: Stack, index: int, initial: Tensors, dtype: torch.dtype) -> list[Any]:
    """Return the `SweepInputs` after `x`."""
    state = [cast(part, dtype) for part in initial] or [None]
    carry = state[-1] if CELLS[stack.mode].carries else None  # a GRU's is its h
    return [*(cast(weight, dtype) for weight in stack.weights[index]), state[0], carry]

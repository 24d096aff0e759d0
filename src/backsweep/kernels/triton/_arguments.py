"""Tensors, made ready for the kernels."""

import torch
import triton
from torch import Tensor
from torch.nn import functional

from backsweep.kernels._cells import Cell
from backsweep.kernels._gate_layout import combine_sides
from backsweep.kernels._interface import Schedule, SweepInputs
from backsweep.kernels._transfer import step_starts
from backsweep.kernels.triton._memory import TensorArg
from backsweep.kernels.triton._runtime import scalar
from backsweep.kernels.triton._variants import Variant


def argument(tensor: Tensor | None, stand_in: Tensor, rank: int = 2) -> TensorArg:
    """Describe `tensor`. If there is none, `stand_in` lends a pointer of the right type."""
    if tensor is None or not tensor.numel():
        return TensorArg(stand_in, scalar(False), scalar(False))
    if tensor.ndim > rank and tensor.stride(0) == 0:
        tensor = tensor[0]
    # Triton would compile again for a pointer with another alignment.
    if not tensor.is_contiguous() or tensor.data_ptr() % 16:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return TensorArg(tensor, scalar(True), scalar(tensor.ndim > rank))


def schedule_arguments(schedule: Schedule, device: torch.device) -> tuple[TensorArg, ...]:
    """Return `live`, `reset`, and the first token of each packed step."""
    live, reset, sizes = schedule
    no_starts = torch.empty(1, dtype=torch.int64, device=device)
    no_flags = no_starts.view(torch.uint8)
    masks = (None if mask is None else mask.view(torch.uint8) for mask in (live, reset))
    flags = (argument(mask, no_flags, rank=1) for mask in masks)
    starts = None if sizes is None else step_starts(sizes, device)
    return *flags, argument(starts, no_starts, rank=1)


def input_terms(cell: Cell, inputs: SweepInputs) -> Tensor:
    """Return all of `z` that does not depend on the state, from one product."""
    weight, units = inputs.weight_ih, inputs.weight_ih.shape[-2] // cell.gates
    if cell.blocks > cell.gates:
        weight = functional.pad(weight, (0, 0, 0, (cell.blocks - cell.gates) * units))
    if inputs.bias_ih is None or inputs.bias_hh is None:  # A layer has both or neither.
        return inputs.x @ weight.mT
    bias = combine_sides(cell, inputs.bias_ih, inputs.bias_hh)
    if weight.ndim == 2 and bias.ndim == 1:
        return functional.linear(inputs.x, weight, bias)
    return inputs.x @ weight.mT + bias.unsqueeze(-2)


def padded(weight: Tensor, blocks: int, sets: int, transpose: bool, variant: Variant) -> Tensor:
    """Return `sets` of `weight` [G?, blocks * rows, columns], or its transpose, in whole tiles."""
    source = weight.unflatten(-2, (blocks, -1))
    rows, columns = source.shape[-2:]
    height, width = (triton.cdiv(size, variant.tile) * variant.tile for size in (rows, columns))
    shape = (sets, width, blocks, height) if transpose else (sets, blocks, height, width)
    allocate = weight.new_empty if (height, width) == (rows, columns) else weight.new_zeros
    result = allocate(shape, dtype=variant.arithmetic.dtype)
    (result.permute(0, 2, 3, 1) if transpose else result)[..., :rows, :columns].copy_(source)
    return result

"""The blocks of `z` in a tensor, by the weight that feeds them."""

import torch
from torch import Tensor

from backsweep.kernels._cells import Cell


def input_side(cell: Cell, z: Tensor) -> Tensor:
    """Return the part of `z` [..., Z] that `weight_ih` feeds."""
    if cell.gates == cell.blocks:
        return z
    return z.narrow(-1, 0, z.shape[-1] // cell.blocks * cell.gates)


def hidden_parts(cell: Cell, z: Tensor) -> list[Tensor]:
    """Return views of the parts of `z` [..., Z] that `weight_hh` feeds."""
    units = z.shape[-1] // cell.blocks
    return [z.narrow(-1, run[0] * units, len(run) * units) for run in cell.hidden_runs]


def hidden_side(cell: Cell, z: Tensor) -> Tensor:
    """Return `hidden_parts` as one tensor."""
    return z if cell.gates == cell.blocks else torch.cat(hidden_parts(cell, z), -1)


def combine_sides(cell: Cell, from_x: Tensor, from_h: Tensor) -> Tensor:
    """Return `z`, given the terms [..., gates * H] from the input and from the state."""
    if cell.gates == cell.blocks:
        return from_x + from_h
    blocks = cell.combine(from_x.chunk(cell.gates, -1), from_h.chunk(cell.gates, -1))
    return torch.cat([block.expand(blocks[0].shape) for block in blocks], -1)

"""Tensors laid out as a cell sees them: `z` in blocks, with the carry last."""

from collections.abc import Sequence

import torch
from torch import Tensor

from backsweep.kernels._cells import Cell


def split_ports(cell: Cell, z: Tensor, c: Tensor | None) -> list[Tensor]:
    """Return the ports of `cell`, given `z` [..., Z] and `c` [..., H]."""
    return [*z.chunk(cell.blocks, -1), *([] if c is None else [c])]


def join_ports(cell: Cell, ports: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    """Undo `split_ports`."""
    return torch.cat(list(ports[: cell.blocks]), -1), ports[-1] if cell.carries else None


def input_side(cell: Cell, z: Tensor) -> Tensor:
    """Return the part of `z` [..., Z] that `weight_ih` feeds."""
    return z.narrow(-1, 0, z.shape[-1] // cell.blocks * cell.gates)


def hidden_side(cell: Cell, z: Tensor) -> Tensor:
    """Return the part of `z` [..., Z] that `weight_hh` feeds."""
    width = z.shape[-1] // cell.blocks * cell.gates
    return z.narrow(-1, z.shape[-1] - width, width)

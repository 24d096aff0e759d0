"""What a forward sweep records, rebuilt from its output.

With the output known, the products of all the steps are one, and only elementwise scans remain.
"""

from torch import Tensor
from torch.nn import functional

from backsweep.kernels._cells import Cell, Lstm
from backsweep.kernels._interface import Inputs, Kernels, Scan, Schedule, Trajectory
from backsweep.kernels._ports import combine_sides


def rebuild_trajectory(
    kernels: Kernels,
    cell: Cell,
    reverse: bool,
    batch: int,
    schedule: Schedule,
    inputs: Inputs,
    y: Tensor,
) -> Trajectory:
    """Return the result of the forward sweep whose output is `y`. All its tokens are live."""

    def scan(scale: Tensor | None, shift: Tensor, initial: Tensor | None) -> tuple[Tensor, Tensor]:
        results = shift.new_empty(shift.shape), shift.new_empty(batch, shift.shape[1])
        kernels.scan(reverse, schedule, Scan(scale, shift, initial, *results))
        return results

    h, h_n = scan(None, y, inputs.h_0)
    from_x = functional.linear(inputs.x, inputs.weight_ih, inputs.bias_ih)
    z = combine_sides(cell, from_x, functional.linear(h, inputs.weight_hh, inputs.bias_hh))
    c = c_n = None
    if isinstance(cell, Lstm):
        c, c_n = scan(*cell.carry_terms(*z.chunk(cell.blocks, -1)[:3]), inputs.c_0)
    elif cell.carries:
        c, c_n = h.clone(), h_n.clone()
    return Trajectory(y, h_n, c_n, z, h, c)

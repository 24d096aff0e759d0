"""Private. Sweeps over a whole sequence: tensors in, tensors out, no autograd."""

from backsweep.kernels._cells import CELLS, Cell
from backsweep.kernels._dual import Dual
from backsweep.kernels._interface import STATES, VECTORS, Drive, Inputs, Point, Schedule, Trajectory
from backsweep.kernels._ports import (
    combine_sides,
    hidden_parts,
    hidden_side,
    input_side,
    join_ports,
    split_ports,
)
from backsweep.kernels._selection import backend, choose_backend, load_kernels
from backsweep.kernels._threads import thread_count

__all__ = [
    "CELLS",
    "STATES",
    "VECTORS",
    "Cell",
    "Drive",
    "Dual",
    "Inputs",
    "Point",
    "Schedule",
    "Trajectory",
    "backend",
    "choose_backend",
    "combine_sides",
    "hidden_parts",
    "hidden_side",
    "input_side",
    "join_ports",
    "load_kernels",
    "split_ports",
    "thread_count",
]

"""Private. Sweeps over a whole sequence: tensors in, tensors out, no autograd."""

from backsweep.kernels._cells import CELLS, Cell
from backsweep.kernels._disk_cache import DiskCache, cache_folder, source_digest
from backsweep.kernels._dual import Dual
from backsweep.kernels._fallback import cpu_obstacle, refuse_if_forced, summary, try_cpu
from backsweep.kernels._interface import (
    STATES,
    VECTORS,
    Drive,
    Inputs,
    Kernels,
    Point,
    Schedule,
    Trajectory,
)
from backsweep.kernels._pages import prefer_huge_pages
from backsweep.kernels._ports import (
    combine_sides,
    hidden_parts,
    hidden_side,
    input_side,
    join_ports,
    split_ports,
)
from backsweep.kernels._rebuild import rebuild_trajectory
from backsweep.kernels._selection import (
    Route,
    backend,
    choose_route,
    load_kernels,
    requested_backend,
    without_vendor,
)
from backsweep.kernels._support import cudnn_serves, triton_obstacle
from backsweep.kernels._threads import thread_count
from backsweep.kernels._transfer import send

__all__ = [
    "CELLS",
    "STATES",
    "VECTORS",
    "Cell",
    "DiskCache",
    "Drive",
    "Dual",
    "Inputs",
    "Kernels",
    "Point",
    "Route",
    "Schedule",
    "Trajectory",
    "backend",
    "cache_folder",
    "choose_route",
    "combine_sides",
    "cpu_obstacle",
    "cudnn_serves",
    "hidden_parts",
    "hidden_side",
    "input_side",
    "join_ports",
    "load_kernels",
    "prefer_huge_pages",
    "rebuild_trajectory",
    "refuse_if_forced",
    "requested_backend",
    "send",
    "source_digest",
    "split_ports",
    "summary",
    "thread_count",
    "triton_obstacle",
    "try_cpu",
    "without_vendor",
]

"""Private. Sweeps over a whole sequence: tensors in, tensors out, no autograd."""

from backsweep.kernels._availability import (
    CannotCompile,
    cpu_obstacle,
    cudnn_serves,
    refuse_if_forced,
    summary,
    triton_obstacle,
    try_cpu,
)
from backsweep.kernels._cells import CELLS, Cell
from backsweep.kernels._disk_cache import DiskCache, cache_folder, source_digest
from backsweep.kernels._gate_layout import hidden_side, input_side
from backsweep.kernels._huge_pages import prefer_huge_pages
from backsweep.kernels._interface import STATES, InputTangents, Schedule, SweepInputs, Trajectory
from backsweep.kernels._selection import (
    BackendChoice,
    backend,
    choose_backend,
    requested_backend,
    without_vendor,
)
from backsweep.kernels._threads import thread_count
from backsweep.kernels._transfer import is_readable, send, to_device, to_host

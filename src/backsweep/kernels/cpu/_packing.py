"""Weights, copied into the panels that the matrix product streams through."""

import functools
from typing import Any

import numpy as np
from numba import carray

from backsweep.kernels.cpu._intrinsics import pointer_to
from backsweep.kernels.cpu._layout import PACKING
from backsweep.kernels.cpu._native import compile_routine

_RUN = 16  # elements read at a time while transposing: a cache line or two


@functools.cache
def packing_routine(lanes: int, itemsize: int, transposed: bool) -> int:
    """Return the routine that fills a range of a PACKING's panels, each [depth, lanes].

    The matrix is [depth, width], or [width, depth] if `transposed`. Zeros pad the last panel.
    """
    element = np.int32 if itemsize == 4 else np.int64

    def pack(begin: int, end: int, context: Any) -> None:
        job = carray(context, 1, PACKING)[0]
        depth = job.depth
        for index in range(begin, end):
            group, first = index // job.panels, index % job.panels * lanes
            matrix, columns = job.matrix + group * job.group_stride, min(lanes, job.width - first)
            size = depth * lanes
            panel = carray(pointer_to(job.packed + index * size * itemsize), size, element)
            if columns < lanes:
                for i in range(np.uint64(size)):
                    panel[i] = 0
            if transposed:
                for start in range(0, depth, _RUN):
                    for j in range(columns):
                        row = carray(pointer_to(matrix + (first + j) * job.stride), depth, element)
                        for k in range(start, min(start + _RUN, depth)):
                            panel[np.uint64(k * lanes + j)] = row[np.uint64(k)]
            else:
                for k in range(depth):
                    row = carray(
                        pointer_to(matrix + k * job.stride + first * itemsize), columns, element
                    )
                    for j in range(columns):
                        panel[np.uint64(k * lanes + j)] = row[j]

    return compile_routine(f"pack_{lanes}x{itemsize}_{transposed}", pack)

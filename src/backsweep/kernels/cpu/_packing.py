"""Weights, copied into the panels that the matrix product streams through."""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.extending import intrinsic

from backsweep.kernels.cpu._intrinsics import pointer_to
from backsweep.kernels.cpu._layout import PACKING
from backsweep.kernels.cpu._matmul import panel_width
from backsweep.kernels.cpu._native import compile_routine
from backsweep.kernels.cpu._target import Target
from backsweep.kernels.cpu._vector import INDEX, VectorUnit


@intrinsic(prefer_literal=True)
def _transpose(typing_context: Any, itemsize: Any, lanes: Any, source: Any, target: Any) -> Any:
    """Transpose a square of `lanes` vectors. Each place is an address and a stride."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        unit = VectorUnit(builder, itemsize.literal_value, lanes.literal_value)

        def rows(place: ir.Value) -> list[ir.Value]:
            address, stride = (builder.extract_value(place, i) for i in range(2))
            starts = (
                builder.add(address, builder.mul(stride, INDEX(i))) for i in range(unit.lanes)
            )
            return [unit.pointer(start, INDEX(0)) for start in starts]

        square, half = list(map(unit.load, rows(arguments[2]))), unit.lanes // 2
        for _ in range(half.bit_length()):  # log2(lanes) perfect shuffles make a transposition
            square = [part for i in range(half) for part in square[i].interleave(square[half + i])]
        for vector, pointer in zip(square, rows(arguments[3]), strict=True):
            unit.store(vector, pointer)

    place = types.UniTuple(types.int64, 2)
    return types.void(itemsize, lanes, place, place), generate


@functools.cache
def packing_routine(target: Target, itemsize: int, transposed: bool) -> int:
    """Return the routine that fills a range of a PACKING's panels, each [depth, panel width].

    The matrix is [depth, width], or [width, depth] if `transposed`. Zeros pad the last panel.
    """
    element = np.int32 if itemsize == 4 else np.int64
    lanes, width = target.vector_bytes // itemsize, panel_width(target, itemsize)

    def pack(begin: int, end: int, context: Any) -> None:
        job = carray(context, 1, PACKING)[0]
        depth, stride = job.depth, job.stride
        for index in range(begin, end):
            group, first = index // job.panels, index % job.panels * width
            matrix, columns = job.matrix + group * job.group_stride, min(width, job.width - first)
            size = depth * width
            address = job.packed + index * size * itemsize
            # Unsigned indices spare the test for negative ones, so that the loops vectorise.
            panel = carray(pointer_to(address), size, element)
            if columns < width:
                for i in range(np.uint64(size)):
                    panel[i] = 0
            if transposed:
                square_columns, square_depth = columns - columns % lanes, depth - depth % lanes
                for j in range(0, square_columns, lanes):
                    for k in range(0, square_depth, lanes):
                        source = matrix + (first + j) * stride + k * itemsize, stride
                        target = address + (k * width + j) * itemsize, width * itemsize
                        _transpose(itemsize, lanes, source, target)
                for j in range(columns):
                    row = carray(pointer_to(matrix + (first + j) * stride), depth, element)
                    for k in range(square_depth if j < square_columns else 0, depth):
                        panel[np.uint64(k * width + j)] = row[np.uint64(k)]
            else:
                for k in range(depth):
                    row = carray(pointer_to(matrix + k * stride + first * itemsize), width, element)
                    for j in range(columns):
                        panel[np.uint64(k * width + j)] = row[j]

    return compile_routine(f"pack_{width}_{lanes}x{itemsize}_{transposed}", pack)

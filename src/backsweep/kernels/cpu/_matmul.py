"""Rows times a matrix, in register tiles (Goto and van de Geijn, 2008), and their packing.

The matrix is packed once a sweep into panels as wide as a tile. The rows are given by address, so
ragged batches and vmapped axes need no gathering. Products are padded to half panels.

While it multiplies, the memory bus is idle. So each tile prefetches a share of the next panel, and
a share of what the next step will read and write.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray
from numba.core import cgutils

from backsweep.kernels.cpu._intrinsics import address_of, pointer_to, vector_intrinsic
from backsweep.kernels.cpu._native import compile_routine
from backsweep.kernels.cpu._records import CACHE_LINE, CALL, MAX_ROWS, PACKING, TABLE_OFFSET
from backsweep.kernels.cpu._target import Target
from backsweep.kernels.cpu._vector import INDEX, Vector, VectorUnit

_TILE_ROWS = 6


def panel_width(target: Target, itemsize: int) -> int:
    return target.vector_bytes * target.tile_vectors // itemsize


def sum_tile(
    unit: VectorUnit,
    height: int,
    width: int,
    depth: ir.Value,
    vectors: Callable[[ir.Value], Sequence[Vector]],
    scalar: Callable[[ir.Value, int], ir.Value],
) -> list[list[Vector]]:
    """Return the sums over `k < depth` of `scalar(k, row) * vectors(k)[column]`.

    Args:
        scalar: gives a pointer.
    """
    builder, zero = unit.builder, unit.constant(0).value
    sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(width)] for _ in range(height)]
    with cgutils.for_range(builder, depth) as loop:
        factors = vectors(loop.index)
        for row, totals in enumerate(sums):
            element = unit.broadcast(scalar(loop.index, row))
            for factor, total in zip(factors, totals, strict=True):
                builder.store(element.fma(factor, Vector(unit, builder.load(total))).value, total)
    return [[Vector(unit, builder.load(total)) for total in totals] for totals in sums]


def _emit_tile(
    unit: VectorUnit, vectors: int, used: int, height: int, panels: int, at: list[ir.Value]
) -> None:
    """Multiply `height` rows by the first `used` vectors of `panels` panels.

    `at` is (row table, weights, depth, panel), then an address and a pace for each prefetch.
    """
    builder, width = unit.builder, vectors * unit.lanes
    table, weights, depth, first_panel, *ahead = at
    table = builder.inttoptr(table, INDEX.as_pointer())
    sources, products = (
        [builder.load(builder.gep(table, [INDEX(start + row)])) for row in range(height)]
        for start in (0, MAX_ROWS)
    )
    columns = [
        (builder.add(first_panel, INDEX(panel)), INDEX(vector * unit.lanes))
        for panel in range(panels)
        for vector in range(used)
    ]

    def load_factors(k: ir.Value) -> list[Vector]:
        for address, pace in zip(ahead[::2], ahead[1::2], strict=True):
            unit.prefetch(builder.add(address, builder.mul(k, pace)))
        factors = []
        for panel, lane in columns:
            line = builder.add(builder.mul(panel, depth), k)
            offset = builder.add(builder.mul(line, INDEX(width)), lane)
            factors.append(unit.load(unit.pointer(weights, offset)))
        return factors

    shape = height, len(columns), depth
    sums = sum_tile(unit, *shape, load_factors, lambda k, row: unit.pointer(sources[row], k))
    for product, row in zip(products, sums, strict=True):
        for (panel, lane), total in zip(columns, row, strict=True):
            offset = builder.add(builder.mul(panel, INDEX(width)), lane)
            unit.store(total, unit.pointer(product, offset))


def _emit_any_height(unit: VectorUnit, vectors: int, at: list[ir.Value]) -> None:
    """Emit a tile of one panel, whose height is `at[0]`, and whose vectors in use are `at[1]`."""
    for used in vectors, vectors // 2:
        with unit.if_equal(at[1], used):
            for height in range(_TILE_ROWS, 0, -1):
                with unit.if_equal(at[0], height):
                    _emit_tile(unit, vectors, used, height, 1, at[2:])


@functools.cache
def matmul_routine(target: Target, itemsize: int) -> int:
    """Return the routine that sets operand 1 to operand 0 times a range of a CALL's panels."""
    lanes, vectors = target.vector_bytes // itemsize, target.tile_vectors
    # With few rows a tile spans several panels, or each sum would wait on the one before it.
    panels_for_one, panels_for_two = 8 // vectors, 2
    one_row = vector_intrinsic(itemsize, lanes, _emit_tile, vectors, vectors, 1, panels_for_one)
    two_rows = vector_intrinsic(itemsize, lanes, _emit_tile, vectors, vectors, 2, panels_for_two)
    any_rows = vector_intrinsic(itemsize, lanes, _emit_any_height, vectors)
    line_bytes = vectors * target.vector_bytes

    def multiply(begin: int, end: int, context: Any) -> None:
        call = carray(context, 1, CALL)[0]
        rows, weights, depth = call.rows, call.weights, call.depth
        table = address_of(context) + TABLE_OFFSET

        span = panels_for_one if rows == 1 else panels_for_two if rows == 2 else end + 1
        count = (end - begin) // span
        for i in range(count):
            wide = table, weights, depth, begin + span * (count - 1 - i if call.backwards else i)
            if rows == 1:
                one_row(wide)
            else:
                two_rows(wide)
        begin += count * span

        # Tiles of nearly equal height: 8 rows are 4 + 4, which is faster than 6 + 2.
        tiles = -(-rows // _TILE_ROWS)
        shortest, taller = divmod(rows, tiles)
        panel_pace = min(CACHE_LINE, line_bytes // tiles)
        tiles_for_span = max(1, (end - begin) * tiles // max(1, call.spans))
        spans_begun, tiles_left, ahead, pace = 0, 0, table, 0
        panel, direction = (end - 1, -1) if call.backwards else (begin, 1)
        for _ in range(end - begin):
            row, next_panel = 0, weights + (panel + direction) * depth * line_bytes
            used = vectors if 2 * call.width > (2 * panel + 1) * vectors * lanes else vectors // 2
            for tile in range(tiles):
                if not tiles_left:
                    tiles_left, ahead, pace = tiles_for_span, table, 0
                    if spans_begun < call.spans:
                        ahead, size = call.ahead[spans_begun, 0], call.ahead[spans_begun, 1]
                        pace = -(-size // (tiles_for_span * depth))
                        spans_begun += 1
                height = shortest + (tile < taller)
                at = table + 8 * row, weights, depth, panel, next_panel, panel_pace, ahead, pace
                any_rows((height, used, *at))
                row, tiles_left = row + height, tiles_left - 1
                next_panel, ahead = next_panel + panel_pace * depth, ahead + pace * depth
            panel += direction

    return compile_routine(f"matmul_{vectors}x{lanes}x{itemsize}", multiply)


def emit_transpose(unit: VectorUnit, at: list[ir.Value]) -> None:
    """Transpose a square of vectors. `at` is the address and stride of the source, then target."""

    def rows(address: ir.Value, stride: ir.Value) -> list[ir.Value]:
        offsets = (unit.builder.mul(stride, INDEX(i)) for i in range(unit.lanes))
        return [unit.pointer(unit.builder.add(address, offset), INDEX(0)) for offset in offsets]

    square, half = list(map(unit.load, rows(*at[:2]))), unit.lanes // 2
    for _ in range(half.bit_length()):  # log2(lanes) perfect shuffles make a transposition
        square = [part for i in range(half) for part in square[i].interleave(square[half + i])]
    for vector, pointer in zip(square, rows(*at[2:]), strict=True):
        unit.store(vector, pointer)


@functools.cache
def packing_routine(target: Target, itemsize: int, transposed: bool) -> int:
    """Return the routine that fills a range of a PACKING's panels, each [depth, panel width].

    The matrix is [depth, width], or [width, depth] if `transposed`. Zeros pad the last panel.
    """
    element = np.int32 if itemsize == 4 else np.int64
    lanes, width = target.vector_bytes // itemsize, panel_width(target, itemsize)
    transpose = vector_intrinsic(itemsize, lanes, emit_transpose)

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
                        transpose((*source, *target))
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

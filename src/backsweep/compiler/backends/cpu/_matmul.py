"""Products with a shared weight, and its gradient, in the recurrent kernels' register tiles."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils

from backsweep.compiler.backends.cpu._frame import Frame
from backsweep.compiler.ir._program import Multiply, Outer
from backsweep.kernels.cpu import INDEX, Vector, VectorUnit, host_target, sum_tile

_PRODUCT_HEIGHT, _OUTER_HEIGHT = 12, 6


def _in_tiles(frame: Frame, count: int, size: int, emit: Callable[[ir.Value, int], None]) -> None:
    """Call `emit(start, length)` for a loop over the whole tiles, and for the rest."""
    if count >= size:
        with cgutils.for_range(frame.builder, INDEX(count // size)) as loop:
            emit(frame.affine(0, (loop.index, size)), size)
    if rest := count % size:
        emit(INDEX(count - rest), rest)


def emit_product(frame: Frame, statement: Multiply) -> None:
    dtype, depth = frame.dtype(statement.results), len(statement.operand)
    unit = VectorUnit(frame.builder, dtype.itemsize, frame.lanes)
    matrix = frame.table(statement.table).address
    factors, products = frame.places(statement.operand), frame.places(statement.results)

    def tile(top: ir.Value, height: int) -> None:
        def weight(k: ir.Value, row: int) -> ir.Value:
            first = unit.pointer(matrix, frame.affine(k, (top, depth)))
            return frame.builder.gep(first, [INDEX(row * depth)])

        def factor(k: ir.Value) -> list[Vector]:
            return [Vector(unit, frame.load(factors(k), dtype))]

        for row, [total] in enumerate(sum_tile(unit, height, 1, INDEX(depth), factor, weight)):
            frame.store(total.value, products(frame.builder.add(top, INDEX(row))), dtype)

    count = len(statement.results)
    # Tiles of nearly equal height: a short last one would wait on its own sums.
    _in_tiles(frame, count, -(-count // -(-count // _PRODUCT_HEIGHT)), tile)


class Sums(NamedTuple):
    """A weight's gradient in the frame: [height, vectors, lanes], with the longer side last."""

    offset: int
    scratch: int
    height: int
    vectors: int
    dtype: torch.dtype


def padded_shape(rows: int, columns: int, lanes: int) -> tuple[int, int]:
    return min(rows, columns), -(-max(rows, columns) // lanes) * lanes


def reserve_sums(frame: Frame, statement: Outer) -> Sums:
    dtype, lanes = frame.dtype(statement.left), frame.lanes
    height, width = padded_shape(len(statement.left), len(statement.right), lanes)
    offsets = (frame.plan.reserve(rows * width * dtype.itemsize) for rows in (height, lanes))
    return Sums(next(offsets), next(offsets), height, width // lanes, dtype)


def emit_outer(frame: Frame, statement: Outer, sums: Sums) -> None:
    """The sum runs over the rows, so one factor is first turned to have its features in lanes."""
    builder, lanes, dtype = frame.builder, frame.lanes, sums.dtype
    unit, size = VectorUnit(builder, dtype.itemsize, lanes), dtype.itemsize * lanes
    short, long = sorted((statement.left, statement.right), key=len)
    scalars = frame.places(short)
    features = frame.places(np.pad(long, (0, sums.vectors * lanes - len(long)), "edge"))

    with cgutils.for_range(builder, INDEX(sums.vectors)) as loop:
        places = (features(frame.affine(lane, (loop.index, lanes))) for lane in range(lanes))
        square = [Vector(unit, frame.load(place, dtype)) for place in places]
        for _ in range(lanes.bit_length() - 1):
            pairs = zip(square[: lanes // 2], square[lanes // 2 :], strict=True)
            square = [half for first, second in pairs for half in first.interleave(second)]
        for row, vector in enumerate(square):
            start = sums.scratch + row * sums.vectors * size
            frame.store(vector.value, frame.affine(start, (loop.index, size)), dtype)

    def place(start: int, row: ir.Value, column: ir.Value) -> ir.Value:
        return frame.affine(start, (row, sums.vectors * size), (column, size))

    def tile(left: ir.Value, width: int, top: ir.Value, height: int) -> None:
        def factors(row: ir.Value) -> list[Vector]:
            places = (place(sums.scratch + each * size, row, left) for each in range(width))
            return [Vector(unit, frame.load(each, dtype)) for each in places]

        lines = [scalars(builder.add(top, INDEX(line))) for line in range(height)]
        products = sum_tile(
            unit,
            height,
            width,
            frame.rows,
            factors,
            lambda row, i: frame.lane(lines[i], dtype, row),
        )
        for line, totals in enumerate(products):
            for column, total in enumerate(totals):
                at = place(sums.offset + (line * sums.vectors + column) * size, top, left)
                frame.store((total + Vector(unit, frame.load(at, dtype))).value, at, dtype)

    def band(left: ir.Value, width: int) -> None:
        _in_tiles(frame, sums.height, _OUTER_HEIGHT, functools.partial(tile, left, width))

    _in_tiles(frame, sums.vectors, host_target().tile_vectors, band)


def emit_clear(frame: Frame, sums: Sums) -> None:
    zero = VectorUnit(frame.builder, sums.dtype.itemsize, frame.lanes).constant(0).value
    with cgutils.for_range(frame.builder, INDEX(sums.height * sums.vectors)) as loop:
        size = sums.dtype.itemsize * frame.lanes
        frame.store(zero, frame.affine(sums.offset, (loop.index, size)), sums.dtype)


def emit_flush(frame: Frame, number: int, sums: Sums) -> None:
    """Add a group's sums to its task's, which are in float64 since a batch may be huge."""
    builder, lanes = frame.builder, frame.lanes
    unit, table = VectorUnit(builder, 8, lanes), frame.table(number)
    with cgutils.for_range(builder, INDEX(sums.height * sums.vectors)) as loop:
        offset = frame.affine(sums.offset, (loop.index, sums.dtype.itemsize * lanes))
        more = Vector(unit, builder.fpext(frame.load(offset, sums.dtype), unit.type))
        element = frame.affine(0, (frame.task, table.task_stride), (loop.index, lanes))
        total = unit.pointer(table.address, element)
        unit.store(unit.load(total) + more, total)

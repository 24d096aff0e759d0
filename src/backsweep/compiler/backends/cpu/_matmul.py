"""Products with a shared weight, and its gradient, in the recurrent kernels' register tiles."""

import functools
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from backsweep.compiler.backends.cpu._frame import Frame, do_while
from backsweep.compiler.ir._program import AddOuter, MatVec
from backsweep.kernels.cpu import INDEX, Vector, VectorUnit, host_target, sum_tile

_PRODUCT_HEIGHT, _OUTER_HEIGHT, _OWN_HEIGHT = 12, 6, 4


def _in_tiles(frame: Frame, count: int, size: int, emit: Callable[[ir.Value, int], None]) -> None:
    """Call `emit(start, length)` for a loop over the whole tiles, and for the rest."""
    if count >= size:
        with cgutils.for_range(frame.builder, INDEX(count // size)) as loop:
            emit(frame.affine(0, (loop.index, size)), size)
    if rest := count % size:
        emit(INDEX(count - rest), rest)


def emit_product(frame: Frame, statement: MatVec) -> None:
    dtype, depth = frame.dtype(statement.results), len(statement.operand)
    unit = VectorUnit(frame.builder, dtype.itemsize, frame.lanes)
    assert statement.buffer is not None
    matrix = frame.buffer(statement.buffer).address
    factors, products = frame.offsets_of(statement.operand), frame.offsets_of(statement.results)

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


def emit_own_product(frame: Frame, statement: MatVec) -> None:
    """For a matrix in the frame."""
    builder, dtype, depth = frame.builder, frame.dtype(statement.results), len(statement.operand)
    factors, products, weights = map(
        frame.offsets_of, (statement.operand, statement.results, statement.matrix)
    )
    zero = VectorUnit(builder, dtype.itemsize, frame.lanes).constant(0).value

    def tile(top: ir.Value, height: int) -> None:
        totals = [cgutils.alloca_once_value(builder, zero) for _ in range(height)]
        with do_while(builder, INDEX(depth)) as k:
            factor = frame.load(factors(k), dtype)
            for row, total in enumerate(totals):
                weight = frame.load(weights(frame.affine(row * depth, (top, depth), (k, 1))), dtype)
                builder.store(
                    builder.fadd(builder.load(total), builder.fmul(weight, factor)), total
                )
        for row, total in enumerate(totals):
            frame.store(builder.load(total), products(builder.add(top, INDEX(row))), dtype)

    _in_tiles(frame, len(statement.results), _OWN_HEIGHT, tile)


def padded_shape(rows: int, columns: int, lanes: int) -> tuple[int, int]:
    return min(rows, columns), -(-max(rows, columns) // lanes) * lanes


class Accumulator:
    """A weight's gradient in the frame: [height, vectors, lanes], with the longer side last."""

    def __init__(self, frame: Frame, statement: AddOuter) -> None:
        self._buffer, self._dtype = statement.buffer, frame.dtype(statement.left)
        self._height, width = padded_shape(len(statement.left), len(statement.right), frame.lanes)
        self._vectors, self._size = width // frame.lanes, self._dtype.itemsize * frame.lanes
        self._start = frame.plan.reserve(self._height * self._vectors * self._size)
        self._scratch = frame.plan.reserve(frame.lanes * self._vectors * self._size)

    def add_outer(self, frame: Frame, statement: AddOuter) -> None:
        """The sum runs over the rows, so one factor is first transposed, features into lanes."""
        builder, lanes, dtype, size = frame.builder, frame.lanes, self._dtype, self._size
        unit, vectors = VectorUnit(builder, dtype.itemsize, lanes), self._vectors
        short, long = sorted((statement.left, statement.right), key=len)
        scalars = frame.offsets_of(short)
        features = frame.offsets_of(np.pad(long, (0, vectors * lanes - len(long)), "edge"))

        with cgutils.for_range(builder, INDEX(vectors)) as loop:
            offsets = (features(frame.affine(lane, (loop.index, lanes))) for lane in range(lanes))
            square = [Vector(unit, frame.load(each, dtype)) for each in offsets]
            for _ in range(lanes.bit_length() - 1):
                pairs = zip(square[: lanes // 2], square[lanes // 2 :], strict=True)
                square = [half for first, second in pairs for half in first.interleave(second)]
            for row, vector in enumerate(square):
                start = self._scratch + row * vectors * size
                frame.store(vector.value, frame.affine(start, (loop.index, size)), dtype)

        def offset(start: int, row: ir.Value, column: ir.Value) -> ir.Value:
            return frame.affine(start, (row, vectors * size), (column, size))

        def tile(left: ir.Value, width: int, top: ir.Value, height: int) -> None:
            def factors(row: ir.Value) -> list[Vector]:
                offsets = (offset(self._scratch + each * size, row, left) for each in range(width))
                return [Vector(unit, frame.load(each, dtype)) for each in offsets]

            def scalar(row: ir.Value, line: int) -> ir.Value:
                return frame.lane(lines[line], dtype, row)

            lines = [scalars(builder.add(top, INDEX(line))) for line in range(height)]
            for line, sums in enumerate(sum_tile(unit, height, width, frame.rows, factors, scalar)):
                for column, total in enumerate(sums):
                    at = offset(self._start + (line * vectors + column) * size, top, left)
                    frame.store((total + Vector(unit, frame.load(at, dtype))).value, at, dtype)

        def band(left: ir.Value, width: int) -> None:
            _in_tiles(frame, self._height, _OUTER_HEIGHT, functools.partial(tile, left, width))

        _in_tiles(frame, vectors, host_target().tile_vectors, band)

    def clear(self, frame: Frame) -> None:
        zero = VectorUnit(frame.builder, self._dtype.itemsize, frame.lanes).constant(0).value
        with cgutils.for_range(frame.builder, INDEX(self._height * self._vectors)) as loop:
            frame.store(zero, frame.affine(self._start, (loop.index, self._size)), self._dtype)

    def flush(self, frame: Frame) -> None:
        """Add a group's sums to its task's, which are in float64 since a batch may be huge."""
        unit, buffer = VectorUnit(frame.builder, 8, frame.lanes), frame.buffer(self._buffer)
        with cgutils.for_range(frame.builder, INDEX(self._height * self._vectors)) as loop:
            sums = frame.load(frame.affine(self._start, (loop.index, self._size)), self._dtype)
            more = Vector(unit, frame.builder.fpext(sums, unit.type))
            element = frame.affine(0, (frame.task, buffer.task_stride), (loop.index, frame.lanes))
            total = unit.pointer(buffer.address, element)
            unit.store(unit.load(total) + more, total)

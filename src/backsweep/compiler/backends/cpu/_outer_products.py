"""A shared weight's gradient, in the recurrent kernels' register tiles."""

import functools

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from backsweep.compiler.backends.rows._frame import Frame
from backsweep.compiler.backends.rows._products import in_tiles, padded_shape
from backsweep.compiler.ir._program import AddOuter
from backsweep.kernels.cpu import INDEX, Vector, VectorUnit, host_target, sum_tile

_OUTER_HEIGHT = 6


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
            in_tiles(frame, self._height, _OUTER_HEIGHT, functools.partial(tile, left, width))

        in_tiles(frame, vectors, host_target().tile_vectors, band)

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

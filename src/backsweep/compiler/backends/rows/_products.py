"""A matrix times each row's vector, in the recurrent kernels' register tiles."""

from collections.abc import Callable

from llvmlite import ir
from numba.core import cgutils

from backsweep.compiler.backends.rows._frame import Frame, do_while
from backsweep.compiler.ir._program import MatVec
from backsweep.kernels.cpu import INDEX, Vector, VectorUnit, sum_tile

_PRODUCT_HEIGHT, _OWN_HEIGHT = 12, 4


def in_tiles(frame: Frame, count: int, size: int, emit: Callable[[ir.Value, int], None]) -> None:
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
    in_tiles(frame, count, -(-count // -(-count // _PRODUCT_HEIGHT)), tile)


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

    in_tiles(frame, len(statement.results), _OWN_HEIGHT, tile)


def padded_shape(rows: int, columns: int, lanes: int) -> tuple[int, int]:
    """Return that of a weight's gradient as a kernel sums it, with the longer side last."""
    return min(rows, columns), -(-max(rows, columns) // lanes) * lanes

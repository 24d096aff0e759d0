"""The inner loop of every matrix product: a tile of sums that stays in registers."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core import cgutils

from backsweep.kernels.cpu._vector import Vector, VectorUnit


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

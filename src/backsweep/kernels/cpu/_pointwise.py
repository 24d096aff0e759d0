"""Pointwise functions of rows, compiled from Python functions of vectors."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from llvmlite import ir
from numba import carray
from numba.core import cgutils

from backsweep.kernels.cpu._intrinsics import address_of, vector_intrinsic
from backsweep.kernels.cpu._native import compile_routine
from backsweep.kernels.cpu._records import CALL, MAX_OPERANDS, MAX_ROWS, TABLE_OFFSET
from backsweep.kernels.cpu._target import Target
from backsweep.kernels.cpu._vector import INDEX, Vector, VectorUnit

Blocks = Sequence[Vector]


@dataclass(frozen=True)
class Pointwise:
    """A function from the blocks of each input to the blocks of each output.

    A row of an operand is a number of consecutive blocks of the same width. An absent input reads
    as zero and an absent output is skipped. An output may be an input too.
    """

    name: str
    input_blocks: tuple[int, ...]
    function: Callable[..., Sequence[Blocks]] = field(compare=False)


def _emit_vector(
    unit: VectorUnit,
    pointwise: Pointwise,
    addresses: Sequence[ir.Value],
    width: ir.Value,
    column: ir.Value,
    mask: ir.Value | None,
) -> None:
    builder = unit.builder

    def if_present(operand: int) -> Any:
        return builder.if_then(builder.icmp_unsigned("!=", addresses[operand], INDEX(0)))

    def place(operand: int, block: int) -> ir.Value:
        return unit.pointer(
            addresses[operand], builder.add(builder.mul(width, INDEX(block)), column)
        )

    inputs = []
    for operand, blocks in enumerate(pointwise.input_blocks):
        slots = [cgutils.alloca_once_value(builder, unit.constant(0).value) for _ in range(blocks)]
        with if_present(operand):
            for block, slot in enumerate(slots):
                builder.store(unit.load(place(operand, block), mask).value, slot)
        inputs.append([Vector(unit, builder.load(slot)) for slot in slots])
    for operand, output in enumerate(pointwise.function(*inputs), len(inputs)):
        with if_present(operand):
            for block, vector in enumerate(output):
                unit.store(vector, place(operand, block), mask)


def _emit_row(unit: VectorUnit, pointwise: Pointwise, at: list[ir.Value]) -> None:
    builder, (table, width) = unit.builder, at
    table = builder.inttoptr(table, INDEX.as_pointer())
    addresses = [
        builder.load(builder.gep(table, [INDEX(i * MAX_ROWS)])) for i in range(MAX_OPERANDS)
    ]
    # An activation is one long chain of operations: two at once keep the processor busy.
    double = VectorUnit(builder, unit.itemsize, 2 * unit.lanes)
    whole = builder.sub(width, builder.urem(width, INDEX(double.lanes)))
    with cgutils.for_range_slice(builder, INDEX(0), whole, INDEX(double.lanes)) as (column, _):
        _emit_vector(double, pointwise, addresses, width, column, None)
    with cgutils.for_range_slice(builder, whole, width, INDEX(unit.lanes)) as (column, _):
        mask = unit.first_lanes(builder.sub(width, column))
        _emit_vector(unit, pointwise, addresses, width, column, mask)


@functools.cache
def pointwise_routine(pointwise: Pointwise, target: Target, itemsize: int) -> int:
    """Return the routine that applies `pointwise` to a range of a CALL's rows."""
    lanes = target.vector_bytes // itemsize
    apply_to_row = vector_intrinsic(itemsize, lanes, _emit_row, pointwise)

    def apply(begin: int, end: int, context: Any) -> None:
        width = carray(context, 1, CALL)[0].width
        for row in range(begin, end):
            apply_to_row((address_of(context) + TABLE_OFFSET + 8 * row, width))

    return compile_routine(f"{pointwise.name}_{lanes}x{itemsize}", apply)

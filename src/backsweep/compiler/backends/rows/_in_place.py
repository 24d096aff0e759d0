"""The loops of a sparse elimination. Each row of a table names the slots of one step."""

from collections.abc import Callable

import torch
from llvmlite import ir

from backsweep.compiler.backends.rows._frame import Frame, do_while
from backsweep.compiler.backends.rows._pointwise import compute, constant
from backsweep.compiler.ir._program import InPlace
from backsweep.kernels.cpu import INDEX

UNROLLED_ROWS = 48  # of a table


def emit_in_place(frame: Frame, statement: InPlace) -> None:
    builder, (rows, width) = frame.builder, statement.table.shape
    dtypes = [*map(frame.dtype, statement.arrays)]
    if rows <= UNROLLED_ROWS:
        for line in statement.table:
            slots = [int(x[place]) for x, place in zip(statement.arrays, line, strict=True)]
            chooses = statement.operation == "factorise" and line[1] == line[2]
            step = _choose if chooses else _STEPS[statement.operation]
            for column, value in step(
                _arithmetic(frame, dtypes[0]), *map(frame.read, slots)
            ).items():
                frame.write(slots[column], value)
        return
    read = frame.table(statement.table.ravel())
    with do_while(builder, INDEX(rows)) as row:
        offsets = [  # An array's slots are neighbours in the frame.
            frame.affine(
                int(frame.plan.offsets[array[0]]),
                (read(frame.affine(column, (row, width))), dtype.itemsize * frame.plan.lanes),
            )
            for column, (array, dtype) in enumerate(zip(statement.arrays, dtypes, strict=True))
        ]
        if statement.operation == "factorise":
            chooses = builder.icmp_signed("==", offsets[1], offsets[2])
            with builder.if_else(chooses) as branches:
                for branch, step in zip(branches, (_choose, _eliminate), strict=True):
                    with branch:
                        _run(frame, step, offsets, dtypes)
        else:
            _run(frame, _STEPS[statement.operation], offsets, dtypes)


_Apply = Callable[..., ir.Value]
_Step = Callable[..., dict[int, ir.Value]]  # from `_Apply` and the values to the new ones


def _arithmetic(frame: Frame, dtype: torch.dtype) -> _Apply:
    def apply(name: str, *operands: ir.Value | int) -> ir.Value:
        values = [constant(x, dtype, frame.lanes) if type(x) is int else x for x in operands]
        return compute(frame.builder, name, values, dtype, dtype)

    return apply


def _run(frame: Frame, step: _Step, offsets: list[ir.Value], dtypes: list[torch.dtype]) -> None:
    values = map(frame.load, offsets, dtypes)
    for column, value in step(_arithmetic(frame, dtypes[0]), *values).items():
        frame.store(value, offsets[column], dtypes[column])


def _choose(apply: _Apply, x: ir.Value, y: ir.Value, *_: ir.Value) -> dict[int, ir.Value]:
    swaps = apply("gt", apply("abs", y), apply("abs", x))
    pivot, other = apply("where", swaps, y, x), apply("where", swaps, x, y)
    # Both may be zero, with the pivot in a later row.
    return {
        0: pivot,
        1: apply("where", apply("eq", other, 0), 0, apply("div", other, pivot)),
        3: swaps,
    }


def _eliminate(
    apply: _Apply, x: ir.Value, y: ir.Value, multiplier: ir.Value, swaps: ir.Value
) -> dict[int, ir.Value]:
    top, other = apply("where", swaps, y, x), apply("where", swaps, x, y)
    return {0: top, 1: apply("sub", other, apply("mul", multiplier, top))}


def _eliminate_transposed(
    apply: _Apply, x: ir.Value, y: ir.Value, multiplier: ir.Value, swaps: ir.Value
) -> dict[int, ir.Value]:
    top = apply("sub", x, apply("mul", multiplier, y))
    return {0: apply("where", swaps, y, top), 1: apply("where", swaps, top, y)}


def _subtract(apply: _Apply, x: ir.Value, y: ir.Value, factor: ir.Value) -> dict[int, ir.Value]:
    return {0: apply("sub", x, apply("mul", factor, y))}


_STEPS: dict[str, _Step] = {
    "factorise": _eliminate,
    "eliminate": _eliminate,
    "eliminate_transposed": _eliminate_transposed,
    "subtract": _subtract,
}

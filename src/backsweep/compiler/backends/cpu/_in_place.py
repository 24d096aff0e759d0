"""The loops of a sparse elimination. Each row of a table names the slots of one step."""

from collections.abc import Callable

import torch
from llvmlite import ir

from backsweep.compiler.backends.cpu._frame import Frame, do_while
from backsweep.compiler.backends.cpu._pointwise import compute, constant
from backsweep.compiler.ir._program import InPlace
from backsweep.kernels.cpu import INDEX

_UNROLLED = 48  # rows of a table. With constant addresses, LLVM keeps the values in registers.


def emit_in_place(frame: Frame, statement: InPlace) -> None:
    builder, (rows, width) = frame.builder, statement.table.shape
    dtypes = [*map(frame.dtype, statement.arrays)]
    if rows <= _UNROLLED:
        for line in statement.table:
            slots = (array[place] for array, place in zip(statement.arrays, line, strict=True))
            chooses = statement.operation == "factorise" and line[1] == line[2]
            step = _choose if chooses else _STEPS[statement.operation]
            _run(frame, step, [INDEX(int(frame.plan.offsets[x])) for x in slots], dtypes)
        return
    read = frame.table(statement.table.ravel())
    with do_while(builder, INDEX(rows)) as row:
        offsets = [  # An array's slots are neighbours in the frame.
            frame.affine(
                int(frame.plan.offsets[array[0]]),
                (read(frame.affine(column, (row, width))), dtype.itemsize * frame.lanes),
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


def _run(frame: Frame, step: _Step, offsets: list[ir.Value], dtypes: list[torch.dtype]) -> None:
    def apply(name: str, *operands: ir.Value | int) -> ir.Value:
        values = [constant(x, dtypes[0], frame.lanes) if type(x) is int else x for x in operands]
        return compute(frame.builder, name, values, dtypes[0], dtypes[0])

    for column, value in step(apply, *map(frame.load, offsets, dtypes)).items():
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

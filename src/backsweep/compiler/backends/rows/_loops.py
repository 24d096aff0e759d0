"""A fused loop, as a call of the function that all loops of its form share."""

from llvmlite import ir

from backsweep.compiler.backends.rows._frame import Frame, do_while
from backsweep.compiler.backends.rows._planning import FusedLoop, is_uniform
from backsweep.compiler.backends.rows._pointwise import compute
from backsweep.kernels.cpu import INDEX


def emit_loop(frame: Frame, loop: FusedLoop) -> None:
    arrays = {x.tobytes(): x for each in loop.statements for x in (*each.operands, each.results)}
    number = {key: n for n, key in enumerate(arrays)}
    body = [
        (each.operation, [number[x.tobytes()] for x in (*each.operands, each.results)])
        for each in loop.statements
    ]
    dtypes = [*map(frame.dtype, arrays.values())]
    constants, given, spacings = {}, {}, {}
    for n, slots in enumerate(arrays.values()):
        if not is_uniform(slots):
            if frame.plan.offsets[slots[0]] >= 0:
                given[n], spacings[n] = frame.locate(slots)
        elif int(slots[0]) in frame.plan.program.constants:
            constants[n] = frame.read(int(slots[0]))
        else:
            given[n] = frame.read(int(slots[0]))

    def define(inner: Frame, count: ir.Value, *arguments: ir.Value) -> None:
        values = constants | dict(zip(given, arguments, strict=True))
        offsets = {n: inner.offsets_from(values.pop(n), each) for n, each in spacings.items()}
        with do_while(inner.builder, count) as index:
            for operation, (*operands, result) in body:
                for n in operands:
                    if n not in values:
                        values[n] = inner.load(offsets[n](index), dtypes[n])
                kinds = dtypes[operands[-1]], dtypes[result]
                values[result] = compute(
                    inner.builder, operation, [values[n] for n in operands], *kinds
                )
                if result in offsets:
                    inner.store(values[result], offsets[result](index), dtypes[result])

    form = "loop", body, dtypes, spacings, {n: str(value) for n, value in constants.items()}
    frame.call_shared(form, define, INDEX(len(loop.statements[0].results)), *given.values())

"""Short products, in registers; and a shared weight's gradient, summed over a block's rows."""

import itertools

import torch
from llvmlite import ir
from numba.core import cgutils

from backsweep.compiler.backends.gpu._planning import WARP
from backsweep.compiler.backends.gpu._thread import GLOBAL, SHARED, Thread
from backsweep.compiler.backends.rows._frame import do_while
from backsweep.compiler.backends.rows._pointwise import scalar_type
from backsweep.compiler.ir._program import AddOuter, MatVec, ScalarProgram, Slots
from backsweep.kernels.cpu import INDEX, Vector, VectorUnit

_TILE = 64  # of each factor of an outer product. Two fit the shared memory that every block has.
_LINE = WARP + 1  # a value of each row, and a gap that puts neighbouring lines in different banks


def emit_short_product(thread: Thread, statement: MatVec) -> None:
    builder, depth = thread.builder, len(statement.operand)
    unit = VectorUnit(builder, thread.dtype(statement.results).itemsize, 1)
    factors = [Vector(unit, thread.read(slot)) for slot in statement.operand.tolist()]
    if statement.buffer is None:
        weights = (Vector(unit, thread.read(slot)) for slot in statement.matrix.tolist())
    else:
        # Without this, the weights that one stage has loaded are kept for the next, and spill.
        thread.synchronise()
        address = thread.buffer(statement.buffer).address
        matrix = builder.inttoptr(address, unit.format.scalar.as_pointer(GLOBAL))
        weights = (unit.broadcast(builder.gep(matrix, [INDEX(n)])) for n in itertools.count())
    for slot in statement.results.tolist():
        total = unit.constant(0)
        for factor, weight in zip(factors, itertools.islice(weights, depth), strict=True):
            total = weight.fma(factor, total)
        thread.write(slot, total.value)


def declare_exchange(module: ir.Module, program: ScalarProgram) -> None:
    """Reserve the shared memory in which threads show each other their factors."""
    sizes = [
        (min(len(x.left), _TILE) + min(len(x.right), _TILE)) * program.dtypes[x.left[0]].itemsize
        for block in program.blocks()
        for x in block
        if isinstance(x, AddOuter)
    ]
    if sizes:
        kind = ir.ArrayType(ir.IntType(8), max(sizes) * _LINE)
        exchange = ir.GlobalVariable(module, kind, "exchange", SHARED)
        exchange.initializer = ir.Constant(kind, ir.Undefined)
        exchange.linkage, exchange.align = "internal", 8


def emit_outer(thread: Thread, statement: AddOuter) -> None:
    """Add to the block's own sum, which is in float64 and has the longer side last."""
    short, long = sorted((statement.left, statement.right), key=len)
    builder, buffer = thread.builder, thread.buffer(statement.buffer)
    sums = builder.inttoptr(buffer.address, ir.DoubleType().as_pointer(GLOBAL))
    for top, left in itertools.product(range(0, len(short), _TILE), range(0, len(long), _TILE)):
        first = thread.affine(top * len(long) + left, (thread.task, buffer.task_stride))
        factors = short[top : top + _TILE], long[left : left + _TILE]
        _add_tile(thread, statement, *factors, builder.gep(sums, [first]), len(long))


def _add_tile(
    thread: Thread, statement: AddOuter, down: Slots, across: Slots, sums: ir.Value, stride: int
) -> None:
    """Each thread shows its row's factors, and then sums some of the entries over all the rows."""
    builder, dtype = thread.builder, thread.dtype(down)
    exchange = builder.module.get_global("exchange").bitcast(scalar_type(dtype).as_pointer(SHARED))

    def shown(first: int, line: ir.Value, row: ir.Value) -> ir.Value:
        return builder.gep(exchange, [thread.affine(first * _LINE, (line, _LINE), (row, 1))])

    def show(first: int, slots: Slots) -> None:
        thread.each(
            slots,
            thread.plan.is_short(statement),
            lambda n, read, _: builder.store(thread.scalar(read()), shown(first, n, thread.number)),
        )

    show(0, down)
    show(len(down), across)
    thread.synchronise()
    unit, width = VectorUnit(builder, dtype.itemsize, 1), INDEX(len(across))
    entries = thread.number, INDEX(len(down) * len(across)), INDEX(WARP)
    with cgutils.for_range_slice(builder, *entries) as (entry, _):
        i, j = builder.udiv(entry, width), builder.urem(entry, width)
        total = cgutils.alloca_once_value(builder, unit.constant(0).value)
        with do_while(builder, thread.rows) as row:
            x, y = unit.broadcast(shown(0, i, row)), unit.broadcast(shown(len(down), j, row))
            builder.store(x.fma(y, Vector(unit, builder.load(total))).value, total)
        more = thread.scalar(builder.load(total))
        more = more if dtype == torch.float64 else builder.fpext(more, ir.DoubleType())
        # An entry is always the same thread's, so the order is fixed. The atomic need not wait.
        builder.atomic_rmw(
            "fadd", builder.gep(sums, [thread.affine(j, (i, stride))]), more, "monotonic"
        )
    thread.synchronise()

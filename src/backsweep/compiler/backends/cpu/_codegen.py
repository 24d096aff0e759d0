"""A scalar program as LLVM IR, with a row of the batch in each vector lane.

This is the SPMD-on-SIMD model of ispc (Pharr and Mark, InPar 2012). A branch is taken if any lane
takes it, so a group of rows is as slow as its slowest.
"""

from llvmlite import ir
from numba.core import cgutils

from backsweep.compiler.backends.cpu import _interrupts
from backsweep.compiler.backends.cpu._frame import (
    BYTES,
    ROUTINE,
    Frame,
    Header,
    do_while,
    internal_function,
    read_words,
)
from backsweep.compiler.backends.cpu._in_place import emit_in_place
from backsweep.compiler.backends.cpu._loops import emit_loop
from backsweep.compiler.backends.cpu._matmul import Accumulator, emit_own_product, emit_product
from backsweep.compiler.backends.cpu._planning import FusedLoop, Item, KernelPlan
from backsweep.compiler.backends.cpu._pointwise import compute, constant
from backsweep.compiler.backends.cpu._transfers import emit_search, emit_transfer
from backsweep.compiler.ir import _program
from backsweep.compiler.ir._program import AddOuter, Block, Elementwise, Load, Store
from backsweep.kernels.cpu import INDEX, VectorUnit

ENTRY = "run_tasks"


def emit_module(plan: KernelPlan) -> ir.Module:
    """Its `ENTRY` is a routine for PyTorch's thread pool. `plan.frame_bytes` is final after it."""
    module, program = ir.Module(), plan.program
    functions = [
        internal_function(module, ir.FunctionType(cgutils.bool_t, ROUTINE.args), "run_group"),
        *(
            internal_function(module, ROUTINE, f"routine{n}")
            for n in range(1, len(program.routines))
        ),
    ]
    gradients: dict[int, Accumulator] = {}  # by buffer
    for function, routine in zip(functions[1:], program.routines[1:], strict=True):
        emitter = _RoutineEmitter(plan, function, gradients)
        emitter.block(routine)
        emitter.builder.ret_void()
    _RoutineEmitter(plan, functions[0], gradients).group(program.routines[0])
    _emit_entry(plan, functions[0])
    return module


def _emit_entry(plan: KernelPlan, run_group: ir.Function) -> None:
    """Tasks take the groups in turn, so that a hard part of the batch is shared."""
    kind = ir.FunctionType(ir.VoidType(), [INDEX, INDEX, BYTES])
    function = ir.Function(run_group.module, kind, ENTRY)
    builder, lanes = ir.IRBuilder(function.append_basic_block()), INDEX(plan.lanes)
    begin, end, context = function.args
    header = Header(*read_words(builder, context, 0, len(Header._fields)))
    with cgutils.for_range_slice(builder, begin, end, INDEX(1)) as (task, _):
        start = builder.add(header.frames, builder.mul(task, INDEX(plan.frame_bytes)))
        frame = builder.inttoptr(start, BYTES)
        rows = builder.mul(task, lanes), header.batch, builder.mul(header.tasks, lanes)
        done = function.append_basic_block()
        _interrupts.emit_start(builder, frame, plan)
        with cgutils.for_range_slice(builder, *rows) as (first, _):
            left = builder.sub(header.batch, first)
            count = builder.select(builder.icmp_signed("<", left, lanes), left, lanes)
            with builder.if_then(builder.call(run_group, [frame, context, task, first, count])):
                builder.branch(done)
        builder.branch(done)
        builder.position_at_end(done)
    _interrupts.emit_finish(builder, context, begin, end)
    builder.ret_void()


class _RoutineEmitter(Frame):
    def __init__(
        self, plan: KernelPlan, function: ir.Function, gradients: dict[int, Accumulator]
    ) -> None:
        super().__init__(plan, function)
        self._gradients = gradients
        self._registers: dict[int, ir.Value] = {}
        self._lane_mask = VectorUnit(self.builder, 4, self.lanes).first_lanes(self.rows)

    def group(self, block: Block) -> None:
        """Emit the work on one group of rows. It returns whether to halt."""
        builder = self.builder
        [size] = read_words(builder, self.context, len(Header._fields), 1)
        with do_while(builder, self.rows) as lane:  # A division is too slow for each transfer.
            row = builder.add(self.first_row, lane)
            for place, value in zip(
                self.place(lane), (builder.udiv(row, size), builder.urem(row, size)), strict=True
            ):
                builder.store(value, place)
        self.store_constants()
        for accumulator in self._gradients.values():
            accumulator.clear(self)
        self.block(block)
        for accumulator in self._gradients.values():
            accumulator.flush(self)
        self.builder.ret(self.builder.not_(_interrupts.emit_check(self)))

    def block(self, block: Block) -> None:
        for item in self.plan.items(block):
            self._item(item)

    def _item(self, item: Item) -> None:
        builder = self.builder
        match item:
            case Elementwise():
                columns = zip(*(each.tolist() for each in item.operands), strict=True)
                for slot, operands in zip(item.results.tolist(), columns, strict=True):
                    self._write(slot, self._compute(item, list(map(self._read, operands))))
            case FusedLoop():
                emit_loop(self, item, self._read)
            case _program.InPlace():
                emit_in_place(self, item)
            case _program.MatVec(None):
                emit_own_product(self, item)
            case _program.MatVec():
                emit_product(self, item)
            case AddOuter():
                if item.buffer not in self._gradients:
                    self._gradients[item.buffer] = Accumulator(self, item)
                self._gradients[item.buffer].add_outer(self, item)
            case Load() | Store():
                emit_transfer(self, item)
            case _program.Search():
                emit_search(self, item)
            case _program.CallRoutine():
                callee = builder.module.get_global(f"routine{item.routine}")
                builder.call(callee, builder.function.args)
            case _program.If():
                with builder.if_else(self._any(item.rows)) as branches:
                    for branch, block in zip(branches, (item.body, item.otherwise), strict=True):
                        with branch:
                            self.block(block)
            case _program.While():
                test = builder.append_basic_block()
                builder.branch(test)
                builder.position_at_end(test)
                self.block(item.test)
                goes_on = _interrupts.emit_check(self)
                with builder.if_then(builder.and_(self._any(item.rows), goes_on)):
                    self.block(item.body)
                    builder.branch(test)
            case _program.Halt():
                with builder.if_then(self._any(item.rows)):
                    builder.ret(cgutils.true_bit)

    def _any(self, slot: int) -> ir.Value:
        bits = ir.IntType(self.lanes)
        flags = self.builder.bitcast(self.builder.and_(self._read(slot), self._lane_mask), bits)
        return self.builder.icmp_unsigned("!=", flags, bits(0))

    def _read(self, slot: int) -> ir.Value:
        program = self.plan.program
        if slot in self._registers:
            return self._registers[slot]
        if slot in program.constants:
            return constant(program.constants[slot], program.dtypes[slot], self.lanes)
        assert self.plan.offsets[slot] >= 0
        return self.load(INDEX(int(self.plan.offsets[slot])), program.dtypes[slot])

    def _write(self, slot: int, value: ir.Value) -> None:
        if slot not in self.plan.program.variables:
            self._registers[slot] = value
        if (offset := int(self.plan.offsets[slot])) >= 0:
            self.store(value, INDEX(offset), self.plan.program.dtypes[slot])

    def _compute(self, statement: Elementwise, operands: list[ir.Value]) -> ir.Value:
        dtypes = self.dtype(statement.operands[-1]), self.dtype(statement.results)
        return compute(self.builder, statement.operation, operands, *dtypes)

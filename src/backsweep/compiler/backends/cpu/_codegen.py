"""A scalar program as LLVM IR, with a row of the batch in each vector lane.

This is the SPMD-on-SIMD model of ispc (Pharr and Mark, InPar 2012). A branch is taken if any lane
takes it, so a group of rows is as slow as its slowest.
"""

import torch
from llvmlite import ir
from numba.core import cgutils

from backsweep.compiler.backends.cpu import _interrupts
from backsweep.compiler.backends.cpu._frame import (
    BYTES,
    ROUTINE,
    Descriptor,
    Frame,
    Header,
    do_while,
    read_words,
)
from backsweep.compiler.backends.cpu._in_place import emit_in_place
from backsweep.compiler.backends.cpu._matmul import Accumulator, emit_own_product, emit_product
from backsweep.compiler.backends.cpu._planning import FusedLoop, Item, KernelPlan, is_uniform
from backsweep.compiler.backends.cpu._pointwise import compute, constant, scalar_type
from backsweep.compiler.ir import _program
from backsweep.compiler.ir._program import AddOuter, Block, Elementwise, Load, Store
from backsweep.kernels.cpu import INDEX, VectorUnit

ENTRY = "run_tasks"


def emit_module(plan: KernelPlan) -> ir.Module:
    """Its `ENTRY` is a routine for PyTorch's thread pool. `plan.frame_bytes` is final after it."""
    module, program = ir.Module(), plan.program
    functions = [ir.Function(module, ROUTINE, f"routine{n}") for n in range(len(program.routines))]
    functions[0] = ir.Function(module, ir.FunctionType(cgutils.bool_t, ROUTINE.args), "run_group")
    gradients: dict[int, Accumulator] = {}  # by buffer
    for function in functions:
        function.linkage = "internal"
        function.args[0].add_attribute("noalias")
        function.attributes.add("noinline")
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
        program, builder = self.plan.program, self.builder
        [size] = read_words(builder, self.context, len(Header._fields), 1)
        with do_while(builder, self.rows) as lane:  # A division is too slow for each transfer.
            row = builder.add(self.first_row, lane)
            for place, value in zip(
                self._place(lane), (builder.udiv(row, size), builder.urem(row, size)), strict=True
            ):
                builder.store(value, place)
        for slot, value in program.constants.items():
            self._write(slot, constant(value, program.dtypes[slot], self.lanes))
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
                self._loop(item.statements)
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
                self._transfer(item)
            case _program.Search():
                self._search(item)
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

    def _place(self, lane: ir.Value) -> list[ir.Value]:
        """Return where a lane's group of the spec is kept, and its row in that."""
        return [self.lane(INDEX(start), torch.int64, lane) for start in self.plan.places]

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

    def _loop(self, statements: list[Elementwise]) -> None:
        values = {
            operand.tobytes(): self._read(int(operand[0]))
            for statement in statements
            for operand in statement.operands
            if is_uniform(operand)
        }
        with do_while(self.builder, INDEX(len(statements[0].results))) as index:
            for statement in statements:
                for operand in statement.operands:
                    if operand.tobytes() not in values:
                        offset = self.offsets_of(operand)(index)
                        values[operand.tobytes()] = self.load(offset, self.dtype(operand))
                operands = [values[operand.tobytes()] for operand in statement.operands]
                results = statement.results
                values[results.tobytes()] = value = self._compute(statement, operands)
                if self.plan.offsets[results[0]] >= 0:
                    self.store(value, self.offsets_of(results)(index), self.dtype(results))

    def _transfer(self, statement: Load | Store) -> None:
        """Copy between a buffer and the frame, a row at a time, since each has its own index."""
        builder, buffer = self.builder, self.buffer(statement.buffer)
        slots = statement.results if isinstance(statement, Load) else statement.operand
        if not len(slots):
            return
        dtype, offsets_of, count = self.dtype(slots), self.offsets_of(slots), INDEX(len(slots))
        if isinstance(statement, Load):
            with do_while(builder, count) as element:
                self.store(constant(0, dtype, self.lanes), offsets_of(element), dtype)
        start = builder.inttoptr(buffer.address, scalar_type(dtype).as_pointer())
        with do_while(builder, self.rows) as lane:
            index = INDEX(0)
            if statement.index_slot is not None:
                own = INDEX(int(self.plan.offsets[statement.index_slot]))
                index = builder.load(self.lane(own, torch.int64, lane))
            first = self.affine(self._row_start(buffer, lane), (index, buffer.index_stride))
            exists = builder.icmp_unsigned("<", index, buffer.length)
            with builder.if_then(exists), do_while(builder, count) as element:
                far = builder.gep(start, [self.affine(first, (element, buffer.element_stride))])
                near = self.lane(offsets_of(element), dtype, lane)
                if isinstance(statement, Load):
                    builder.store(builder.load(far), near)
                elif statement.add:
                    builder.store(builder.fadd(builder.load(far), builder.load(near)), far)
                else:
                    builder.store(builder.load(near), far)

    def _search(self, statement: _program.Search) -> None:
        """Bisect, a row at a time. As in torch, NaN comes after everything."""
        builder, buffer = self.builder, self.buffer(statement.buffer)
        dtype, relation = self.dtype(statement.operand), "gt" if statement.right else "ge"
        start = builder.inttoptr(buffer.address, scalar_type(dtype).as_pointer())
        low, high = (cgutils.alloca_once(builder, INDEX) for _ in range(2))
        with (
            do_while(builder, INDEX(len(statement.operand))) as element,
            do_while(builder, self.rows) as lane,
        ):
            value = builder.load(
                self.lane(self.offsets_of(statement.operand)(element), dtype, lane)
            )
            first, test = self._row_start(buffer, lane), builder.append_basic_block()
            builder.store(INDEX(0), low)
            builder.store(buffer.length, high)
            builder.branch(test)
            builder.position_at_end(test)
            left, right = builder.load(low), builder.load(high)
            with builder.if_then(builder.icmp_signed("<", left, right)):
                middle = builder.lshr(builder.add(left, right), INDEX(1))
                place = builder.gep(start, [self.affine(first, (middle, buffer.index_stride))])
                is_past = compute(
                    builder, relation, [builder.load(place), value], dtype, torch.bool
                )
                builder.store(builder.select(is_past, left, builder.add(middle, INDEX(1))), low)
                builder.store(builder.select(is_past, middle, right), high)
                builder.branch(test)
            builder.store(
                left, self.lane(self.offsets_of(statement.results)(element), torch.int64, lane)
            )

    def _row_start(self, buffer: Descriptor, lane: ir.Value) -> ir.Value:
        group, row = map(self.builder.load, self._place(lane))
        strides = buffer.task_stride, buffer.group_stride, buffer.row_stride
        return self.affine(0, *zip((self.task, group, row), strides, strict=True))

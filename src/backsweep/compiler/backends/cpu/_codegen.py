"""A kernel for a CPU: a row in each vector lane, and groups of rows on threads."""

from llvmlite import ir
from numba.core import cgutils

from backsweep.compiler.backends.cpu import _interrupts
from backsweep.compiler.backends.cpu._outer_products import Accumulator
from backsweep.compiler.backends.cpu._planning import VectorPlan
from backsweep.compiler.backends.cpu._transfers import emit_search, emit_transfer, place_of
from backsweep.compiler.backends.rows._emitter import ENTRY, Emitter
from backsweep.compiler.backends.rows._frame import (
    BYTES,
    ROUTINE,
    Header,
    do_while,
    internal_function,
    read_words,
)
from backsweep.compiler.backends.rows._planning import Item
from backsweep.compiler.ir import _program
from backsweep.compiler.ir._program import AddOuter, Block, Load, Store
from backsweep.kernels.cpu import INDEX, VectorUnit


def emit_module(plan: VectorPlan) -> ir.Module:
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


def _emit_entry(plan: VectorPlan, run_group: ir.Function) -> None:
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


class _RoutineEmitter(Emitter):
    plan: VectorPlan

    def __init__(
        self, plan: VectorPlan, function: ir.Function, gradients: dict[int, Accumulator]
    ) -> None:
        super().__init__(plan, function)
        self._gradients = gradients
        self._lane_mask = VectorUnit(self.builder, 4, self.lanes).first_lanes(self.rows)

    def group(self, block: Block) -> None:
        """Emit the work on one group of rows. It returns whether to halt."""
        builder = self.builder
        [size] = read_words(builder, self.context, len(Header._fields), 1)
        with do_while(builder, self.rows) as lane:  # A division is too slow for each transfer.
            row = builder.add(self.first_row, lane)
            for place, value in zip(
                place_of(self, lane),
                (builder.udiv(row, size), builder.urem(row, size)),
                strict=True,
            ):
                builder.store(value, place)
        self.store_constants()
        for accumulator in self._gradients.values():
            accumulator.clear(self)
        self.block(block)
        for accumulator in self._gradients.values():
            accumulator.flush(self)
        self.builder.ret(self.builder.not_(_interrupts.emit_check(self, self.plan)))

    def item(self, item: Item) -> None:
        match item:
            case AddOuter():
                if item.buffer not in self._gradients:
                    self._gradients[item.buffer] = Accumulator(self, item)
                self._gradients[item.buffer].add_outer(self, item)
            case Load() | Store():
                emit_transfer(self, item)
            case _program.Search():
                emit_search(self, item)
            case _program.CallRoutine():
                callee = self.builder.module.get_global(f"routine{item.routine}")
                self.builder.call(callee, self.builder.function.args)
            case _:
                super().item(item)

    def any(self, flags: ir.Value) -> ir.Value:
        bits = ir.IntType(self.lanes)
        in_use = self.builder.bitcast(self.builder.and_(flags, self._lane_mask), bits)
        return self.builder.icmp_unsigned("!=", in_use, bits(0))

    def goes_on(self, flags: ir.Value) -> ir.Value:
        is_wanted = _interrupts.emit_check(self, self.plan)
        return self.builder.and_(self.any(flags), is_wanted)

"""A kernel for a GPU, as LLVM IR: a row in each thread, and a group of rows in each block."""

from llvmlite import ir
from numba.core import cgutils

from backsweep.compiler.backends.gpu import _products, _transfers
from backsweep.compiler.backends.gpu._planning import WARP, ThreadPlan
from backsweep.compiler.backends.gpu._thread import GLOBAL, Thread, special_register
from backsweep.compiler.backends.rows._emitter import ENTRY, Emitter
from backsweep.compiler.backends.rows._frame import BYTES, ROUTINE, Header, read_words
from backsweep.compiler.backends.rows._planning import Item
from backsweep.compiler.backends.rows._pointwise import NVPTX
from backsweep.compiler.ir import _program
from backsweep.kernels.cpu import INDEX


def emit_module(plan: ThreadPlan, context_words: int) -> ir.Module:
    """Its `ENTRY` takes the context by value, which puts that in the GPU's constant memory."""
    module = ir.Module()
    module.triple = NVPTX
    _products.declare_exchange(module, plan.program)
    run_group = ir.Function(module, ir.FunctionType(cgutils.bool_t, ROUTINE.args), "run_group")
    run_group.linkage = "internal"
    run_group.args[0].add_attribute("noalias")
    run_group.attributes.add("alwaysinline")
    emitter = _ThreadEmitter(plan, run_group)
    emitter.store_constants()
    emitter.block(plan.program.routines[0])
    emitter.builder.ret(cgutils.false_bit)
    _emit_entry(plan, run_group, context_words)
    # A vote must stay where every thread reaches it.
    for function in run_group, module.get_global(ENTRY):
        function.attributes.add("convergent")
    return module


def _emit_entry(plan: ThreadPlan, run_group: ir.Function, context_words: int) -> None:
    """A block is a task. If there are fewer than groups of rows, they take those in turn."""
    kind = ir.FunctionType(ir.VoidType(), [ir.ArrayType(INDEX, context_words).as_pointer()])
    function = ir.Function(run_group.module, kind, ENTRY)
    function.calling_convention = "ptx_kernel"
    function.args[0].add_attribute("byval")
    builder, lanes = ir.IRBuilder(function.append_basic_block()), INDEX(WARP)
    context, task = builder.bitcast(function.args[0], BYTES), special_register(builder, "ctaid.x")
    header = Header(*read_words(builder, context, 0, len(Header._fields)))
    start = builder.add(header.frames, builder.mul(task, INDEX(plan.frame_bytes)))
    frame = builder.addrspacecast(builder.inttoptr(start, ir.IntType(8).as_pointer(GLOBAL)), BYTES)
    rows = builder.mul(task, lanes), header.batch, builder.mul(header.tasks, lanes)
    with cgutils.for_range_slice(builder, *rows) as (first, _):
        left = builder.sub(header.batch, first)
        count = builder.select(builder.icmp_signed("<", left, lanes), left, lanes)
        with builder.if_then(builder.call(run_group, [frame, context, task, first, count])):
            builder.ret_void()
    builder.ret_void()


class _ThreadEmitter(Thread, Emitter):
    def any(self, flags: ir.Value) -> ir.Value:
        return self.vote(self.scalar(flags))

    def item(self, item: Item) -> None:
        match item:
            case _program.CallRoutine(routine):
                self.block(self.plan.program.routines[routine])
            case _program.MatVec() if self.plan.is_short(item):
                _products.emit_short_product(self, item)
            case _program.AddOuter():
                _products.emit_outer(self, item)
            case _program.Load():
                _transfers.emit_load(self, item)
            case _program.Store():
                _transfers.emit_store(self, item)
            case _program.Search():
                _transfers.emit_search(self, item)
            case _:
                super().item(item)

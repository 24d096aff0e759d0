"""One thread of a block: its row, its memory, and what it does together with the others."""

from collections.abc import Callable
from functools import partial

import torch
from llvmlite import ir
from numba.core import cgutils

from backsweep.compiler.backends.gpu._planning import ThreadPlan
from backsweep.compiler.backends.rows._frame import Descriptor, Frame, Header, do_while, read_words
from backsweep.compiler.backends.rows._pointwise import scalar_type, vector_type
from backsweep.compiler.ir._program import Slots
from backsweep.kernels.cpu import INDEX, VectorUnit

GLOBAL, SHARED = 1, 3  # LLVM's numbers for CUDA's kinds of memory
_I32 = ir.IntType(32)
_EVERY_THREAD = _I32(-1)


def intrinsic(builder: ir.IRBuilder, name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
    return VectorUnit(builder, 4, 1).call(f"nvvm.{name}", returns, *arguments)


def special_register(builder: ir.IRBuilder, name: str) -> ir.Value:
    return builder.zext(intrinsic(builder, f"read.ptx.sreg.{name}", _I32), INDEX)


class Thread(Frame):
    """Its values are vectors of one lane. A thread past the last row runs, to no effect."""

    plan: ThreadPlan

    def __init__(self, plan: ThreadPlan, function: ir.Function) -> None:
        super().__init__(plan, function)
        builder, self.lanes = self.builder, 1
        self.number = special_register(builder, "tid.x")
        self.has_row = builder.icmp_signed("<", self.number, self.rows)
        [size] = read_words(builder, self.context, len(Header._fields), 1)
        row = builder.add(self.first_row, self.number)
        self._place = self.task, builder.udiv(row, size), builder.urem(row, size)
        self._variables = {
            slot: builder.alloca(vector_type(plan.program.dtypes[slot], 1))
            for slot in sorted(plan.program.variables)
            if plan.offsets[slot] < 0
        }

    def call_shared(self, form: object, define: Callable[..., None], *arguments: ir.Value) -> None:
        define(self, *arguments)

    def read(self, slot: int) -> ir.Value:
        if slot in self._variables:
            return self.builder.load(self._variables[slot])
        return super().read(slot)

    def write(self, slot: int, value: ir.Value) -> None:
        if slot in self._variables:
            self.builder.store(value, self._variables[slot])
        else:
            super().write(slot, value)

    def pointer(self, offset: ir.Value, kind: ir.Type) -> ir.Value:
        return self.builder.gep(super().pointer(offset, kind), [self.number])

    def scalar(self, value: ir.Value) -> ir.Value:
        return self.builder.extract_element(value, _I32(0))

    def vector(self, value: ir.Value) -> ir.Value:
        return VectorUnit(self.builder, 4, 1).splat(value)

    def each(
        self,
        slots: Slots,
        is_short: bool,
        body: Callable[[ir.Value, Callable[[], ir.Value], Callable[[ir.Value], None]], None],
    ) -> None:
        """Call `body(position, read, write)` for each of `slots`, or else in a loop over them."""
        if is_short:
            for position, slot in enumerate(slots.tolist()):
                body(INDEX(position), partial(self.read, slot), partial(self.write, slot))
            return
        dtype, offsets = self.dtype(slots), self.offsets_of(slots)
        with do_while(self.builder, INDEX(len(slots))) as position:
            place = {"offset": offsets(position), "dtype": dtype}
            body(position, partial(self.load, **place), partial(self.store, **place))

    def address(self, buffer: Descriptor, index: ir.Value, dtype: torch.dtype) -> ir.Value:
        """Return a pointer to this row's entry at `index`."""
        strides = buffer.task_stride, buffer.group_stride, buffer.row_stride, buffer.index_stride
        first = self.affine(0, *zip((*self._place, index), strides, strict=True))
        start = self.builder.inttoptr(buffer.address, scalar_type(dtype).as_pointer(GLOBAL))
        return self.builder.gep(start, [first])

    def vote(self, flag: ir.Value) -> ir.Value:
        """Return whether any row's `flag` is set. Every thread must come here."""
        own = self.builder.and_(flag, self.has_row)
        return intrinsic(self.builder, "vote.any.sync", cgutils.bool_t, _EVERY_THREAD, own)

    def synchronise(self) -> None:
        """Wait for the block's other threads, and for what they have written."""
        intrinsic(self.builder, "bar.warp.sync", ir.VoidType(), _EVERY_THREAD)

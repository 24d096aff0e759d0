"""Loads, stores and searches in a buffer. No index that is out of range becomes an access."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from llvmlite import ir
from numba.core import cgutils

from backsweep.compiler.backends.gpu._thread import GLOBAL, Thread
from backsweep.compiler.backends.rows._frame import Descriptor, do_while
from backsweep.compiler.backends.rows._pointwise import scalar_type
from backsweep.compiler.backends.rows._search import bisect
from backsweep.compiler.ir._program import Load, Search, Store
from backsweep.kernels.cpu import INDEX

_Read: TypeAlias = Callable[[], ir.Value]
_Write: TypeAlias = Callable[[ir.Value], None]


def _entry(
    thread: Thread, statement: Load | Store, dtype: torch.dtype
) -> tuple[Descriptor, ir.Value, ir.Value]:
    """Return the buffer, whether the row has such an entry, and a pointer to that."""
    builder, buffer, slot = thread.builder, thread.buffer(statement.buffer), statement.index_slot
    index = INDEX(0) if slot is None else thread.scalar(thread.read(slot))
    exists = builder.and_(thread.has_row, builder.icmp_unsigned("<", index, buffer.length))
    return buffer, exists, thread.address(buffer, index, dtype)


def _walk(builder: ir.IRBuilder, first: ir.Value, stride: ir.Value) -> Callable[[], ir.Value]:
    """Return what gives each element's pointer in turn. LLVM would keep every multiple of the
    stride in a register of its own, for the whole of a solve."""
    place = cgutils.alloca_once_value(builder, first)

    def following() -> ir.Value:
        builder.store(builder.gep(pointer := builder.load(place), [stride]), place)
        return pointer

    return following


def _zero(module: ir.Module, dtype: torch.dtype) -> ir.Value:
    """Return the pointer that a load reads in place of an entry that is not there."""
    if (zero := module.globals.get("zero")) is None:
        zero = ir.GlobalVariable(module, INDEX, "zero", GLOBAL)
        zero.initializer, zero.global_constant = INDEX(0), True
        zero.linkage, zero.align = "private", 8
    return zero.bitcast(scalar_type(dtype).as_pointer(GLOBAL))


def emit_load(thread: Thread, statement: Load) -> None:
    if not len(slots := statement.results):
        return
    builder, dtype = thread.builder, thread.dtype(slots)
    buffer, exists, first = _entry(thread, statement, dtype)
    first = builder.select(exists, first, _zero(builder.module, dtype))
    following = _walk(builder, first, builder.select(exists, buffer.element_stride, INDEX(0)))

    def load(_: ir.Value, __: _Read, write: _Write) -> None:
        value = builder.load(following())
        value = builder.icmp_signed("!=", value, value.type(0)) if dtype == torch.bool else value
        write(thread.vector(value))

    thread.each(slots, thread.plan.is_short(statement), load)


def emit_store(thread: Thread, statement: Store) -> None:
    if not len(slots := statement.operand):
        return
    builder, dtype = thread.builder, thread.dtype(slots)
    buffer, exists, first = _entry(thread, statement, dtype)

    def store_if(condition: ir.Value) -> None:
        def store(_: ir.Value, read: _Read, __: _Write) -> None:
            pointer, value = following(), thread.scalar(read())
            if not statement.add:
                builder.store(builder.zext(value, scalar_type(dtype)), pointer)
            elif dtype == torch.float64:  # It need not wait for the old value.
                builder.atomic_rmw("fadd", pointer, value, "monotonic")
            else:  # In float32 that would flush denormals.
                builder.store(builder.fadd(builder.load(pointer), value), pointer)

        with builder.if_then(condition):
            following = _walk(builder, first, buffer.element_stride)
            thread.each(slots, thread.plan.is_short(statement), store)

    if not statement.add:
        store_if(exists)
        return
    # Rows that share their block's sum take turns, which fixes the order of the terms.
    is_own = builder.icmp_signed("==", buffer.task_stride, INDEX(0))
    turns = builder.select(is_own, INDEX(1), thread.rows)
    with builder.if_then(thread.vote(exists)), do_while(builder, turns) as turn:
        has_turn = builder.or_(is_own, builder.icmp_signed("==", turn, thread.number))
        store_if(builder.and_(exists, has_turn))
        thread.synchronise()


def emit_search(thread: Thread, statement: Search) -> None:
    builder, buffer = thread.builder, thread.buffer(statement.buffer)
    _, operand, results, right = statement
    dtype, length = thread.dtype(operand), builder.select(thread.has_row, buffer.length, INDEX(0))

    def entry(index: ir.Value) -> ir.Value:
        return builder.load(thread.address(buffer, index, dtype))

    def count(value: ir.Value) -> ir.Value:
        return thread.vector(bisect(builder, entry, length, thread.scalar(value), dtype, right))

    if thread.plan.is_short(statement):
        for slot, result in zip(operand.tolist(), results.tolist(), strict=True):
            thread.write(result, count(thread.read(slot)))
    else:
        at = thread.offsets_of(results)
        thread.each(
            operand, False, lambda n, read, _: thread.store(count(read()), at(n), torch.int64)
        )

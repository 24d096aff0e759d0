"""Loads, stores and searches in a buffer. They go a row at a time, since each has its own index."""

import torch
from llvmlite import ir
from numba.core import cgutils

from backsweep.compiler.backends.cpu._frame import Descriptor, Frame, do_while
from backsweep.compiler.backends.cpu._pointwise import compute, constant, scalar_type
from backsweep.compiler.ir._program import Load, Search, Store
from backsweep.kernels.cpu import INDEX


def emit_transfer(frame: Frame, statement: Load | Store) -> None:
    slots = statement.results if isinstance(statement, Load) else statement.operand
    if not len(slots):
        return
    action = "load" if isinstance(statement, Load) else "add" if statement.add else "store"
    dtype, (start, spacing) = frame.dtype(slots), frame.locate(slots)
    indices = [] if statement.index_slot is None else [frame.plan.offsets[statement.index_slot]]

    def define(
        inner: Frame, number: ir.Value, start: ir.Value, count: ir.Value, *index_at: ir.Value
    ) -> None:
        builder, buffer = inner.builder, inner.buffer(number)
        offsets = inner.offsets_from(start, spacing)
        if action == "load":
            with do_while(builder, count) as element:
                inner.store(constant(0, dtype, inner.lanes), offsets(element), dtype)
        elements = builder.inttoptr(buffer.address, scalar_type(dtype).as_pointer())
        with do_while(builder, inner.rows) as lane:
            index = (
                builder.load(inner.lane(index_at[0], torch.int64, lane)) if index_at else INDEX(0)
            )
            first = inner.affine(_row_start(inner, buffer, lane), (index, buffer.index_stride))
            exists = builder.icmp_unsigned("<", index, buffer.length)
            with builder.if_then(exists), do_while(builder, count) as element:
                far = builder.gep(elements, [inner.affine(first, (element, buffer.element_stride))])
                near = inner.lane(offsets(element), dtype, lane)
                if action == "load":
                    builder.store(builder.load(far), near)
                elif action == "add":
                    builder.store(builder.fadd(builder.load(far), builder.load(near)), far)
                else:
                    builder.store(builder.load(near), far)

    arguments = INDEX(statement.buffer), start, INDEX(len(slots)), *(INDEX(int(x)) for x in indices)
    frame.call_shared((action, dtype, spacing, len(indices)), define, *arguments)


def emit_search(frame: Frame, statement: Search) -> None:
    """Bisect. As in torch, NaN comes after everything."""
    builder, buffer = frame.builder, frame.buffer(statement.buffer)
    dtype, relation = frame.dtype(statement.operand), "gt" if statement.right else "ge"
    start = builder.inttoptr(buffer.address, scalar_type(dtype).as_pointer())
    low, high = (cgutils.alloca_once(builder, INDEX) for _ in range(2))
    with (
        do_while(builder, INDEX(len(statement.operand))) as element,
        do_while(builder, frame.rows) as lane,
    ):
        value = builder.load(frame.lane(frame.offsets_of(statement.operand)(element), dtype, lane))
        first, test = _row_start(frame, buffer, lane), builder.append_basic_block()
        builder.store(INDEX(0), low)
        builder.store(buffer.length, high)
        builder.branch(test)
        builder.position_at_end(test)
        left, right = builder.load(low), builder.load(high)
        with builder.if_then(builder.icmp_signed("<", left, right)):
            middle = builder.lshr(builder.add(left, right), INDEX(1))
            place = builder.gep(start, [frame.affine(first, (middle, buffer.index_stride))])
            is_past = compute(builder, relation, [builder.load(place), value], dtype, torch.bool)
            builder.store(builder.select(is_past, left, builder.add(middle, INDEX(1))), low)
            builder.store(builder.select(is_past, middle, right), high)
            builder.branch(test)
        builder.store(
            left, frame.lane(frame.offsets_of(statement.results)(element), torch.int64, lane)
        )


def _row_start(frame: Frame, buffer: Descriptor, lane: ir.Value) -> ir.Value:
    group, row = map(frame.builder.load, frame.place(lane))
    strides = buffer.task_stride, buffer.group_stride, buffer.row_stride
    return frame.affine(0, *zip((frame.task, group, row), strides, strict=True))

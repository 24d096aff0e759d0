"""Loads, stores and searches in a buffer. They go a row at a time, since each has its own index."""

from typing import cast

import torch
from llvmlite import ir

from backsweep.compiler.backends.cpu._planning import VectorPlan
from backsweep.compiler.backends.rows._frame import Descriptor, Frame, do_while
from backsweep.compiler.backends.rows._pointwise import constant, scalar_type
from backsweep.compiler.backends.rows._search import bisect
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
    builder, buffer = frame.builder, frame.buffer(statement.buffer)
    dtype = frame.dtype(statement.operand)
    start = builder.inttoptr(buffer.address, scalar_type(dtype).as_pointer())

    def entry(index: ir.Value) -> ir.Value:
        return builder.load(builder.gep(start, [frame.affine(first, (index, buffer.index_stride))]))

    with (
        do_while(builder, INDEX(len(statement.operand))) as element,
        do_while(builder, frame.rows) as lane,
    ):
        value = builder.load(frame.lane(frame.offsets_of(statement.operand)(element), dtype, lane))
        first = _row_start(frame, buffer, lane)
        count = bisect(builder, entry, buffer.length, value, dtype, statement.right)
        result = frame.offsets_of(statement.results)(element)
        builder.store(count, frame.lane(result, torch.int64, lane))


def place_of(frame: Frame, lane: ir.Value) -> list[ir.Value]:
    """Return where a lane's group of the spec is kept, and its row in that."""
    starts = cast(VectorPlan, frame.plan).places
    return [frame.lane(INDEX(start), torch.int64, lane) for start in starts]


def _row_start(frame: Frame, buffer: Descriptor, lane: ir.Value) -> ir.Value:
    group, row = map(frame.builder.load, place_of(frame, lane))
    strides = buffer.task_stride, buffer.group_stride, buffer.row_stride
    return frame.affine(0, *zip((frame.task, group, row), strides, strict=True))

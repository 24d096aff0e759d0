"""A program and the tensors of one call, handed to the driver."""

import functools
from array import array
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from backsweep.kernels._cells import Cell
from backsweep.kernels._huge_pages import prefer_huge_pages
from backsweep.kernels._interface import STATES, VECTORS, Schedule
from backsweep.kernels._threads import thread_count
from backsweep.kernels.cpu import _records as records
from backsweep.kernels.cpu._instructions import InstructionList, TableEntry
from backsweep.kernels.cpu._native import PARALLEL_FOR, Routine
from backsweep.kernels.cpu._partition import partition
from backsweep.kernels.cpu._target import Target, host_target
from backsweep.kernels.cpu._time_loop import time_loop

_WORDS = records.OPERAND.itemsize // 8
_NO_OPERAND = (0,) * _WORDS


class _PreparedSweep:
    """A sweep's program for one cell, dtype, set of widths and choice of absent tensors."""

    def __init__(
        self,
        describe: Callable[..., None],
        cell: Cell,
        parts: tuple[Any, ...],
        widths: tuple[int, ...],
        units: int,
        target: Target,
        itemsize: int,
    ) -> None:
        program = InstructionList(1 + len(widths), target, itemsize)
        operands = (TableEntry(i, width) if width else None for i, width in enumerate(widths, 1))
        describe(program, cell, units, *(p._make(next(operands) for _ in p._fields) for p in parts))
        self.fields = [field for part in parts for field in part._fields]
        self.streams = sum(
            1 << position
            for position, (field, width) in enumerate(zip(self.fields, widths, strict=True), 1)
            if width and not (field in VECTORS or field in STATES or field.startswith("weight"))
        )
        self.instructions = array("q", program.instructions.tobytes())
        self.instruction_count = len(program.instructions)
        self.own_operands = program.own_operands()
        self.scratch_stride = program.scratch_stride
        self.packed = program.packed
        self.weight_bytes = sum(packed.size for packed in program.packed)


_prepare = functools.lru_cache(maxsize=1024)(_PreparedSweep)


def _locate(field: str, tensor: Tensor, itemsize: int, alive: list[Tensor]) -> tuple[int, ...]:
    """Return the OPERAND for `tensor`."""
    strides = tensor.stride()
    if strides[-1] != 1:
        # The cotangent of a sum is one number, expanded: copy a row of it, not all.
        distinct = tensor[tuple(slice(None if stride else 1) for stride in strides[:-1])]
        tensor = distinct.clone(memory_format=torch.contiguous_format).expand(tensor.shape)
        alive.append(tensor)
        strides = tensor.stride()
    if field in Schedule._fields:
        return tensor.data_ptr(), strides[0] if len(strides) == 2 else 0, 1, records.TOKEN
    if field in VECTORS:
        return (
            tensor.data_ptr(),
            strides[0] * itemsize if len(strides) == 2 else 0,
            0,
            records.TOKEN,
        )
    group_stride = strides[0] * itemsize if len(strides) == 3 else 0
    index = records.ROW if field in STATES else records.TOKEN
    return tensor.data_ptr(), group_stride, strides[-2] * itemsize, index


def launch(
    describe: Callable[..., None], cell: Cell, reverse: bool, state: Tensor | None, *parts: Any
) -> None:
    """Run a sweep over time.

    Args:
        describe: writes the step, given a program, the cell, H, and `parts` holding operands.
        state: a result that has a row for each row of the batch.
        parts: the kernel's schedule, inputs and results.
    """
    assert state is not None
    schedule, given = parts[:2]
    batch, itemsize = state.shape[-2], state.element_size()
    groups = len(state) if state.ndim == 3 else 1
    if not groups * batch:
        return
    tensors = [tensor for part in parts for tensor in part]
    # A mask's width is the number of tokens, which a program must not depend on.
    widths = [0 if tensor is None else 1 for tensor in schedule]
    widths += [0 if tensor is None else tensor.shape[-1] for tensor in tensors[len(schedule) :]]
    units = given.weight_hh.shape[-2] // cell.gates
    kinds = tuple(map(type, parts))
    program = _prepare(describe, cell, kinds, tuple(widths), units, host_target(), itemsize)

    for result in parts[-1]:
        if result is not None:
            prefer_huge_pages(result)
    alive: list[Tensor] = []  # The driver knows these copies by address alone.
    table = list(_NO_OPERAND)
    for field, tensor in zip(program.fields, tensors, strict=True):
        table += _NO_OPERAND if tensor is None else _locate(field, tensor, itemsize, alive)
    table += program.own_operands

    steps, offsets = given[0].shape[-2] // batch, array("q")
    if schedule.batch_sizes is not None:
        offsets.extend(accumulate(schedule.batch_sizes.tolist(), initial=0))
        steps = len(offsets) - 1
    threads = thread_count()
    bounds, split_panels = partition(schedule, groups, batch, steps, program.weight_bytes, threads)
    tasks = len(bounds) - 1

    # One allocation holds each task's workspace, and then the packed weights.
    stride = records.SCRATCH_OFFSET + program.scratch_stride * min(groups * batch, records.MAX_ROWS)
    grouped = [table[_WORDS * packed.matrix + 1] != 0 for packed in program.packed]
    sizes = [
        p.size * (groups if own else 1) for p, own in zip(program.packed, grouped, strict=True)
    ]
    memory = torch.empty(tasks * stride + sum(sizes), dtype=torch.uint8, device="cpu")
    prefer_huge_pages(memory)
    starts = accumulate(sizes, initial=memory.data_ptr() + tasks * stride)
    for (_, position, size), own, start in zip(program.packed, grouped, starts, strict=False):
        table[_WORDS * position : _WORDS * position + 2] = start, size * own

    operands, task_bounds, routines = array("q", table), array("q", bounds), time_loop()
    job = {
        "routine": routines.run_tasks,
        "guard": routines.guard,
        "parallel_for": PARALLEL_FOR,
        "instructions": _address(program.instructions),
        "instruction_count": program.instruction_count,
        "operands": _address(operands),
        "streams": program.streams,
        "batch": batch,
        "groups": groups,
        "steps": steps,
        "reverse": reverse,
        "offsets": _address(offsets) if offsets else 0,
        "threads": threads,
        "tasks": tasks,
        "bounds": _address(task_bounds),
        "grouped": any(grouped),
        "split_panels": split_panels,
        "workspace": memory.data_ptr(),
        "workspace_stride": stride,
    }
    record = array("q", map(job.__getitem__, records.JOB_FIELDS))
    Routine(routines.run_job)(0, 1, _address(record))


def _address(words: "array[int]") -> int:
    return words.buffer_info()[0]

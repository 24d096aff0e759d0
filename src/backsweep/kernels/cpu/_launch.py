"""The three sweeps: their instructions and the tensors of one call, handed to the time loop."""

import functools
from array import array
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from backsweep.kernels import _interface
from backsweep.kernels._huge_pages import prefer_huge_pages
from backsweep.kernels._interface import InputTangents, Primals, SweepInputs, SweepSpec, Trajectory
from backsweep.kernels._threads import thread_count
from backsweep.kernels.cpu import _records as records
from backsweep.kernels.cpu._native import PARALLEL_FOR
from backsweep.kernels.cpu._partition import partition, waits_for_weights
from backsweep.kernels.cpu._steps import SweepCode
from backsweep.kernels.cpu._target import host_target
from backsweep.kernels.cpu._time_loop import time_loop

_WORDS = records.OPERAND.itemsize // 8
_NO_OPERAND = (0,) * _WORDS

_code_for = functools.lru_cache(maxsize=1024)(SweepCode)


def forward(sweep: SweepSpec, inputs: SweepInputs, out: Trajectory) -> None:
    assert out.h_n is not None
    x, weight_ih, weight_hh = inputs[:3]
    rows = out.h_n.shape[:-1].numel()
    if waits_for_weights(rows, weight_ih.nbytes + weight_hh.nbytes, thread_count()):
        # One product for all the steps reads weight_ih once.
        inputs = inputs._replace(x=x @ weight_ih.mT, weight_ih=None)  # type: ignore[arg-type]
    _launch("forward", sweep, out.h_n, inputs, out)


def tangent(sweep: SweepSpec, primals: Primals, tangents: InputTangents, out: Trajectory) -> None:
    _launch("tangent", sweep, out.h_n, primals, tangents, out)


def adjoint(sweep: SweepSpec, primals: Primals, cotangent: Trajectory, out: InputTangents) -> None:
    _launch("adjoint", sweep, out.h_0, primals, cotangent, out)


def _locate(field: str, tensor: Tensor, itemsize: int, alive: list[Tensor]) -> tuple[int, ...]:
    """Return the OPERAND for `tensor`."""
    strides = tensor.stride()
    if strides[-1] != 1:
        # The cotangent of a sum is one number, expanded: copy a row of it, not all.
        distinct = tensor[tuple(slice(None if stride else 1) for stride in strides[:-1])]
        tensor = distinct.clone(memory_format=torch.contiguous_format).expand(tensor.shape)
        alive.append(tensor)
        strides = tensor.stride()
    if field in _interface.VECTORS:
        size, stride = (1, 1) if field in _interface.Schedule._fields else (itemsize, 0)
        group_stride = strides[0] * size if len(strides) == 2 else 0
        return tensor.data_ptr(), group_stride, stride, records.TOKEN
    group_stride = strides[0] * itemsize if len(strides) == 3 else 0
    index = records.ROW if field in _interface.STATES else records.TOKEN
    return tensor.data_ptr(), group_stride, strides[-2] * itemsize, index


def _launch(name: str, sweep: SweepSpec, state: Tensor | None, given: Any, *others: Any) -> None:
    """Run a sweep over time. `state` is a result that has a row for each row of the batch."""
    assert state is not None
    cell, reverse, schedule = sweep
    parts = schedule, given, *others
    batch, itemsize = state.shape[-2], state.element_size()
    groups = len(state) if state.ndim == 3 else 1
    if not groups * batch:
        return
    tensors = list(chain(*parts))
    # A mask's width is the number of tokens, which the instructions must not depend on.
    widths = [0 if tensor is None else 1 for tensor in schedule]
    widths += [0 if tensor is None else tensor.shape[-1] for tensor in tensors[len(schedule) :]]
    units = given.weight_hh.shape[-2] // cell.gates
    form = name, cell, units, tuple(map(type, parts)), tuple(widths)
    code = _code_for(form, host_target(), itemsize)

    for result in parts[-1]:
        if result is not None:
            prefer_huge_pages(result)
    alive: list[Tensor] = []  # The time loop knows these copies by address alone.
    table = list(_NO_OPERAND)
    for field, tensor in zip(code.fields, tensors, strict=True):
        table += _NO_OPERAND if tensor is None else _locate(field, tensor, itemsize, alive)
    table += code.own_operands

    steps, offsets = given[0].shape[-2] // batch, array("q")
    if schedule.batch_sizes is not None:
        offsets.extend(accumulate(schedule.batch_sizes.tolist(), initial=0))
        steps = len(offsets) - 1
    threads = thread_count()
    bounds, split_panels = partition(schedule, groups, batch, steps, code.weight_bytes, threads)
    tasks = len(bounds) - 1

    # One allocation holds each task's workspace, and then the packed weights.
    stride = records.SCRATCH_OFFSET + code.scratch_stride * min(groups * batch, records.MAX_ROWS)
    grouped = [table[_WORDS * packed.matrix + 1] != 0 for packed in code.packed]
    sizes = [p.size * (groups if own else 1) for p, own in zip(code.packed, grouped, strict=True)]
    memory = state.new_empty(tasks * stride + sum(sizes), dtype=torch.uint8)
    prefer_huge_pages(memory)
    starts = accumulate(sizes, initial=memory.data_ptr() + tasks * stride)
    for (_, position, size), own, start in zip(code.packed, grouped, starts, strict=False):
        table[_WORDS * position : _WORDS * position + 2] = start, size * own

    operands, task_bounds = array("q", table), array("q", bounds)
    run_job, run_tasks, guard = time_loop()
    job = {
        "routine": run_tasks,
        "guard": guard,
        "parallel_for": PARALLEL_FOR,
        "instructions": _address(code.instructions),
        "instruction_count": 8 * len(code.instructions) // records.INSTRUCTION.itemsize,
        "operands": _address(operands),
        "streams": code.streams,
        "batch": batch,
        "groups": groups,
        "steps": steps,
        "reverse": reverse != (name == "adjoint"),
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
    run_job(0, 1, _address(record))


def _address(words: "array[int]") -> int:
    return words.buffer_info()[0]

"""The three sweeps: their instructions and the tensors of one call, handed to the time loop."""

import functools
from array import array
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any, TypeAlias

import torch
from torch import Tensor

from backsweep.kernels import _interface
from backsweep.kernels._cells import Cell
from backsweep.kernels._huge_pages import prefer_huge_pages
from backsweep.kernels._interface import InputTangents, Primals, SweepInputs, SweepSpec, Trajectory
from backsweep.kernels._threads import thread_count
from backsweep.kernels.cpu import _records as records
from backsweep.kernels.cpu._native import PARALLEL_FOR
from backsweep.kernels.cpu._partition import balanced, partition, waits_for_weights
from backsweep.kernels.cpu._steps import SweepCode
from backsweep.kernels.cpu._target import Target, host_target
from backsweep.kernels.cpu._time_loop import time_loop
from backsweep.kernels.cpu._workspace import workspace

Layout: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]] | None  # a shape and its strides

_WORDS = records.OPERAND.itemsize // 8
_NO_OPERAND = (0,) * _WORDS
_TABLE = len(records.JOB_FIELDS)  # The operands follow the job.
_OPERANDS, _OFFSETS, _BOUNDS, _WORKSPACE = map(
    records.JOB_FIELDS.index, ("operands", "offsets", "bounds", "workspace")
)
_PARTS = {
    "forward": (_interface.Schedule, SweepInputs, Trajectory),
    "tangent": (_interface.Schedule, Primals, InputTangents, Trajectory),
    "adjoint": (_interface.Schedule, Primals, Trajectory, InputTangents),
}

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


def _launch(name: str, sweep: SweepSpec, state: Tensor | None, *parts: Any) -> None:
    """Run a sweep over time. `state` is a result that has a row for each row of the batch."""
    assert state is not None
    if not state.numel():
        return
    cell, reverse, schedule = sweep
    layouts: list[Layout] = []
    addresses, alive = [], []  # The time loop knows these copies by address alone.
    for tensor in chain(schedule, *parts):
        if tensor is None:
            layouts.append(None)
            addresses.append(0)
            continue
        if (strides := tensor.stride())[-1] != 1:
            # The cotangent of a sum is one number, expanded: copy a row of it, not all.
            distinct = tensor[tuple(slice(None if stride else 1) for stride in strides[:-1])]
            tensor = distinct.clone(memory_format=torch.contiguous_format).expand(tensor.shape)
            alive.append(tensor)
            strides = tensor.stride()
        layouts.append((tensor.shape, strides))
        addresses.append(tensor.data_ptr())
    for result in parts[-1]:
        if result is not None:
            prefer_huge_pages(result)
    form = name, cell, reverse, state.element_size(), tuple(layouts)
    _launch_for(*form, thread_count(), host_target())(addresses, schedule)


def _operand(field: str, layout: Layout, itemsize: int) -> tuple[int, ...]:
    """Return an OPERAND, less its address."""
    if layout is None:
        return _NO_OPERAND
    strides = layout[1]
    if field in _interface.VECTORS:
        size, stride = (1, 1) if field in _interface.Schedule._fields else (itemsize, 0)
        return 0, strides[0] * size if len(strides) == 2 else 0, stride, records.TOKEN
    index = records.ROW if field in _interface.STATES else records.TOKEN
    return 0, strides[0] * itemsize if len(strides) == 3 else 0, strides[-2] * itemsize, index


class Launch:
    """All of a sweep that does not depend on where its tensors are, or on what they hold.

    Args:
        layouts: of the schedule, the inputs and the results, in a row. Each last stride is 1, and
            there is at least one row.
    """

    def __init__(
        self,
        name: str,
        cell: Cell,
        reverse: bool,
        itemsize: int,
        layouts: Sequence[Layout],
        threads: int,
        target: Target,
    ) -> None:
        fields = [field for part in _PARTS[name] for field in part._fields]
        shapes = [() if layout is None else layout[0] for layout in layouts]
        named, masks = dict(zip(fields, shapes, strict=True)), len(_interface.Schedule._fields)
        *group_axis, batch, _ = named["h_0" if name == "adjoint" else "h_n"]
        groups = group_axis[0] if group_axis else 1
        steps = named["batch_sizes"][0] if named["batch_sizes"] else shapes[masks][-2] // batch
        # A mask's width is the number of tokens, which the instructions must not depend on.
        widths = [1 if shape else 0 for shape in shapes[:masks]]
        widths += [shape[-1] if shape else 0 for shape in shapes[masks:]]
        form = name, cell, named["weight_hh"][-2] // cell.gates, _PARTS[name], tuple(widths)
        self._code = code = _code_for(form, target, itemsize)

        table = list(_NO_OPERAND)
        for field, layout in zip(fields, layouts, strict=True):
            table += _operand(field, layout, itemsize)
        self._addresses = slice(_TABLE + _WORDS, _TABLE + len(table), _WORDS)
        table += code.own_operands
        bounds, split_panels = partition(groups * batch, steps, code.weight_bytes, threads)
        self._bounds, self._sizes, tasks = (
            array("q", bounds),
            (groups, batch, steps),
            len(bounds) - 1,
        )

        # One allocation holds each task's workspace, and then the packed weights.
        stride = records.SCRATCH_OFFSET + code.scratch_stride * min(
            groups * batch, records.MAX_ROWS
        )
        self._bytes, self._packed, grouped = tasks * stride, [], False
        for matrix, position, size in code.packed:
            is_grouped = table[_WORDS * matrix + 1] != 0
            table[_WORDS * position + 1] = size * is_grouped
            self._packed.append((_TABLE + _WORDS * position, self._bytes))
            self._bytes += size * (groups if is_grouped else 1)
            grouped |= is_grouped

        self._run_job, run_tasks, guard = time_loop()
        job = {
            "routine": run_tasks,
            "guard": guard,
            "parallel_for": PARALLEL_FOR,
            "instructions": _address(code.instructions),
            "instruction_count": 8 * len(code.instructions) // records.INSTRUCTION.itemsize,
            "streams": code.streams,
            "batch": batch,
            "groups": groups,
            "steps": steps,
            "reverse": reverse != (name == "adjoint"),
            "threads": threads if tasks > 1 or split_panels else 1,
            "tasks": tasks,
            "bounds": _address(self._bounds),
            "grouped": grouped,
            "split_panels": split_panels,
            "workspace_stride": stride,
        }
        self._words = array("q", [*(job.get(field, 0) for field in records.JOB_FIELDS), *table])

    def __call__(self, addresses: list[int], schedule: _interface.Schedule | None = None) -> None:
        """Run the sweep. `schedule` may be left out if it has no more than `reset`."""
        words, (memory, _owner) = self._words[:], workspace(self._bytes)
        record = _address(words)
        words[self._addresses] = array("q", addresses)
        words[_OPERANDS], words[_WORKSPACE] = record + 8 * _TABLE, memory
        for word, offset in self._packed:
            words[word] = memory + offset
        if schedule is not None:
            if schedule.batch_sizes is not None:
                offsets = array("q", accumulate(schedule.batch_sizes.tolist(), initial=0))
                words[_OFFSETS] = _address(offsets)
            tasks = len(self._bounds) - 1
            if tasks > 1 and (bounds := array("q", balanced(schedule, *self._sizes, tasks))):
                words[_BOUNDS] = _address(bounds)
        self._run_job(0, 1, record)


_launch_for = functools.lru_cache(maxsize=1024)(Launch)


def launch_for(
    name: str, cell: Cell, itemsize: int, shapes: Sequence[tuple[int, ...] | None]
) -> Launch:
    """Return the launch of a sweep on contiguous vectors and matrices of these shapes."""
    layouts = tuple(shape and (shape, (*shape[1:], 1)) for shape in shapes)
    return _launch_for(name, cell, False, itemsize, layouts, thread_count(), host_target())


def _address(words: "array[int]") -> int:
    return words.buffer_info()[0]

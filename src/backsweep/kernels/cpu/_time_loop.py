"""The time loop, in Numba: one for every cell, dtype and sweep.

Rows are independent, so each task takes its own rows through all the steps and never waits for
another. It works on a block of them at a time, whose state stays in the task's scratch.
"""

import functools
from typing import Any

import numpy as np
from numba import carray
from numba.extending import register_jitable

from backsweep.kernels.cpu import _intrinsics
from backsweep.kernels.cpu import _records as records
from backsweep.kernels.cpu._intrinsics import address_of, call_address, pointer_to
from backsweep.kernels.cpu._native import Routine, compile_routine
from backsweep.kernels.cpu._records import DEAD, END, GROUP, LIVE, RESET, ROW, SLOT, START, TOKEN

_PACKING_GRAIN = 1024  # lines of a panel, below which one thread packs them

_helper = register_jitable(error_model="numpy")


@_helper
def _word(address: int, index: int) -> Any:
    return carray(pointer_to(address + 8 * index), 1, np.int64)[0]


@_helper
def _operand(job: Any, position: int) -> Any:
    return carray(pointer_to(job.operands), position + 1, records.OPERAND)[position]


@_helper
def _instructions(job: Any) -> Any:
    return carray(pointer_to(job.instructions), job.instruction_count, records.INSTRUCTION)


@_helper
def _flag(flags: Any, group: int, token: int) -> Any:
    address = flags.address + group * flags.group_stride + token * flags.stride
    return carray(pointer_to(address), 1, np.uint8)[0] != 0


@_helper
def _selection(workspace: int, when: int) -> Any:
    """Return the rows that an instruction runs on; START and END share theirs."""
    selections = pointer_to(workspace + records.SELECTIONS_OFFSET)
    return carray(selections, START + 1, records.SELECTION)[min(when, START)]


@_helper
def _select(selection: Any, group: int, row: int, slot: int, token: int) -> None:
    position = selection.size
    selection.indices[GROUP, position] = group
    selection.indices[ROW, position] = row
    selection.indices[SLOT, position] = slot
    selection.indices[TOKEN, position] = token
    selection.size = position + 1


@_helper
def _tokens(job: Any, step: int) -> tuple[int, int]:
    """Return the first token of the sweep's `step`, and how many it has."""
    time = job.steps - 1 - step if job.reverse else step
    if job.offsets:
        return _word(job.offsets, time), _word(job.offsets, time + 1) - _word(job.offsets, time)
    return time * job.batch, job.batch


@_helper
def _look_ahead(job: Any, workspace: int, step: int) -> None:
    """List the memory that the block reads and writes at `step`."""
    call, block = carray(pointer_to(workspace), 1, records.CALL)[0], _selection(workspace, START)
    group, row = block.indices[GROUP, 0], block.indices[ROW, 0]
    first, rows = _tokens(job, step)
    spans, position = 0, 0
    while job.streams >> position:
        if job.streams >> position & 1:
            operand = _operand(job, position)
            start = operand.address + group * operand.group_stride + (first + row) * operand.stride
            call.ahead[spans, 0] = start
            call.ahead[spans, 1] = max(0, min(block.size, rows - row)) * operand.stride
            spans += 1
        position += 1
    call.spans = spans


@_helper
def _select_step(job: Any, workspace: int, step: int) -> None:
    """Sort the block's tokens at `step` into the live, the reset and the dead."""
    first, rows = _tokens(job, step)
    for when in range(START):
        _selection(workspace, when).size = 0
    block = _selection(workspace, START)
    live_flags, reset_flags = _operand(job, records.LIVE_FLAGS), _operand(job, records.RESET_FLAGS)
    for slot in range(block.size):
        group, row = block.indices[GROUP, slot], block.indices[ROW, slot]
        if row >= rows:
            continue
        token = first + row
        live = not live_flags.address or _flag(live_flags, group, token)
        _select(_selection(workspace, LIVE if live else DEAD), group, row, slot, token)
        if live and reset_flags.address and _flag(reset_flags, group, token):
            _select(_selection(workspace, RESET), group, row, slot, token)


@_helper
def _execute(job: Any, workspace: int, earliest: int, latest: int) -> None:
    """Run, in their order, the instructions whose `when` lies between the two."""
    instructions = _instructions(job)
    call = carray(pointer_to(workspace), 1, records.CALL)[0]
    for position in range(job.instruction_count):
        instruction = instructions[position]
        selection = _selection(workspace, instruction.when)
        rows, indices = selection.size, selection.indices
        if not (rows and earliest <= instruction.when <= latest):
            continue
        call.routine, call.rows = instruction.routine, rows
        call.width, call.depth = instruction.width, instruction.depth
        packed = _operand(job, instruction.packed)
        call.weights = packed.address + indices[GROUP, 0] * packed.group_stride
        for i in range(instruction.operand_count):
            operand = _operand(job, instruction.operands[i])
            start, index = operand.address, operand.index
            group_stride, stride = operand.group_stride, operand.stride
            if index == SLOT:
                start += workspace + records.SCRATCH_OFFSET
            for j in range(rows):
                offset = indices[GROUP, j] * group_stride + indices[index, j] * stride
                call.addresses[i, j] = start + offset
        if instruction.panels and job.split_panels:
            call_address(job.parallel_for, (0, instruction.panels, 1, job.guard, workspace))
        else:
            call_address(instruction.routine, (0, instruction.panels or rows, workspace))


def _run_tasks(begin: int, end: int, context: Any) -> None:
    job = carray(context, 1, records.JOB)[0]
    workspace = job.workspace + begin * job.workspace_stride
    first, last = _word(job.bounds, begin), _word(job.bounds, end)
    block = _selection(workspace, START)
    while first < last:
        # The rows of a block share their weights.
        limit = min(last, (first // job.batch + 1) * job.batch) if job.grouped else last
        blocks_left = -((first - limit) // records.MAX_ROWS)
        block.size = 0
        for slot in range(-((first - limit) // blocks_left)):
            _select(block, (first + slot) // job.batch, (first + slot) % job.batch, slot, 0)
        first += block.size

        _execute(job, workspace, START, START)
        for step in range(job.steps):
            _select_step(job, workspace, step)
            _look_ahead(job, workspace, min(step + 1, job.steps - 1))
            # Weights that outgrow the cache are read back and forth: the last read are still in it.
            carray(pointer_to(workspace), 1, records.CALL)[0].backwards = step & 1
            _execute(job, workspace, LIVE, DEAD)
        _execute(job, workspace, END, END)


def _run_job(begin: int, end: int, context: Any) -> None:
    """Pack the weights of a JOB, and then run its tasks."""
    job = carray(context, 1, records.JOB)[0]
    instructions = _instructions(job)
    packing = carray(pointer_to(job.workspace), 1, records.PACKING)[0]
    for position in range(job.instruction_count):
        instruction = instructions[position]
        if instruction.panels:
            matrix = _operand(job, instruction.matrix)
            packing.matrix = matrix.address
            packing.packed = _operand(job, instruction.packed).address
            packing.group_stride, packing.stride = matrix.group_stride, matrix.stride
            packing.width, packing.depth = instruction.width, instruction.depth
            packing.panels = instruction.panels
            panels = instruction.panels * (job.groups if matrix.group_stride else 1)
            grain = 1 + _PACKING_GRAIN // instruction.depth if job.threads > 1 else panels
            call_address(job.parallel_for, (0, panels, grain, instruction.packer, job.workspace))
    call_address(job.parallel_for, (0, job.tasks, 1, job.guard, address_of(context)))


def _without_denormals(begin: int, end: int, context: Any) -> None:
    """Run the `routine` of a JOB or CALL."""
    # A vanishing gradient ends in denormals, which some processors take 100 times longer over.
    mode = _intrinsics.get_float_mode()
    _intrinsics.set_float_mode(mode | _intrinsics.FLUSH_DENORMALS)
    call_address(_word(address_of(context), 0), (begin, end, address_of(context)))
    _intrinsics.set_float_mode(mode)


@functools.cache
def time_loop() -> tuple[Any, int, int]:
    """Return `_run_job` to call, and the addresses of `_run_tasks` and `_without_denormals`."""
    job, tasks = (compile_routine(x.__name__.lstrip("_"), x) for x in (_run_job, _run_tasks))
    return Routine(job), tasks, denormal_guard()


@functools.cache
def denormal_guard() -> int:
    """Return the address of `_without_denormals`."""
    return compile_routine("without_denormals", _without_denormals)

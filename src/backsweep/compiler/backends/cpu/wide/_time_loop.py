"""The time loop, in Numba: one for every cell and each of its derivatives.

Rows are independent, so each task takes its own rows through all the steps and never waits for
another. It works on a block of rows and steps at a time.
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from numba import carray
from numba.extending import register_jitable

from backsweep.compiler.backends.cpu.wide import _records
from backsweep.compiler.backends.cpu.wide._records import FRAME, SCRATCH
from backsweep.kernels import source_digest
from backsweep.kernels.cpu import Routine, compile_routine, intrinsics, records

_ROWS_AT = records.CALL.itemsize  # in a workspace
_PACKING_GRAIN = 1024  # lines of a panel, below which one thread packs them
_SHARED_PRODUCT = 1 << 18  # bytes multiplied, below which one thread does it all

_helper = register_jitable(error_model="numpy")
_address_of, _call, _pointer = intrinsics.address_of, intrinsics.call_address, intrinsics.pointer_to


@_helper
def _words(address: int) -> Any:
    return carray(_pointer(address), 1 << 30, np.int64)


@_helper
def _regions(job: Any) -> Any:
    return carray(_pointer(job.regions), job.region_count, _records.REGION)


@_helper
def _windows(job: Any) -> Any:
    return carray(_pointer(job.windows), job.window_count, _records.WINDOW)


@_helper
def _multiply(job: Any, workspace: int, product: Any, bases: int, tokens: int, group: int) -> None:
    call, window = carray(_pointer(workspace), 1, records.CALL)[0], _windows(job)[product.window]
    data = carray(_pointer(product.data), 4 + product.lines, np.int32)
    is_grouped = _regions(job)[job.first_weight + window.weight].group_stride != 0
    call.routine, call.depth, call.width = product.routine, window.depth, window.width
    call.weights = job.packed + window.offset * job.packed_copies + is_grouped * group * window.size
    left, token, line = tokens * product.lines, 0, 0
    while left:
        call.rows = rows = -(-left // -(-left // records.MAX_ROWS))
        for row in range(rows):
            own = _words(bases + 8 * token * job.region_count)
            call.addresses[0, row] = own[data[0]] + data[4 + line]
            call.addresses[1, row] = own[data[1]] + data[2] + line * data[3]
            line += 1
            if line == product.lines:
                token, line = token + 1, 0
        if job.splits_products and rows * window.size >= _SHARED_PRODUCT:
            _call(job.parallel_for, (0, window.panels, 1, job.run_product, workspace))
        else:
            _call(product.routine, (0, window.panels, workspace))
        left, call.spans = left - rows, 0


@_helper
def _run_stage(job: Any, workspace: int, stage: int, bases: int, tokens: int, group: int) -> None:
    position, end = _words(job.stages)[stage], _words(job.stages)[stage + 1]
    instructions = carray(_pointer(job.instructions), end, _records.INSTRUCTION)
    while position < end:
        count = instructions[position].count
        if count:
            for token in range(tokens):
                for each in range(position, position + count):
                    own = bases + 8 * token * job.region_count
                    _call(instructions[each].routine, (instructions[each].data, own))
        else:
            _multiply(job, workspace, instructions[position], bases, tokens, group)
        position += max(count, 1)


@_helper
def _locate_tokens(job: Any, workspace: int, rows: int, first_step: int, steps: int) -> Any:
    """Fill in the bases of a block's tokens, step by step, and return where they begin."""
    regions, count = _regions(job), job.region_count
    of_rows = workspace + _ROWS_AT
    of_tokens = of_rows + 8 * job.block_rows * count
    for token in range(steps * rows):
        step, row = first_step + token // rows, token % rows
        time = job.steps - 1 - step if job.reverse else step
        start, own = _words(of_rows + 8 * row * count), _words(of_tokens + 8 * token * count)
        for region in range(count):
            own[region] = start[region] + time * regions[region].step_stride
        own[FRAME] = workspace + job.frames_at + token * job.frame_stride
        # Between the first step and the last, the state goes back and forth between two places.
        states = workspace + job.states_at + 2 * row * job.state_stride
        for part in range(job.n_state):
            place = states + _words(job.state_offsets)[part]
            if step > 0:
                own[job.first_state + part] = place + (step & 1) * job.state_stride
            if step < job.steps - 1:
                own[job.first_next_state + part] = place + (~step & 1) * job.state_stride
    return of_tokens


@_helper
def _look_ahead(job: Any, workspace: int, rows: int, step: int) -> None:
    """List the memory that the block's rows read and write at `step`, for a product to prefetch."""
    call, regions = carray(_pointer(workspace), 1, records.CALL)[0], _regions(job)
    time, spans = job.steps - 1 - step if job.reverse else step, 0
    for position in range(job.region_count):
        region = regions[position]
        if region.step_stride > region.row_stride and spans < records.MAX_SPANS:
            start = _words(workspace + _ROWS_AT)[position]
            call.ahead[spans, 0] = start + time * region.step_stride
            call.ahead[spans, 1] = rows * region.row_stride
            spans += 1
    call.spans = spans * (step < job.steps)


@_helper
def _run_rows(job: Any, task: int, first: int, rows: int) -> None:
    workspace, regions = job.frames + task * job.workspace_stride, _regions(job)
    call = carray(_pointer(workspace), 1, records.CALL)[0]
    for row in range(rows):
        start = _words(workspace + _ROWS_AT + 8 * row * job.region_count)
        group, place = divmod(first + row, job.batch)
        for position in range(job.region_count):
            region = regions[position]
            offset = group * region.group_stride + place * region.row_stride
            start[position] = region.address + offset
        start[SCRATCH] = workspace + job.scratch_at
    group, call.spans, call.backwards = first // job.batch, 0, 0
    for first_step in range(0, job.steps, job.block_steps):
        if job.poll and not task and first_step % job.poll_steps < job.block_steps:
            _call(job.poll, (0,))
        if job.is_cancelled:
            return
        steps = min(job.block_steps, job.steps - first_step)
        bases = _locate_tokens(job, workspace, rows, first_step, steps)
        _run_stage(job, workspace, 0, bases, steps * rows, group)
        for step in range(steps):
            _look_ahead(job, workspace, rows, first_step + step + 1)
            # Weights that outgrow the cache are read back and forth: the last read are still in it.
            call.backwards = (first_step + step) & 1
            _run_stage(job, workspace, 1, bases + 8 * step * rows * job.region_count, rows, group)
        call.spans = 0
        _run_stage(job, workspace, 2, bases, steps * rows, group)


def _run_tasks(begin: int, end: int, context: Any) -> None:
    job = carray(context, 1, _records.JOB)[0]
    # A vanishing gradient ends in denormals, which some processors take 100 times longer over.
    mode = intrinsics.get_float_mode()
    intrinsics.set_float_mode(mode | intrinsics.FLUSH_DENORMALS)
    total = job.groups * job.batch
    first, last = begin * total // job.tasks, end * total // job.tasks
    while first < last:
        # The rows of a block share their weights.
        limit = min(last, (first // job.batch + 1) * job.batch) if job.packed_copies > 1 else last
        blocks_left = -((first - limit) // job.block_rows)
        rows = -((first - limit) // blocks_left)
        _run_rows(job, begin, first, rows)
        first += rows
    intrinsics.set_float_mode(mode)


def _run_job(begin: int, end: int, context: Any) -> None:
    """Pack the weights of a JOB, and then run its tasks."""
    job = carray(context, 1, _records.JOB)[0]
    packing = carray(_pointer(job.frames), 1, records.PACKING)[0]
    for position in range(job.window_count):
        window = _windows(job)[position]
        weight = _regions(job)[job.first_weight + window.weight]
        strides = carray(_pointer(job.weights), window.weight + 1, _records.WEIGHT)[window.weight]
        down, across = strides.down, strides.across
        if window.is_transposed:
            down, across = across, down
        start = window.block * strides.block_stride + window.top * down + window.left * across
        packing.matrix, packing.group_stride = weight.address + start, weight.group_stride
        packing.packed = job.packed + window.offset * job.packed_copies
        packing.width, packing.depth, packing.panels = window.width, window.depth, window.panels
        packing.stride = down if across == window.itemsize else across
        packer = window.packer if across == window.itemsize else window.transposed_packer
        panels = window.panels * (job.groups if weight.group_stride else 1)
        grain = 1 + _PACKING_GRAIN // window.depth if job.threads > 1 else panels
        _call(job.parallel_for, (0, panels, grain, packer, job.frames))
    _call(job.parallel_for, (0, job.tasks, 1, job.run_tasks, _address_of(context)))


@functools.cache
def time_loop() -> tuple[Any, int]:
    """Return `_run_job` to call, and the address of `_run_tasks`."""
    version = source_digest(Path(__file__).parents[1])[:16]
    job, tasks = (compile_routine(f"scan{x.__name__}_{version}", x) for x in (_run_job, _run_tasks))
    return Routine(job), tasks

"""A scan's tensors, handed to the time loop, in blocks and tasks that suit their shapes."""

import contextlib
import functools
import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.compiler._threads import outside_modes
from backsweep.compiler.backends._cache import CompilerFailure
from backsweep.compiler.backends.cpu._interrupts import handling_signals
from backsweep.compiler.backends.cpu.wide import _records
from backsweep.compiler.backends.cpu.wide._layout import Layout
from backsweep.compiler.backends.cpu.wide._time_loop import time_loop
from backsweep.compiler.backends.features._arrays import ArrayProgram
from backsweep.compiler.backends.features._schedule import Stage
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.ir._scan import Scan
from backsweep.compiler.ir._straight_line import StraightLine
from backsweep.kernels import cpu, thread_count

# Work is counted in bytes of weights multiplied, of which a pointwise byte is worth several.
_POINTWISE_COST = 4
_TASK_WORK = 1 << 20  # the least that repays waking a thread
_POLL_WORK = 1 << 29  # between two looks for Ctrl-C, which is some milliseconds

_BLOCK_LINES = 64  # that make a product efficient
_BLOCK_BYTES = 1 << 18  # of frames, which should stay in the second-level cache
_STATE_BYTES = 1 << 14  # that should stay in the first

_JOB_FIELDS = _records.JOB.names or ()


class _Kernel(NamedTuple):
    layout: Layout
    state_offsets: "array[int]"  # of each part, and the end


@functools.lru_cache(256)
def _kernel_or_reason(scan: Scan) -> _Kernel | str:
    panel = functools.partial(cpu.panel_width, cpu.host_target())
    try:
        layout = Layout(ArrayProgram(outside_modes(StraightLine, scan), panel))
    except CompilerFailure:  # What it leads to depends on the back end that is asked for.
        raise
    except Unsupported as reason:
        return str(reason)
    sizes = (
        each.elements.size * each.dtype.itemsize for each in scan.results(scan.graph.outputs).state
    )
    padded = (cpu.records.round_up(size, cpu.records.CACHE_LINE) for size in sizes)
    return _Kernel(layout, array("q", itertools.accumulate(padded, initial=0)))


def precompile(scan: Scan) -> _Kernel:
    if isinstance(kernel := _kernel_or_reason(scan), str):
        raise Unsupported(kernel)
    time_loop()
    return kernel


@functools.lru_cache(1024)
def _settings(scan: Scan, rows: int, steps: int, threads: int) -> dict[str, int]:
    """Return the fields of a JOB that do not depend on where its tensors are."""
    (layout, state_offsets), line = precompile(scan), cpu.records.CACHE_LINE
    work = sum(layout.product_bytes) + _POINTWISE_COST * layout.pointwise_bytes + 1
    weight_bytes = layout.recurrent_weight_bytes // layout.most_lines
    splits = threads > 1 and (rows == 1 or cpu.waits_for_weights(rows, weight_bytes, threads))
    tasks = 1 if splits else min(threads, rows, 1 + rows * steps * work // _TASK_WORK)

    frame_stride, state_stride = layout.frame_bytes | line, state_offsets[-1] | line
    tokens = min(max(_BLOCK_LINES // layout.most_lines, 1), max(_BLOCK_BYTES // frame_stride, 12))
    if layout.product_bytes[Stage.RECURRENCE]:
        block_rows = max(cpu.records.MAX_ROWS // layout.most_lines, 1)
    else:
        block_rows = max(min(_STATE_BYTES // state_stride, tokens), 1)
    block_rows = min(block_rows, -(-rows // tasks))
    is_hoisted = layout.product_bytes[Stage.BEFORE] or layout.product_bytes[Stage.AFTER]
    block_steps = min(max(tokens // block_rows, 1), steps) if is_hoisted else 1

    regions = _records.FIRST_TENSOR + len(scan.ranks) + len(scan.graph.outputs)
    bases = cpu.records.CALL.itemsize + 8 * regions * block_rows * (1 + block_steps)
    sizes = (
        cpu.records.round_up(bases, line),
        layout.scratch_bytes,
        2 * block_rows * state_stride,
        block_rows * block_steps * frame_stride,
    )
    scratch_at, states_at, frames_at, workspace_stride = itertools.accumulate(sizes)
    poll_steps = max(_POLL_WORK // (work * block_rows), 1)
    return dict.fromkeys(_JOB_FIELDS, 0) | {
        "tasks": tasks,
        "run_tasks": time_loop()[1],
        "run_product": cpu.denormal_guard(),
        "parallel_for": cpu.PARALLEL_FOR,
        "threads": threads,
        "splits_products": splits,
        "steps": steps,
        "reverse": scan.reverse,
        "block_rows": block_rows,
        "block_steps": block_steps,
        "poll_steps": poll_steps if rows * steps * work > _POLL_WORK else 0,
        "region_count": regions,
        "first_weight": _records.FIRST_TENSOR + scan.offsets["weight"],
        "window_count": 8 * len(layout.windows) // _records.WINDOW.itemsize,
        "first_state": _records.FIRST_TENSOR + scan.n_x,
        "first_next_state": _records.FIRST_TENSOR + len(scan.ranks) + scan.n_y,
        "n_state": scan.n_state,
        "workspace_stride": workspace_stride,
        "scratch_at": scratch_at,
        "states_at": states_at,
        "frames_at": frames_at,
        "state_stride": state_stride,
        "frame_stride": frame_stride,
    }


def launch(scan: Scan, inputs: Sequence[Tensor], results: Sequence[Tensor], groups: int) -> None:
    """Fill `results`, whose sums are zero. They have an axis of `groups` if any input has."""
    (layout, state_offsets), (steps, batch, _) = precompile(scan), inputs[0].shape[-3:]
    job = _settings(scan, groups * batch, steps, thread_count()).copy()
    alive: list[Tensor] = []  # The time loop knows these copies by address alone.
    regions, strides = [0] * 8 + [layout.constants.data_ptr(), 0, 0, 0], list[int]()
    first_weight, is_grouped = scan.offsets["weight"], False
    for tensor, rank in zip(inputs[:first_weight], scan.ranks, strict=False):
        regions += _region(tensor, rank, alive)
    for position in range(first_weight, len(inputs)):
        alive.append(weight := _packable(inputs[position], position in layout.tables))
        sizes, size = weight.shape, weight.itemsize
        apart = [size * step * (n > 1) for n, step in zip(sizes, weight.stride(), strict=True)]
        group_stride = apart[0] if weight.ndim > scan.ranks[position] else 0
        regions += weight.data_ptr(), group_stride, 0, 0
        strides += (
            apart[-3] if scan.ranks[position] == 3 else 0,
            apart[-2] or size,
            apart[-1] or size,
        )
        is_grouped |= bool(group_stride)
    for position, tensor in enumerate(results):
        regions += _region(tensor, 2 + (position < scan.n_y), alive)

    copies, workspaces = groups if is_grouped else 1, job["tasks"] * job["workspace_stride"]
    memory, _owner = cpu.workspace(workspaces + copies * layout.packed_bytes)
    tables = {
        "regions": array("q", regions),
        "weights": array("q", strides),
        "instructions": layout.instructions,
        "stages": layout.stages,
        "windows": layout.windows,
        "state_offsets": state_offsets,
    }
    job |= {name: table.buffer_info()[0] for name, table in tables.items()}
    job |= {"frames": memory, "packed": memory + workspaces}
    job |= {"batch": batch, "groups": groups, "packed_copies": copies}
    words = array("q", job.values())
    with handling_signals(words) if job["poll_steps"] else contextlib.nullcontext():
        time_loop()[0](0, 1, words.buffer_info()[0])


def _region(tensor: Tensor, rank: int, alive: list[Tensor]) -> tuple[int, int, int, int]:
    shape, strides, size = tensor.shape, tensor.stride(), tensor.itemsize
    if strides[-1] != 1 and shape[-1] > 1:
        # The cotangent of a sum is one number, expanded: copy a row of it, not all.
        distinct = tensor[tuple(slice(None if stride else 1) for stride in strides[:-1])]
        alive.append(tensor := distinct.clone(memory_format=torch.contiguous_format).expand(shape))
        strides = tensor.stride()
    return (
        tensor.data_ptr(),
        strides[0] * size if len(shape) > rank else 0,
        strides[-3] * size if rank == 3 else 0,
        strides[-2] * size if shape[-2] > 1 else 0,
    )


def _packable(weight: Tensor, is_table: bool) -> Tensor:
    """Return `weight` with contiguous rows or columns. A table's rows must follow each other."""
    strides = weight.stride()[-2:]
    if not (is_table or 1 not in strides or 0 in strides):
        return weight
    return (
        weight.contiguous() if is_table or strides[0] >= strides[1] else weight.mT.contiguous().mT
    )

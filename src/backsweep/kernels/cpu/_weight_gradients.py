"""The gradients of a layer's two weights and two biases, in one pass over the cotangent of `z`.

BLAS would read that three times, and is slow on a product whose result is small. Here a few tokens
of a panel of it are copied together, and meet `x` and `h` in register tiles. The sums are kept
transposed, so that the vectors run along the gates, which are the wider side.
"""

import functools
import itertools
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray
from numba.core import cgutils
from torch import Tensor

from backsweep.kernels._cells import Cell
from backsweep.kernels._threads import thread_count
from backsweep.kernels.cpu import _intrinsics
from backsweep.kernels.cpu._intrinsics import pointer_to, vector_intrinsic
from backsweep.kernels.cpu._matmul import emit_transpose, panel_width, sum_tile
from backsweep.kernels.cpu._native import Routine, compile_routine, run_on_threads
from backsweep.kernels.cpu._records import CACHE_LINE, GATE_PANEL, WEIGHT_SUMS, round_up
from backsweep.kernels.cpu._target import Target, host_target
from backsweep.kernels.cpu._vector import INDEX, Vector, VectorUnit
from backsweep.kernels.cpu._workspace import workspace

_HEIGHT = 6  # of a tile
_CHUNK = 96  # tokens, whose panel stays in the first-level cache
_TASK_WORK = 1 << 21  # multiplications that repay waking a thread

# In bytes of sums. Up to the first, threads each take their own tokens, and then their own panels.
# Past the second, a thread's sums leave its cache, and BLAS is faster.
_SHARED_SUMS, _MAX_SUMS = 1 << 19, 1 << 21


def weight_gradients(cell: Cell, z: Tensor, x: Tensor, h: Tensor) -> list[Tensor] | None:
    """Return the gradients of `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`, or None if large.

    Args:
        z: the cotangent, [N, Z], with at least one token.
        x, h: [N, I] and [N, P].
    """
    (tokens, width), inputs, outputs = z.shape, x.shape[1], h.shape[1]
    sums = weight_sums(cell, z.itemsize, tokens, width // cell.blocks, inputs, outputs)
    if not sums.beats_blas:
        return None
    z, x, h = z.contiguous(), x.contiguous(), h.contiguous()
    return sums(z, z.data_ptr(), x.data_ptr(), h.data_ptr())


def weight_sums(cell: Cell, itemsize: int, *sizes: int) -> "WeightSums":
    """`sizes` are N, H, I and P."""
    return _sums_for(cell, itemsize, thread_count(), host_target(), *sizes)


class WeightSums:
    """The kernel for one size, with its work shared out."""

    def __init__(
        self, cell: Cell, itemsize: int, threads: int, target: Target, *sizes: int
    ) -> None:
        tokens, units, inputs, outputs = sizes
        width, gates = panel_width(target, itemsize), cell.gates * units
        self._panels = array("q", itertools.chain(*_panels(cell, units, width)))
        count = 8 * len(self._panels) // GATE_PANEL.itemsize
        lines = round_up(inputs, _HEIGHT) + round_up(outputs, _HEIGHT) + 1  # The last is the bias.
        size = count * lines * width * itemsize
        tasks = min(threads, tokens, 1 + tokens * gates * (inputs + outputs) // _TASK_WORK)
        panel_parts = 1 if size <= _SHARED_SUMS else min(tasks, count)
        token_parts = tasks // panel_parts
        self._tasks = tasks = token_parts * panel_parts
        self.beats_blas = size <= _MAX_SUMS * panel_parts
        self._bytes = token_parts * size + tasks * _CHUNK * width * itemsize
        self._shapes = (gates, inputs), (gates, outputs), (gates,), (gates,)
        self._job = (
            *(tasks, token_parts, self._panels.buffer_info()[0], count, lines, tokens),
            cell.blocks * units * itemsize,
        )
        self._x = inputs * itemsize, inputs, 0
        self._h = outputs * itemsize, outputs, round_up(inputs, _HEIGHT)
        routines = _summing_routine(target, itemsize), _writing_routine(target, itemsize)
        self._routines = [(r, Routine(r), n) for r, n in zip(routines, (tasks, count), strict=True)]

    def __call__(self, like: Tensor, z: int, x: int, h: int) -> list[Tensor]:
        """Return the four gradients, given the addresses of contiguous tensors."""
        results, (memory, _owner) = list(map(like.new_empty, self._shapes)), workspace(self._bytes)
        weight_ih, weight_hh, bias_ih, bias_hh = map(Tensor.data_ptr, results)
        factors = x, *self._x, weight_ih, bias_ih, h, *self._h, weight_hh, bias_hh
        record = array("q", (*self._job, memory, z, *factors))
        for address, routine, count in self._routines:
            if self._tasks > 1:
                run_on_threads(address, count, record.buffer_info()[0])
            else:
                routine(0, count, record.buffer_info()[0])
        return results


_sums_for = functools.lru_cache(maxsize=1024)(WeightSums)


def _panels(cell: Cell, units: int, width: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each GATE_PANEL. None spans blocks of `z` that different weights feed."""

    def feeds(block: int) -> tuple[bool, bool]:
        return block < cell.gates, block in cell.hidden_blocks

    for (from_x, from_h), run in itertools.groupby(range(cell.blocks), feeds):
        blocks = list(run)
        first, size = blocks[0] * units, len(blocks) * units
        for start in range(0, size, width):
            row_hh = cell.hidden_blocks.index(blocks[0]) * units + start if from_h else -1
            yield first + start, min(width, size - start), first + start if from_x else -1, row_hh


def _emit_tile(unit: VectorUnit, widest: int, vectors: int, at: list[ir.Value]) -> None:
    """Add the products of up to `_HEIGHT` columns of a factor with a panel to their `sums`."""
    builder, width = unit.builder, widest * unit.lanes
    sums, adds, panel, tokens, factor, stride, last_column, ahead, pace = at
    # A tile at the edge repeats the last column, into sums that are never read.
    columns = [
        builder.select(builder.icmp_signed("<", INDEX(i), last_column), INDEX(i), last_column)
        for i in range(_HEIGHT)
    ]

    def load_gates(token: ir.Value) -> list[Vector]:
        unit.prefetch(builder.add(ahead, builder.mul(token, pace)))
        line = builder.mul(token, INDEX(width))
        places = (builder.add(line, INDEX(v * unit.lanes)) for v in range(vectors))
        return [unit.load(unit.pointer(panel, place)) for place in places]

    def element(token: ir.Value, row: int) -> ir.Value:
        return unit.pointer(builder.add(factor, builder.mul(token, stride)), columns[row])

    totals = sum_tile(unit, _HEIGHT, vectors, tokens, load_gates, element)
    for is_added in 0, 1:
        with unit.if_equal(adds, is_added):
            for row, vector in itertools.product(range(_HEIGHT), range(vectors)):
                place = unit.pointer(sums, INDEX(row * width + vector * unit.lanes))
                total = totals[row][vector]
                unit.store(total + unit.load(place) if is_added else total, place)


def _emit_copy(unit: VectorUnit, vectors: int, at: list[ir.Value]) -> None:
    """Copy `tokens` of a panel together, padded with zeros, and add their sum to `bias`."""
    builder, (bias, adds, panel, tokens, source, stride, columns) = unit.builder, at
    starts = [INDEX(vector * unit.lanes) for vector in range(vectors)]
    masks = [unit.first_lanes(builder.sub(columns, start)) for start in starts]
    totals = [cgutils.alloca_once_value(builder, unit.constant(0).value) for _ in starts]
    with cgutils.for_range(builder, tokens) as loop:
        row = builder.add(source, builder.mul(loop.index, stride))
        line = builder.mul(loop.index, INDEX(vectors * unit.lanes))
        for start, mask, total in zip(starts, masks, totals, strict=True):
            value = unit.load(unit.pointer(row, start), mask)
            unit.store(value, unit.pointer(panel, builder.add(line, start)))
            builder.store((value + Vector(unit, builder.load(total))).value, total)
    for is_added in 0, 1:
        with unit.if_equal(adds, is_added):
            for start, total in zip(starts, totals, strict=True):
                value, place = Vector(unit, builder.load(total)), unit.pointer(bias, start)
                unit.store(value + unit.load(place) if is_added else value, place)


@functools.cache
def _summing_routine(target: Target, itemsize: int) -> int:
    """Return the routine that forms the sums of a range of a WEIGHT_SUMS's tasks."""
    lanes, vectors = target.vector_bytes // itemsize, target.tile_vectors
    width, line = lanes * vectors, target.vector_bytes * vectors
    whole_tile = vector_intrinsic(itemsize, lanes, _emit_tile, vectors, vectors)
    half_tile = vector_intrinsic(itemsize, lanes, _emit_tile, vectors, vectors // 2)
    copy = vector_intrinsic(itemsize, lanes, _emit_copy, vectors)

    def run_tasks(begin: int, end: int, context: Any) -> None:
        job = carray(context, 1, WEIGHT_SUMS)[0]
        panels, parts = carray(pointer_to(job.panels), job.count, GATE_PANEL), job.token_parts
        size, mode = job.lines * line, _intrinsics.get_float_mode()
        _intrinsics.set_float_mode(mode | _intrinsics.FLUSH_DENORMALS)
        for task in range(begin, end):
            part = task % parts
            low = job.count * (task - part) // job.tasks
            high = job.count * (task - part + parts) // job.tasks
            first, last = job.tokens * part // parts, job.tokens * (part + 1) // parts
            panel = job.memory + parts * job.count * size + task * _CHUNK * line
            for item in range(-((first - last) // _CHUNK) * (high - low)):
                start, index = first + item // (high - low) * _CHUNK, low + item % (high - low)
                tokens, adds = min(_CHUNK, last - start), np.int64(start > first)
                gates, z = panels[index], job.z + start * job.z_stride
                sums = job.memory + (part * job.count + index) * size
                source = z + gates.column * itemsize
                copy((sums + size - line, adds, panel, tokens, source, job.z_stride, gates.width))
                # The first tiles each fetch one cache line of every token of the next panel.
                ahead, fetched = z + _CHUNK * job.z_stride + panels[low].column * itemsize, 0
                if index + 1 < high:
                    ahead = z + panels[index + 1].column * itemsize
                for side in range(2):
                    factor = job.factors[side]
                    for column in range(0, 0 if gates.rows[side] < 0 else factor.width, _HEIGHT):
                        place = sums + (factor.first_line + column) * line
                        values = factor.address + start * factor.stride + column * itemsize
                        fetch = (ahead + fetched, job.z_stride) if fetched < line else (panel, 0)
                        at = place, adds, panel, tokens, values, factor.stride
                        if 2 * gates.width > width:
                            whole_tile((*at, factor.width - 1 - column, *fetch))
                        else:
                            half_tile((*at, factor.width - 1 - column, *fetch))
                        fetched += CACHE_LINE
        _intrinsics.set_float_mode(mode)

    return compile_routine(f"weight_sums_{vectors}x{lanes}x{itemsize}", run_tasks)


@functools.cache
def _writing_routine(target: Target, itemsize: int) -> int:
    """Return the routine that adds up and transposes the tasks' sums, for a range of panels."""
    real, lanes = np.float32 if itemsize == 4 else np.float64, target.vector_bytes // itemsize
    width = panel_width(target, itemsize)
    line, transpose = width * itemsize, vector_intrinsic(itemsize, lanes, emit_transpose)

    def write(begin: int, end: int, context: Any) -> None:
        job = carray(context, 1, WEIGHT_SUMS)[0]
        panels, size = carray(pointer_to(job.panels), job.count, GATE_PANEL), job.lines * line
        for index in range(begin, end):
            gates, address = panels[index], job.memory + index * size
            sums = carray(pointer_to(address), job.lines * width, real)
            for part in range(1, job.token_parts):
                other = carray(pointer_to(address + part * job.count * size), len(sums), real)
                for i in range(np.uint64(len(sums))):
                    sums[i] += other[i]
            for side in range(2):
                factor, row = job.factors[side], gates.rows[side]
                if row < 0:
                    continue
                count, top = factor.width, factor.first_line
                weight = factor.weight + row * count * itemsize
                square_gates, square_count = gates.width // lanes * lanes, count // lanes * lanes
                for j in range(0, square_gates, lanes):
                    for k in range(0, square_count, lanes):
                        source = address + (top + k) * line + j * itemsize, line
                        transpose((*source, weight + (j * count + k) * itemsize, count * itemsize))
                out = carray(pointer_to(weight), gates.width * count, real)
                bias = carray(pointer_to(factor.bias + row * itemsize), gates.width, real)
                for j in range(gates.width):
                    bias[j] = sums[(job.lines - 1) * width + j]
                    for k in range(square_count if j < square_gates else 0, count):
                        out[j * count + k] = sums[(top + k) * width + j]

    return compile_routine(f"weight_writing_{width}_{lanes}x{itemsize}", write)

"""Each sample's weight gradient, `left[s].T @ right[s]`, and the sums of its squares.

A sample's tokens lie a whole batch apart, which BLAS reads badly. Here they are copied together, a
tile of the gradient is formed in registers, and the reductions never write the gradient out.
"""

import functools
from array import array
from typing import Any

from llvmlite import ir
from numba import carray
from numba.core import cgutils
from torch import Tensor

from backsweep.kernels._threads import thread_count
from backsweep.kernels.cpu._intrinsics import vector_intrinsic
from backsweep.kernels.cpu._matmul import panel_width, sum_tile
from backsweep.kernels.cpu._native import compile_routine, run_on_threads
from backsweep.kernels.cpu._records import OUTER
from backsweep.kernels.cpu._target import Target, host_target
from backsweep.kernels.cpu._vector import INDEX, Vector, VectorUnit

# With fewer tokens a tile has too little to do; with more, its copies leave the cache.
_TOKENS = range(4, 1025)

_PRODUCTS, _SQUARES, _NORMS = range(3)
_HEIGHT = 6  # of a tile
_BAND = 240  # rows that are copied together: whole tiles and vectors, and no power of two


def serves_outer(itemsize: int, tokens: int) -> bool:
    """Whether the outer products take samples of so many tokens. If so, compile them now."""
    return itemsize >= 4 and tokens in _TOKENS and _routine(host_target(), itemsize) > 0


def outer_products(left: Tensor, right: Tensor, out: Tensor) -> None:
    """Write the gradients into `out`, contiguous [S, R, C], from [S, T, R] and [S, T, C]."""
    _launch(_PRODUCTS, left, right, out, len(left))


def outer_squares(left: Tensor, right: Tensor) -> Tensor:
    """Return the sum over samples of the squared gradient, [R, C]."""
    groups = min(len(left), -(-4 * thread_count() // _bands(left)))
    out = left.new_zeros(groups, left.shape[2], right.shape[2])
    _launch(_SQUARES, left, right, out, groups)
    return out.sum(0)


def outer_norms(left: Tensor, right: Tensor) -> Tensor:
    """Return the squared norm of each gradient, [S]."""
    out = left.new_zeros(len(left), _bands(left), host_target().vector_bytes // left.itemsize)
    _launch(_NORMS, left, right, out, len(left))
    return out.sum((1, 2))


def _bands(left: Tensor) -> int:
    return -(-left.shape[2] // _BAND)


def _launch(result: int, left: Tensor, right: Tensor, out: Tensor, groups: int) -> None:
    """Run an item for each band of rows and group of samples."""
    left, right = (t if t.stride(2) == 1 else t.contiguous() for t in (left, right))
    target, itemsize, bands = host_target(), left.itemsize, _bands(left)
    tasks = min(thread_count(), groups * bands)
    scratch = left.new_empty(tasks, left.shape[1], _BAND + panel_width(target, itemsize))
    factors = [
        word
        for t in (left, right, scratch)
        for word in (t.data_ptr(), t.stride(0) * itemsize, t.stride(1) * itemsize, t.shape[2])
    ]
    counts = *left.shape[:2], groups, bands, tasks
    record = array("q", [result, out.data_ptr(), *counts, *factors])
    run_on_threads(_routine(target, itemsize), tasks, record.buffer_info()[0])


def _emit_tile(unit: VectorUnit, vectors: int, masked: bool, arguments: list[ir.Value]) -> None:
    builder = unit.builder
    result, band, panel, tokens, out, pitch, rows, columns = arguments
    starts = [INDEX(vector * unit.lanes) for vector in range(vectors)]
    zero = unit.constant(0)

    def load_factors(token: ir.Value) -> list[Vector]:
        line = builder.mul(token, INDEX(vectors * unit.lanes))
        return [unit.load(unit.pointer(panel, builder.add(line, start))) for start in starts]

    def element(token: ir.Value, row: int) -> ir.Value:
        return unit.pointer(band, builder.add(builder.mul(token, INDEX(_BAND)), INDEX(row)))

    sums = sum_tile(unit, _HEIGHT, vectors, tokens, load_factors, element)
    masks = [unit.first_lanes(builder.sub(columns, s)) if masked else None for s in starts]

    for kind in _PRODUCTS, _SQUARES, _NORMS:
        with unit.if_equal(result, kind):
            for row, values in enumerate(sums):
                with builder.if_then(builder.icmp_signed("<", INDEX(row), rows)):
                    if kind == _NORMS:
                        place = unit.pointer(out, INDEX(0))
                        squares = functools.reduce(lambda s, v: v.fma(v, s), values, zero)
                        unit.store(unit.load(place) + squares, place)
                        continue
                    for value, start, mask in zip(values, starts, masks, strict=True):
                        place = unit.pointer(
                            out, builder.add(builder.mul(pitch, INDEX(row)), start)
                        )
                        if kind == _SQUARES:
                            value = value.fma(value, unit.load(place, mask))
                        unit.store(value, place, mask)


def _emit_any_tile(unit: VectorUnit, widest: int, at: list[ir.Value]) -> None:
    """`at` is (result, band, panel, tokens, out, the pitch of out, rows, columns)."""
    builder, columns = unit.builder, at[-1]
    is_whole = builder.icmp_signed("==", columns, INDEX(widest * unit.lanes))
    with builder.if_else(is_whole) as (whole, edge):
        with whole:
            _emit_tile(unit, widest, False, at)
        with edge:
            last = builder.udiv(builder.sub(columns, INDEX(1)), INDEX(unit.lanes))
            for vector in range(widest):
                with unit.if_equal(last, vector):
                    _emit_tile(unit, vector + 1, True, at)


def _emit_copy(unit: VectorUnit, at: list[ir.Value]) -> None:
    """Zeros fill the last vector."""
    builder, (target, source, count) = unit.builder, at
    with cgutils.for_range_slice(builder, INDEX(0), count, INDEX(unit.lanes)) as (start, _):
        mask = unit.first_lanes(builder.sub(count, start))
        unit.store(unit.load(unit.pointer(source, start), mask), unit.pointer(target, start))


@functools.cache
def _routine(target: Target, itemsize: int) -> int:
    """Return the routine that runs a range of an OUTER's tasks."""
    lanes, vectors = target.vector_bytes // itemsize, target.tile_vectors
    width, copy = lanes * vectors, vector_intrinsic(itemsize, lanes, _emit_copy)
    tile = vector_intrinsic(itemsize, lanes, _emit_any_tile, vectors)

    def run_tasks(begin: int, end: int, context: Any) -> None:
        job = carray(context, 1, OUTER)[0]
        left, right, tokens, items = job.left, job.right, job.tokens, job.groups * job.bands
        band = job.scratch.address + begin * job.scratch.sample_stride
        panel = band + tokens * _BAND * itemsize
        height = -(-left.width // (job.bands * _HEIGHT)) * _HEIGHT
        for item in range(items * begin // job.tasks, items * end // job.tasks):
            group, top = item // job.bands, item % job.bands * height
            rows = min(height, left.width - top)
            first, last = job.samples * group // job.groups, job.samples * (group + 1) // job.groups
            for sample in range(first, last):
                source = left.address + sample * left.sample_stride + top * itemsize
                for t in range(tokens):
                    copy((band + t * _BAND * itemsize, source + t * left.token_stride, rows))
                for column in range(0, right.width, width):
                    columns = min(width, right.width - column)
                    pitch = -(-columns // lanes) * lanes * itemsize
                    source = right.address + sample * right.sample_stride + column * itemsize
                    for t in range(tokens):
                        copy((panel + t * pitch, source + t * right.token_stride, columns))
                    for row in range(0, rows, _HEIGHT):
                        place = (group * left.width + top + row) * right.width + column
                        out = job.out + itemsize * (item * lanes if job.result == _NORMS else place)
                        factors = job.result, band + row * itemsize, panel, tokens
                        tile((*factors, out, right.width, rows - row, columns))

    return compile_routine(f"outer_{vectors}x{lanes}x{itemsize}", run_tasks)

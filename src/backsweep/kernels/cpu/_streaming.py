"""One time step of a stack of layers, for a few rows, with nothing kept for derivatives.

A sweep packs its weights and wakes threads, which takes many times longer than one step does.
This reads the weights where they are, on the calling thread.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray
from numba.extending import register_jitable

from backsweep.kernels._cells import Cell
from backsweep.kernels.cpu import _intrinsics
from backsweep.kernels.cpu._intrinsics import call_address, pointer_to
from backsweep.kernels.cpu._native import Routine, compile_routine
from backsweep.kernels.cpu._pointwise import pointwise_routine
from backsweep.kernels.cpu._records import CALL, STEP, STEP_WEIGHTS
from backsweep.kernels.cpu._steps import forward_pointwise
from backsweep.kernels.cpu._target import host_target

_CALL_BYTES, _STEP_WORDS = CALL.itemsize, STEP.itemsize // 8


def streaming_step(
    cell: Cell, itemsize: int, layers: int, inputs: int, units: int, outputs: int
) -> Callable[..., None]:
    """Return a function that takes one step. It checks nothing.

    Its arguments are the number of rows and then the addresses of contiguous tensors, zero for an
    absent one: `x`, `h_0`, `c_0`, each layer's five weights, `y`, `h_n` and `c_n`.
    """
    routine = Routine(_routine(itemsize))
    pointwise = pointwise_routine(forward_pointwise(cell), host_target(), itemsize)
    sizes = pointwise, cell.gates, cell.carries, layers, inputs, units, outputs
    record = struct.Struct(f"{_STEP_WORDS + STEP_WEIGHTS * layers + 3}q")
    pack = functools.partial(record.pack, *sizes)
    return lambda *words: routine(0, 1, pack(*words))


@register_jitable(fastmath={"reassoc", "contract"})
def _multiply(matrix: int, vector: int, width: int, out: Any) -> None:
    rows = carray(pointer_to(matrix), (len(out), width), out.dtype)
    factors = carray(pointer_to(vector), width, out.dtype)
    zero, last = out.dtype.type(0), len(out) - 1
    for first in range(0, len(out), 4):  # Four sums at once hide each other's latency.
        second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
        a = b = c = d = zero
        for column in range(width):
            a += rows[first, column] * factors[column]
            b += rows[second, column] * factors[column]
            c += rows[third, column] * factors[column]
            d += rows[fourth, column] * factors[column]
        out[fourth], out[third], out[second], out[first] = d, c, b, a


@functools.cache
def _routine(itemsize: int) -> int:
    real = np.float32 if itemsize == 4 else np.float64

    def run(begin: int, end: int, context: Any) -> None:
        job = carray(context, 1, STEP)[0]
        units, outputs, width = job.units, job.outputs, job.gates * job.units
        rest = carray(context, _STEP_WORDS + STEP_WEIGHTS * job.layers + 3, np.int64)
        y, h_n, c_n = rest[-3], rest[-2], rest[-1]
        memory, scratch = np.empty(_CALL_BYTES, np.uint8), np.empty(2 * width + units, real)
        from_x, from_h, m = scratch[:width], scratch[width : 2 * width], scratch[2 * width :]
        call_record = np.int64(memory.ctypes.data)
        call = carray(pointer_to(call_record), 1, CALL)[0]
        call.width, operands = units, call.addresses[:, 0]
        operands[:] = 0
        operands[2], operands[3] = from_x.ctypes.data, from_h.ctypes.data
        mode = _intrinsics.get_float_mode()
        _intrinsics.set_float_mode(mode | _intrinsics.FLUSH_DENORMALS)
        for row in range(job.rows):
            x, inputs = job.x + row * job.inputs * itemsize, job.inputs
            for layer in range(job.layers):
                weights = rest[_STEP_WORDS + STEP_WEIGHTS * layer :]
                offset = (layer * job.rows + row) * itemsize
                h, h_out = job.h_0 + offset * outputs, h_n + offset * outputs
                _multiply(weights[0], x, inputs, from_x)
                _multiply(weights[1], h, outputs, from_h)
                operands[0], operands[1] = weights[2], weights[3]
                operands[4] = job.c_0 + offset * units if job.c_0 else h * job.carries
                operands[7] = np.int64(m.ctypes.data) if weights[4] else h_out
                operands[8] = c_n + offset * units if c_n else 0
                call_address(job.pointwise, (0, 1, call_record))
                if weights[4]:
                    projected = carray(pointer_to(h_out), outputs, real)
                    _multiply(weights[4], operands[7], units, projected)
                x, inputs = h_out, outputs
            result = carray(pointer_to(y + row * outputs * itemsize), outputs, real)
            for column, value in enumerate(carray(pointer_to(x), outputs, real)):
                result[column] = value
        _intrinsics.set_float_mode(mode)
        memory[0], scratch[0] = 0, 0  # Numba frees an array after its last use.

    return compile_routine(f"streaming_{itemsize}", run)

"""The memory in which a program keeps its state: *planes* of tiles that no other program touches.

Its threads meet at barriers, and between two barriers nothing is both read and written. So the
state has two copies, which trade places at each step.
"""

from typing import NamedTuple

import triton.language as tl

from backsweep.kernels.triton._memory import Columns, Rows, TensorArg, columns_of, load, store
from backsweep.kernels.triton._runtime import device_function

# Two each for h and c, one for the operand of the projection. One for each gate follows.
PLANES = tl.constexpr(5)


class Scratch(NamedTuple):
    """[ROWS, TILE] pointers to the first tile of each plane."""

    h: tl.tensor
    c: tl.tensor
    next_h: tl.tensor
    next_c: tl.tensor
    projected: tl.tensor
    z: tl.tensor


@device_function
def scratch_after(
    steps: tl.tensor,
    memory: tl.tensor,
    tiles: tl.tensor,
    GATES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> Scratch:
    plane = tiles * (ROWS * TILE)
    first = memory + tl.program_id(0).to(tl.int64) * (PLANES + GATES) * plane
    first += tl.arange(0, ROWS)[:, None] * TILE + tl.arange(0, TILE)[None, :]
    now, then = first + steps % 2 * 2 * plane, first + (steps + 1) % 2 * 2 * plane
    return Scratch(now, now + plane, then, then + plane, first + 4 * plane, first + 5 * plane)


@device_function
def read_state(
    scratch: Scratch, h: TensorArg, c: TensorArg, rows: Rows, outputs: tl.tensor, units: tl.tensor
) -> None:
    TILE: tl.constexpr = scratch.h.shape[1]
    for tile in range((units - 1) // TILE + 1):  # A projection is narrower.
        offset = tile * scratch.h.numel
        tl.store(scratch.h + offset, load(h, rows, columns_of(tile, outputs, TILE)))
        tl.store(scratch.c + offset, load(c, rows, columns_of(tile, units, TILE)))
    tl.debug_barrier()


@device_function
def write_state(
    scratch: Scratch, h: TensorArg, c: TensorArg, rows: Rows, outputs: tl.tensor, units: tl.tensor
) -> None:
    TILE: tl.constexpr = scratch.h.shape[1]
    for tile in range((outputs - 1) // TILE + 1):
        store(h, rows, columns_of(tile, outputs, TILE), tl.load(scratch.h + tile * scratch.h.numel))
    for tile in range((units - 1) // TILE + 1):
        store(c, rows, columns_of(tile, units, TILE), tl.load(scratch.c + tile * scratch.c.numel))


@device_function
def advance(
    pointers: tl.tensor, token: Rows, columns: Columns, value: tl.tensor, old: tl.tensor
) -> None:
    # Padding keeps its zeros, which an infinity elsewhere in the row would turn into NaN.
    tl.store(pointers, tl.where(token.live & (columns.index < columns.width), value, old))

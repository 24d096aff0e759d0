"""What a sweep does at a tile of tokens, between its products. Both kinds of kernel call these."""

from typing import NamedTuple

import triton.language as tl

from backsweep.kernels.triton import _cells as cells
from backsweep.kernels.triton._jit import device_function
from backsweep.kernels.triton._memory import (
    ColumnTile,
    RowTile,
    TensorArg,
    load,
    load_blocks,
    store,
    store_blocks,
)


class PrimalArguments(NamedTuple):
    """A `Primals`'s values. Drives and trajectories arrive as themselves, made of `TensorArg`s."""

    z: TensorArg
    c: TensorArg


@device_function
def apply_cell(
    from_h: tl.tuple,
    c: tl.tensor,
    token: RowTile,
    columns: ColumnTile,
    primals: PrimalArguments,
    tangents: tl.tuple,
    out: tl.tuple,
    TANGENT: tl.constexpr,
    CELL: tl.constexpr,
) -> tl.tuple:
    """Record what enters the cell, and return its hidden value and the next carry.

    The forward sweep's drive is what the input and the biases add to `z`.
    """
    BLOCKS: tl.constexpr = 4 if len(from_h) > 1 else 1
    z = load_blocks(tangents.z, token, columns, BLOCKS)
    z, c = cells.add_hidden_side(z, from_h, token.continues, CELL), tl.where(token.continues, c, 0)
    store_blocks(out.z, token, columns, z)
    if TANGENT:
        at_z = load_blocks(primals.z, token, columns, BLOCKS)
        m, c_out = cells.jvp(at_z, load(primals.c, token, columns), z, c, CELL)
        c_out += load(tangents.c_out, token, columns)
    else:
        m, c_out = cells.step(z, c, CELL)
    store(out.c, token, columns, c)
    return m, c_out


@device_function
def emit_output(
    y: tl.tensor,
    h: tl.tensor,
    token: RowTile,
    columns: ColumnTile,
    tangents: tl.tuple,
    out: tl.tuple,
    TANGENT: tl.constexpr,
) -> tl.tensor:
    """Record the step's output, and the state `h` that entered it. Return the output."""
    if TANGENT:
        y += load(tangents.y, token, columns)
    store(out.h, token, columns, tl.where(token.continues, h, 0))
    store(out.y, token, columns, y)
    return y


@device_function
def output_vjp(
    h: tl.tensor, token: RowTile, columns: ColumnTile, cotangent: tl.tuple, out: tl.tuple
) -> tl.tensor:
    """Record and return the whole cotangent of the step's output, given `h` from later steps."""
    y = h + load(cotangent.y, token, columns)
    store(out.y, token, columns, y)
    return y


@device_function
def cell_vjp(
    m: tl.tensor,
    c_out: tl.tensor,
    token: RowTile,
    columns: ColumnTile,
    primals: PrimalArguments,
    cotangent: tl.tuple,
    out: tl.tuple,
    CELL: tl.constexpr,
) -> tl.tuple:
    """Record the cotangent of `z`. Return the blocks of it that `weight_hh` feeds, and `c`'s."""
    BLOCKS: tl.constexpr = 4 if CELL == "LSTM" or CELL == "GRU" else 1
    at_z, at_c = load_blocks(primals.z, token, columns, BLOCKS), load(primals.c, token, columns)
    store(out.c_out, token, columns, c_out)
    z, c = cells.vjp(at_z, at_c, m, c_out, CELL)
    z = cells.add(z, load_blocks(cotangent.z, token, columns, BLOCKS))
    store_blocks(out.z, token, columns, z)
    c = tl.where(token.continues, c + load(cotangent.c, token, columns), 0)
    return cells.hidden_side(z, CELL), c


@device_function
def state_vjp(
    from_z: tl.tensor, token: RowTile, columns: ColumnTile, cotangent: tl.tuple
) -> tl.tensor:
    """Return the cotangent of the state before the step, given what came through `weight_hh`."""
    return tl.where(token.continues, load(cotangent.h, token, columns) + from_z, 0)

"""What a sweep does at a tile of tokens, between its products. Both kinds of kernel call these.

`primals` is the `z` and `c` of the forward sweep. The other records of the kernel interface arrive
whole, with a `TensorArg` in place of each tensor.
"""

import triton.language as tl

from backsweep.kernels.triton._memory import Columns, Rows, load, load_blocks, store, store_blocks
from backsweep.kernels.triton._runtime import device_function


@device_function
def _add(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    blocks: tl.tuple = ()
    for block in tl.static_range(len(first)):
        blocks += (first[block] + second[block],)
    return blocks


@device_function
def apply_cell(
    from_h: tl.tuple,
    c: tl.tensor,
    token: Rows,
    columns: Columns,
    primals: tl.tuple,
    tangents: tl.tuple,
    out: tl.tuple,
    TANGENT: tl.constexpr,
    CELL: tl.constexpr,
) -> tl.tuple:
    """Record what enters the cell, and return its hidden value and the next carry.

    In a forward sweep, `tangents.z` is what the input and the biases add to `z`.
    """
    z = load_blocks(tangents.z, token, columns, CELL.blocks)
    z = CELL.combine(z, [tl.where(token.continues, block, 0) for block in from_h])
    c = tl.where(token.continues, c, 0)
    store_blocks(out.z, token, columns, z)
    if TANGENT:
        at_z = load_blocks(primals[0], token, columns, CELL.blocks)
        m, c_out = CELL.jvp(at_z, load(primals[1], token, columns), z, c)
        c_out += load(tangents.c_out, token, columns)
    else:
        m, c_out = CELL.step(z, c)
    store(out.c, token, columns, c)
    return m, c_out


@device_function
def emit_output(
    y: tl.tensor,
    h: tl.tensor,
    token: Rows,
    columns: Columns,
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
    h: tl.tensor, token: Rows, columns: Columns, cotangent: tl.tuple, out: tl.tuple
) -> tl.tensor:
    """Record and return the whole cotangent of the step's output, given `h` from later steps."""
    y = h + load(cotangent.y, token, columns)
    store(out.y, token, columns, y)
    return y


@device_function
def cell_vjp(
    m: tl.tensor,
    c_out: tl.tensor,
    token: Rows,
    columns: Columns,
    primals: tl.tuple,
    cotangent: tl.tuple,
    out: tl.tuple,
    CELL: tl.constexpr,
) -> tl.tuple:
    """Record the cotangent of `z`. Return the blocks of it that `weight_hh` feeds, and `c`'s."""
    at_z, at_c = (
        load_blocks(primals[0], token, columns, CELL.blocks),
        load(primals[1], token, columns),
    )
    store(out.c_out, token, columns, c_out)
    z, c = CELL.vjp(at_z, at_c, m, c_out)
    z = _add(z, load_blocks(cotangent.z, token, columns, CELL.blocks))
    store_blocks(out.z, token, columns, z)
    c = tl.where(token.continues, c + load(cotangent.c, token, columns), 0)
    return CELL.hidden_side(z), c


@device_function
def state_vjp(from_z: tl.tensor, token: Rows, columns: Columns, cotangent: tl.tuple) -> tl.tensor:
    """Return the cotangent of the state before the step, given what came through `weight_hh`."""
    return tl.where(token.continues, load(cotangent.h, token, columns) + from_z, 0)

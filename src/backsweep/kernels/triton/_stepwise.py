"""The kernels that take one step, between the matrix products of a library.

A program has a tile of rows and columns, so a few wide rows still fill the GPU. `done` counts the
steps before this one. Without a projection, a step is one product and one kernel.
"""

from typing import NamedTuple

import triton.language as tl

from backsweep.kernels.triton._memory import (
    Columns,
    Rows,
    TensorArg,
    columns_of,
    load,
    load_blocks,
    own_rows,
    store,
    store_blocks,
    tokens_at,
)
from backsweep.kernels.triton._runtime import device_function, kernel
from backsweep.kernels.triton._tokens import (
    apply_cell,
    cell_vjp,
    emit_output,
    output_vjp,
    state_vjp,
)

ROWS, TILE = tl.constexpr(2), tl.constexpr(128)


class Buffers(NamedTuple):
    """What lasts from one launch to the next, with a row for each of the state's."""

    h: TensorArg
    c: TensorArg
    into_hh: TensorArg  # the left operand of the product with weight_hh, in the products' dtype
    from_hh: TensorArg  # its result
    into_hr: TensorArg
    from_hr: TensorArg


@device_function
def _tokens(done: tl.tensor, rows: Rows, timeline: tl.tuple) -> Rows:
    """Return the tokens of a step. None exists before the first step or after the last."""
    schedule, reverse, steps, batch, tokens = timeline
    inside = (done >= 0) & (done < steps)
    exists = rows.exists & inside
    step = tl.where(inside, tl.where(reverse, steps - 1 - done, done), 0)
    rows = Rows(rows.index, rows.group, rows.group_start, exists, exists, exists)
    return tokens_at(step, rows, schedule, batch, tokens)


@device_function
def _advance(
    state: TensorArg, rows: Rows, token: Rows, columns: Columns, new: tl.tensor, old: tl.tensor
) -> tl.tensor:
    value = tl.where(token.live, new, old)
    tl.debug_barrier()  # The state is updated in place, so every thread must have read it.
    store(state, rows, columns, value)
    return value


@kernel
def forward(
    primals: tl.tuple,
    tangents: tl.tuple,
    out: tl.tuple,
    buffers: Buffers,
    schedule: tl.tuple,
    reverse: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    set_rows: tl.tensor,
    width: tl.tensor,
    done: tl.tensor,
    TANGENT: tl.constexpr,
    CELL: tl.constexpr,
    AT_CELL: tl.constexpr,
    AT_OUTPUT: tl.constexpr,
) -> None:
    """A step of the forward or tangent sweep, or the part of it on one side of a projection."""
    rows, _ = own_rows(batch, set_rows, ROWS)
    columns = columns_of(tl.program_id(1), width, TILE)
    token = _tokens(done, rows, (schedule, reverse, steps, batch, tokens))
    if AT_CELL:
        from_h = load_blocks(buffers.from_hh, rows, columns, CELL.gates)
        c = load(buffers.c, rows, columns)
        y, c_out = apply_cell(from_h, c, token, columns, primals, tangents, out, TANGENT, CELL)
        _advance(buffers.c, rows, token, columns, c_out, c)
    else:
        y = load(buffers.from_hr, rows, columns)
    if AT_OUTPUT:
        h = load(buffers.h, rows, columns)
        y = emit_output(y, h, token, columns, tangents, out, TANGENT)
        store(buffers.into_hh, rows, columns, _advance(buffers.h, rows, token, columns, y, h))
    else:
        store(buffers.into_hr, rows, columns, y)


@kernel
def adjoint(
    primals: tl.tuple,
    cotangent: tl.tuple,
    out: tl.tuple,
    buffers: Buffers,
    schedule: tl.tuple,
    reverse: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    set_rows: tl.tensor,
    width: tl.tensor,
    done: tl.tensor,
    CELL: tl.constexpr,
    AT_CELL: tl.constexpr,
    AT_OUTPUT: tl.constexpr,
) -> None:
    """The transpose of `forward`.

    A step ends with a product, which the next launch takes in. So one more follows the last step.
    """
    rows, _ = own_rows(batch, set_rows, ROWS)
    columns = columns_of(tl.program_id(1), width, TILE)
    timeline = schedule, reverse, steps, batch, tokens
    token = _tokens(steps - 1 - done, rows, timeline)
    if AT_OUTPUT:
        later = _tokens(steps - done, rows, timeline)
        h = state_vjp(load(buffers.from_hh, rows, columns), later, columns, cotangent)
        h = _advance(buffers.h, rows, later, columns, h, load(buffers.h, rows, columns))
        m = output_vjp(h, token, columns, cotangent, out)
    else:
        m = load(buffers.from_hr, rows, columns)
    if AT_CELL:
        c_out = load(buffers.c, rows, columns)
        gates, c = cell_vjp(m, c_out, token, columns, primals, cotangent, out, CELL)
        store_blocks(buffers.into_hh, rows, columns, gates)
        _advance(buffers.c, rows, token, columns, c, c_out)
    else:
        store(buffers.into_hr, rows, columns, m)

"""The kernels. A program takes `ROWS` rows through every step, and never waits for another."""

from typing import NamedTuple

import triton.language as tl

from backsweep.kernels.triton import _cells as cells
from backsweep.kernels.triton._jit import device_function, kernel
from backsweep.kernels.triton._memory import (
    Columns,
    Operand,
    Place,
    columns_of,
    load,
    load_blocks,
    own_rows,
    store,
    store_blocks,
    tokens_at,
)
from backsweep.kernels.triton._products import multiply, open_matrix
from backsweep.kernels.triton._scratch import (
    Scratch,
    advance,
    read_state,
    scratch_after,
    write_state,
)


class PointOperands(NamedTuple):
    """A `Point`. Drives and trajectories arrive as themselves, with an `Operand` in each field."""

    z: Operand
    c: Operand
    weight_hh: tl.tensor  # as `open_matrix` takes it
    weight_hr: tl.tensor


@device_function
def _tile_count(width: tl.tensor, TILE: tl.constexpr, RESIDENT: tl.constexpr) -> tl.tensor:
    return 1 if RESIDENT else (width - 1) // TILE + 1


@device_function
def _emit(
    y: tl.tensor,
    tile: tl.tensor,
    outputs: tl.tensor,
    token: Place,
    scratch: Scratch,
    drive: tl.tuple,
    out: tl.tuple,
    TANGENT: tl.constexpr,
) -> None:
    """Make `y` a tile of the step's output, and of the next hidden state."""
    columns, h = columns_of(tile, outputs, y.shape[1]), tl.load(scratch.h + tile * y.numel)
    if TANGENT:
        y += load(drive.y, token, columns)
    store(out.h, token, columns, tl.where(token.continues, h, 0))
    store(out.y, token, columns, y)
    advance(scratch.next_h + tile * y.numel, token, columns, y, h)


@kernel
def onward(
    point: PointOperands,
    drive: tl.tuple,
    out: tl.tuple,
    memory: tl.tensor,
    schedule: tl.tuple,
    reverse: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    set_rows: tl.tensor,
    units: tl.tensor,
    outputs: tl.tensor,
    TANGENT: tl.constexpr,
    CELL: tl.constexpr,
    PROJECTS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    """The tangent sweep, or the forward one: its drive is what the input and biases add to `z`."""
    GATES: tl.constexpr = 4 if CELL == "LSTM" else 3 if CELL == "GRU" else 1
    BLOCKS: tl.constexpr = 4 if GATES > 1 else 1
    rows, weight_set = own_rows(batch, set_rows, ROWS)
    tiles, output_tiles = _tile_count(units, TILE, RESIDENT), _tile_count(outputs, TILE, RESIDENT)
    hh = open_matrix(point.weight_hh, weight_set, output_tiles, tiles, 1, GATES, TILE, RESIDENT)
    if PROJECTS:
        hr = open_matrix(point.weight_hr, weight_set, tiles, output_tiles, 1, 1, TILE, RESIDENT)
    initial = scratch_after(0, memory, tiles, ROWS, TILE)
    read_state(initial, drive.h_0, drive.c_0, rows, outputs, units)

    for done in range(steps):
        scratch = scratch_after(done, memory, tiles, ROWS, TILE)
        token = tokens_at(tl.where(reverse, steps - 1 - done, done), rows, schedule, batch, tokens)
        for tile in range(tiles):
            columns, offset = columns_of(tile, units, TILE), tile * (ROWS * TILE)
            z, old_c = load_blocks(drive.z, token, columns, BLOCKS), tl.load(scratch.c + offset)
            from_h = multiply(scratch.h, hh, tile, GATES, PRECISION)
            z = cells.add_hidden_side(z, from_h, token.continues, CELL)
            c = tl.where(token.continues, old_c, 0)
            store_blocks(out.z, token, columns, z)
            if TANGENT:
                at_z = load_blocks(point.z, token, columns, BLOCKS)
                m, c_out = cells.push(at_z, load(point.c, token, columns), z, c, CELL)
                c_out += load(drive.c_out, token, columns)
            else:
                m, c_out = cells.step(z, c, CELL)
            store(out.c, token, columns, c)
            advance(scratch.next_c + offset, token, columns, c_out, old_c)
            if PROJECTS:
                tl.store(scratch.projected + offset, m)
            else:
                _emit(m, tile, outputs, token, scratch, drive, out, TANGENT)
        if PROJECTS:
            tl.debug_barrier()
            for tile in range(output_tiles):
                y = multiply(scratch.projected, hr, tile, 1, PRECISION)[0]
                _emit(y, tile, outputs, token, scratch, drive, out, TANGENT)
        tl.debug_barrier()

    final = scratch_after(steps, memory, tiles, ROWS, TILE)
    write_state(final, out.h_n, out.c_n, rows, outputs, units)


@device_function
def _receive(
    h: tl.tensor, token: Place, columns: Columns, cotangent: tl.tuple, out: tl.tuple
) -> tl.tensor:
    """Return the whole cotangent of a tile of the step's output, and record it."""
    y = tl.load(h) + load(cotangent.y, token, columns)
    store(out.y, token, columns, y)
    return y


@kernel
def adjoint(
    point: PointOperands,
    cotangent: tl.tuple,
    out: tl.tuple,
    memory: tl.tensor,
    schedule: tl.tuple,
    reverse: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    set_rows: tl.tensor,
    units: tl.tensor,
    outputs: tl.tensor,
    CELL: tl.constexpr,
    PROJECTS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    """The transpose of the tangent sweep. `h`, `c`, `m` and `z` name cotangents here."""
    GATES: tl.constexpr = 4 if CELL == "LSTM" else 3 if CELL == "GRU" else 1
    BLOCKS: tl.constexpr = 4 if GATES > 1 else 1
    rows, weight_set = own_rows(batch, set_rows, ROWS)
    tiles, output_tiles = _tile_count(units, TILE, RESIDENT), _tile_count(outputs, TILE, RESIDENT)
    hh = open_matrix(point.weight_hh, weight_set, tiles, output_tiles, GATES, 1, TILE, RESIDENT)
    if PROJECTS:
        hr = open_matrix(point.weight_hr, weight_set, output_tiles, tiles, 1, 1, TILE, RESIDENT)
    initial = scratch_after(0, memory, tiles, ROWS, TILE)
    read_state(initial, cotangent.h_n, cotangent.c_n, rows, outputs, units)

    for done in range(steps):
        scratch = scratch_after(done, memory, tiles, ROWS, TILE)
        token = tokens_at(tl.where(reverse, done, steps - 1 - done), rows, schedule, batch, tokens)
        if PROJECTS:
            for tile in range(output_tiles):
                columns, offset = columns_of(tile, outputs, TILE), tile * (ROWS * TILE)
                y = _receive(scratch.h + offset, token, columns, cotangent, out)
                tl.store(scratch.projected + offset, y)
            tl.debug_barrier()
        for tile in range(tiles):
            columns, offset = columns_of(tile, units, TILE), tile * (ROWS * TILE)
            at_z, at_c = load_blocks(point.z, token, columns, BLOCKS), load(point.c, token, columns)
            if PROJECTS:
                m = multiply(scratch.projected, hr, tile, 1, PRECISION)[0]
            else:
                m = _receive(scratch.h + offset, token, columns, cotangent, out)
            c_out = tl.load(scratch.c + offset)
            store(out.c_out, token, columns, c_out)
            z, c = cells.pull(at_z, at_c, m, c_out, CELL)
            z = cells.add(z, load_blocks(cotangent.z, token, columns, BLOCKS))
            store_blocks(out.z, token, columns, z)
            c = tl.where(token.continues, c + load(cotangent.c, token, columns), 0)
            advance(scratch.next_c + offset, token, columns, c, c_out)
            gates = cells.hidden_side(z, CELL)
            for gate in tl.static_range(GATES):
                tl.store(scratch.z + gate * tiles * (ROWS * TILE) + offset, gates[gate])
        tl.debug_barrier()
        for tile in range(output_tiles):
            columns, offset = columns_of(tile, outputs, TILE), tile * (ROWS * TILE)
            h = load(cotangent.h, token, columns) + multiply(scratch.z, hh, tile, 1, PRECISION)[0]
            h = tl.where(token.continues, h, 0)
            advance(scratch.next_h + offset, token, columns, h, tl.load(scratch.h + offset))
        tl.debug_barrier()

    final = scratch_after(steps, memory, tiles, ROWS, TILE)
    write_state(final, out.h_0, out.c_0, rows, outputs, units)


@kernel
def scan(
    scale: Operand,
    shift: Operand,
    initial: Operand,
    entering: Operand,
    final: Operand,
    schedule: tl.tuple,
    reverse: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    units: tl.tensor,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Units are independent here, so each tile of them has a program, and needs no scratch."""
    rows, _ = own_rows(batch, batch, ROWS)
    columns = columns_of(tl.program_id(1), units, TILE)
    state = load(initial, rows, columns)
    for done in range(steps):
        token = tokens_at(tl.where(reverse, steps - 1 - done, done), rows, schedule, batch, tokens)
        kept = tl.where(token.continues, state, 0)
        store(entering, token, columns, kept)
        scaled = tl.where(scale.present, load(scale, token, columns) * kept, 0)
        state = tl.where(token.live, scaled + load(shift, token, columns), state)
    store(final, rows, columns, state)

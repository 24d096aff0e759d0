"""The kernels of a whole sweep. A program takes `ROWS` rows through every step, on its own."""

import triton.language as tl

from backsweep.kernels.triton._memory import Rows, columns_of, load, own_rows, store, tokens_at
from backsweep.kernels.triton._products import multiply, open_matrix
from backsweep.kernels.triton._runtime import device_function, kernel
from backsweep.kernels.triton._scratch import (
    Scratch,
    advance,
    read_state,
    scratch_after,
    write_state,
)
from backsweep.kernels.triton._tokens import (
    apply_cell,
    cell_vjp,
    emit_output,
    output_vjp,
    state_vjp,
)


@device_function
def _tile_count(width: tl.tensor, TILE: tl.constexpr, RESIDENT: tl.constexpr) -> tl.tensor:
    return 1 if RESIDENT else (width - 1) // TILE + 1


@device_function
def _emit(
    y: tl.tensor,
    tile: tl.tensor,
    outputs: tl.tensor,
    token: Rows,
    scratch: Scratch,
    tangents: tl.tuple,
    out: tl.tuple,
    TANGENT: tl.constexpr,
) -> None:
    """Make `y` a tile of the step's output, and of the next hidden state."""
    columns, h = columns_of(tile, outputs, y.shape[1]), tl.load(scratch.h + tile * y.numel)
    y = emit_output(y, h, token, columns, tangents, out, TANGENT)
    advance(scratch.next_h + tile * y.numel, token, columns, y, h)


@kernel
def forward(
    primals: tl.tuple,
    tangents: tl.tuple,
    out: tl.tuple,
    weights: tl.tuple,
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
    """The forward or tangent sweep. `weights` are `hh` and `hr`, as `open_matrix` takes them."""
    GATES: tl.constexpr = CELL.gates
    rows, weight_set = own_rows(batch, set_rows, ROWS)
    tiles, output_tiles = _tile_count(units, TILE, RESIDENT), _tile_count(outputs, TILE, RESIDENT)
    hh = open_matrix(weights[0], weight_set, output_tiles, tiles, 1, GATES, TILE, RESIDENT)
    if PROJECTS:
        hr = open_matrix(weights[1], weight_set, tiles, output_tiles, 1, 1, TILE, RESIDENT)
    initial = scratch_after(0, memory, tiles, GATES, ROWS, TILE)
    read_state(initial, tangents.h_0, tangents.c_0, rows, outputs, units)

    for done in range(steps):
        scratch = scratch_after(done, memory, tiles, GATES, ROWS, TILE)
        token = tokens_at(tl.where(reverse, steps - 1 - done, done), rows, schedule, batch, tokens)
        for tile in range(tiles):
            columns, offset = columns_of(tile, units, TILE), tile * (ROWS * TILE)
            from_h, c = multiply(scratch.h, hh, tile, GATES, PRECISION), tl.load(scratch.c + offset)
            m, c_out = apply_cell(from_h, c, token, columns, primals, tangents, out, TANGENT, CELL)
            advance(scratch.next_c + offset, token, columns, c_out, c)
            if PROJECTS:
                tl.store(scratch.projected + offset, m)
            else:
                _emit(m, tile, outputs, token, scratch, tangents, out, TANGENT)
        if PROJECTS:
            tl.debug_barrier()
            for tile in range(output_tiles):
                y = multiply(scratch.projected, hr, tile, 1, PRECISION)[0]
                _emit(y, tile, outputs, token, scratch, tangents, out, TANGENT)
        tl.debug_barrier()

    final = scratch_after(steps, memory, tiles, GATES, ROWS, TILE)
    write_state(final, out.h_n, out.c_n, rows, outputs, units)


@kernel
def adjoint(
    primals: tl.tuple,
    cotangent: tl.tuple,
    out: tl.tuple,
    weights: tl.tuple,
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
    GATES: tl.constexpr = CELL.gates
    rows, weight_set = own_rows(batch, set_rows, ROWS)
    tiles, output_tiles = _tile_count(units, TILE, RESIDENT), _tile_count(outputs, TILE, RESIDENT)
    hh = open_matrix(weights[0], weight_set, tiles, output_tiles, GATES, 1, TILE, RESIDENT)
    if PROJECTS:
        hr = open_matrix(weights[1], weight_set, output_tiles, tiles, 1, 1, TILE, RESIDENT)
    initial = scratch_after(0, memory, tiles, GATES, ROWS, TILE)
    read_state(initial, cotangent.h_n, cotangent.c_n, rows, outputs, units)

    for done in range(steps):
        scratch = scratch_after(done, memory, tiles, GATES, ROWS, TILE)
        token = tokens_at(tl.where(reverse, done, steps - 1 - done), rows, schedule, batch, tokens)
        if PROJECTS:
            for tile in range(output_tiles):
                columns, offset = columns_of(tile, outputs, TILE), tile * (ROWS * TILE)
                y = output_vjp(tl.load(scratch.h + offset), token, columns, cotangent, out)
                tl.store(scratch.projected + offset, y)
            tl.debug_barrier()
        for tile in range(tiles):
            columns, offset = columns_of(tile, units, TILE), tile * (ROWS * TILE)
            if PROJECTS:
                m = multiply(scratch.projected, hr, tile, 1, PRECISION)[0]
            else:
                m = output_vjp(tl.load(scratch.h + offset), token, columns, cotangent, out)
            c_out = tl.load(scratch.c + offset)
            gates, c = cell_vjp(m, c_out, token, columns, primals, cotangent, out, CELL)
            advance(scratch.next_c + offset, token, columns, c, c_out)
            for gate in tl.static_range(GATES):
                tl.store(scratch.z + gate * tiles * (ROWS * TILE) + offset, gates[gate])
        tl.debug_barrier()
        for tile in range(output_tiles):
            columns, offset = columns_of(tile, outputs, TILE), tile * (ROWS * TILE)
            from_z = multiply(scratch.z, hh, tile, 1, PRECISION)[0]
            h = state_vjp(from_z, token, columns, cotangent)
            advance(scratch.next_h + offset, token, columns, h, tl.load(scratch.h + offset))
        tl.debug_barrier()

    final = scratch_after(steps, memory, tiles, GATES, ROWS, TILE)
    write_state(final, out.h_0, out.c_0, rows, outputs, units)


@kernel
def scan(
    tensors: tl.tuple,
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
    scale, shift, initial, entering, final = tensors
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

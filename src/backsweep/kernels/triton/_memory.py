"""Where a program's rows and tokens are in the tensors of a sweep. Offsets have 64 bits."""

from typing import Any, NamedTuple

import triton.language as tl

from backsweep.kernels.triton._runtime import device_function


class TensorArg(NamedTuple):
    """A contiguous tensor. Its flags are read at run time, so they cause no compilation."""

    data: Any
    present: Any  # if not, it reads as zero and ignores writes
    grouped: Any


class Rows(NamedTuple):
    """A row of a state, or a token, for each row of a program. Every field is [ROWS, 1]."""

    index: tl.tensor  # in an operand without a group axis
    group: tl.tensor
    group_start: tl.tensor
    exists: tl.tensor
    live: tl.tensor
    continues: tl.tensor  # false at a reset


class Columns(NamedTuple):
    """One tile of the columns of a block."""

    index: tl.tensor  # [1, TILE]
    width: tl.tensor


@device_function
def own_rows(batch: tl.tensor, set_rows: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Return this program's rows, and which set of weights they use.

    Groups that share their weights make one set of `set_rows` rows, so they fill the same tiles.
    """
    program, programs_a_set = tl.program_id(0).to(tl.int64), (set_rows - 1) // ROWS + 1
    weight_set = program // programs_a_set
    in_set = program % programs_a_set * ROWS + tl.arange(0, ROWS)[:, None]
    row, exists = weight_set * set_rows + in_set, in_set < set_rows
    group = row // batch
    return Rows(row % batch, group, group * batch, exists, exists, exists), weight_set


@device_function
def tokens_at(
    step: tl.tensor, rows: Rows, schedule: tl.tuple, batch: tl.tensor, tokens: tl.tensor
) -> Rows:
    live, reset, starts = schedule
    first = tl.load(starts.data + step, starts.present, step * batch)
    end = tl.load(starts.data + step + 1, starts.present, first + batch)
    index = first + rows.index
    exists = rows.exists & (index < end)
    rows = Rows(index, rows.group, rows.group * tokens, exists, exists, exists)
    is_live = exists & (tl.load(_row_start(live, rows, 1), exists & live.present, 1) != 0)
    continues = tl.load(_row_start(reset, rows, 1), exists & reset.present, 0) == 0
    return Rows(index, rows.group, rows.group_start, exists, is_live, continues)


@device_function
def columns_of(tile: tl.tensor, width: tl.tensor, TILE: tl.constexpr) -> Columns:
    return Columns(tile * TILE + tl.arange(0, TILE)[None, :], width)


@device_function
def _row_start(tensor: TensorArg, rows: Rows, width: tl.tensor) -> tl.tensor:
    return tensor.data + (tl.where(tensor.grouped, rows.group_start, 0) + rows.index) * width


@device_function
def load_blocks(tensor: TensorArg, rows: Rows, columns: Columns, BLOCKS: tl.constexpr) -> tl.tuple:
    """Return a tile of each block of `tensor`, whether or not the rows are live."""
    pointers = _row_start(tensor, rows, BLOCKS * columns.width) + columns.index
    mask = (rows.exists & tensor.present) & (columns.index < columns.width)
    blocks: tl.tuple = ()
    for block in tl.static_range(BLOCKS):
        blocks += (tl.load(pointers + block * columns.width, mask, 0),)
    return blocks


@device_function
def store_blocks(tensor: TensorArg, rows: Rows, columns: Columns, blocks: tl.tuple) -> None:
    """Write a tile of each block of `tensor`, zero in the rows that are not live."""
    if tensor.present:
        pointers = _row_start(tensor, rows, len(blocks) * columns.width) + columns.index
        mask = rows.exists & (columns.index < columns.width)
        for block in tl.static_range(len(blocks)):
            value = tl.where(rows.live, blocks[block], 0)
            tl.store(pointers + block * columns.width, value, mask)


@device_function
def load(tensor: TensorArg, rows: Rows, columns: Columns) -> tl.tensor:
    return load_blocks(tensor, rows, columns, 1)[0]


@device_function
def store(tensor: TensorArg, rows: Rows, columns: Columns, value: tl.tensor) -> None:
    store_blocks(tensor, rows, columns, (value,))

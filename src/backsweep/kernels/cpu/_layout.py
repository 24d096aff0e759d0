"""The records that Python, the driver and the instructions share. Strides are in bytes."""

from typing import Any

import numpy as np

MAX_ROWS = 96  # in a block
MAX_OPERANDS = 12  # of an instruction
CACHE_LINE = 64

# A selected row has four indices. An operand's `stride` multiplies one of the first three.
TOKEN, ROW, SLOT, GROUP = range(4)

# When an instruction runs, and so on which rows: at each step on its live, reset or dead rows,
# or on all of them, before the first step or after the last.
LIVE, RESET, DEAD, START, END = range(5)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _record(words: str, *tables: tuple[str, Any, tuple[int, int]]) -> np.dtype[np.void]:
    return np.dtype([*((name, np.int64) for name in words.split()), *tables])


# An absent operand is all zeros. One in the scratch has an address relative to its start.
OPERAND = _record("address group_stride stride index")

# A matrix product has `panels` of `weights`, `depth` deep; a pointwise function has a `width`.
INSTRUCTION = _record(
    "routine when first_operand operands width panels depth weights weights_stride"
)

JOB = _record(
    "routine guard parallel_for instructions instruction_count operands operand_count"
    " batch steps reverse offsets live live_stride reset reset_stride"
    " bounds block_rows grouped split_panels workspace workspace_stride"
)

# One instruction at one step: `addresses[i, j]` is where operand i keeps row j.
CALL = _record(
    "routine rows width depth weights", ("addresses", np.int64, (MAX_OPERANDS, MAX_ROWS))
)

TABLE_OFFSET = CALL.itemsize - 8 * MAX_OPERANDS * MAX_ROWS

SELECTION = _record("size", ("indices", np.int64, (GROUP + 1, MAX_ROWS)))

# A task's workspace holds a CALL, a SELECTION for each `when` up to START, and then its scratch.
SELECTIONS_OFFSET = CALL.itemsize
SCRATCH_OFFSET = round_up(SELECTIONS_OFFSET + (START + 1) * SELECTION.itemsize, CACHE_LINE)

"""The records that Python, the time loop and the instructions share. Strides are in bytes."""

from typing import Any

import numpy as np

MAX_ROWS = 96  # in a block
MAX_OPERANDS = 12  # of an instruction
MAX_SPANS = 16  # more than the tensors of any sweep that have a row for each token
CACHE_LINE = 64

# A selected row has four indices. An operand's `stride` multiplies one of the first three.
TOKEN, ROW, SLOT, GROUP = range(4)

# When an instruction runs, and so on which rows: at each step on its live, reset or dead rows,
# or on all of them, before the first step or after the last.
LIVE, RESET, DEAD, START, END = range(5)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def record(words: str, *tables: tuple[str, Any, tuple[int, ...]]) -> np.dtype[np.void]:
    return np.dtype([*((name, np.int64) for name in words.split()), *tables])


# An absent operand is all zeros. One in the scratch has an address relative to its start.
OPERAND = record("address group_stride stride index")

# `operands` are positions in the job's table. A pointwise function works on `width` columns. A
# matrix product reads the operand `packed`, which `packer` fills from `matrix` before the sweep.
INSTRUCTION = record(
    "routine when width depth panels matrix packed packer operand_count",
    ("operands", np.int64, (MAX_OPERANDS,)),
)

# The table of `operands` starts with the absent operand and the schedule.
# `streams` has a bit for each position that is worth prefetching.
JOB = record(
    "routine guard parallel_for instructions instruction_count operands streams batch groups steps"
    " reverse offsets threads tasks bounds grouped split_panels workspace workspace_stride"
)
JOB_FIELDS = JOB.names or ()
ABSENT, LIVE_FLAGS, RESET_FLAGS = range(3)

# One instruction at one step: `addresses[i, j]` is where operand i keeps row j. A product also
# prefetches the first `spans` of `ahead`, each an address and a size, and may run `backwards`.
CALL = record(
    "routine rows width depth weights spans backwards",
    ("ahead", np.int64, (MAX_SPANS, 2)),
    ("addresses", np.int64, (MAX_OPERANDS, MAX_ROWS)),
)

# One matrix to pack.
PACKING = record("matrix group_stride stride packed width depth panels")

# Per-sample products of two factors, each [samples, tokens, width].
_FACTOR = record("address sample_stride token_stride width")
OUTER = record(
    "result out samples tokens groups bands tasks",
    *((name, _FACTOR, ()) for name in ("left", "right", "scratch")),
)

# The sums over tokens that are a layer's weight gradients. A panel is some columns of `z`, with
# the first row of each weight that feeds it, or -1.
WEIGHT_SUMS = record(
    "tasks token_parts panels count lines tokens z_stride memory z",
    ("factors", record("address stride width first_line weight bias"), (2,)),  # `x` and `h`
)
GATE_PANEL = record("column width", ("rows", np.int64, (2,)))

# One step of a stack. Each layer's weights follow it, and then `y`, `h_n` and `c_n`.
STEP = record("pointwise gates carries layers inputs units outputs rows x h_0 c_0")
STEP_WEIGHTS = 5

TABLE_OFFSET = CALL.itemsize - 8 * MAX_OPERANDS * MAX_ROWS

SELECTION = record("size", ("indices", np.int64, (GROUP + 1, MAX_ROWS)))

# A task's workspace holds a CALL, a SELECTION for each `when` up to START, and then its scratch.
SELECTIONS_OFFSET = CALL.itemsize
SCRATCH_OFFSET = round_up(SELECTIONS_OFFSET + (START + 1) * SELECTION.itemsize, CACHE_LINE)

"""The records that Python and the time loop share. Offsets and strides are in bytes."""

from backsweep.compiler.backends.rows._frame import Header
from backsweep.kernels.cpu import records

# The regions of memory in which a token has an address. The scan's inputs and results follow.
# A token has a frame of its own. The scratch is a task's, and holds nothing from token to token.
FRAME, SCRATCH, CONSTANTS, FIRST_TENSOR = range(4)

REGION = records.record("address group_stride step_stride row_stride")

# The strides of a weight, [blocks, k, m].
WEIGHT = records.record("block_stride down across")

# `count` consecutive instructions run on one token before the next. If it is 0, this is a product:
# its data is the regions of its source and target, the offset and stride of the target's lines,
# and the offset of each of the source's.
INSTRUCTION = records.record("routine data count lines window")

# A part of a weight, [depth, width], whose packed copy takes `size` bytes from `offset`.
WINDOW = records.record(
    "weight block is_transposed top depth left width itemsize panels offset size"
    " packer transposed_packer"
)

# `stages` holds the first instruction of each stage, and the end. A task's workspace is a CALL, the
# bases of a block's rows and of its tokens, and then, at the offsets here, its other memory.
JOB = records.record(
    " ".join(Header._fields)
    + " run_tasks run_product parallel_for threads splits_products groups steps reverse"
    " block_rows block_steps poll_steps regions region_count first_weight weights instructions"
    " stages windows window_count packed packed_copies first_state first_next_state state_offsets"
    " n_state workspace_stride scratch_at states_at frames_at state_stride frame_stride"
)

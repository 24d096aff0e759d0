"""A kernel that works out addresses as the sweeps do, and touches none of them."""

import torch
import triton
import triton.language as tl

from backsweep.kernels.triton import _memory


@triton.jit
def _last_token(argument, schedule, out, steps, batch, tokens, width):
    rows, _ = _memory.own_rows(batch, 4 * batch, 8)
    token = _memory.tokens_at(steps - 1, rows, schedule, batch, tokens)
    address = _memory._row_start(argument, token, width).to(tl.int64)
    tl.store(out + tl.arange(0, 8)[:, None], address - argument.data.to(tl.int64))


def last_token_offsets(steps, batch, width):
    """Return where the last step starts for the first eight rows of four groups."""
    yes, no, out = tl.constexpr(True), tl.constexpr(False), torch.zeros(8, dtype=torch.int64)
    argument = _memory.TensorArg(torch.empty(1, dtype=torch.uint8), yes, yes)
    schedule = (_memory.TensorArg(out, no, no),) * 3
    _last_token[(1,)](argument, schedule, out, steps, batch, steps * batch, width)
    return out.tolist()

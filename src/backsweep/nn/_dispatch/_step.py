"""One time step of a built-in cell, in torch operations, which have every gradient mode."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from backsweep import _torch
from backsweep.kernels import CELLS
from backsweep.nn._inputs._operands import Weights

# On a CPU these are the operations of `CELLS`, called from C++, which makes a step of
# benchmarks/streaming.py 1.1 to 1.35 times as fast. On a GPU they lack forward mode.
_NATIVE = {"GRU": torch.gru_cell, "RNN_TANH": torch.rnn_tanh_cell, "RNN_RELU": torch.rnn_relu_cell}


def cell_step(mode: str, weights: Weights, x: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    """Return the next `h`, with `c` for an LSTM. Each tensor is [B, features]."""
    is_lstm = mode == "LSTM"
    if x.is_cpu and weights.weight_hr is None and _torch.runs_plainly():
        if is_lstm:
            return list(torch.lstm_cell(x, list(state), *weights[:4]))
        return [_NATIVE[mode](x, state[0], *weights[:4])]
    cell = CELLS[mode]
    from_x = functional.linear(x, weights.weight_ih, weights.bias_ih).chunk(cell.gates, -1)
    from_h = functional.linear(state[0], weights.weight_hh, weights.bias_hh).chunk(cell.gates, -1)
    h, *c = cell.step(cell.combine(from_x, from_h) + ([state[-1]] if cell.carries else []))
    h = h if weights.weight_hr is None else functional.linear(h, weights.weight_hr)
    return [h, *c] if is_lstm else [h]

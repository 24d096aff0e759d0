"""Layers, directions and dropout: one sweep for each layer and direction."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from backsweep.kernels import CELLS, Cell, Inputs, choose_backend
from backsweep.nn._sequences import Sequences
from backsweep.recurrence import Plan, autocast_dtype, run_recurrence, without_autocast


class Weights(NamedTuple):
    """The parameters of one layer in one direction, as `torch.nn` has them."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None


def _inputs(cell: Cell, x: Tensor, weights: Weights, state: Sequence[Tensor]) -> Inputs:
    weight_ih, weight_hh, bias_ih, bias_hh, weight_hr = (
        None if weight is None else weight.to(x.dtype) for weight in weights
    )
    assert weight_ih is not None and weight_hh is not None
    bias = None
    if cell.name == "GRU":
        # Its blocks are the input's candidate, two gates, and the state's candidate.
        units = weight_hh.shape[1]
        weight_ih = weight_ih.roll(units, 0)
        if bias_ih is not None and bias_hh is not None:
            bias_ih = functional.pad(bias_ih.roll(units), (0, units))
            bias_hh = functional.pad(bias_hh, (units, 0))
    if bias_ih is not None and bias_hh is not None:
        bias = (bias_ih + bias_hh).unsqueeze(0)
    h_0 = state[0] if state else None
    c_0 = state[-1] if state and cell.carries else None
    return Inputs(x, weight_ih, weight_hh, bias, weight_hr, h_0, c_0)


def run_stack(
    mode: str,
    sequences: Sequences,
    weights: Sequence[Weights],
    initial: Sequence[Tensor],
    directions: int,
    dropout: float,
) -> tuple[Tensor, list[Tensor]]:
    """Return the output [N, directions * P] and the final `h`, with `c` for an LSTM.

    Args:
        weights: for each layer, those of each direction.
        initial: `h`, with `c` for an LSTM, each [len(weights), B, features]; empty for zeros.
    """
    x = sequences.tokens
    backend = choose_backend(x.device)
    # Rounding the state to 16 bits at every step would lose what a long sequence accumulates.
    precise = x.dtype == torch.float64
    result_dtype = x.dtype if precise else autocast_dtype(x.device) or x.dtype
    with without_autocast(x.device):
        x = x if precise else x.float()
        finals = []
        for first in range(0, len(weights), directions):
            if first and dropout:
                x = functional.dropout(x, dropout)
            outputs = []
            for index in range(first, first + directions):
                plan = Plan(mode, backend, sequences.batch, reverse=index > first)
                state = [tensor[index].to(x.dtype) for tensor in initial]
                inputs = _inputs(CELLS[mode], x, weights[index], state)
                y, h_n, c_n = run_recurrence(plan, sequences.schedule, inputs)
                outputs.append(y)
                finals.append([h_n, c_n] if mode == "LSTM" and c_n is not None else [h_n])
            x = outputs[0] if directions == 1 else torch.cat(outputs, 1)
        final = [torch.stack(states).to(result_dtype) for states in zip(*finals, strict=True)]
    return x.to(result_dtype), final

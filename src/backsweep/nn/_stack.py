"""Layers, directions and dropout: one sweep for each layer and direction."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from backsweep.kernels import CELLS, Inputs, choose_backend
from backsweep.nn._sequences import Sequences
from backsweep.recurrence import Plan, autocast_dtype, run_recurrence, without_autocast


class Weights(NamedTuple):
    """The parameters of one layer in one direction, as `torch.nn` has them."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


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
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    result_dtype = dtype if dtype == torch.float64 else autocast_dtype(x.device) or x.dtype
    with without_autocast(x.device):
        x, finals = _cast(x, dtype), []
        for first in range(0, len(weights), directions):
            if first and dropout:
                x = functional.dropout(x, dropout)
            outputs = []
            for index in range(first, first + directions):
                state = [_cast(tensor[index], dtype) for tensor in initial] or [None]
                carry = state[-1] if CELLS[mode].carries else None  # a GRU's is its h
                inputs = Inputs._make(
                    [x, *[_cast(w, dtype) for w in weights[index]], state[0], carry]
                )
                plan = Plan(mode, backend, sequences.batch, reverse=index > first)
                y, h_n, c_n = run_recurrence(plan, sequences.schedule, inputs)
                outputs.append(y)
                finals.append([h_n, c_n] if mode == "LSTM" and c_n is not None else [h_n])
            x = outputs[0] if directions == 1 else torch.cat(outputs, 1)
        final = [_cast(torch.stack(states), result_dtype) for states in zip(*finals, strict=True)]
    return _cast(x, result_dtype), final

"""Layers and directions: one sweep for each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep.kernels import CELLS, Schedule, SweepInputs
from backsweep.recurrence import SweepConfig, reconstruct_recurrence, run_recurrence


class Weights(NamedTuple):
    """The parameters of one layer in one direction, as `torch.nn` has them."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None


class Job(NamedTuple):
    """What the layers of one call share."""

    mode: str
    directions: int
    backend: str
    dtype: torch.dtype  # of the call's results
    batch: int
    schedule: Schedule


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def sweep_layers(
    job: Job,
    x: Tensor,
    weights: Sequence[Weights],
    initial: Sequence[Tensor],
    output: Tensor | None = None,
) -> Sequence[Tensor]:
    """Return the output [N, directions * P], then the final `h`, and `c` for an LSTM.

    Args:
        weights: for each layer, those of each direction.
        initial: `h`, with `c` for an LSTM, each [len(weights), B, features]; empty for zeros.
        output: the first result, if it is known. The last layer is then rebuilt from it.
    """
    # Rounding the state to 16 bits at every step would lose what a long sequence accumulates.
    dtype = torch.float64 if job.dtype == torch.float64 else torch.float32
    x, finals = cast(x, dtype), []
    for first in range(0, len(weights), job.directions):
        outputs = []
        for direction, index in enumerate(range(first, first + job.directions)):
            state = [cast(tensor[index], dtype) for tensor in initial] or [None]
            carry = state[-1] if CELLS[job.mode].carries else None  # a GRU's is its h
            inputs = SweepInputs._make(
                [x, *[cast(w, dtype) for w in weights[index]], state[0], carry]
            )
            plan = SweepConfig(job.mode, job.backend, job.dtype, job.batch, reverse=direction == 1)
            if output is None or first + job.directions < len(weights):
                y, h_n, c_n = run_recurrence(plan, job.schedule, inputs)
            else:
                known = cast(output.chunk(job.directions, 1)[direction], dtype)
                y, h_n, c_n = reconstruct_recurrence(plan, job.schedule, inputs, known)
            outputs.append(y)
            finals.append([h_n, c_n] if job.mode == "LSTM" and c_n is not None else [h_n])
        x = outputs[0] if job.directions == 1 else torch.cat(outputs, 1)
    return x, *[torch.stack(states) for states in zip(*finals, strict=True)]

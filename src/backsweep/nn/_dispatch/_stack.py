"""The one loop over stacked layers, their directions and the dropout between them.

A back end supplies either one direction of one layer, or one layer with all its directions.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from backsweep.nn._inputs._operands import Weights
from backsweep.recurrence import autocast_dtype

Tensors: TypeAlias = Sequence[Tensor]
_Run: TypeAlias = Callable[[Tensor, int, Tensors], Tensors]


class Stack(NamedTuple):
    """The layers of one call. Running them gives the output, the final `h`, and an LSTM's `c`."""

    mode: str
    weights: Sequence[Weights]  # for each layer, those of each direction
    initial: Tensors  # `h` and `c`, each [len(weights), B, features]; empty for zeros
    directions: int = 1
    dropout: float = 0.0
    checkpoint: int | None = None  # the steps between two states that the graph keeps

    def by_direction(self, run: _Run, x: Tensor) -> Tensors:
        """Call `run(x, index into weights, state) -> (y, *state)`, on states [B, features]."""
        states = list(map(torch.unbind, self.initial))
        return self._loop(run, x, self.directions, states, torch.stack)

    def by_layer(self, run: Callable[[Tensor, "Stack"], Tensors], x: Tensor) -> Tensors:
        """Call `run(x, a stack of one layer) -> (y, *state)`."""

        def layer(x: Tensor, first: int, _: Tensors) -> Tensors:
            own = slice(first, first + self.directions)
            initial = [part[own] for part in self.initial]
            return run(x, Stack(self.mode, self.weights[own], initial, self.directions))

        return self._loop(layer, x, 1, [], torch.cat)

    def _loop(self, run: _Run, x: Tensor, calls: int, states: list[Any], join: Any) -> Tensors:
        """Make so many `calls` for each layer, and `join` the final states that they return."""
        finals = []
        for first in range(0, len(self.weights), self.directions):
            x = functional.dropout(x, self.dropout) if first and self.dropout else x
            outputs = []
            for index in range(first, first + calls):
                y, *final = run(x, index, [part[index] for part in states])
                outputs.append(y)
                finals.append(final)
            x = outputs[0] if calls == 1 else torch.cat(outputs, -1)
        return [x, *map(join, zip(*finals, strict=True))]

    def state_in(self, dtype: torch.dtype, batch: int) -> list[Tensor]:
        """Return `initial` in `dtype`, or the zeros that it stands for."""
        if self.initial:
            return [cast(part, dtype) for part in self.initial]
        weight = self.weights[0].weight_hh
        gates, outputs = weight.shape
        widths = [outputs, gates // 4] if self.mode == "LSTM" else [outputs]
        return [weight.new_zeros(len(self.weights), batch, w, dtype=dtype) for w in widths]

    def flat_weights(self) -> list[Tensor]:
        return [weight for weights in self.weights for weight in weights if weight is not None]


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def result_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if x.dtype == torch.float64 else autocast_dtype(x.device) or x.dtype

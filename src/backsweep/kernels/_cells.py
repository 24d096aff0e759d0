"""The equations of each cell, as `torch.nn` defines them, and their vector-Jacobian products.

They use only `+`, `-` and `*` of two values, `1 - x`, `x > 0`, `sigmoid`, `tanh` and `relu`. So one
text runs on tensors, on dual numbers, on the CPU's vector registers and on Triton's tiles.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from backsweep.kernels._dual import Dual

Value: TypeAlias = Any  # one of those four


class Cell(ABC):
    """The pointwise part of a step.

    Its inputs are the blocks of the pre-activation `z` and then the carry `c`. Its outputs are the
    hidden value `m` and then the next carry. A cell may have no carry.

    Each weight has `gates` blocks. Those of `weight_ih` feed the first blocks of `z`, and those of
    `weight_hh` feed `hidden_blocks`, which must increase.
    """

    name: str
    hidden_blocks: tuple[int, ...]
    carries: bool

    def __init__(self) -> None:
        self.gates, self.blocks = len(self.hidden_blocks), self.hidden_blocks[-1] + 1
        runs = itertools.groupby(enumerate(self.hidden_blocks), lambda pair: pair[1] - pair[0])
        self.hidden_runs = [[block for _, block in run] for _, run in runs]  # of adjacent blocks

    def split(self, z: Tensor, c: Tensor | None) -> list[Tensor]:
        """Return the inputs, given the tensors `z` [..., Z] and `c` [..., H]."""
        return [*z.chunk(self.blocks, -1), *([] if c is None else [c])]

    def join(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        """Undo `split`."""
        return torch.cat(inputs[: self.blocks], -1), inputs[-1] if self.carries else None

    def combine(self, from_x: Sequence[Value], from_h: Sequence[Value]) -> list[Value]:
        """Return the blocks of `z`, given the first ones and the terms from the state."""
        z = list(from_x)
        for block, term in zip(self.hidden_blocks, from_h, strict=True):
            if block < len(z):
                z[block] = z[block] + term
            else:
                z.append(term)
        return z

    @abstractmethod
    def step(self, inputs: Sequence[Value]) -> list[Value]:
        """Return the outputs."""

    @abstractmethod
    def vjp(self, inputs: Sequence[Value], cotangents: Sequence[Value]) -> list[Value]:
        """Return the cotangents of the inputs, given those of the outputs."""

    def jvp(self, inputs: Sequence[Value], tangents: Sequence[Value]) -> list[Value]:
        """Return the tangents of the outputs, given those of the inputs."""
        duals = [Dual(*pair) for pair in zip(inputs, tangents, strict=True)]
        return [output.tangent for output in self.step(duals)]


class _Tanh(Cell):
    name, hidden_blocks, carries = "RNN_TANH", (0,), False

    def step(self, inputs: Sequence[Value]) -> list[Value]:
        return [inputs[0].tanh()]

    def vjp(self, inputs: Sequence[Value], cotangents: Sequence[Value]) -> list[Value]:
        m = inputs[0].tanh()
        return [cotangents[0] * (1 - m * m)]


class _Relu(Cell):
    name, hidden_blocks, carries = "RNN_RELU", (0,), False

    def step(self, inputs: Sequence[Value]) -> list[Value]:
        return [inputs[0].relu()]

    def vjp(self, inputs: Sequence[Value], cotangents: Sequence[Value]) -> list[Value]:
        return [cotangents[0] * (inputs[0] > 0)]


class Lstm(Cell):
    name, hidden_blocks, carries = "LSTM", (0, 1, 2, 3), True

    def step(self, inputs: Sequence[Value]) -> list[Value]:
        _, _, _, o, c_out = self._activate(*inputs)
        return [o * c_out.tanh(), c_out]

    def vjp(self, inputs: Sequence[Value], cotangents: Sequence[Value]) -> list[Value]:
        i, f, g, o, c_out = self._activate(*inputs)
        c, squashed = inputs[-1], c_out.tanh()
        dm, dc_out = cotangents
        dc_out = dc_out + dm * (o * (1 - squashed * squashed))
        return [
            dc_out * (g * i * (1 - i)),
            dc_out * (c * f * (1 - f)),
            dc_out * (i * (1 - g * g)),
            dm * (squashed * o * (1 - o)),
            dc_out * f,
        ]

    @staticmethod
    def carry_terms(i: Value, f: Value, g: Value) -> tuple[Value, Value]:
        """Return the scale and the shift that take the carry through a step."""
        return f.sigmoid(), i.sigmoid() * g.tanh()

    @staticmethod
    def _activate(i: Value, f: Value, g: Value, o: Value, c: Value) -> list[Value]:
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        return [i, f, g, o, f * c + i * g]


class _Gru(Cell):
    """The carry is a copy of the hidden state, which the update gate mixes in.

    The reset gate scales only the hidden half of the candidate, so the halves are two blocks.
    """

    name, hidden_blocks, carries = "GRU", (0, 1, 3), True

    def step(self, inputs: Sequence[Value]) -> list[Value]:
        _, u, n = self._activate(*inputs[:-1])
        m = n + u * (inputs[-1] - n)
        return [m, m]

    def vjp(self, inputs: Sequence[Value], cotangents: Sequence[Value]) -> list[Value]:
        r, u, n = self._activate(*inputs[:-1])
        n_hidden, c = inputs[-2:]
        dm = cotangents[0] + cotangents[1]
        dn = dm * ((1 - u) * (1 - n * n))
        return [dn * (n_hidden * r * (1 - r)), dm * ((c - n) * u * (1 - u)), dn, dn * r, dm * u]

    @staticmethod
    def _activate(r: Value, u: Value, n_input: Value, n_hidden: Value) -> list[Value]:
        r = r.sigmoid()
        return [r, u.sigmoid(), (n_input + r * n_hidden).tanh()]


CELLS = {cell.name: cell for cell in (_Tanh(), _Relu(), Lstm(), _Gru())}

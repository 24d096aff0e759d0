"""The equations of each cell, as `torch.nn` defines them, and their transposed Jacobians.

They use only `+`, `-`, `*`, `>` and three activations, so one text serves tensors, dual numbers
and the vector registers of the CPU kernels.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

from backsweep.kernels._dual import Dual

Value: TypeAlias = Any  # a tensor, a dual number or a vector register


class Cell(ABC):
    """The pointwise part of a step.

    Its inputs, or *ports*, are the blocks of the pre-activation `z` and then the carry `c`. Its
    outputs are the hidden value `m` and then the next carry. A cell may have no carry.
    """

    name: str
    blocks: int  # in z
    gates: int  # blocks in each weight; weight_ih feeds the first ones of z
    carries: bool

    def combine(self, from_x: Sequence[Value], from_h: Sequence[Value]) -> list[Value]:
        """Return the blocks of `z`, given those from the input and from the state."""
        return [a + b for a, b in zip(from_x, from_h, strict=True)]

    @property
    def hidden_spans(self) -> list[range]:
        """The runs of blocks in `z` that `weight_hh` feeds."""
        return [range(self.gates)]

    @abstractmethod
    def step(self, inputs: Sequence[Value]) -> list[Value]:
        """Return the outputs."""

    @abstractmethod
    def vjp(self, inputs: Sequence[Value], cotangents: Sequence[Value]) -> list[Value]:
        """Return the cotangents of the ports, given those of the outputs."""

    def jvp(self, inputs: Sequence[Value], tangents: Sequence[Value]) -> list[Value]:
        """Return the tangents of the outputs, given those of the ports."""
        duals = [Dual(*pair) for pair in zip(inputs, tangents, strict=True)]
        return [output.tangent for output in self.step(duals)]


class _Tanh(Cell):
    name, blocks, gates, carries = "RNN_TANH", 1, 1, False

    def step(self, inputs: Sequence[Value]) -> list[Value]:
        return [inputs[0].tanh()]

    def vjp(self, inputs: Sequence[Value], cotangents: Sequence[Value]) -> list[Value]:
        m = inputs[0].tanh()
        return [cotangents[0] * (1 - m * m)]


class _Relu(Cell):
    name, blocks, gates, carries = "RNN_RELU", 1, 1, False

    def step(self, inputs: Sequence[Value]) -> list[Value]:
        return [inputs[0].relu()]

    def vjp(self, inputs: Sequence[Value], cotangents: Sequence[Value]) -> list[Value]:
        return [cotangents[0] * (inputs[0] > 0)]


class Lstm(Cell):
    name, blocks, gates, carries = "LSTM", 4, 4, True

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

    name, blocks, gates, carries = "GRU", 4, 3, True

    def combine(self, from_x: Sequence[Value], from_h: Sequence[Value]) -> list[Value]:
        return [*super().combine(from_x[:2], from_h[:2]), from_x[2], from_h[2]]

    @property
    def hidden_spans(self) -> list[range]:
        return [range(2), range(3, 4)]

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

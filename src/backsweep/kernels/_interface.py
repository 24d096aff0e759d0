"""What every back end computes, and the tensors that it is given.

A *token* is one step of one row. With `h` and `c` the state that enters it, each live token does

    z = cell.combine(weight_ih x + bias_ih, weight_hh h + bias_hh)
    m, c_out = cell.step(z, c)
    y = weight_hr m                  (y = m without a projection)

and hands `y` and `c_out` to the row's next token. There are three sweeps: `forward` runs this,
`tangent` runs its linearisation, and `adjoint` runs the transpose of that.

Shapes: N tokens in time-major order, B rows, I inputs, H units, P outputs (H without a
projection), Z = `cell.blocks` * H. Any tensor may have a group axis of size G in front, and
then all results do. Groups are independent problems that share the other tensors; vmap makes them.

An input that is None is zero, and a result that is None is not wanted. Results are zero at dead
tokens, and what the inputs hold there is ignored.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from backsweep.kernels._cells import Cell

VECTORS = ("live", "reset", "batch_sizes", "bias_ih", "bias_hh")  # the other fields are matrices
STATES = ("h_0", "c_0", "h_n", "c_n")  # these have B rows, not N


class Schedule(NamedTuple):
    """Where the tokens of each row are, and which of them count."""

    live: Tensor | None  # [N] bool; the state passes a dead token unchanged
    reset: Tensor | None  # [N] bool; a zero state enters these tokens
    batch_sizes: Tensor | None  # [T] int64 on the CPU, rows at each step; None if always B


class SweepSpec(NamedTuple):
    """The recurrence that a sweep belongs to."""

    cell: Cell
    reverse: bool  # its direction in time, which an adjoint sweep runs against
    schedule: Schedule


class SweepInputs(NamedTuple):
    """What a forward sweep is a function of."""

    x: Tensor  # [N, I]
    weight_ih: Tensor  # [cell.gates * H, I]
    weight_hh: Tensor  # [cell.gates * H, P]
    bias_ih: Tensor | None  # [cell.gates * H]
    bias_hh: Tensor | None  # [cell.gates * H]
    weight_hr: Tensor | None  # [P, H]
    h_0: Tensor | None  # [B, P]
    c_0: Tensor | None  # [B, H]


class Primals(NamedTuple):
    """Where the recurrence is linearised: the values of a forward sweep."""

    z: Tensor
    c: Tensor | None
    weight_hh: Tensor
    weight_hr: Tensor | None


class Trajectory(NamedTuple):
    """The result of a forward or tangent sweep; as cotangents, the input of an adjoint one."""

    y: Tensor | None  # [N, P]
    h_n: Tensor | None  # [B, P]
    c_n: Tensor | None  # [B, H]
    z: Tensor | None  # [N, Z]
    h: Tensor | None  # [N, P]
    c: Tensor | None  # [N, H]


class InputTangents(NamedTuple):
    """What a tangent sweep adds to each quantity; as cotangents, the result of an adjoint one."""

    z: Tensor | None  # [N, Z]
    y: Tensor | None  # [N, P]
    c_out: Tensor | None  # [N, H]
    h_0: Tensor | None  # [B, P]
    c_0: Tensor | None  # [B, H]


class LinearScan(NamedTuple):
    """A recurrence with no product in it, `state = scale * state + shift`. It has no groups."""

    scale: Tensor | None  # [N, W]
    shift: Tensor  # [N, W]
    initial: Tensor | None  # [B, W]
    entering: Tensor  # [N, W], a result: the state that enters each token
    final: Tensor  # [B, W], a result


class Kernels(Protocol):
    """A back end. Each sweep fills `out`, whose tensors are fresh and contiguous."""

    def forward(self, sweep: SweepSpec, inputs: SweepInputs, out: Trajectory) -> None: ...

    def tangent(
        self, sweep: SweepSpec, primals: Primals, tangents: InputTangents, out: Trajectory
    ) -> None: ...

    def adjoint(
        self, sweep: SweepSpec, primals: Primals, cotangent: Trajectory, out: InputTangents
    ) -> None: ...

    def scan(self, reverse: bool, schedule: Schedule, scan: LinearScan) -> None: ...

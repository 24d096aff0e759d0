"""What every back end computes, and the tensors that it is given.

A *token* is one step of one row. With `h` and `c` the state that enters it, each live token does

    z = weight_ih x + weight_hh h + bias
    m, c_out = cell.step(z, c)
    y = weight_hr m                  (y = m without a projection)

and hands `y` and `c_out` to the row's next token. There are three sweeps: `forward` runs this,
`tangent` runs its linearisation, and `adjoint` runs the transpose of that.

Shapes: N tokens in time-major order, B rows, I inputs, H units, P outputs (H without a
projection), Z = `cell.blocks` * H. Every tensor starts with a group axis, of size G or of size 1
if the groups share it; results have size G. Groups are independent problems: vmap becomes them.

An input that is None is zero, and a result that is None is not wanted. Results are zero at dead
tokens, and what the inputs hold there is ignored.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from backsweep.kernels._cells import Cell


class Schedule(NamedTuple):
    """Where the tokens of each row are, and which of them count."""

    live: Tensor | None  # [G, N] bool; the state passes a dead token unchanged
    reset: Tensor | None  # [G, N] bool; a zero state enters these tokens
    batch_sizes: Tensor | None  # [1, T] int64 on the CPU, rows at each step; None if always B


class Inputs(NamedTuple):
    """What a forward sweep is a function of."""

    x: Tensor  # [G, N, I]
    weight_ih: Tensor  # [G, cell.gates * H, I]
    weight_hh: Tensor  # [G, cell.gates * H, P]
    bias: Tensor | None  # [G, 1, Z]
    weight_hr: Tensor | None  # [G, P, H]
    h_0: Tensor | None  # [G, B, P]
    c_0: Tensor | None  # [G, B, H]


class Point(NamedTuple):
    """Where the recurrence is linearised: the values of a forward sweep."""

    z: Tensor
    c: Tensor | None
    weight_hh: Tensor
    weight_hr: Tensor | None


class Trajectory(NamedTuple):
    """The result of a forward or tangent sweep; as cotangents, the input of an adjoint one."""

    y: Tensor | None  # [G, N, P]
    h_n: Tensor | None  # [G, B, P]
    c_n: Tensor | None  # [G, B, H]
    z: Tensor | None  # [G, N, Z]
    h: Tensor | None  # [G, N, P]
    c: Tensor | None  # [G, N, H]


class Drive(NamedTuple):
    """What a tangent sweep adds to each quantity; as cotangents, the result of an adjoint one."""

    z: Tensor | None  # [G, N, Z]
    y: Tensor | None  # [G, N, P]
    c_out: Tensor | None  # [G, N, H]
    h_0: Tensor | None  # [G, B, P]
    c_0: Tensor | None  # [G, B, H]


class Kernels(Protocol):
    """A back end. Each sweep fills `out`, whose tensors are fresh and contiguous.

    `reverse` is the direction of the recurrence: an adjoint sweep runs against it.
    """

    def forward(
        self, cell: Cell, reverse: bool, schedule: Schedule, inputs: Inputs, out: Trajectory
    ) -> None: ...

    def tangent(
        self,
        cell: Cell,
        reverse: bool,
        schedule: Schedule,
        point: Point,
        drive: Drive,
        out: Trajectory,
    ) -> None: ...

    def adjoint(
        self,
        cell: Cell,
        reverse: bool,
        schedule: Schedule,
        point: Point,
        cotangent: Trajectory,
        out: Drive,
    ) -> None: ...

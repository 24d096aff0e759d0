"""One step of each sweep, as instructions.

The arguments are the records of the kernel interface, with an operand in place of each tensor.
"""

from typing import Any

from backsweep.kernels._cells import Cell
from backsweep.kernels.cpu._instructions import InstructionList, TableEntry
from backsweep.kernels.cpu._pointwise import Blocks, Pointwise
from backsweep.kernels.cpu._records import DEAD, END, RESET, START


def _sum(first: Blocks, second: Blocks) -> Blocks:
    return [a + b for a, b in zip(first, second, strict=True)]


class _RowState:
    """The state of each row, which lives in the scratch from the first step to the last."""

    def __init__(
        self, program: InstructionList, cell: Cell, units: int, schedule: Any, weights: Any
    ) -> None:
        self._program, self._schedule = program, schedule
        self.h = program.scratch(weights.weight_hh.width)
        self.c = program.scratch(units) if cell.carries else None
        self.m = self.h if weights.weight_hr is None else program.scratch(units)

    def connect(self, first: tuple[Any, Any], last: tuple[Any, Any], per_token: list[Any]) -> None:
        """Name the operands that the state starts from and ends in, and the other results."""
        for state, source, target in zip((self.h, self.c), first, last, strict=True):
            self._program.copy(source, state, START)
            self._program.copy(state, target, END)
        if self._schedule.live is not None:
            for result in per_token:
                self._program.copy(None, result, DEAD)

    def reset(self) -> None:
        if self._schedule.reset is not None:
            self._program.copy(None, self.h, RESET)
            self._program.copy(None, self.c, RESET)


def _advance(
    program: InstructionList,
    cell: Cell,
    state: _RowState,
    function: Pointwise,
    given: list[TableEntry | None],
    weights: Any,
    out: Any,
) -> None:
    """Take the state through the cell, as the forward and tangent sweeps both do."""
    state.reset()
    program.copy(state.h, out.h)
    from_h = program.scratch(cell.gates * state.m.width)
    program.multiply(state.h, weights.weight_hh, from_h, transposed=True)
    program.apply(function, state.m.width, *given, from_h, state.c, out.z, out.c, state.m, state.c)
    if weights.weight_hr is not None:
        program.multiply(state.m, weights.weight_hr, state.h, transposed=True)


def forward_pointwise(cell: Cell) -> Pointwise:
    def step(bias_ih: Blocks, bias_hh: Blocks, from_x: Blocks, from_h: Blocks, c: Blocks) -> Any:
        z = cell.combine(_sum(from_x, bias_ih), _sum(from_h, bias_hh))
        m, *c_out = cell.step([*z, *c])
        return z, c, [m], c_out

    return Pointwise(f"step_{cell.name}", (*[cell.gates] * 4, cell.carries), step)


def forward(
    program: InstructionList, cell: Cell, units: int, schedule: Any, inputs: Any, out: Any
) -> None:
    function = forward_pointwise(cell)
    state = _RowState(program, cell, units, schedule, inputs)
    state.connect((inputs.h_0, inputs.c_0), (out.h_n, out.c_n), [out.y, out.z, out.h, out.c])
    from_x = inputs.x  # without a weight, it has been projected already
    if inputs.weight_ih is not None:
        from_x = program.scratch(cell.gates * units)
        program.multiply(inputs.x, inputs.weight_ih, from_x, transposed=True)
    _advance(program, cell, state, function, [inputs.bias_ih, inputs.bias_hh, from_x], inputs, out)
    program.copy(state.h, out.y)


def tangent(
    program: InstructionList,
    cell: Cell,
    units: int,
    schedule: Any,
    primals: Any,
    tangents: Any,
    out: Any,
) -> None:
    def jvp(
        at_z: Blocks, at_c: Blocks, given_z: Blocks, given_c: Blocks, from_h: Blocks, c: Blocks
    ) -> Any:
        z = cell.combine(given_z, from_h)
        m, *c_out = cell.jvp([*at_z, *at_c], [*z, *c])
        return z, c, [m], _sum(c_out, given_c)

    blocks = *(cell.blocks, cell.carries) * 2, cell.gates, cell.carries
    function = Pointwise(f"jvp_{cell.name}", blocks, jvp)
    state = _RowState(program, cell, units, schedule, primals)
    state.connect((tangents.h_0, tangents.c_0), (out.h_n, out.c_n), [out.y, out.z, out.h, out.c])
    _advance(
        program,
        cell,
        state,
        function,
        [primals.z, primals.c, tangents.z, tangents.c_out],
        primals,
        out,
    )
    program.accumulate(state.h, tangents.y, copy=out.y)


def adjoint(
    program: InstructionList,
    cell: Cell,
    units: int,
    schedule: Any,
    primals: Any,
    cotangent: Any,
    out: Any,
) -> None:
    def vjp(
        at_z: Blocks, at_c: Blocks, given_z: Blocks, given_c: Blocks, m: Blocks, c_out: Blocks
    ) -> Any:
        inputs = cell.vjp([*at_z, *at_c], [*m, *c_out])
        z = _sum(inputs[: cell.blocks], given_z)
        to_h = [z[block] for block in cell.hidden_blocks]
        return z, to_h, c_out, _sum(inputs[cell.blocks :], given_c)

    blocks = *(cell.blocks, cell.carries) * 2, 1, cell.carries
    function = Pointwise(f"vjp_{cell.name}", blocks, vjp)
    state = _RowState(program, cell, units, schedule, primals)
    state.connect((cotangent.h_n, cotangent.c_n), (out.h_0, out.c_0), [out.z, out.y, out.c_out])
    program.accumulate(state.h, cotangent.y, copy=out.y)
    if primals.weight_hr is not None:
        program.multiply(state.h, primals.weight_hr, state.m, transposed=False)
    to_h = program.scratch(cell.gates * units)
    given = primals.z, primals.c, cotangent.z, cotangent.c, state.m, state.c
    program.apply(function, units, *given, out.z, to_h, out.c_out, state.c)
    program.multiply(to_h, primals.weight_hh, state.h, transposed=False)
    program.accumulate(state.h, cotangent.h)
    state.reset()

"""A step of each sweep, as a list of instructions."""

import functools
from typing import NamedTuple

from torch import Tensor

from backsweep.kernels._cells import Cell
from backsweep.kernels._interface import Drive, Inputs, Point, Schedule, Trajectory
from backsweep.kernels._ports import hidden_side
from backsweep.kernels.cpu._layout import DEAD, END, RESET, START
from backsweep.kernels.cpu._pointwise import Blocks, Pointwise
from backsweep.kernels.cpu._program import ABSENT, Operand, Program


def _sum(*terms: Blocks) -> Blocks:
    return [sum(others, first) for first, *others in zip(*terms, strict=True)]


def _add_at(z: Blocks, start: int, term: Blocks) -> Blocks:
    stop = start + len(term)
    return [*z[:start], *_sum(z[start:stop], term), *z[stop:]]


class _CellFunctions(NamedTuple):
    step: Pointwise
    push: Pointwise
    pull: Pointwise


@functools.cache
def _functions(cell: Cell) -> _CellFunctions:
    blocks, gates, carry = cell.blocks, cell.gates, int(cell.carries)

    def step(bias: Blocks, from_x: Blocks, from_h: Blocks, c: Blocks) -> list[Blocks]:
        z = _add_at(_add_at(bias, 0, from_x), blocks - gates, from_h)
        m, *c_out = cell.step([*z, *c])
        return [z, c, [m], c_out]

    def push(
        at_z: Blocks, at_c: Blocks, drive_z: Blocks, drive_c: Blocks, from_h: Blocks, c: Blocks
    ) -> list[Blocks]:
        z = _add_at(drive_z, blocks - gates, from_h)
        m, *c_out = cell.push([*at_z, *at_c], [*z, *c])
        return [z, c, [m], _sum(c_out, drive_c)]

    def pull(
        at_z: Blocks, at_c: Blocks, drive_z: Blocks, drive_c: Blocks, m: Blocks, c_out: Blocks
    ) -> list[Blocks]:
        ports = cell.pull([*at_z, *at_c], [*m, *c_out])
        return [_sum(ports[:blocks], drive_z), c_out, _sum(ports[blocks:], drive_c)]

    return _CellFunctions(
        Pointwise(f"step_{cell.name}", (blocks, gates, gates, carry), step),
        Pointwise(f"push_{cell.name}", (blocks, carry, blocks, carry, gates, carry), push),
        Pointwise(f"pull_{cell.name}", (blocks, carry, blocks, carry, 1, carry), pull),
    )


class _Sweep(Program):
    """A program with what all three sweeps have: a state, and results for each token."""

    def __init__(
        self,
        cell: Cell,
        weights: Inputs | Point,
        schedule: Schedule,
        initial: tuple[Tensor | None, Tensor | None],
        final: tuple[Tensor | None, Tensor | None],
        per_token: tuple[Tensor | None, ...],
    ) -> None:
        assert final[0] is not None
        super().__init__(final[0])
        self.schedule = schedule
        _, self.gate_width, self.outputs = weights.weight_hh.shape
        self.units = self.gate_width // cell.gates
        self.h = self.scratch(self.outputs)
        self.c = self.scratch(self.units) if cell.carries else ABSENT
        self.m = self.h if weights.weight_hr is None else self.scratch(self.units)
        self._states = (self.outputs, self.h), (self.units, self.c)
        for (width, state), first, last in zip(self._states, initial, final, strict=True):
            self.copy(width, self.rows(first), state, START)
            self.copy(width, state, self.rows(last), END)
        if schedule.live is not None:
            for result in per_token:
                if result is not None:
                    self.copy(result.shape[2], ABSENT, self.tokens(result), DEAD)

    def reset(self) -> None:
        if self.schedule.reset is not None:
            for width, state in self._states:
                self.copy(width, ABSENT, state, RESET)

    def gates_from(self, source: Operand, weight: Tensor) -> Operand:
        product = self.scratch(self.gate_width)
        self.multiply(source, weight.mT, product)
        return product

    def advance(
        self, function: Pointwise, given: list[Operand], weights: Inputs | Point, out: Trajectory
    ) -> None:
        """Take the state through the cell, as the forward and tangent sweeps both do."""
        self.reset()
        self.copy(self.outputs, self.h, self.tokens(out.h))
        from_h = self.gates_from(self.h, weights.weight_hh)
        results = self.tokens(out.z), self.tokens(out.c), self.m, self.c
        self.apply(function, self.units, *given, from_h, self.c, *results)
        if weights.weight_hr is not None:
            self.multiply(self.m, weights.weight_hr.mT, self.h)


def forward(cell: Cell, reverse: bool, schedule: Schedule, inputs: Inputs, out: Trajectory) -> None:
    initial, final = (inputs.h_0, inputs.c_0), (out.h_n, out.c_n)
    sweep = _Sweep(cell, inputs, schedule, initial, final, (out.y, out.z, out.h, out.c))
    from_x = sweep.gates_from(sweep.tokens(inputs.x), inputs.weight_ih)
    sweep.advance(_functions(cell).step, [sweep.tokens(inputs.bias), from_x], inputs, out)
    sweep.copy(sweep.outputs, sweep.h, sweep.tokens(out.y))
    sweep.run(schedule, inputs.x.shape[1], reverse)


def tangent(
    cell: Cell, reverse: bool, schedule: Schedule, point: Point, drive: Drive, out: Trajectory
) -> None:
    initial, final = (drive.h_0, drive.c_0), (out.h_n, out.c_n)
    sweep = _Sweep(cell, point, schedule, initial, final, (out.y, out.z, out.h, out.c))
    given = list(map(sweep.tokens, (point.z, point.c, drive.z, drive.c_out)))
    sweep.advance(_functions(cell).push, given, point, out)
    sweep.accumulate(sweep.outputs, sweep.h, sweep.tokens(drive.y), copy=sweep.tokens(out.y))
    sweep.run(schedule, point.z.shape[1], reverse)


def adjoint(
    cell: Cell, reverse: bool, schedule: Schedule, point: Point, cotangent: Trajectory, out: Drive
) -> None:
    assert out.z is not None
    initial, final = (cotangent.h_n, cotangent.c_n), (out.h_0, out.c_0)
    sweep = _Sweep(cell, point, schedule, initial, final, (out.z, out.y, out.c_out))
    sweep.accumulate(sweep.outputs, sweep.h, sweep.tokens(cotangent.y), copy=sweep.tokens(out.y))
    if point.weight_hr is not None:
        sweep.multiply(sweep.h, point.weight_hr, sweep.m)
    given = map(sweep.tokens, (point.z, point.c, cotangent.z, cotangent.c))
    results = sweep.tokens(out.z), sweep.tokens(out.c_out), sweep.c
    sweep.apply(_functions(cell).pull, sweep.units, *given, sweep.m, sweep.c, *results)
    sweep.multiply(sweep.tokens(hidden_side(cell, out.z)), point.weight_hh, sweep.h)
    sweep.accumulate(sweep.outputs, sweep.h, sweep.tokens(cotangent.h))
    sweep.reset()
    sweep.run(schedule, point.z.shape[1], not reverse)

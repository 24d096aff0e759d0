"""The three sweeps in plain torch, a step at a time, for any device."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from backsweep.kernels._cells import Cell
from backsweep.kernels._interface import Drive, Inputs, Point, Schedule, Trajectory
from backsweep.kernels._ports import hidden_side, input_side, join_ports, split_ports


@dataclass(frozen=True)
class _Step:
    """The tokens of one time step, which belong to the first `rows` rows."""

    first: int
    rows: int
    schedule: Schedule

    def read(self, tokens: Tensor) -> Tensor:
        return tokens.narrow(1, self.first, self.rows)

    def add(self, value: Tensor, tokens: Tensor | None) -> Tensor:
        return value if tokens is None else value + self.read(tokens)

    def write(self, tokens: Tensor | None, value: Tensor | None) -> None:
        if tokens is not None and value is not None:
            self.read(tokens).copy_(self._if_live(value, 0.0))

    def current(self, state: Tensor) -> Tensor:
        return state.narrow(1, 0, self.rows)

    def after_reset(self, value: Tensor) -> Tensor:
        if self.schedule.reset is None:
            return value
        return torch.where(self.read(self.schedule.reset).unsqueeze(-1), 0.0, value)

    def advance(self, state: Tensor, value: Tensor) -> None:
        self.current(state).copy_(self._if_live(value, self.current(state)))

    def _if_live(self, value: Tensor, otherwise: Tensor | float) -> Tensor:
        if self.schedule.live is None:
            return value
        return torch.where(self.read(self.schedule.live).unsqueeze(-1), value, otherwise)


def _steps(schedule: Schedule, tokens: int, batch: int, reverse: bool) -> Iterator[_Step]:
    if schedule.batch_sizes is None:
        sizes = [batch] * (tokens // max(batch, 1))
    else:
        sizes = schedule.batch_sizes[0].tolist()
    spans = list(zip(accumulate(sizes, initial=0), sizes, strict=False))
    return (_Step(*span, schedule) for span in (reversed(spans) if reverse else spans))


def _start(*pairs: tuple[Tensor | None, Tensor | None]) -> list[Tensor]:
    """Fill each result with its starting value, to be updated in place as the state."""
    return [
        state.zero_() if value is None else state.copy_(value)
        for state, value in pairs
        if state is not None
    ]


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    # A shared matrix makes one product, not one for each group.
    return rows @ (matrix[0] if len(matrix) == 1 else matrix)


def _ports_at(cell: Cell, step: _Step, point: Point) -> list[Tensor]:
    return split_ports(cell, step.read(point.z), None if point.c is None else step.read(point.c))


def _enter(
    cell: Cell, step: _Step, states: list[Tensor], z: Tensor, weight_hh: Tensor, out: Trajectory
) -> list[Tensor]:
    """Add the recurrent term to `z`, record what enters the step, and return the cell's ports."""
    h, *carry = (step.after_reset(step.current(state)) for state in states)
    c = carry[0] if carry else None
    hidden_side(cell, z).add_(_times(h, weight_hh.mT))
    for tokens, value in (out.z, z), (out.h, h), (out.c, c):
        step.write(tokens, value)
    return split_ports(cell, z, c)


def _project(values: list[Tensor], matrix: Tensor | None) -> list[Tensor]:
    return values if matrix is None else [_times(values[0], matrix.mT), *values[1:]]


def _advance(step: _Step, states: list[Tensor], values: list[Tensor]) -> None:
    for state, value in zip(states, values, strict=True):
        step.advance(state, value)


def forward(cell: Cell, reverse: bool, schedule: Schedule, inputs: Inputs, out: Trajectory) -> None:
    states = _start((out.h_n, inputs.h_0), (out.c_n, inputs.c_0))
    groups, batch, _ = states[0].shape
    width = inputs.weight_ih.shape[1] // cell.gates * cell.blocks
    projected = _times(inputs.x, inputs.weight_ih.mT)
    for step in _steps(schedule, inputs.x.shape[1], batch, reverse):
        z = projected.new_zeros(groups, step.rows, width)
        input_side(cell, z).copy_(step.read(projected))
        if inputs.bias is not None:
            z += inputs.bias
        ports = _enter(cell, step, states, z, inputs.weight_hh, out)
        leaving = _project(cell.step(ports), inputs.weight_hr)
        step.write(out.y, leaving[0])
        _advance(step, states, leaving)


def tangent(
    cell: Cell, reverse: bool, schedule: Schedule, point: Point, drive: Drive, out: Trajectory
) -> None:
    states = _start((out.h_n, drive.h_0), (out.c_n, drive.c_0))
    groups, batch, _ = states[0].shape
    for step in _steps(schedule, point.z.shape[1], batch, reverse):
        z = step.add(point.z.new_zeros(groups, step.rows, point.z.shape[2]), drive.z)
        tangents = _enter(cell, step, states, z, point.weight_hh, out)
        leaving = _project(cell.push(_ports_at(cell, step, point), tangents), point.weight_hr)
        leaving = list(map(step.add, leaving, (drive.y, drive.c_out)))
        step.write(out.y, leaving[0])
        _advance(step, states, leaving)


def adjoint(
    cell: Cell, reverse: bool, schedule: Schedule, point: Point, cotangent: Trajectory, out: Drive
) -> None:
    states = _start((out.h_0, cotangent.h_n), (out.c_0, cotangent.c_n))
    transposed_hr = None if point.weight_hr is None else point.weight_hr.mT
    for step in _steps(schedule, point.z.shape[1], states[0].shape[1], not reverse):
        leaving = list(map(step.add, map(step.current, states), (cotangent.y, None)))
        for tokens, value in zip((out.y, out.c_out), leaving, strict=False):
            step.write(tokens, value)
        pulled = cell.pull(_ports_at(cell, step, point), _project(leaving, transposed_hr))
        z, c = join_ports(cell, pulled)
        z = step.add(z, cotangent.z)
        step.write(out.z, z)
        entering = [step.add(_times(hidden_side(cell, z), point.weight_hh), cotangent.h)]
        if c is not None:
            entering.append(step.add(c, cotangent.c))
        _advance(step, states, list(map(step.after_reset, entering)))

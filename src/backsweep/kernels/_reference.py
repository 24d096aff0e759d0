"""The three sweeps in plain torch, a step at a time, for any device."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from backsweep.kernels import _interface
from backsweep.kernels._cells import Cell
from backsweep.kernels._gate_layout import combine_sides, hidden_side
from backsweep.kernels._interface import InputTangents, Primals, SweepInputs, SweepSpec, Trajectory


@dataclass(frozen=True)
class _TimeStep:
    """The tokens of one time step, which belong to the first `rows` rows."""

    first: int
    rows: int
    schedule: _interface.Schedule

    def read(self, tokens: Tensor) -> Tensor:
        return tokens.narrow(-2, self.first, self.rows)

    def add(self, value: Tensor, tokens: Tensor | None) -> Tensor:
        return value if tokens is None else value + self.read(tokens)

    def write(self, tokens: Tensor | None, value: Tensor | None) -> None:
        if tokens is not None and value is not None:
            self.read(tokens).copy_(self._if_live(value, 0.0))

    def current(self, state: Tensor) -> Tensor:
        return state.narrow(-2, 0, self.rows)

    def after_reset(self, value: Tensor) -> Tensor:
        if self.schedule.reset is None:
            return value
        return torch.where(self.read(self.schedule.reset.unsqueeze(-1)), 0.0, value)

    def entering(self, states: list[Tensor]) -> list[Tensor]:
        return [self.after_reset(self.current(state)) for state in states]

    def advance(self, states: list[Tensor], values: list[Tensor]) -> None:
        for state, value in zip(map(self.current, states), values, strict=True):
            state.copy_(self._if_live(value, state))

    def cell_inputs(self, cell: Cell, primals: Primals) -> list[Tensor]:
        return cell.split(self.read(primals.z), None if primals.c is None else self.read(primals.c))

    def record(self, cell: Cell, z: Tensor, state: list[Tensor], out: Trajectory) -> list[Tensor]:
        """Write what enters the step to `out`, and return it as the cell's inputs."""
        for tokens, value in zip((out.z, out.h, out.c), (z, *state), strict=False):
            self.write(tokens, value)
        return cell.split(z, state[1] if cell.carries else None)

    def _if_live(self, value: Tensor, otherwise: Tensor | float) -> Tensor:
        if self.schedule.live is None:
            return value
        return torch.where(self.read(self.schedule.live.unsqueeze(-1)), value, otherwise)


def _steps(
    schedule: _interface.Schedule, tokens: Tensor, states: list[Tensor], reverse: bool
) -> Iterator[_TimeStep]:
    if schedule.batch_sizes is None:
        batch = states[0].shape[-2]
        sizes = [batch] * (tokens.shape[-2] // max(batch, 1))
    else:
        sizes = schedule.batch_sizes.tolist()
    spans = list(zip(accumulate(sizes, initial=0), sizes, strict=False))
    return (_TimeStep(*span, schedule) for span in (reversed(spans) if reverse else spans))


def _start(*pairs: tuple[Tensor | None, Tensor | None]) -> list[Tensor]:
    """Fill each result with its starting value, to be updated in place as the state."""
    return [
        state.zero_() if value is None else state.copy_(value)
        for state, value in pairs
        if state is not None
    ]


def _affine(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return rows @ weight.mT if bias is None else rows @ weight.mT + bias.unsqueeze(-2)


def _project(values: list[Tensor], matrix: Tensor | None) -> list[Tensor]:
    return values if matrix is None else [values[0] @ matrix.mT, *values[1:]]


def forward(sweep: SweepSpec, inputs: SweepInputs, out: Trajectory) -> None:
    cell, reverse, schedule = sweep
    states = _start((out.h_n, inputs.h_0), (out.c_n, inputs.c_0))
    from_x = _affine(inputs.x, inputs.weight_ih, inputs.bias_ih)
    for step in _steps(schedule, inputs.x, states, reverse):
        state = step.entering(states)
        from_h = _affine(state[0], inputs.weight_hh, inputs.bias_hh)
        z = combine_sides(cell, step.read(from_x), from_h)
        leaving = _project(cell.step(step.record(cell, z, state, out)), inputs.weight_hr)
        step.write(out.y, leaving[0])
        step.advance(states, leaving)


def tangent(sweep: SweepSpec, primals: Primals, tangents: InputTangents, out: Trajectory) -> None:
    cell, reverse, schedule = sweep
    states = _start((out.h_n, tangents.h_0), (out.c_n, tangents.c_0))
    for step in _steps(schedule, primals.z, states, reverse):
        state = step.entering(states)
        from_h = state[0] @ primals.weight_hh.mT
        z = step.add(combine_sides(cell, torch.zeros_like(from_h), from_h), tangents.z)
        outputs = cell.jvp(step.cell_inputs(cell, primals), step.record(cell, z, state, out))
        projected = _project(outputs, primals.weight_hr)
        leaving = list(map(step.add, projected, (tangents.y, tangents.c_out)))
        step.write(out.y, leaving[0])
        step.advance(states, leaving)


def adjoint(sweep: SweepSpec, primals: Primals, cotangent: Trajectory, out: InputTangents) -> None:
    cell, reverse, schedule = sweep
    states = _start((out.h_0, cotangent.h_n), (out.c_0, cotangent.c_n))
    transposed_hr = None if primals.weight_hr is None else primals.weight_hr.mT
    for step in _steps(schedule, primals.z, states, not reverse):
        leaving = list(map(step.add, map(step.current, states), (cotangent.y, None)))
        for tokens, value in zip((out.y, out.c_out), leaving, strict=False):
            step.write(tokens, value)
        of_inputs = cell.vjp(step.cell_inputs(cell, primals), _project(leaving, transposed_hr))
        z, c = cell.join(of_inputs)
        z = step.add(z, cotangent.z)
        step.write(out.z, z)
        entering = [step.add(hidden_side(cell, z) @ primals.weight_hh, cotangent.h)]
        if c is not None:
            entering.append(step.add(c, cotangent.c))
        step.advance(states, list(map(step.after_reset, entering)))


def scan(reverse: bool, schedule: _interface.Schedule, scan: _interface.LinearScan) -> None:
    states = _start((scan.final, scan.initial))
    for step in _steps(schedule, scan.shift, states, reverse):
        (state,), shift = step.entering(states), step.read(scan.shift)
        step.write(scan.entering, state)
        leaving = shift if scan.scale is None else shift.addcmul(step.read(scan.scale), state)
        step.advance(states, [leaving])

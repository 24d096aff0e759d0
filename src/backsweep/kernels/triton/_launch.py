"""The host's side of a sweep: one launch of a persistent kernel, or a loop over the steps."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from backsweep import _devices
from backsweep.kernels._cells import Cell
from backsweep.kernels._interface import (
    InputTangents,
    LinearScan,
    Primals,
    Schedule,
    SweepInputs,
    Trajectory,
)
from backsweep.kernels.triton import _persistent, _runtime, _stepwise
from backsweep.kernels.triton._arguments import argument, input_terms, padded, schedule_arguments
from backsweep.kernels.triton._codegen import cell_code
from backsweep.kernels.triton._jit import INTERPRETED
from backsweep.kernels.triton._runtime import COMPILER_OPTIONS, KernelLaunch
from backsweep.kernels.triton._scratch import PLANES
from backsweep.kernels.triton._tokens import PrimalArguments
from backsweep.kernels.triton._variants import (
    ARITHMETICS,
    Arithmetic,
    Variant,
    choose_variant,
    is_stepwise,
)

_SCAN_ROWS, _SCAN_TILE = 4, 32


class TritonKernels:
    """The back end, with the operands of its recurrent products rounded to `precision`."""

    def __init__(self, precision: torch.dtype) -> None:
        self._name = str(precision).removeprefix("torch.")

    def forward(
        self, cell: Cell, reverse: bool, schedule: Schedule, inputs: SweepInputs, out: Trajectory
    ) -> None:
        z = input_terms(cell, inputs)
        primals = Primals(z, None, inputs.weight_hh, inputs.weight_hr)  # only its weights are read
        tangents = InputTangents(z, None, None, inputs.h_0, inputs.c_0)
        self._run(_SweepCall(cell, reverse, schedule, primals, tangents, out, {"TANGENT": False}))

    def tangent(
        self,
        cell: Cell,
        reverse: bool,
        schedule: Schedule,
        primals: Primals,
        tangents: InputTangents,
        out: Trajectory,
    ) -> None:
        self._run(_SweepCall(cell, reverse, schedule, primals, tangents, out, {"TANGENT": True}))

    def adjoint(
        self,
        cell: Cell,
        reverse: bool,
        schedule: Schedule,
        primals: Primals,
        cotangent: Trajectory,
        out: InputTangents,
    ) -> None:
        self._run(_SweepCall(cell, reverse, schedule, primals, cotangent, out, {}))

    def scan(self, reverse: bool, schedule: Schedule, scan: LinearScan) -> None:
        (tokens, units), batch, device = scan.shift.shape, len(scan.final), scan.final.device
        arguments = [*(argument(t, scan.final) for t in scan), schedule_arguments(schedule, device)]
        scalars = reverse, _steps(schedule, tokens, batch), batch, tokens, units
        grid = triton.cdiv(batch, _SCAN_ROWS), triton.cdiv(units, _SCAN_TILE), 1
        options = {"ROWS": _SCAN_ROWS, "TILE": _SCAN_TILE, **COMPILER_OPTIONS}
        with _runtime.launching_on(device):
            _runtime.run(KernelLaunch(_persistent.scan, grid, device, arguments, scalars, options))

    def _arithmetic(self) -> Arithmetic:
        if self._name == "float32" and _devices.multiplies_in_tf32():
            return ARITHMETICS["tf32"]
        if self._name == "bfloat16" and INTERPRETED:  # It would multiply the bits as integers.
            return ARITHMETICS[self._name]._replace(dtype=torch.float32)
        return ARITHMETICS[self._name]

    def _run(self, call: "_SweepCall") -> None:
        state, projects = _states(call.out)[0], call.primals.weight_hr is not None
        if not state.numel():
            return
        arithmetic, gpu = self._arithmetic(), _runtime.gpu_of(state.device)
        variant = choose_variant(call.cell, projects, arithmetic, call.units, gpu.shared_bytes)
        own_weights = any(weight is not None and weight.ndim == 3 for weight in call.primals[2:])
        sets = len(state) if own_weights else 1
        set_rows = state.shape[:-1].numel() // sets
        programs = sets * triton.cdiv(set_rows, arithmetic.rows)
        with _runtime.launching_on(state.device):
            if is_stepwise(call.cell, projects, variant, call.units, programs, gpu):
                _run_stepwise(call, arithmetic.dtype)
            else:
                _run_persistent(call, variant, sets, set_rows, programs)


class _SweepCall(NamedTuple):
    """The arguments of any of the three sweeps."""

    cell: Cell
    reverse: bool
    schedule: Schedule
    primals: Primals
    given: InputTangents | Trajectory
    out: InputTangents | Trajectory
    constants: dict[str, Any]

    @property
    def is_adjoint(self) -> bool:
        return isinstance(self.out, InputTangents)

    @property
    def units(self) -> int:
        return self.primals.z.shape[-1] // self.cell.blocks

    def operands(self, state: Tensor) -> list[Any]:
        """Return the first arguments of a kernel."""
        primals = PrimalArguments(argument(self.primals.z, state), argument(self.primals.c, state))
        parts: tuple[Any, ...] = self.given, self.out
        return [
            primals,
            *(part._make(argument(tensor, state) for tensor in part) for part in parts),
        ]

    def sizes(self, state: Tensor) -> tuple[bool, int, int, int]:
        """Return the first scalars of a kernel: the direction, steps, batch and tokens."""
        batch, tokens = state.shape[-2], self.primals.z.shape[-2]
        return self.reverse, _steps(self.schedule, tokens, batch), batch, tokens


def _run_persistent(
    call: _SweepCall, variant: Variant, sets: int, set_rows: int, programs: int
) -> None:
    state, arithmetic, weight_hr = _states(call.out)[0], variant.arithmetic, call.primals.weight_hr
    hh = padded(call.primals.weight_hh, call.cell.gates, sets, not call.is_adjoint, variant)
    hr = hh if weight_hr is None else padded(weight_hr, 1, sets, not call.is_adjoint, variant)
    tiles = triton.cdiv(call.units, variant.tile)
    planes = PLANES.value + call.cell.gates
    scratch = state.new_empty(programs, planes, tiles, arithmetic.rows, variant.tile)
    schedule = schedule_arguments(call.schedule, state.device)
    arguments = [*call.operands(state), (hh, hr), scratch, schedule]
    scalars = *call.sizes(state), set_rows, call.units, state.shape[-1]
    options = dict(
        CELL=cell_code(call.cell),
        PROJECTS=weight_hr is not None,
        PRECISION=arithmetic.precision,
        ROWS=arithmetic.rows,
        TILE=variant.tile,
        RESIDENT=variant.resident,
        num_warps=variant.warps,
        **call.constants,
        **COMPILER_OPTIONS,
    )
    kernel = _persistent.adjoint if call.is_adjoint else _persistent.forward
    _runtime.run(KernelLaunch(kernel, (programs, 1, 1), state.device, arguments, scalars, options))


def _run_stepwise(call: _SweepCall, dtype: torch.dtype) -> None:
    """Do what `_run_persistent` does, with the state in its place in the results."""
    (h, c), (*_, weight_hh, weight_hr) = _states(call.out), call.primals
    assert h is not None
    for state, initial in zip((h, c), _states(call.given), strict=True):
        if state is not None:
            state.zero_() if initial is None else state.copy_(initial)
    hh = _StepProduct.of(weight_hh if call.is_adjoint else weight_hh.mT, h, dtype)
    hr = hh
    if weight_hr is not None:
        hr = _StepProduct.of(weight_hr if call.is_adjoint else weight_hr.mT, h, dtype)
    buffers = _stepwise.Buffers._make(argument(t, h) for t in (h, c, *hh[:2], *hr[:2]))
    arguments = [*call.operands(h), buffers, schedule_arguments(call.schedule, h.device)]
    rows, sizes = h.shape[:-1].numel(), call.sizes(h)

    def part(width: int, at_cell: bool, at_output: bool) -> Callable[[int], None]:
        kernel = _stepwise.adjoint if call.is_adjoint else _stepwise.forward
        grid = triton.cdiv(rows, _stepwise.ROWS.value), triton.cdiv(width, _stepwise.TILE.value), 1
        options = {"CELL": cell_code(call.cell), "AT_CELL": at_cell, "AT_OUTPUT": at_output}
        options |= call.constants | COMPILER_OPTIONS
        return _runtime.repeated(
            KernelLaunch(kernel, grid, h.device, arguments, (*sizes, rows, width), options)
        )

    at_cell = part(call.units, True, weight_hr is None)
    step = [hh.multiply, at_cell]
    if weight_hr is not None:
        step += [hr.multiply, part(h.shape[-1], False, True)]
    if call.is_adjoint:
        step.reverse()
    else:
        hh.left.copy_(h)
    for done in range(steps := sizes[1]):
        for launch in step:
            launch(done)
    if call.is_adjoint:
        step[0](steps)


class _StepProduct(NamedTuple):
    """A product that is taken at every step, always between the same two tensors."""

    left: Tensor
    result: Tensor
    call: Callable[[], object]

    @classmethod
    def of(cls, weight: Tensor, state: Tensor, dtype: torch.dtype) -> "_StepProduct":
        """Give each row of `state` a row of both tensors. Only `left` is rounded to `dtype`."""
        left = state.new_empty(*state.shape[:-1], weight.shape[-2], dtype=dtype)
        result, weight = state.new_empty(*state.shape[:-1], weight.shape[-1]), weight.to(dtype)
        if dtype != state.dtype and INTERPRETED:  # Only CUDA has products with a wider result.
            return cls(left, result, lambda: result.copy_(left.float() @ weight.float()))
        wider = () if dtype == state.dtype else (state.dtype,)
        if weight.ndim == 3:
            return cls(left, result, functools.partial(torch.bmm, left, weight, *wider, out=result))
        rows, out = left.flatten(0, -2), result.flatten(0, -2)
        return cls(left, result, functools.partial(torch.mm, rows, weight, *wider, out=out))

    def multiply(self, done: int) -> None:
        self.call()


def _states(part: InputTangents | Trajectory) -> tuple[Any, Any]:
    """Return the `h` and `c` that start a sweep, if `part` is its input, or else that end it."""
    return (part.h_0, part.c_0) if isinstance(part, InputTangents) else (part.h_n, part.c_n)


def _steps(schedule: Schedule, tokens: int, batch: int) -> int:
    return tokens // batch if schedule.batch_sizes is None else len(schedule.batch_sizes)

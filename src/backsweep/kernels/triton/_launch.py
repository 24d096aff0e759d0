"""The host's side of a sweep: one launch of a persistent kernel, or a loop over the steps."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from backsweep import _devices
from backsweep.kernels._interface import (
    InputTangents,
    LinearScan,
    Primals,
    Schedule,
    SweepInputs,
    SweepSpec,
    Trajectory,
)
from backsweep.kernels.triton import _persistent, _runtime, _stepwise, _variants
from backsweep.kernels.triton._arguments import argument, input_terms, padded, schedule_arguments
from backsweep.kernels.triton._codegen import cell_code
from backsweep.kernels.triton._runtime import COMPILER_OPTIONS, INTERPRETED, KernelLaunch
from backsweep.kernels.triton._scratch import PLANES
from backsweep.kernels.triton._variants import Arithmetic, Variant, choose_variant, is_stepwise

_SCAN_ROWS, _SCAN_TILE = 4, 32


class TritonKernels:
    """The back end, with the operands of its recurrent products rounded to `precision`."""

    def __init__(self, precision: torch.dtype) -> None:
        self._name = str(precision).removeprefix("torch.")

    def forward(self, sweep: SweepSpec, inputs: SweepInputs, out: Trajectory) -> None:
        z = input_terms(sweep.cell, inputs)
        primals = Primals(z, None, inputs.weight_hh, inputs.weight_hr)  # only its weights are read
        given = InputTangents(z, None, None, inputs.h_0, inputs.c_0)
        self._run(sweep, primals, given, out, TANGENT=False)

    def tangent(
        self, sweep: SweepSpec, primals: Primals, tangents: InputTangents, out: Trajectory
    ) -> None:
        self._run(sweep, primals, tangents, out, TANGENT=True)

    def adjoint(
        self, sweep: SweepSpec, primals: Primals, cotangent: Trajectory, out: InputTangents
    ) -> None:
        self._run(sweep, primals, cotangent, out)

    def scan(self, reverse: bool, schedule: Schedule, scan: LinearScan) -> None:
        (tokens, units), batch, device = scan.shift.shape, len(scan.final), scan.final.device
        operands = tuple(argument(t, scan.final) for t in scan)
        arguments = operands, schedule_arguments(schedule, device)
        scalars = reverse, _steps(schedule, tokens, batch), batch, tokens, units
        grid = triton.cdiv(batch, _SCAN_ROWS), triton.cdiv(units, _SCAN_TILE), 1
        options = {"ROWS": _SCAN_ROWS, "TILE": _SCAN_TILE, **COMPILER_OPTIONS}
        with _runtime.launching_on(device):
            _runtime.run(KernelLaunch(_persistent.scan, grid, device, arguments, scalars, options))

    def _arithmetic(self) -> Arithmetic:
        if self._name == "float32" and _devices.multiplies_in_tf32():
            return _variants.ARITHMETICS["tf32"]
        if self._name == "bfloat16" and INTERPRETED:  # It would multiply the bits as integers.
            return _variants.ARITHMETICS[self._name]._replace(dtype=torch.float32)
        return _variants.ARITHMETICS[self._name]

    def _run(self, sweep: SweepSpec, primals: Primals, given: Any, out: Any, **flags: bool) -> None:
        if (state := _states(out)[0]).numel():
            with _runtime.launching_on(state.device):
                _SweepLauncher(sweep, primals, given, out, flags).run(self._arithmetic())


class _SweepLauncher:
    """One call of any of the three sweeps, with what both kinds of kernel take first."""

    def __init__(
        self, sweep: SweepSpec, primals: Primals, given: Any, out: Any, flags: dict[str, bool]
    ) -> None:
        self.cell, self.is_adjoint = sweep.cell, isinstance(out, InputTangents)
        self.initial, (self.h, self.c) = _states(given), _states(out)
        self.weight_hh, self.weight_hr = primals.weight_hh, primals.weight_hr
        (*_, tokens, width), batch = primals.z.shape, self.h.shape[-2]
        self.units, self.rows = width // self.cell.blocks, self.h.shape[:-1].numel()
        self.arguments = [(argument(primals.z, self.h), argument(primals.c, self.h))]
        self.arguments += [part._make(argument(t, self.h) for t in part) for part in (given, out)]
        self.schedule = schedule_arguments(sweep.schedule, self.h.device)
        self.sizes = sweep.reverse, _steps(sweep.schedule, tokens, batch), batch, tokens
        self.options = {"CELL": cell_code(self.cell), **flags, **COMPILER_OPTIONS}

    def run(self, arithmetic: Arithmetic) -> None:
        gpu, projects = _runtime.gpu_of(self.h.device), self.weight_hr is not None
        variant = choose_variant(self.cell, projects, arithmetic, self.units, gpu.shared_bytes)
        own_weights = any(w is not None and w.ndim == 3 for w in (self.weight_hh, self.weight_hr))
        sets = len(self.h) if own_weights else 1
        programs = sets * triton.cdiv(self.rows // sets, arithmetic.rows)
        if is_stepwise(self.cell, projects, variant, self.units, programs, gpu):
            self._run_stepwise(arithmetic.dtype)
        else:
            self._run_persistent(variant, sets, programs)

    def _run_persistent(self, variant: Variant, sets: int, programs: int) -> None:
        h, arithmetic, transpose = self.h, variant.arithmetic, not self.is_adjoint
        hh = padded(self.weight_hh, self.cell.gates, sets, transpose, variant)
        hr = hh if self.weight_hr is None else padded(self.weight_hr, 1, sets, transpose, variant)
        planes, tiles = PLANES.value + self.cell.gates, triton.cdiv(self.units, variant.tile)
        scratch = h.new_empty(programs, planes, tiles, arithmetic.rows, variant.tile)
        arguments = [*self.arguments, (hh, hr), scratch, self.schedule]
        scalars = *self.sizes, self.rows // sets, self.units, h.shape[-1]
        options = self.options | {
            "PROJECTS": self.weight_hr is not None,
            "PRECISION": arithmetic.precision,
            "ROWS": arithmetic.rows,
            "TILE": variant.tile,
            "RESIDENT": variant.resident,
            "num_warps": variant.warps,
        }
        kernel = _persistent.adjoint if self.is_adjoint else _persistent.forward
        _runtime.run(KernelLaunch(kernel, (programs, 1, 1), h.device, arguments, scalars, options))

    def _run_stepwise(self, dtype: torch.dtype) -> None:
        """Do what `_run_persistent` does, with the state in its place in the results."""
        h, c, weight_hh, weight_hr = self.h, self.c, self.weight_hh, self.weight_hr
        for state, initial in zip((h, c), self.initial, strict=True):
            if state is not None:
                state.zero_() if initial is None else state.copy_(initial)
        *hh, times_hh = _step_product(weight_hh if self.is_adjoint else weight_hh.mT, h, dtype)
        hr = hh
        if weight_hr is not None:
            *hr, times_hr = _step_product(weight_hr if self.is_adjoint else weight_hr.mT, h, dtype)
        buffers = _stepwise.Buffers._make(argument(t, h) for t in (h, c, *hh, *hr))
        arguments = [*self.arguments, buffers, self.schedule]
        kernel = _stepwise.adjoint if self.is_adjoint else _stepwise.forward
        row_tiles = triton.cdiv(self.rows, _stepwise.ROWS.value)

        def part(width: int, at_cell: bool, at_output: bool) -> Callable[[int], None]:
            grid = row_tiles, triton.cdiv(width, _stepwise.TILE.value), 1
            scalars = *self.sizes, self.rows, width
            options = self.options | {"AT_CELL": at_cell, "AT_OUTPUT": at_output}
            launch = KernelLaunch(kernel, grid, h.device, arguments, scalars, options)
            return _runtime.repeated(launch)

        step = [times_hh, part(self.units, True, weight_hr is None)]
        if weight_hr is not None:
            step += [times_hr, part(h.shape[-1], False, True)]
        if self.is_adjoint:
            step.reverse()
        else:
            hh[0].copy_(h)
        for done in range(steps := self.sizes[1]):
            for launch in step:
                launch(done)
        if self.is_adjoint:
            step[0](steps)


def _step_product(weight: Tensor, state: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Any]:
    """Return a left operand in `dtype`, a result, and the function that multiplies at each step.

    Both tensors have a row for each row of `state`.
    """
    left = state.new_empty(*state.shape[:-1], weight.shape[-2], dtype=dtype)
    result, weight = state.new_empty(*state.shape[:-1], weight.shape[-1]), weight.to(dtype)
    if dtype != state.dtype and INTERPRETED:  # Only CUDA has products with a wider result.
        return left, result, lambda done: result.copy_(left.float() @ weight.float())
    wider = () if dtype == state.dtype else (state.dtype,)
    if weight.ndim == 3:
        return left, result, lambda done: torch.bmm(left, weight, *wider, out=result)
    rows, out = left.flatten(0, -2), result.flatten(0, -2)
    return left, result, lambda done: torch.mm(rows, weight, *wider, out=out)


def _states(part: InputTangents | Trajectory) -> tuple[Any, Any]:
    """Return the `h` and `c` that start a sweep, if `part` is its input, or else that end it."""
    return (part.h_0, part.c_0) if isinstance(part, InputTangents) else (part.h_n, part.c_n)


def _steps(schedule: Schedule, tokens: int, batch: int) -> int:
    return tokens // batch if schedule.batch_sizes is None else len(schedule.batch_sizes)

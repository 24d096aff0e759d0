"""The host's side of a sweep: its variant, its grid, and one launch."""

import functools
from typing import Any

import numpy as np
import torch
import triton

from backsweep import _devices
from backsweep.kernels._cells import Cell
from backsweep.kernels._interface import Drive, Inputs, Point, Scan, Schedule, Trajectory
from backsweep.kernels.triton import _sweeps
from backsweep.kernels.triton._arguments import input_terms, operand, padded, schedule_operands
from backsweep.kernels.triton._jit import INTERPRETED, scalar
from backsweep.kernels.triton._scratch import PLANES
from backsweep.kernels.triton._variants import ARITHMETICS, Arithmetic, choose_variant

_SCAN_ROWS, _SCAN_TILE = 4, 32
_COMPILER_OPTIONS = {
    "enable_fp_fusion": True,  # Triton 3.9 warns if this is left to its default
    "maxnreg": 255,  # left free, ptxas can settle for 32 registers and spill the rest
}


class Sweeps:
    """The back end, with the operands of its recurrent products rounded to `precision`."""

    def __init__(self, precision: torch.dtype) -> None:
        self._name = str(precision).removeprefix("torch.")

    def forward(
        self, cell: Cell, reverse: bool, schedule: Schedule, inputs: Inputs, out: Trajectory
    ) -> None:
        z = input_terms(cell, inputs)
        point = Point(z, None, inputs.weight_hh, inputs.weight_hr)  # only its weights are read
        drive = Drive(z, None, None, inputs.h_0, inputs.c_0)
        self._sweep(_sweeps.onward, cell, reverse, schedule, point, drive, out, TANGENT=False)

    def tangent(
        self,
        cell: Cell,
        reverse: bool,
        schedule: Schedule,
        point: Point,
        drive: Drive,
        out: Trajectory,
    ) -> None:
        self._sweep(_sweeps.onward, cell, reverse, schedule, point, drive, out, TANGENT=True)

    def adjoint(
        self,
        cell: Cell,
        reverse: bool,
        schedule: Schedule,
        point: Point,
        cotangent: Trajectory,
        out: Drive,
    ) -> None:
        self._sweep(_sweeps.adjoint, cell, reverse, schedule, point, cotangent, out)

    def scan(self, reverse: bool, schedule: Schedule, scan: Scan) -> None:
        (tokens, units), batch = scan.shift.shape, len(scan.final)
        arguments = [
            *(operand(t, scan.final) for t in scan),
            schedule_operands(schedule, scan.final.device),
        ]
        scalars = reverse, _steps(schedule, tokens, batch), batch, tokens, units
        grid = triton.cdiv(batch, _SCAN_ROWS), triton.cdiv(units, _SCAN_TILE)
        options = {"ROWS": _SCAN_ROWS, "TILE": _SCAN_TILE, **_COMPILER_OPTIONS}
        _run(_sweeps.scan, grid, scan.final.device, arguments, scalars, options)

    def _arithmetic(self) -> Arithmetic:
        if self._name == "float32" and _devices.multiplies_in_tf32():
            return ARITHMETICS["tf32"]
        if self._name == "bfloat16" and INTERPRETED:  # It would multiply the bits as integers.
            return ARITHMETICS[self._name]._replace(dtype=torch.float32)
        return ARITHMETICS[self._name]

    def _sweep(
        self,
        kernel: Any,
        cell: Cell,
        reverse: bool,
        schedule: Schedule,
        point: Point,
        given: Drive | Trajectory,
        out: Drive | Trajectory,
        **options: Any,
    ) -> None:
        state = out.h_0 if isinstance(out, Drive) else out.h_n
        assert state is not None
        if not state.numel():
            return
        (*groups, batch, outputs), tokens = state.shape, point.z.shape[-2]
        units, projects = point.z.shape[-1] // cell.blocks, point.weight_hr is not None
        arithmetic = self._arithmetic()
        variant = choose_variant(cell, projects, arithmetic, units, _shared_bytes(state.device))

        own_weights = any(weight is not None and weight.ndim == 3 for weight in point[2:])
        sets = groups[0] if own_weights else 1
        set_rows = state.shape[:-1].numel() // sets
        programs = sets * triton.cdiv(set_rows, arithmetic.rows)
        transpose = kernel is _sweeps.onward
        hh = hr = padded(point.weight_hh, cell.gates, sets, transpose, variant)
        if point.weight_hr is not None:
            hr = padded(point.weight_hr, 1, sets, transpose, variant)
        tiles = triton.cdiv(units, variant.tile)

        def operands(part: Any) -> Any:
            return part._make(operand(tensor, state) for tensor in part)

        arguments = [
            _sweeps.PointOperands(operand(point.z, state), operand(point.c, state), hh, hr),
            operands(given),
            operands(out),
            state.new_empty(programs, PLANES.value, tiles, arithmetic.rows, variant.tile),
            schedule_operands(schedule, state.device),
        ]
        scalars = reverse, _steps(schedule, tokens, batch), batch, tokens, set_rows, units, outputs
        options.update(
            CELL=cell.name,
            PROJECTS=projects,
            PRECISION=arithmetic.precision,
            ROWS=arithmetic.rows,
            TILE=variant.tile,
            RESIDENT=variant.resident,
            num_warps=variant.warps,
            **_COMPILER_OPTIONS,
        )
        _run(kernel, (programs,), state.device, arguments, scalars, options)


def _run(
    kernel: Any,
    grid: tuple[int, ...],
    device: torch.device,
    arguments: list[Any],
    scalars: tuple[int, ...],
    options: dict[str, Any],
) -> None:
    """Launch on the current stream of `device`."""
    # NumPy would warn of the overflow in a saturated gate.
    with np.errstate(all="ignore") if INTERPRETED else _devices.as_current(device):
        kernel[grid](*arguments, *map(scalar, scalars), **options)


@functools.cache
def _shared_bytes(device: torch.device) -> int:
    if not _devices.is_cuda(device):
        return 227 * 1024  # as on an H100
    return int(_devices.properties(device).shared_memory_per_block_optin)


def _steps(schedule: Schedule, tokens: int, batch: int) -> int:
    return tokens // batch if schedule.batch_sizes is None else len(schedule.batch_sizes)

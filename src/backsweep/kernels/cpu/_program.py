"""The instructions of one sweep, encoded for the driver."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backsweep.kernels._interface import Schedule
from backsweep.kernels.cpu import _layout as layout
from backsweep.kernels.cpu import _native
from backsweep.kernels.cpu._driver import driver, guard
from backsweep.kernels.cpu._layout import CACHE_LINE, round_up
from backsweep.kernels.cpu._matmul import matmul_routine, pack, panel_width
from backsweep.kernels.cpu._partition import partition
from backsweep.kernels.cpu._pointwise import Pointwise, pointwise_routine
from backsweep.kernels.cpu._target import host_target


class Operand(NamedTuple):
    """Where each row of a step keeps a value: the fields of `layout.OPERAND`."""

    address: int
    group_stride: int
    stride: int
    index_kind: int


ABSENT = Operand(0, 0, 0, layout.TOKEN)

_ADD = Pointwise("add", (1, 1), lambda a, b: [[a[0] + b[0]]] * 2)


class Program:
    """Collects the instructions of a step, in order, and runs them over a sequence.

    Args:
        state: a tensor [G, B, ...] of the sweep's dtype.
    """

    def __init__(self, state: Tensor) -> None:
        self._groups, self._batch = state.shape[:2]
        self._itemsize = state.element_size()
        self._target = host_target()
        self._block_rows = min(self._groups * self._batch, layout.MAX_ROWS)
        self._instructions: list[int] = []
        self._operands: list[int] = []
        self._operand_count = 0
        self._scratch_bytes = 0
        self._weight_bytes = 0
        self._grouped = False
        self._alive: list[Tensor] = []  # The driver knows them by address alone.

    def tokens(self, tensor: Tensor | None) -> Operand:
        """Refer to `tensor` [G, N, ...], or to [G, 1, ...] for every token alike."""
        return self._refer(tensor, layout.TOKEN)

    def rows(self, tensor: Tensor | None) -> Operand:
        """Refer to `tensor` [G, B, ...]."""
        return self._refer(tensor, layout.ROW)

    def scratch(self, width: int) -> Operand:
        """Reserve `width` elements for each row, kept from step to step."""
        padded = round_up(width, panel_width(self._target, self._itemsize)) * self._itemsize
        # An odd number of cache lines, or the rows would compete for the same cache sets.
        stride = round_up(padded, CACHE_LINE) | CACHE_LINE
        operand = Operand(self._scratch_bytes, 0, stride, layout.SLOT)
        self._scratch_bytes += stride * self._block_rows
        return operand

    def multiply(self, source: Operand, matrix: Tensor, product: Operand) -> None:
        """Set the scratch `product` to `source` times `matrix` [G, depth, columns]."""
        packed = pack(matrix, self._target)
        groups, panels, depth, _ = packed.shape
        self._alive.append(packed)
        self._weight_bytes += packed.nbytes // groups
        self._grouped |= groups > 1
        stride = packed.nbytes // groups if groups > 1 else 0
        routine = matmul_routine(self._target, self._itemsize)
        self._add(
            routine, layout.LIVE, (source, product), (0, panels, depth, packed.data_ptr(), stride)
        )

    def apply(
        self, pointwise: Pointwise, width: int, *operands: Operand, when: int = layout.LIVE
    ) -> None:
        """Apply `pointwise` to its inputs and outputs, whose blocks are `width` wide."""
        routine = pointwise_routine(pointwise, self._target, self._itemsize)
        self._add(routine, when, operands, (width, 0, 0, 0, 0))

    def copy(self, width: int, source: Operand, target: Operand, when: int = layout.LIVE) -> None:
        if target is not ABSENT:
            self.apply(_ADD, width, source, ABSENT, target, ABSENT, when=when)

    def accumulate(self, width: int, total: Operand, term: Operand, copy: Operand = ABSENT) -> None:
        """Add `term` to `total`, and write the sum to `copy` as well."""
        if term is not ABSENT or copy is not ABSENT:
            self.apply(_ADD, width, total, term, total, copy)

    def run(self, schedule: Schedule, tokens: int, reverse: bool) -> None:
        if not self._block_rows:
            return
        offsets = None
        steps = tokens // self._batch
        if schedule.batch_sizes is not None:
            offsets = np.concatenate([[0], schedule.batch_sizes[0].numpy().cumsum()])
            steps = len(offsets) - 1
        live, reset = (self._refer(_as_bytes(flags), layout.TOKEN) for flags in schedule[:2])
        bounds, split_panels = partition(
            schedule, self._groups, self._batch, steps, self._weight_bytes
        )
        tasks = len(bounds) - 1

        workspace_stride = layout.SCRATCH_OFFSET + self._scratch_bytes
        workspace = torch.empty(tasks * workspace_stride, dtype=torch.uint8, device="cpu")
        instructions = np.array(self._instructions, np.int64).view(layout.INSTRUCTION)
        operands = np.array(self._operands, np.int64)
        fields = {
            "routine": driver(),
            "guard": guard(),
            "parallel_for": _native.PARALLEL_FOR_ADDRESS,
            "instructions": instructions.ctypes.data,
            "instruction_count": len(instructions),
            "operands": operands.ctypes.data,
            "operand_count": self._operand_count,
            "batch": self._batch,
            "steps": steps,
            "reverse": reverse,
            "offsets": 0 if offsets is None else offsets.ctypes.data,
            "live": live.address,
            "live_stride": live.group_stride,
            "reset": reset.address,
            "reset_stride": reset.group_stride,
            "bounds": bounds.ctypes.data,
            "block_rows": self._block_rows,
            "grouped": self._grouped,
            "split_panels": split_panels,
            "workspace": workspace.data_ptr(),
            "workspace_stride": workspace_stride,
        }
        job = np.array([fields[name] for name in layout.JOB.names], np.int64)
        if _native.parallel_for(0, tasks, 1, guard(), job.ctypes.data):
            raise RuntimeError("PyTorch's thread pool failed to run a backsweep kernel.")

    def _refer(self, tensor: Tensor | None, index_kind: int) -> Operand:
        if tensor is None:
            return ABSENT
        if tensor.stride(2) != 1:
            tensor = tensor.contiguous()
        self._alive.append(tensor)
        (groups, count, _), strides, itemsize = tensor.shape, tensor.stride(), tensor.element_size()
        group_stride = strides[0] * itemsize if groups > 1 else 0
        return Operand(
            tensor.data_ptr(), group_stride, strides[1] * itemsize if count > 1 else 0, index_kind
        )

    def _add(
        self, routine: int, when: int, operands: tuple[Operand, ...], sizes: tuple[int, ...]
    ) -> None:
        self._instructions += routine, when, self._operand_count, len(operands), *sizes
        self._operand_count += len(operands)
        for operand in operands:
            self._operands += operand


def _as_bytes(flags: Tensor | None) -> Tensor | None:
    return None if flags is None else flags.contiguous().unsqueeze(2)

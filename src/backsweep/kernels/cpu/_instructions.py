"""The instructions of a sweep, encoded for the time loop. They hold for any batch and length."""

import functools
from array import array
from typing import NamedTuple

import numpy as np

from backsweep.kernels.cpu._matmul import matmul_routine, packing_routine, panel_width
from backsweep.kernels.cpu._pointwise import Pointwise, pointwise_routine
from backsweep.kernels.cpu._records import ABSENT, CACHE_LINE, INSTRUCTION, LIVE, SLOT, round_up
from backsweep.kernels.cpu._target import Target

_ADD = Pointwise("add", (1, 1), lambda a, b: [[a[0] + b[0]]] * 2)


class TableEntry(NamedTuple):
    """A value that each row has, or a weight."""

    position: int  # in the job's table
    width: int


class PackedWeight(NamedTuple):
    """A weight's place in the table, that of its packed copy, and the copy's bytes a group."""

    matrix: int
    position: int
    size: int


class InstructionList:
    """Collects the instructions of a step, in order. An operand that is None is absent.

    The properties are for the finished list.

    Args:
        arguments: the positions in the table that the sweep's tensors take.
    """

    def __init__(self, arguments: int, target: Target, itemsize: int) -> None:
        self._arguments, self._target, self._itemsize = arguments, target, itemsize
        self._lanes = panel_width(target, itemsize)
        self._offsets: list[int] = []  # in a row's scratch, for each position after the arguments
        self._row_bytes = 0
        self.instructions = array("q")
        self.packed: list[PackedWeight] = []
        self.weight_bytes = 0

    @functools.cached_property
    def scratch_stride(self) -> int:
        # An odd number of cache lines, or the rows would compete for the same cache sets.
        return self._row_bytes | CACHE_LINE

    @functools.cached_property
    def own_operands(self) -> list[int]:
        """The words of the table that follow the arguments."""
        stride = self.scratch_stride
        return [word for offset in self._offsets for word in (offset, 0, stride, SLOT)]

    def scratch(self, width: int) -> TableEntry:
        """Reserve `width` elements for each row, kept from step to step."""
        self._offsets.append(self._row_bytes)
        self._row_bytes += round_up(round_up(width, self._lanes) * self._itemsize, CACHE_LINE)
        return TableEntry(self._arguments + len(self._offsets) - 1, width)

    def multiply(
        self, source: TableEntry, matrix: TableEntry, product: TableEntry, transposed: bool
    ) -> None:
        """Set the scratch `product` to `source` times `matrix`, or times its transpose."""
        panels, packed = -(-product.width // self._lanes), self.scratch(0).position
        size = panels * source.width * self._lanes * self._itemsize
        self.packed.append(PackedWeight(matrix.position, packed, size))
        self.weight_bytes += size
        self._append(
            (source, product),
            routine=matmul_routine(self._target, self._itemsize),
            packer=packing_routine(self._target, self._itemsize, transposed),
            when=LIVE,
            width=product.width,
            depth=source.width,
            panels=panels,
            matrix=matrix.position,
            packed=packed,
        )

    def apply(
        self, pointwise: Pointwise, width: int, *operands: TableEntry | None, when: int = LIVE
    ) -> None:
        """Apply `pointwise` to its inputs and outputs, whose blocks are `width` wide."""
        routine = pointwise_routine(pointwise, self._target, self._itemsize)
        self._append(operands, routine=routine, when=when, width=width)

    def copy(self, source: TableEntry | None, target: TableEntry | None, when: int = LIVE) -> None:
        if target is not None:
            self.apply(_ADD, target.width, source, None, target, None, when=when)

    def accumulate(
        self, total: TableEntry, term: TableEntry | None, copy: TableEntry | None = None
    ) -> None:
        """Add `term` to `total`, and write the sum to `copy` as well."""
        if term is not None or copy is not None:
            self.apply(_ADD, total.width, total, term, total, copy)

    def _append(self, operands: tuple[TableEntry | None, ...], **fields: int) -> None:
        instruction = np.zeros(1, INSTRUCTION)
        for name, value in fields.items():
            instruction[name] = value
        positions = [ABSENT if operand is None else operand.position for operand in operands]
        instruction["operand_count"] = len(positions)
        instruction["operands"][0, : len(positions)] = positions
        self.instructions.frombytes(instruction.tobytes())

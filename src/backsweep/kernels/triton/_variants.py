"""The forms in which a sweep is compiled, and the choice among them."""

import functools
import math
from typing import NamedTuple

import torch

from backsweep.kernels._cells import Cell


class Arithmetic(NamedTuple):
    """How the products inside a sweep are done. Sums have at least 32 bits."""

    dtype: torch.dtype  # of both operands
    precision: str  # `tl.dot` would default to TF32
    rows: int  # of a program
    resident_tiles: tuple[int, ...]
    streamed_tile: int
    streamed_weights: int  # that a program reads in the time that the host takes to launch a step


# Tensor cores take 16 rows at once. IEEE float32 cannot use them, and gains from more programs.
ARITHMETICS = {
    "float64": Arithmetic(torch.float64, "ieee", 16, (16,), 16, 50_000),
    "float32": Arithmetic(torch.float32, "ieee", 8, (32, 64, 128), 32, 140_000),
    "tf32": Arithmetic(torch.float32, "tf32", 16, (64, 128), 32, 140_000),
    "bfloat16": Arithmetic(torch.bfloat16, "ieee", 16, (64, 128), 64, 190_000),
    "float16": Arithmetic(torch.float16, "ieee", 16, (64, 128), 64, 190_000),
}


class Gpu(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # for one program


class Variant(NamedTuple):
    """All that a compiled sweep depends on, besides its cell."""

    arithmetic: Arithmetic
    tile: int
    resident: bool
    shared_bytes: int  # at most

    @property
    def warps(self) -> int:
        return 8 if self.tile >= 64 else 4


def variants(cell: Cell, projects: bool, arithmetic: Arithmetic) -> list[Variant]:
    """Return the variants in order of preference. The last serves every size on every GPU."""

    def variant(tile: int, resident: bool) -> Variant:
        # Two sets of streamed tiles are on their way at once.
        weights = (cell.gates + projects if resident else 2 * cell.gates) * tile * tile
        rows = 4 * arithmetic.rows * tile
        size = arithmetic.dtype.itemsize
        return Variant(arithmetic, tile, resident, weights * size + rows * max(size, 4))

    resident = (variant(tile, True) for tile in arithmetic.resident_tiles)
    return [*resident, variant(arithmetic.streamed_tile, False)]


@functools.cache
def choose_variant(
    cell: Cell, projects: bool, arithmetic: Arithmetic, units: int, shared_bytes: int
) -> Variant:
    *resident, streamed = variants(cell, projects, arithmetic)
    fitting = (v for v in resident if units <= v.tile and v.shared_bytes <= shared_bytes)
    return next(fitting, streamed)


def is_stepwise(
    cell: Cell, projects: bool, variant: Variant, units: int, programs: int, gpu: Gpu
) -> bool:
    """Whether a launch for each step beats `programs` programs of a persistent kernel.

    A program that streams its weights reads them all at each step, however few rows it has, and
    programs beyond one for each multiprocessor wait their turn. A library's product shares the
    weights out instead, so its time is mostly the host's.
    """
    if variant.resident:
        return False
    waves = math.ceil(programs / gpu.multiprocessors)
    return waves * cell.gates * units**2 > (1 + projects) * variant.arithmetic.streamed_weights

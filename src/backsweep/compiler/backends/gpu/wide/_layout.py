"""How long a schedule's arrays live, and its split into kernels and the library's products."""

import enum
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from backsweep import _torch
from backsweep.compiler.backends.features._arrays import Array, ArrayProgram, Operation
from backsweep.compiler.backends.features._schedule import (
    Item,
    Loop,
    Stage,
    is_product,
    operations_in,
    schedule,
)
from backsweep.compiler.backends.gpu.wide._codegen import KernelCode, print_kernel
from backsweep.compiler.backends.gpu.wide._routines import TILE


class Lifetime(enum.Enum):
    """How an array's memory is used over the steps."""

    FIXED = enum.auto()  # only read, and the same at each
    TOKEN = enum.auto()  # Each step has its own.
    STEP = enum.auto()  # Each step writes it anew.
    STATE = enum.auto()  # Steps take turns with two copies.


_STEPS = {Lifetime.TOKEN: "step", Lifetime.STATE: "step & 1"}
_EVERY_TILE, _NO_TILE = -1, -2
_MOST_PIECES = 4


Part: TypeAlias = KernelCode | Operation


def _of_one_length(items: Sequence[Item]) -> list[Loop]:
    """Split the long loops, as one on a complex state is into its halves. Return none if there is
    anything else among `items`."""
    loops = [each for each in items if isinstance(each, Loop)]
    sizes = [each.size for each in loops if each.size > TILE.value]
    if len(loops) < len(items) or not sizes:
        return []
    length = math.gcd(*sizes)
    if length <= TILE.value or max(sizes) > _MOST_PIECES * length:
        return loops
    return [piece for each in loops for piece in each.split(length)]


class Layout:
    """All that a launch needs of a scan without sums, whatever its batch and steps.

    Attributes:
        lifetimes: of the arrays in memory. The others stay in the registers of their one loop.
        weights: for each product inside the recurrence, a packed copy of its weight.
        tiles: how many programs can share a row's recurrence, each with features of its own.
    """

    def __init__(self, program: ArrayProgram) -> None:
        self.scan, self._stages = program.scan, schedule(program, hoists_all=True)
        self._first_state = self.scan.n_x
        self._first_next = len(self.scan.ranks) + self.scan.n_y
        products = (x for x in self._stages[Stage.RECURRENCE] if isinstance(x, Operation))
        self.weights = {
            x: Array(x.window.depth * x.window.width, x.write.array.dtype)
            for x in products
            if x.window
        }
        self.lifetimes = self._lifetimes() | dict.fromkeys(self.weights.values(), Lifetime.FIXED)
        loops = _of_one_length(self._stages[Stage.RECURRENCE])
        self.tiles = self._tiles(loops)
        if self.tiles > 1:
            self._stages[Stage.RECURRENCE] = [*loops]
        self.token_bytes = sum(
            each.size * each.dtype.itemsize
            for each, lifetime in self.lifetimes.items()
            if lifetime is Lifetime.TOKEN and each.tensor is None
        )
        self.parts, self._constants = functools.cache(self._parts), dict[object, Tensor]()

    def constant(
        self, key: object, values: Any, dtype: torch.dtype | None, device: torch.device
    ) -> Tensor:
        """Return `values` on `device`. The first call waits, so that any stream may read them."""
        if (key, device) not in self._constants:
            with torch.inference_mode(False), _torch.outside_func_transforms():
                self._constants[key, device] = torch.tensor(values, dtype=dtype, device=device)
        return self._constants[key, device]

    def state_part(self, array: Array) -> int:
        assert array.tensor is not None
        return array.tensor - (self._first_next if self.is_next(array) else self._first_state)

    def is_next(self, state: Array) -> bool:
        return state.tensor is not None and state.tensor >= self._first_next

    def _lifetimes(self) -> dict[Array, Lifetime]:
        users = defaultdict[Array, dict[int, tuple[Stage, Item]]](dict)
        for stage in Stage:
            for item in self._stages[stage]:
                for used, _ in (x for op in operations_in(item) for x in (*op.reads, op.write)):
                    users[used][id(item)] = stage, item
        scan, found = self.scan, {}
        of_tensors = [Lifetime.TOKEN] * scan.n_x + [Lifetime.STATE] * scan.n_state
        of_tensors += [Lifetime.FIXED] * (len(scan.ranks) - len(of_tensors))
        of_tensors += [Lifetime.TOKEN] * scan.n_y + [Lifetime.STATE] * scan.n_state
        for array, uses in users.items():
            stages, items = zip(*uses.values(), strict=True)
            if array.tensor is not None:
                found[array] = of_tensors[array.tensor]
            elif array.constants is not None:
                found[array] = Lifetime.FIXED
            elif len(items) > 1 or not isinstance(items[0], Loop):
                is_hoisted = set(stages) != {Stage.RECURRENCE}
                found[array] = Lifetime.TOKEN if is_hoisted else Lifetime.STEP
        return found

    def _tiles(self, loops: Sequence[Loop]) -> int:
        """Programs cannot wait for each other, so each must compute all that it reads.

        All of them run a short loop, such as one on an adjoint's flags, on copies of their own.
        """
        writers: dict[object, np.ndarray] = {}

        def writer_of(array: Array) -> np.ndarray:
            is_state = self.lifetimes.get(array) is Lifetime.STATE
            key = self.state_part(array) if is_state else array
            return writers.setdefault(key, np.full(array.size, _NO_TILE))

        def tiles_of(loop: Loop) -> np.ndarray | int:
            return np.arange(loop.size) // TILE.value if loop.size > TILE.value else _EVERY_TILE

        for loop in loops:
            for array, places in (each.write for each in loop.operations):
                writer_of(array)[places], lifetime = tiles_of(loop), self.lifetimes.get(array)
                if loop.size <= TILE.value < array.size and lifetime is not Lifetime.TOKEN:
                    return 1  # A long array has no copies.
        for loop in loops:
            for array, places in (read for each in loop.operations for read in each.reads):
                found = writer_of(array)[places]
                if not ((found < 0) | (found == tiles_of(loop))).all():
                    return 1
        return math.ceil(max((each.size for each in loops), default=1) / int(TILE.value))

    def _parts(self, stage: Stage, is_persistent: bool = False) -> list[Part]:
        """Return a stage as kernels, with products between them unless it is persistent."""
        steps = {array: _STEPS.get(lifetime) for array, lifetime in self.lifetimes.items()}
        parts = list[Part]()
        for splits, items in itertools.groupby(
            self._stages[stage], lambda x: is_product(x) and not is_persistent
        ):
            run = list(items)
            parts += run if splits else [print_kernel(run, steps, self.weights)]  # type: ignore[arg-type]
        return parts

"""Memory for a schedule's arrays, and its encoding for the time loop.

An array that only its own loop reads stays in registers. One that is read before the next product
is in the scratch, which stays in the first-level cache. The others are in the token's frame.
"""

import functools
import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from backsweep.compiler.backends._cache import announce
from backsweep.compiler.backends.cpu._jit import LoadedKernel, compiled
from backsweep.compiler.backends.cpu.wide import _records, _routines
from backsweep.compiler.backends.cpu.wide._routines import Pattern
from backsweep.compiler.backends.features._arrays import (
    Access,
    Array,
    ArrayProgram,
    Kind,
    Operation,
    Window,
    run_length,
)
from backsweep.compiler.backends.features._schedule import (
    Item,
    Loop,
    Stage,
    is_product,
    operations_in,
    schedule,
)
from backsweep.compiler.ir._program import Slots
from backsweep.kernels import cpu

_LINE = cpu.records.CACHE_LINE


def _lines(size: int) -> int:
    return cpu.records.round_up(size, _LINE)


class Layout:
    """All that a launch needs of a scan, whatever its batch and steps.

    Attributes:
        product_bytes: for each stage, the bytes of weights that a token is multiplied by.
        pointwise_bytes: those that its other operations compute.
    """

    def __init__(self, program: ArrayProgram) -> None:
        self.instructions, self.windows, self.stages = array("q"), array("q"), array("q", [0])
        self.frame_bytes = self.scratch_bytes = self.packed_bytes = self.pointwise_bytes = 0
        self.product_bytes, self.recurrent_weight_bytes, self.most_lines = [0] * len(Stage), 0, 1
        self.tables = {
            each.reads[1].array.tensor for each in program.operations if each.kind is Kind.LOOKUP
        }
        self._places: dict[Array, tuple[int, int]] = {}  # a region, and an offset in it
        self._window_numbers: dict[Window, int] = {}
        self._alive: list[object] = []  # The time loop knows these by address alone.
        self._announce = functools.cache(lambda: announce("a cell"))
        stages = schedule(program)
        segments = [
            (stage, [*group])
            for stage, items in enumerate(stages)
            for multiplies, same in itertools.groupby(items, is_product)
            for group in ([[each] for each in same] if multiplies else [same])
        ]
        self._place_constants([each for each in program.arrays if each.constants])
        self._place([items for _, items in segments])
        self.stages.extend(itertools.accumulate(map(len, stages)))
        for stage, items in segments:
            for item in items:
                self._encode(item, stage, len(items))

    def _place_constants(self, arrays: Sequence[Array]) -> None:
        parts, size = [torch.zeros(0, dtype=torch.uint8)], 0
        for each in sorted(arrays, key=lambda each: -each.dtype.itemsize):
            parts.append(torch.tensor(each.constants, dtype=each.dtype).view(torch.uint8))
            self._places[each], size = (_records.CONSTANTS, size), size + len(parts[-1])
        self.constants = torch.cat(parts)

    def _place(self, segments: list[list[Item]]) -> None:
        uses = defaultdict[Array, list[tuple[int, int]]](list)  # by segment and item
        shared: set[Array] = set()
        for number, items in enumerate(segments):
            for position, item in enumerate(items):
                for used, _ in (x for op in operations_in(item) for x in (*op.reads, op.write)):
                    uses[used].append((number, position))
                    if not isinstance(item, Loop):
                        shared.add(used)
        lifetimes = defaultdict[int, list[tuple[int, int, Array]]](list)
        for each, (first, *_, last) in ((x, [places[0], *places]) for x, places in uses.items()):
            if each.tensor is not None:
                self._places[each] = _records.FIRST_TENSOR + each.tensor, 0
            elif each.constants is not None:
                continue
            elif first[0] != last[0] or is_product(segments[first[0]][0]):
                self._places[each] = _records.FRAME, self.frame_bytes
                self.frame_bytes += _lines(each.size * each.dtype.itemsize)
            elif first != last or each in shared:
                lifetimes[first[0]].append((first[1], last[1], each))
        for arrays in lifetimes.values():
            self._place_in_scratch(arrays)

    def _place_in_scratch(self, lifetimes: list[tuple[int, int, Array]]) -> None:
        """Reuse the memory of an array of the same size that is no longer read."""
        taken, end = defaultdict[int, dict[int, int]](dict), 0  # until when, by size and offset
        for first, last, each in lifetimes:
            alike = taken[size := _lines(each.size * each.dtype.itemsize)]
            offset = next((at for at, until in alike.items() if until < first), end)
            alike[offset], end = last, max(end, offset + size)
            self._places[each] = _records.SCRATCH, offset
        self.scratch_bytes = max(self.scratch_bytes, end)

    def _region(self, access: Access) -> int:
        return self._places[access.array][0]

    def _offsets(self, access: Access) -> Slots:
        return self._places[access.array][1] + access.places * access.array.dtype.itemsize

    def _encode(self, item: Item, stage: int, count: int) -> None:
        window = lines = 0
        if isinstance(item, Loop):
            routine, data = self._loop(item)
        elif item.kind is Kind.PRODUCT:
            routine, data = self._product(item)
            window, lines, count = self._window(item, stage), len(item.write.places), 0
        else:
            routine, data = self._reduction(item)
        words = np.concatenate([np.ravel(each) for each in data]).astype(np.int32)
        self._alive.append(words)
        self.instructions.extend([routine, words.ctypes.data, count, lines, window])

    def _compile(
        self, make: Callable[..., _routines.Code], dtypes: set[torch.dtype], *rest: object
    ) -> int:
        itemsize = 4 if torch.float32 in dtypes or torch.float64 not in dtypes else 8
        code = make(cpu.host_target().vector_bytes // itemsize, *rest)

        def emit() -> tuple[object, int]:
            self._announce()
            return code.emit(), 0

        kernel: LoadedKernel = compiled(repr(code), code.lanes, emit)
        self._alive.append(kernel)
        return kernel.address

    def _loop(self, loop: Loop) -> tuple[int, list[Any]]:
        loads, body, stores = loop.numbered(self._places)
        self.pointwise_bytes += loop.size * sum(dtype.itemsize for _, _, dtype in body)
        operands, patterns = [*loads, *(each for each, _ in stores)], []
        runs = loop.size // loop.run
        table, lists = np.empty((runs, len(operands)), np.int64), list[Slots]()
        for column, access in enumerate(operands):
            patterns.append(_pattern(access.places, loop.run))
            table[:, column] = (offsets := self._offsets(access))[:: loop.run]
            if patterns[-1] is Pattern.GATHERED:
                start = 2 + len(operands) + table.size + sum(map(len, lists))
                table[:, column] = start + loop.run * np.arange(runs)
                lists.append(np.pad(offsets, (0, _LINE // 4), "edge"))  # for a last, short vector
        kinds = tuple((int(p), x.array.dtype) for p, x in zip(patterns, loads, strict=False))
        dtypes = {dtype for _, dtype in kinds} | {dtype for _, _, dtype in body}
        written = tuple(number for _, number in stores)
        routine = self._compile(_routines.LoopCode, dtypes, kinds, tuple(body), written)
        return routine, [runs, loop.run, [*map(self._region, operands)], table, *lists]

    def _reduction(self, operation: Operation) -> tuple[int, list[Any]]:
        """Also a lookup, which has much the same data."""
        source, target = operation.reads[0], operation.write
        dtype, offsets = target.array.dtype, self._offsets(source)
        places = [*map(self._region, (*operation.reads, target)), self._offsets(target).flat[0]]
        self.pointwise_bytes += source.places.size * dtype.itemsize
        if operation.kind is Kind.LOOKUP:
            routine = self._compile(_routines.LookupCode, {dtype}, dtype)
            return routine, [target.places.shape, places, offsets]
        if operation.kind is Kind.ALONG:
            routine = self._compile(_routines.AlongCode, {dtype}, operation.name, dtype)
            return routine, [offsets.shape, places, offsets[:, 0]]
        routine = self._compile(_routines.AcrossCode, {dtype}, operation.name, dtype)
        run, terms = run_length(source.places[:, 0], 1), offsets[0] - offsets[0, 0]
        return routine, [len(offsets) // run, run, places, len(terms), terms, offsets[::run, 0]]

    def _product(self, operation: Operation) -> tuple[int, list[Any]]:
        [source], target = operation.reads, operation.write
        itemsize, lines = target.array.dtype.itemsize, len(target.places)
        self.most_lines = max(self.most_lines, lines)
        stride = target.array.size // lines * itemsize
        places = self._region(source), self._region(target), self._offsets(target)[0, 0], stride
        return cpu.matmul_routine(cpu.host_target(), itemsize), [
            places,
            self._offsets(source)[:, 0],
        ]

    def _window(self, operation: Operation, stage: int) -> int:
        window, target, itemsize = (
            operation.window,
            cpu.host_target(),
            operation.write.array.dtype.itemsize,
        )
        assert window is not None
        panels = -(-window.width // cpu.panel_width(target, itemsize))
        size = panels * cpu.panel_width(target, itemsize) * window.depth * itemsize
        self.product_bytes[stage] += size * len(operation.write.places)
        self.recurrent_weight_bytes += size * (stage == Stage.RECURRENCE)
        if window not in self._window_numbers:
            self._window_numbers[window] = len(self._window_numbers)
            packers = (cpu.packing_routine(target, itemsize, each) for each in (False, True))
            self.windows.extend([*window, itemsize, panels, self.packed_bytes, size, *packers])
            self.packed_bytes += size
        return self._window_numbers[window]


def _pattern(index: Slots, run: int) -> Pattern:
    if run_length(index, 1) % run == 0:
        return Pattern.CONTIGUOUS
    return Pattern.UNIFORM if run_length(index, 0) % run == 0 else Pattern.GATHERED

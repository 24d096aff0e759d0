"""A run of a schedule's items, printed as one Triton kernel.

A program takes one row through `steps` steps, with its features in the threads. The items hand
their arrays on through memory, with a barrier between.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice

from backsweep.compiler.backends._cache import in_compiler
from backsweep.compiler.backends.features._arrays import Access, Array, Kind, Operation
from backsweep.compiler.backends.features._schedule import Item, Loop
from backsweep.compiler.backends.gpu.wide import _routines
from backsweep.compiler.backends.gpu.wide._operations import TYPES, expression
from backsweep.compiler.backends.gpu.wide._routines import REGION_WORDS, TILE
from backsweep.kernels.triton import _runtime

_SOURCE = """def cell(words, regions, batch, set_rows, steps, done):
    program, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    group, row = program % set_rows // batch, program % batch
    step = done + program // set_rows
    end = step + steps
    {before}
    while step < end:
        {body}
        step += 1
"""


class KernelCode(NamedTuple):
    source: str
    regions: list[Array]  # in the order of its table
    words: np.ndarray


@functools.lru_cache(1024)
@in_compiler("Triton")
def kernel_of(source: str) -> Any:
    names = {"tl": tl, "libdevice": libdevice, **vars(_routines)}
    return _runtime.kernel(_runtime.from_source(source, names)["cell"])


def print_kernel(
    items: Sequence[Item], steps: Mapping[Array, str | None], weights: Mapping[Operation, Array]
) -> KernelCode:
    """
    Args:
        steps: for each array in memory, the expression for its place along the steps, if any.
        weights: the array that each product multiplies by.
    """
    printer = _Printer(steps)
    for item in items:
        if isinstance(item, Loop):
            printer.loop(item)
        elif item.kind is Kind.PRODUCT:
            printer.product(item, weights[item])
        elif item.kind is Kind.LOOKUP:
            printer.lookup(item)
        else:
            printer.reduction(item)
        printer.body.append("tl.debug_barrier()")
    source = _SOURCE.format(
        before="\n    ".join(printer.before), body="\n        ".join(printer.body)
    )
    return KernelCode(source, list(printer.pointers), printer.words())


class _Printer:
    def __init__(self, steps: Mapping[Array, str | None]) -> None:
        self.before, self.body, self.pointers = list[str](), list[str](), dict[Array, str]()
        self._steps, self._numbers, self._lists = steps, list[int](), dict[int, np.ndarray]()

    def words(self) -> np.ndarray:
        """Return the numbers, and after them the lists, whose places are among the numbers."""
        numbers, end = np.array(self._numbers, np.int64), len(self._numbers)
        for place, values in self._lists.items():
            numbers[place], end = end, end + len(values)
        return np.concatenate([numbers, *self._lists.values()]).astype(np.int32)

    def _assign(self, value: str, indent: str = "") -> str:
        self.body.append(f"{indent}{(name := f'v{len(self.body)}')} = {value}")
        return name

    def _number(self, value: int) -> str:
        self._numbers.append(int(value))
        return self._assign(f"tl.load(words + {len(self._numbers) - 1})")

    def _list(self, *parts: Any) -> str:
        """Return a pointer to `parts`, one after another."""
        self._lists[len(self._numbers)] = np.concatenate([np.ravel(each) for each in parts])
        return f"words + {self._number(0)}"

    def _pointer(self, array: Array) -> str:
        if array not in self.pointers:
            n, kind = len(self.pointers), f"tl.pointer_type({TYPES[array.dtype]})"
            region, address = f"regions + {n * REGION_WORDS.value}", f"row{n}"
            self.before.append(f"row{n} = row_address({region}, tile, group, row)")
            if step := self._steps[array]:
                self.before.append(f"stride{n} = tl.load({region} + {REGION_WORDS.value - 1})")
                address = f"(row{n} + ({step}) * stride{n})"
            self.pointers[array] = self._assign(f"{address}.to({kind})")
        return self.pointers[array]

    def _elements(self, access: Access, index: str, inside: str) -> str:
        """Return the expression for the pointers of a tile of elements."""
        pointer, apart = self._pointer(access.array), np.diff(access.places)
        if (apart == 1).all() or not apart.any():
            along = index if len(apart) and apart[0] else f"{index} * 0"
            return f"{pointer} + {self._number(access.places[0])} + {along}"
        return f"{pointer} + tl.load({self._list(access.places)} + {index}, {inside}, 0)"

    def loop(self, loop: Loop) -> None:
        """Programs share out a long loop by tiles. Each runs all of a short one."""
        loads, body, stores = loop.numbered(self._steps)
        first, index, inside = (f"{x}{len(self.body)}" for x in ("first", "index", "inside"))
        length = self._number(loop.size)
        sources = [self._elements(each, index, inside) for each in loads]
        targets = [self._elements(each, index, inside) for each, _ in stores]
        self.body += [
            f"{first} = tl.where({length} > TILE, tile * TILE, 0)",
            f"while {first} < {length}:",
            f"    {index} = {first} + tl.arange(0, TILE)",
            f"    {inside} = {index} < {length}",
        ]
        assign = functools.partial(self._assign, indent="    ")
        dtypes = [each.array.dtype for each in loads] + [dtype for _, _, dtype in body]
        values = [
            assign(f"tl.load({source}, {inside}){' != 0' * (dtype == torch.bool)}")
            for source, dtype in zip(sources, dtypes, strict=False)
        ]
        for name, operands, dtype in body:
            given = [values[each] for each in operands]
            values.append(assign(expression(name, given, dtypes[operands[-1]], dtype)))
        for target, (_, n) in zip(targets, stores, strict=True):
            self.body.append(
                f"    tl.store({target}, {values[n]}.to({TYPES[dtypes[n]]}), {inside})"
            )
        self.body.append(f"    {first} += tl.num_programs(1) * TILE")

    def _call(self, routine: str, arrays: Sequence[Array], *rest: object) -> None:
        arguments = ", ".join(map(str, (*map(self._pointer, arrays), *rest)))
        self.body.append(f"{routine}({arguments})")

    def reduction(self, operation: Operation) -> None:
        [(source, places)] = operation.reads
        words = self._list(places.shape, places[:, 0], places[0] - places[0, 0])
        # Neighbouring threads should read neighbouring elements.
        terms = 4 if operation.kind is Kind.ACROSS else 32 if len(places) > 2 else TILE.value
        tile = TILE.value // terms, terms
        self._call("reduce", [source, operation.write.array], words, repr(operation.name), *tile)

    def product(self, operation: Operation, weight: Array) -> None:
        [(source, places)], (lines, width) = operation.reads, operation.write.places.shape
        words = self._list([places.shape[1], width, lines], places[:, 0])
        self._call("multiply", [source, weight, operation.write.array], words)

    def lookup(self, operation: Operation) -> None:
        (indices, places), (table, _) = operation.reads
        words = self._list(operation.write.places.shape, places)
        self._call("look_up", [indices, table, operation.write.array], words)

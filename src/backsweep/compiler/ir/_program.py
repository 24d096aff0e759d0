"""The scalar IR: what a kernel does for one row. A back end generates its code from this.

Each scalar has a numbered slot, and a statement names its operands by arrays of slots, so that it
can be unrolled or be a loop. A slot is written once, unless it belongs to a variable.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from backsweep.compiler.ir._graph import Unsupported

Slots: TypeAlias = npt.NDArray[np.int64]

MOST_SLOTS = 2_000_000
MOST_STATEMENTS = 100_000


class Elementwise(NamedTuple):
    """`results[i] = operation(*(operand[i] for operand in operands))`."""

    operation: str
    results: Slots
    operands: list[Slots]


class MatVec(NamedTuple):
    """`results = matrix @ operand`, for a buffer that holds a contiguous matrix."""

    buffer: int
    results: Slots
    operand: Slots


class AddOuter(NamedTuple):
    """Add `outer(left, right)` to a buffer that is summed over all rows."""

    buffer: int
    left: Slots
    right: Slots


class Load(NamedTuple):
    buffer: int
    index_slot: int | None
    results: Slots


class Store(NamedTuple):
    buffer: int
    index_slot: int | None
    operand: Slots
    add: bool


class CallRoutine(NamedTuple):
    routine: int


class If(NamedTuple):
    rows: int
    body: "Block"
    otherwise: "Block"


class While(NamedTuple):
    test: "Block"
    rows: int
    body: "Block"


class Halt(NamedTuple):
    rows: int


Statement: TypeAlias = (
    Elementwise | MatVec | AddOuter | Load | Store | CallRoutine | If | While | Halt
)
Block: TypeAlias = list[Statement]


def walk(block: Block) -> Iterator[Block]:
    """Yield `block`, and all blocks inside it."""
    yield block
    for statement in block:
        match statement:
            case If(body=first, otherwise=second) | While(test=first, body=second):
                yield from (*walk(first), *walk(second))


def reads(statement: Statement) -> list[Slots]:
    match statement:
        case Elementwise(operands=operands):
            return operands
        case MatVec(operand=operand) | Store(operand=operand, index_slot=None):
            return [operand]
        case Store(operand=operand, index_slot=slot):
            return [operand, np.array([slot])]
        case AddOuter(left=left, right=right):
            return [left, right]
        case Load(index_slot=int(slot)) | If(rows=slot) | While(rows=slot) | Halt(rows=slot):
            return [np.array([slot])]
    return []


class ScalarProgram:
    """Slot 0 stands for a zero of any dtype while the program is built. No statement names it."""

    def __init__(self) -> None:
        self.routines: list[Block] = [[]]  # The first is the entry.
        self.dtypes = [torch.bool]  # by slot
        self.constants, self.variables = dict[int, float](), set[int]()
        self._block, self._statements = self.routines[0], 0
        self._interned: dict[tuple[str, torch.dtype], int] = {}

    def allocate(self, count: int, dtype: torch.dtype) -> Slots:
        if len(self.dtypes) + count > MOST_SLOTS:
            raise Unsupported(f"a row would need more than {MOST_SLOTS:,} values")
        self.dtypes += [dtype] * count
        return np.arange(len(self.dtypes) - count, len(self.dtypes))

    def constant(self, value: float, dtype: torch.dtype) -> int:
        key = repr(value), dtype
        if key not in self._interned:
            self._interned[key] = int(self.allocate(1, dtype)[0])
            self.constants[self._interned[key]] = value
        return self._interned[key]

    def elementwise(self, operation: str, operands: Slots, dtype: torch.dtype) -> Slots:
        """Append a statement on `operands` [arity, n], and return its results."""
        results = self.allocate(operands.shape[1], dtype)
        self.append(Elementwise(operation, results, list(operands)))
        return results

    def reduce(self, operation: str, lines: Slots, dtype: torch.dtype) -> Slots | None:
        """Combine each of `lines` [n, terms], if this kind of program has a statement for that."""
        return None

    def append(self, statement: Statement) -> None:
        self._statements += 1
        if self._statements > MOST_STATEMENTS:
            raise Unsupported(f"it would take more than {MOST_STATEMENTS:,} operations")
        self._block.append(statement)

    @contextlib.contextmanager
    def block(self) -> Iterator[Block]:
        """Collect the statements that are appended meanwhile."""
        outer, self._block = self._block, []
        yield self._block
        self._block = outer

    def blocks(self) -> list[Block]:
        return [block for routine in self.routines for block in walk(routine)]

    def prune(self) -> None:
        """Eliminate dead code: each element that no store, gradient or branch depends on."""
        blocks, live, count = self.blocks(), np.zeros(len(self.dtypes), bool), -1
        while count != (count := int(live.sum())):
            for statement in (each for block in blocks[::-1] for each in block[::-1]):
                if (part := live_part(statement, live)) is not None:
                    for operand in reads(part):
                        live[operand] = True
        for block in blocks:
            block[:] = [part for each in block if (part := live_part(each, live)) is not None]


def live_part(statement: Statement, live: npt.NDArray[np.bool_]) -> Statement | None:
    if not isinstance(statement, Elementwise | MatVec | Load):
        return statement
    if not (wanted := live[statement.results]).any():
        return None
    if not isinstance(statement, Elementwise) or wanted.all():
        return statement
    operands = [operand[wanted] for operand in statement.operands]
    return Elementwise(statement.operation, statement.results[wanted], operands)

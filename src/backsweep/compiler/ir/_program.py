"""The scalar IR: what a kernel does for one row. A back end generates its code from this.

Each scalar has a numbered slot, and a statement names its operands by arrays of slots, so that it
can be unrolled or be a loop. A slot is written once, unless it belongs to a variable.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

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
    """`results = matrix @ operand`.

    Attributes:
        buffer: holds the matrix, contiguous, if the rows share it.
        matrix: each row's own, flat. Beside a buffer it is not read, and only carries a tangent.
    """

    buffer: int | None
    results: Slots
    operand: Slots
    matrix: Slots = np.zeros(0, np.int64)


class InPlace(NamedTuple):
    """A step of `operation` for each row of `table`, in order. Column j indexes `arrays[j]`.

    Each array is the whole result of one statement. The first one is changed.
    """

    operation: str
    arrays: list[Slots]
    table: Slots


class Composite(NamedTuple):
    """`results = function(*operands)`, on symbolic tensors, as `body` computes it.

    It stands only in a program that is yet to be differentiated.
    """

    function: Callable[..., Any]
    operands: Sequence[Any]
    results: Sequence[Any]
    body: "Block"


class AddOuter(NamedTuple):
    """Add `outer(left, right)` to a buffer that is summed over all rows."""

    buffer: int
    left: Slots
    right: Slots


class Load(NamedTuple):
    buffer: int
    index_slot: int | None
    results: Slots


class Search(NamedTuple):
    """Count a sorted buffer's entries that are below each operand, or with `right` not above."""

    buffer: int
    operand: Slots
    results: Slots
    right: bool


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
    Elementwise
    | MatVec
    | AddOuter
    | InPlace
    | Composite
    | Load
    | Search
    | Store
    | CallRoutine
    | If
    | While
    | Halt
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
        case Elementwise(operands=operands) | InPlace(arrays=operands):
            return operands
        case MatVec(None, _, operand, matrix):
            return [operand, matrix]
        case MatVec(operand=operand) | Search(operand=operand):
            return [operand]
        case Store(operand=operand, index_slot=None):
            return [operand]
        case Store(operand=operand, index_slot=slot):
            return [operand, np.array([slot])]
        case AddOuter(left=left, right=right):
            return [left, right]
        case Load(index_slot=int(slot)) | If(rows=slot) | While(rows=slot) | Halt(rows=slot):
            return [np.array([slot])]
    return []


class ScalarProgram:
    """Slot 0 stands for a zero of any dtype while the program is built. No statement names it.

    Attributes:
        is_differentiable: whether it keeps what forward mode needs, until `finish`: composites,
            a "stop" for each `detach`, and "nonzero", which is true if any derivative is.
        folds: whether a product with slot 0 is slot 0, even if the other factor is not finite.
    """

    def __init__(self, is_differentiable: bool = False) -> None:
        self.is_differentiable, self.folds = is_differentiable, False
        self.routines: list[Block] = [[]]  # The first is the entry.
        self.dtypes = [torch.bool]  # by slot
        self.constants, self.variables = dict[int, float](), set[int]()
        self._block, self.statements_made = self.routines[0], 0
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
        self.statements_made += 1
        if self.statements_made > MOST_STATEMENTS:
            raise Unsupported(f"it would take more than {MOST_STATEMENTS:,} operations")
        self._block.append(statement)

    @contextlib.contextmanager
    def block(self) -> Iterator[Block]:
        """Collect the statements that are appended meanwhile."""
        outer, self._block = self._block, []
        yield self._block
        self._block = outer

    @contextlib.contextmanager
    def exact_zeros(self) -> Iterator[None]:
        """Leave out the work on zeros, which most of a sparse derivative is."""
        outer, self.folds = self.folds, True
        yield
        self.folds = outer

    def finish(self) -> None:
        """Leave only what a back end knows."""

        def plain(block: Block) -> Iterator[Statement]:
            for each in block:
                match each:
                    case Composite(body=body):
                        yield from body
                    case Elementwise("stop"):
                        yield each._replace(operation="copy")
                    case Elementwise("nonzero", results, [operand]):
                        zero = self.constant(0.0, self.dtypes[operand[0]])
                        yield Elementwise("ne", results, [operand, np.full_like(operand, zero)])
                    case _:
                        yield each

        for block in self.blocks():
            block[:] = plain(block)

    def blocks(self) -> list[Block]:
        return [block for routine in self.routines for block in walk(routine)]

"""Loop fusion and memory planning: which statements become loops, and which slots are spilled.

A slot holds one vector: its scalar for each row of a group. Short statements are unrolled and live
in registers. Long ones are loops, and neighbours of one length share theirs.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from backsweep.compiler.ir import _program
from backsweep.compiler.ir._program import Block, Elementwise, Load, MatVec, Slots, Statement, reads
from backsweep.compiler.ir._symbolic_tensor import FUNCTIONS

ALIGNMENT = 64
_UNROLLED, _UNROLLED_IF_RARE, _UNROLLED_IF_COSTLY = 15, 5, 4
_COSTLY = {"tanh", "sigmoid", *FUNCTIONS}
_LONGEST_BODY, _MOST_BOOLEANS = 48, 1000
_ADDRESSING = MatVec, _program.AddOuter, _program.InPlace, Load, _program.Search, _program.Store


class FusedLoop(NamedTuple):
    """Statements of one length, in which no element depends on another iteration."""

    statements: list[Elementwise]


Item: TypeAlias = Statement | FusedLoop


def is_uniform(slots: Slots) -> bool:
    return bool((slots == slots[0]).all())


def _longest_unrolled(program: _program.ScalarProgram) -> int:
    """Unrolling only takes time to compile where loops do most of the work anyway, and where
    there are many booleans, as with a vector of conditions."""
    results = [x.results for block in program.blocks() for x in block if isinstance(x, Elementwise)]
    lengths = np.array([*map(len, results)])
    in_loops = lengths[lengths > _UNROLLED].sum()
    optional = (x for x in results if _UNROLLED_IF_RARE < len(x) <= _UNROLLED)
    booleans = sum(len(x) for x in optional if program.dtypes[x[0]] == torch.bool)
    is_wasted = in_loops > 0.75 * lengths.sum() or booleans > _MOST_BOOLEANS
    return _UNROLLED_IF_RARE if is_wasted else _UNROLLED


def _is_long(statement: Elementwise, unrolled: int) -> bool:
    limit = _UNROLLED_IF_COSTLY if statement.operation in _COSTLY else unrolled
    return len(statement.results) > limit


def _can_join(loop: FusedLoop, new: Elementwise) -> bool:
    if len(loop.statements[0].results) != len(new.results) or len(loop.statements) >= _LONGEST_BODY:
        return False
    touched = new.results, *new.operands
    pairs = [(old.results, slots) for old in loop.statements for slots in touched]
    pairs += [(new.results, operand) for old in loop.statements for operand in old.operands]
    return not any(_cross(*pair) for pair in pairs)


def _cross(written: Slots, other: Slots) -> bool:
    """Whether an iteration touches what another writes. Results are in ascending order."""
    if other.min() > written[-1] or other.max() < written[0] or np.array_equal(written, other):
        return False
    return bool(np.isin(other, written).any())


def _fuse(block: Block, unrolled: int) -> Iterator[Item]:
    loop: FusedLoop | None = None
    for statement in block:
        if not (isinstance(statement, Elementwise) and _is_long(statement, unrolled)):
            loop = None
            yield statement
        elif loop is not None and _can_join(loop, statement):
            loop.statements.append(statement)
        else:
            loop = FusedLoop([statement])
            yield loop


class KernelPlan:
    """`offsets` has each slot's offset in the frame, in bytes, or -1."""

    def __init__(self, program: _program.ScalarProgram, lanes: int) -> None:
        self.program, self.lanes = program, lanes
        unrolled = _longest_unrolled(program)
        self._items = {id(block): list(_fuse(block, unrolled)) for block in program.blocks()}
        widths = np.array([dtype.itemsize * lanes for dtype in program.dtypes])
        stored = self._stored()
        # Placing the widest first keeps every vector aligned, and neighbours next to each other.
        order = np.flatnonzero(stored)[np.argsort(-widths[stored], kind="stable")]
        self.offsets = np.full(len(widths), -1)
        self.offsets[order] = np.cumsum(widths[order]) - widths[order]
        self.frame_bytes = 0
        self.reserve(int(widths[order].sum()))
        self.countdown = self.reserve(8)  # of the work until the next poll for signals
        self.places = self.reserve(8 * lanes), self.reserve(8 * lanes)

    def items(self, block: Block) -> list[Item]:
        return self._items[id(block)]

    @functools.cached_property
    def work(self) -> int:
        """Roughly how many vector operations it takes to run each statement once."""
        products = (x for block in self.program.blocks() for x in block if isinstance(x, MatVec))
        tables = (
            x.table
            for block in self.program.blocks()
            for x in block
            if isinstance(x, _program.InPlace)
        )
        return (
            len(self.program.dtypes)
            + sum(len(x.results) * len(x.operand) for x in products)
            + sum(x.size for x in tables)
        )

    def reserve(self, size: int) -> int:
        """Return the offset of `size` more bytes."""
        offset = self.frame_bytes
        self.frame_bytes += -(-size // ALIGNMENT) * ALIGNMENT
        return offset

    def _stored(self) -> np.ndarray:
        program = self.program
        count = len(program.dtypes)
        addressed, is_spilled = np.zeros(count, bool), np.zeros(count, bool)
        producers = np.full(count, -1)  # the routine that has each in a register, if any
        readers, looped = list[tuple[int, Slots]](), list[Elementwise]()
        for number, routine in enumerate(program.routines):
            for item in (each for block in _program.walk(routine) for each in self.items(block)):
                if isinstance(item, FusedLoop):
                    looped += item.statements
                    for operand in _from_outside(item):
                        readers.append((number, operand))
                        addressed[operand] |= not is_uniform(operand)
                    continue
                readers += [(number, operand) for operand in reads(item)]
                if isinstance(item, Elementwise):
                    producers[item.results] = number
                elif isinstance(item, _ADDRESSING):
                    for operand in reads(item):
                        addressed[operand] = True
                if isinstance(item, MatVec | Load | _program.Search):
                    addressed[item.results] = True
        for number, operand in readers:
            is_spilled[operand] |= producers[operand] != number
        is_spilled[list(program.constants)] = False
        is_spilled[list(program.variables)] = True
        stored: np.ndarray = addressed | is_spilled
        for statement in looped:  # A loop stores all of a result, or none.
            stored[statement.results] = stored[statement.results].any()
        return stored


def _from_outside(loop: FusedLoop) -> Iterator[Slots]:
    made: set[bytes] = set()
    for each in loop.statements:
        yield from (operand for operand in each.operands if operand.tobytes() not in made)
        made.add(each.results.tobytes())

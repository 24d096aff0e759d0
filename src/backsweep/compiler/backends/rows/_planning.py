"""Loop fusion and memory planning: which statements become loops, and which slots are spilled.

A slot holds one vector: its scalar for each row of a group. Short statements are unrolled and live
in registers. Long ones are loops, and neighbours of one length share theirs.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from backsweep.compiler.ir import _program
from backsweep.compiler.ir._program import Block, Elementwise, Load, MatVec, Slots, Statement, reads
from backsweep.compiler.ir._symbolic_tensor import FUNCTIONS

ALIGNMENT = 64
COSTLY = {"tanh", "sigmoid", *FUNCTIONS}
_LONGEST_BODY = 48
_ADDRESSING = MatVec, _program.AddOuter, _program.InPlace, Load, _program.Search, _program.Store


class FusedLoop(NamedTuple):
    """Statements of one length, in which no element depends on another iteration."""

    statements: list[Elementwise]


Item: TypeAlias = Statement | FusedLoop


def is_uniform(slots: Slots) -> bool:
    return bool((slots == slots[0]).all())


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


def _fuse(block: Block, is_long: Callable[[Elementwise], bool]) -> Iterator[Item]:
    loop: FusedLoop | None = None
    for statement in block:
        if not (isinstance(statement, Elementwise) and is_long(statement)):
            loop = None
            yield statement
        elif loop is not None and _can_join(loop, statement):
            loop.statements.append(statement)
        else:
            loop = FusedLoop([statement])
            yield loop


class KernelPlan:
    """`offsets` has each slot's offset in the frame, in bytes, or -1.

    Args:
        unrolled: the length of the longest statement that is.
        if_costly: the same for an elementary function.
    """

    def __init__(
        self, program: _program.ScalarProgram, lanes: int, unrolled: int, if_costly: int
    ) -> None:
        def is_long(each: Elementwise) -> bool:
            return len(each.results) > (if_costly if each.operation in COSTLY else unrolled)

        self.program, self.lanes = program, lanes
        self._items = {id(block): list(_fuse(block, is_long)) for block in program.blocks()}
        widths = np.array([dtype.itemsize * lanes for dtype in program.dtypes])
        stored = self._stored()
        # Placing the widest first keeps every vector aligned, and neighbours next to each other.
        order = np.flatnonzero(stored)[np.argsort(-widths[stored], kind="stable")]
        self.offsets = np.full(len(widths), -1)
        self.offsets[order] = np.cumsum(widths[order]) - widths[order]
        self.frame_bytes = 0
        self.reserve(int(widths[order].sum()))

    def items(self, block: Block) -> list[Item]:
        return self._items[id(block)]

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
                    for operand in from_outside(item):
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


def from_outside(loop: FusedLoop) -> Iterator[Slots]:
    made: set[bytes] = set()
    for each in loop.statements:
        yield from (operand for operand in each.operands if operand.tobytes() not in made)
        made.add(each.results.tobytes())

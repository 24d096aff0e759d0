"""Which of a thread's values are in registers, and which in its block's frame.

No register has an address. So a value is in the frame if a loop indexes it, and statements are
unrolled for as long as the code stays small. Routines are in line, since a call would spill.
"""

import functools

import numpy as np

from backsweep.compiler.backends.rows._in_place import UNROLLED_ROWS
from backsweep.compiler.backends.rows._planning import (
    COSTLY,
    FusedLoop,
    KernelPlan,
    from_outside,
    is_uniform,
)
from backsweep.compiler.ir import _program
from backsweep.compiler.ir._program import Slots, Statement, reads

WARP = 32

_UNROLLED = 32, 16, 8, 4  # lengths, of which the first that fits the budget is taken
_MOST_INSTRUCTIONS = 24_000  # The assembler takes some seconds over these.
_COSTLY_INSTRUCTIONS, _LOOP_INSTRUCTIONS = 20, 8


def _arrays_of(statement: Statement) -> list[Slots]:
    """Return those that its loops would index."""
    match statement:
        case _program.Load(results=slots) | _program.Store(operand=slots):
            return [slots]
        case _program.Elementwise() | _program.MatVec() | _program.Search():
            return [statement.results, *reads(statement)]
    return reads(statement)


def _is_short(statement: Statement, unrolled: int) -> bool:
    match statement:
        case _program.InPlace(table=table):
            return len(table) <= UNROLLED_ROWS
        case _program.MatVec(_, results, operand):
            return max(len(results), len(operand)) <= unrolled >= len(results) * len(operand) / 8
        case _program.Search(operand=operand):
            return len(operand) <= min(_UNROLLED)
    return all(len(each) <= unrolled for each in _arrays_of(statement))


def _instructions(program: _program.ScalarProgram, unrolled: int) -> int:
    """Estimate the length of the code."""

    def of_statement(each: Statement) -> int:
        if isinstance(each, _program.CallRoutine):
            return of_routine(each.routine)
        is_costly = isinstance(each, _program.Elementwise) and each.operation in COSTLY
        cost = _COSTLY_INSTRUCTIONS if is_costly else 1
        if not _is_short(each, unrolled):
            return cost + _LOOP_INSTRUCTIONS
        if isinstance(each, _program.MatVec):
            return 2 * len(each.results) * len(each.operand)
        if isinstance(each, _program.InPlace):
            return each.table.size
        is_free = isinstance(each, _program.Elementwise) and each.operation == "copy"
        return 0 if is_free else cost * max(map(len, _arrays_of(each)), default=0)

    @functools.cache
    def of_routine(number: int) -> int:
        blocks = _program.walk(program.routines[number])
        return sum(of_statement(each) for block in blocks for each in block)

    return of_routine(0)


class ThreadPlan(KernelPlan):
    """A frame has a block's threads side by side, so that a warp reads a slot in one access."""

    def __init__(self, program: _program.ScalarProgram) -> None:
        fitting = (n for n in _UNROLLED if _instructions(program, n) <= _MOST_INSTRUCTIONS)
        self._unrolled = next(fitting, min(_UNROLLED))
        super().__init__(program, WARP, self._unrolled, self._unrolled)

    def is_short(self, statement: Statement) -> bool:
        return _is_short(statement, self._unrolled)

    def _stored(self) -> np.ndarray:
        program = self.program
        stored, is_read = np.zeros((2, len(program.dtypes)), bool)
        is_read[list(program.variables)] = True
        looped = []
        for item in (each for block in program.blocks() for each in self.items(block)):
            if isinstance(item, FusedLoop):
                looped += item.statements
                for operand in from_outside(item):
                    is_read[operand] = True
                    stored[operand] |= not is_uniform(operand)
                continue
            for operand in reads(item):
                is_read[operand] = True
            for slots in [] if self.is_short(item) else _arrays_of(item):
                stored[slots] = True
        for statement in looped:  # A loop stores all of a result, or none.
            results = statement.results
            stored[results] = stored[results].any() or is_read[results].any()
        return stored

"""Dead-code elimination: what no store, gradient or branch of a scalar program depends on."""

from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from backsweep.compiler.ir import _program
from backsweep.compiler.ir._program import Block, Elementwise, Load, ScalarProgram, Statement, reads

_Pure: TypeAlias = Elementwise | _program.MatVec | Load | _program.Search


def eliminate_dead_code(program: ScalarProgram) -> None:
    _drop_unread_elements(program)
    if _drop_unread_calls(program):
        _drop_unread_elements(program)


def live_part(statement: Statement, live: npt.NDArray[np.bool_]) -> Statement | None:
    if isinstance(statement, _program.InPlace):
        return statement if live[statement.arrays[0]].any() else None
    if not isinstance(statement, _Pure):
        return statement
    if not (wanted := live[statement.results]).any():
        return None
    if isinstance(statement, Load):
        return statement._replace(results=statement.results[: np.flatnonzero(wanted)[-1] + 1])
    if not isinstance(statement, Elementwise) or wanted.all():
        return statement
    operands = [operand[wanted] for operand in statement.operands]
    return Elementwise(statement.operation, statement.results[wanted], operands)


def _drop_unread_elements(program: ScalarProgram) -> None:
    blocks, live, count = program.blocks(), np.zeros(len(program.dtypes), bool), -1
    while count != (count := int(live.sum())):
        for statement in (each for block in blocks[::-1] for each in block[::-1]):
            if (part := live_part(statement, live)) is not None:
                for operand in reads(part):
                    live[operand] = True
    for block in blocks:
        block[:] = [part for each in block if (part := live_part(each, live)) is not None]


def _drop_unread_calls(program: ScalarProgram) -> bool:
    """Return whether there were any. Only the copies that follow a call read its results."""
    count = sum(map(len, blocks := program.blocks()))
    results = [_results_if_pure(routine, program.variables) for routine in program.routines]
    for block in blocks:
        kept, is_read = [], np.zeros(len(program.dtypes), bool)
        for each in reversed(block):
            if isinstance(each, _program.CallRoutine) and (own := results[each.routine]):
                if not is_read[own].any():
                    continue
                is_read[own] = False
            for operand in reads(each):
                is_read[operand] = True
            kept.append(each)
        block[:] = reversed(kept)
    return sum(map(len, blocks)) < count


def _results_if_pure(routine: Block, variables: set[int]) -> list[int] | None:
    written: list[int] = []
    for each in routine:
        if not isinstance(each, _Pure):
            return None
        written += each.results.tolist()
    return written if variables.isdisjoint(written) else None

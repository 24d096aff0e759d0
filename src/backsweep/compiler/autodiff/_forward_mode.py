"""Forward mode on a whole program, loops and all. Applied again, it gives each higher order.

Only arithmetic and data movement have rules here. Any other operation is still a `Composite`, whose
formula is autograd's, so that every mode agrees at a kink.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backsweep.compiler.autodiff._bound_function import jvp
from backsweep.compiler.ir import _program
from backsweep.compiler.ir._program import Block, Elementwise, ScalarProgram, Slots, Statement
from backsweep.compiler.ir._symbolic_tensor import SymTensor, is_nonzero, lift, slots_of, symbol

_RULES: dict[str, Callable[..., Tensor]] = {  # of the result, the operands and their tangents
    "add": lambda y, a, b, da, db: da + db,
    "sub": lambda y, a, b, da, db: da - db,
    "neg": lambda y, a, da: -da,
    "mul": lambda y, a, b, da, db: da * b + a * db,
    "div": lambda y, a, b, da, db: (da - y * db) / b,
    "where": lambda y, mask, a, b, _, da, db: torch.where(mask, da, db),
}


def differentiate(
    program: ScalarProgram, order: int, tangents: Mapping[tuple[int, int], int]
) -> None:
    """Have `program` compute the derivatives of each value in `order` directions, beside it.

    Args:
        tangents: the buffers of derivatives, by the value's buffer and a bit for each direction.
            One that is missing reads as zero. A value that has any is not written itself.
    """
    if not order:
        return
    # A derivative of a buffer has a negative number, unless it is given.
    keys = {number: key for key, number in tangents.items() if number != key[0]}
    differentiated = {number for number, _ in tangents}

    def tangent_buffer(bit: int, number: int, is_written: bool) -> int | None:
        value, bits = keys.get(number, (number, 0))
        if not is_written:
            return tangents.get((value, bits | bit))
        keys[own := -1 - len(keys)] = value, bits | bit
        return own if value in differentiated else None

    def kept(block: Block) -> Iterator[Statement]:
        for each in block:
            if not isinstance(each, _program.Store):
                yield each
            elif (key := keys.get(each.buffer, (each.buffer, 0))) in tangents:
                yield each._replace(buffer=tangents[key])
            elif key[0] not in differentiated:
                yield each

    with program.exact_zeros():
        for level in range(order):
            _ForwardMode(program, functools.partial(tangent_buffer, 1 << level)).routine(0)
    for block in program.blocks():
        block[:] = kept(block)


class _ForwardMode:
    """One direction. `buffers` has a tangent's buffer, given the value's and if it is written."""

    def __init__(self, program: ScalarProgram, buffers: Callable[[int, bool], int | None]) -> None:
        self._program, self._buffers, self._done = program, buffers, set[int]()
        self._tangents = np.zeros(len(program.dtypes), np.int64)  # by slot
        self._is_variable = np.isin(np.arange(len(program.dtypes)), list(program.variables))
        for slot in np.flatnonzero(self._is_variable & self._varied()):
            [self._tangents[slot]] = own = program.allocate(1, program.dtypes[slot])
            program.variables.add(int(own[0]))
        program.statements_made = 0

    def _varied(self) -> np.ndarray:
        """Return for each slot whether it may have a tangent, at any pass of any loop."""
        program, count = self._program, -1
        is_float = np.array([dtype.is_floating_point for dtype in program.dtypes])
        varied = np.zeros_like(is_float)
        statements = [each for block in program.blocks() for each in block]
        while count != (count := int(varied.sum())):
            for each in statements:
                match each:
                    case Elementwise(operation, results, operands) if operation != "stop":
                        varied[results] |= is_float[results] & varied[operands].any(0)
                    case _program.Load(buffer, _, results):
                        varied[results] = self._buffers(buffer, False) is not None
                    case _program.MatVec(results=results):
                        varied[results] = any(varied[x].any() for x in (each.operand, each.matrix))
                    case _program.Composite(operands=tensors):
                        is_varied = any(varied[x.slots.numpy()].any() for x in tensors)
                        for slots in (x.slots.numpy() for x in each.results):
                            varied[slots] = is_float[slots] & is_varied
        return varied

    def routine(self, number: int) -> None:
        if number not in self._done:
            self._done.add(number)
            self._program.routines[number] = self._block(self._program.routines[number])

    def _block(self, block: Block) -> Block:
        with self._program.block() as result:
            for statement in block:
                self._statement(statement)
        return result

    def _statement(self, each: Statement) -> None:
        program, tangents = self._program, self._tangents
        match each:
            case Elementwise():
                self._elementwise(each)
            case _program.Composite():
                self._composite(each)
            case _program.MatVec():
                self._product(each)
            case _program.Load(buffer, index, results):
                program.append(each)
                if len(results) and (source := self._buffers(buffer, False)) is not None:
                    tangents[results] = own = program.allocate(len(results), self._dtype(results))
                    program.append(_program.Load(source, index, own))
            case _program.Store(buffer, index, operand, add):
                program.append(each)
                if len(operand) and (target := self._buffers(buffer, True)) is not None:
                    program.append(_program.Store(target, index, slots_of(self._of(operand)), add))
            case _program.If(rows, body, otherwise):
                program.append(_program.If(rows, self._block(body), self._block(otherwise)))
            case _program.While(test, rows, body):
                program.append(_program.While(self._block(test), rows, self._block(body)))
            case _program.CallRoutine(number):
                self.routine(number)  # Its results have their tangents only now.
                program.append(each)
            case _:  # Factors are constants, and no gradient is summed over rows here.
                assert not isinstance(each, _program.AddOuter)
                program.append(each)

    def _elementwise(self, each: Elementwise) -> None:
        program, tangents, (name, results, operands) = self._program, self._tangents, each
        if name == "nonzero" and tangents[operands[0]].any():
            # What skips a cotangent of zero must not skip its derivatives.
            found = is_nonzero(self._value(operands[0])) | is_nonzero(self._of(operands[0]))
            program.append(Elementwise("copy", results, [slots_of(found)]))  # type: ignore[arg-type]
            return
        program.append(each)
        if name == "stop" or not self._dtype(results).is_floating_point:
            return
        if name == "copy":
            cells = self._is_variable[results]
            if (kept := cells & (tangents[results] != 0)).any():
                source = slots_of(self._of(operands[0][kept]))
                program.append(Elementwise("copy", tangents[results[kept]], [source]))
            if (new := ~cells & (tangents[operands[0]] != 0)).any():
                source = tangents[operands[0][new]][None]
                tangents[results[new]] = program.elementwise("copy", source, self._dtype(results))
        elif tangents[operands].any():
            values = map(self._value, [results, *operands])
            self._note(results, _RULES[name](*values, *map(self._of, operands)))

    def _product(self, each: _program.MatVec) -> None:
        program, (buffer, results, operand, matrix) = self._program, each
        program.append(each)
        total: Tensor = self._of(results)

        def term(buffer: int | None, operand: Slots, matrix: Slots) -> Tensor:
            own = program.allocate(len(results), self._dtype(results))
            program.append(_program.MatVec(buffer, own, operand, matrix))
            return self._value(own)

        if self._tangents[operand].any():
            total = total + term(buffer, slots_of(self._of(operand)), matrix)
        if self._tangents[matrix].any():
            total = total + term(None, operand, self._tangents[matrix])
        self._note(results, total)

    def _composite(self, each: _program.Composite) -> None:
        changes = [self._like(x) for x in each.operands]
        varied = [place for place, change in enumerate(changes) if change.slots.any()]
        if not varied:
            self._program.append(each)
            return

        def function(*given: Tensor) -> Sequence[Tensor]:
            swaps = dict(zip(varied, given, strict=True))
            result = each.function(*(swaps.get(n, x) for n, x in enumerate(each.operands)))
            return [result] if isinstance(result, Tensor) else [x for x in result if x is not None]

        pair = ([group[place] for place in varied] for group in (each.operands, changes))
        for old, new, change in zip(each.results, *jvp(function, *pair), strict=True):
            slots = old.slots.numpy().flatten()
            if (used := slots != 0).any():
                source = slots_of(lift(self._program, new, old.dtype))[used]
                self._program.append(Elementwise("copy", slots[used], [source]))
                self._tangents[slots[used]] = change.slots.numpy().flatten()[used]  # type: ignore[attr-defined]

    def _dtype(self, slots: Slots) -> torch.dtype:
        return self._program.dtypes[int(slots[0])]

    def _value(self, slots: Slots) -> SymTensor:
        return symbol(self._program, slots.copy(), slots.shape, self._dtype(slots))

    def _of(self, slots: Slots) -> SymTensor:
        return symbol(self._program, self._tangents[slots], slots.shape, self._dtype(slots))

    def _like(self, x: Any) -> SymTensor:
        return symbol(self._program, self._tangents[x.slots.numpy().flatten()], x.shape, x.dtype)

    def _note(self, results: Slots, change: Any) -> None:
        self._tangents[results] = change.slots.numpy()

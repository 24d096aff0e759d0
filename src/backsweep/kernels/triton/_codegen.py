"""A `Cell` as Triton code: its equations are run on symbols, which print each operation."""

import functools
import hashlib
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

import triton.language as tl

from backsweep.kernels._cells import Cell
from backsweep.kernels.triton._runtime import device_function, from_source


@device_function
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@device_function
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero, where the exponential form cancels, use Lambert's continued fraction."""
    square, decay, small = x * x, tl.exp(-2 * tl.abs(x)), tl.abs(x) < 0.125
    above = tl.where(small, x * (945 + square * (105 + square)), 1 - decay)
    below = tl.where(small, 945 + square * (420 + 15 * square), 1 + decay)
    return tl.where(x <= -0.125, -above, above) / below


def _prints(template: str) -> Callable[..., "_Symbol"]:
    return lambda self, *others: self.assign(template.format(self, *others))


class _Symbol:
    """A variable of the generated function, whose body is `lines`."""

    def __init__(self, name: str, lines: list[str]) -> None:
        self.name, self.lines = name, lines

    def __repr__(self) -> str:
        return self.name

    def assign(self, expression: str, prefix: str = "v") -> "_Symbol":
        name = f"{prefix}{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return _Symbol(name, self.lines)

    __add__, __neg__ = _prints("{} + {}"), _prints("-{}")
    __sub__, __rsub__ = _prints("{} - {}"), _prints("{1} - {0}")
    sigmoid, tanh = _prints("_sigmoid({})"), _prints("_tanh({})")
    relu = _prints("tl.where({0} < 0, 0, {0})")

    def __gt__(self, bound: float) -> "_Symbol":
        return self.assign(f"{self} > {bound}", prefix="mask")

    def __mul__(self, other: object) -> "_Symbol":
        if isinstance(other, _Linear):
            return NotImplemented
        if repr(other).startswith("mask"):  # An infinity that is masked out must not become NaN.
            return self.assign(f"tl.where({other}, {self}, 0)")
        return self.assign(f"{self} * {other}")


class _Linear:
    """A value that is linear in the cotangents: a sum of terms, each a function of an operand."""

    def __init__(self, tape: list["_Linear"], *terms: tuple["_Linear", Any]) -> None:
        self.tape, self.terms = tape, terms
        self.received: list[_Symbol] = []  # from its uses, in the transpose
        tape.append(self)

    def __add__(self, other: "_Linear") -> "_Linear":
        return _Linear(self.tape, (self, lambda x: x), (other, lambda x: x))

    def __neg__(self) -> "_Linear":
        return _Linear(self.tape, (self, lambda x: -x))

    def __sub__(self, other: "_Linear") -> "_Linear":
        return self + -other

    def __mul__(self, factor: _Symbol) -> "_Linear":
        return _Linear(self.tape, (self, lambda x: x * factor))

    __rmul__ = __mul__


def _transposed_vjp(cell: Cell, inputs: list[_Symbol], tangents: list[_Symbol]) -> list[_Symbol]:
    """Do what `cell.jvp` does. Its dual numbers would spill up to three times as many registers."""
    tape: list[_Linear] = []
    cotangents = [_Linear(tape) for _ in range(1 + cell.carries)]
    for result, tangent in zip(cell.vjp(inputs, cotangents), tangents, strict=True):
        result.received.append(tangent)
    totals = {}
    for value in filter(lambda each: each.received, reversed(tape)):
        totals[value] = functools.reduce(operator.add, reversed(value.received))
        for operand, function in value.terms:
            operand.received.append(function(totals[value]))
    return [totals[each] for each in cotangents]


def _trace(function: Callable[..., object], **blocks: int) -> str:
    """Return the source of `function`. Each argument is so many blocks, or with 0 one tile."""
    lines = [f"def {function.__name__}({', '.join(blocks)}):"]
    arguments = [
        [_Symbol(f"{name}[{i}]", lines) for i in range(count)] or _Symbol(name, lines)
        for name, count in blocks.items()
    ]
    result = function(*arguments)
    return "\n    ".join([*lines, f"return {result!r}\n"])


class CellCode(str):
    """What a kernel takes as `CELL`: the cell's sizes, and its equations as device functions.

    Triton keys its caches on the text of a constant, so the text is a digest of the code.
    """


@functools.cache
def cell_code(cell: Cell) -> CellCode:
    """Generate the code of `cell`. One without a carry is given zeros for it, and returns them."""

    def inputs(z: Any, c: Any) -> list[Any]:
        return [*z, c] if cell.carries else z

    def combine(z: Any, from_h: Any) -> object:
        return tuple(cell.combine(z, from_h))

    def hidden_side(z: Any) -> object:
        return tuple(z[block] for block in cell.hidden_blocks)

    def step(z: Any, c: Any) -> object:
        return (*cell.step(inputs(z, c)), c)[:2]

    def jvp(z: Any, c: Any, dz: Any, dc: Any) -> object:
        return (*_transposed_vjp(cell, inputs(z, c), inputs(dz, dc)), dc)[:2]

    def vjp(z: Any, c: Any, dm: Any, dc: Any) -> object:
        results = *cell.vjp(inputs(z, c), inputs([dm], dc)), dc
        return results[: cell.blocks], results[cell.blocks]

    n = cell.blocks
    source = _trace(combine, z=n, from_h=cell.gates) + _trace(hidden_side, z=n)
    source += _trace(step, z=n, c=0) + _trace(jvp, z=n, c=0, dz=n, dc=0)
    source += _trace(vjp, z=n, c=0, dm=0, dc=0)
    activations = inspect.getsource(sys.modules[__name__])
    digest = hashlib.sha256((source + activations).encode()).hexdigest()
    code = CellCode(f"{cell.name}_{digest[:16]}")
    functions = from_source(source, globals())
    vars(code).update({name: device_function(each) for name, each in functions.items()})
    vars(code).update(gates=cell.gates, blocks=cell.blocks)
    return code

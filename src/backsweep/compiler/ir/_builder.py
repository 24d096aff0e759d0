"""What a kernel's body is written against: buffers, variables and structured control flow.

A body is torch code on symbolic tensors [1, ...], called once, whose only control flow is the
builder's. A back end runs the program on groups of rows. A block runs for a whole group if any of
its rows asks for it, so it must mask its effects. Only variables carry values out of a block.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from backsweep._torch import tree_map
from backsweep.compiler.ir import _program
from backsweep.compiler.ir._program import Block, ScalarProgram, Slots
from backsweep.compiler.ir._symbolic_tensor import SymTensor, emit, lift, slots_of, symbol

_T = TypeVar("_T")
Body: TypeAlias = Callable[[], None]
Routine: TypeAlias = Callable[..., Sequence[Tensor]]


def masked_index(rows: Tensor, index: Tensor) -> Tensor:
    """Return `index` in `rows`, and elsewhere one that is out of range."""
    return torch.where(rows, index, -1)


def _slots(program: ScalarProgram, value: Tensor, dtype: torch.dtype) -> Slots:
    return slots_of(lift(program, value.detach(), dtype))


def _index(program: ScalarProgram, value: Tensor | None) -> int | None:
    return None if value is None else int(_slots(program, value, torch.int64).item())


def _copy(program: ScalarProgram, value: Tensor) -> Tensor:
    return emit(program, "copy", [lift(program, value, value.dtype)], value.dtype)


class Buffer:
    """A tensor [B, N, ...], in which each row has its own index, or else [B, ...] with none.

    An index that is out of range reads as zero, and a write to it is dropped.
    """

    def __init__(self, program: ScalarProgram, number: int, shape: torch.Size, dtype: torch.dtype):
        self._program, self._number, self._shape, self._dtype = program, number, (1, *shape), dtype

    def load(self, index: Tensor | None = None) -> Tensor:
        program = self._program
        results = program.allocate(math.prod(self._shape), self._dtype)
        program.append(_program.Load(self._number, _index(program, index), results))
        return symbol(program, results, self._shape, self._dtype)

    def store(self, value: Tensor, index: Tensor | None = None, add: bool = False) -> None:
        program = self._program
        operand = _slots(program, value.reshape(self._shape), self._dtype)
        program.append(_program.Store(self._number, _index(program, index), operand, add))


class SharedMatrix(NamedTuple):
    """A weight [k, m] that all rows share."""

    program: ScalarProgram
    buffers: Sequence[int]  # of its transpose, itself and its transpose's gradient
    shape: torch.Size
    is_trained: bool

    def multiply(self, x: Tensor, transposed: bool = False) -> Tensor:
        """Return `x @ weight`, or else `x @ weight.T`, for `x` [B, groups, :]."""
        program, groups, width = self.program, x.shape[1], self.shape[not transposed]
        results = program.allocate(groups * width, x.dtype)
        vectors = _slots(program, x, x.dtype).reshape(groups, -1)
        for products, vector in zip(results.reshape(groups, -1), vectors, strict=True):
            program.append(_program.MatVec(self.buffers[transposed], products, vector))
        return symbol(program, results, (1, groups, width), x.dtype)

    def add_gradient(self, cotangent: Tensor, x: Tensor) -> None:
        """Add up the outer products of `x` [B, groups, k] and `cotangent` [B, groups, m]."""
        sides = (_slots(self.program, each, x.dtype) for each in (cotangent, x))
        for left, right in zip(*(each.reshape(x.shape[1], -1) for each in sides), strict=True):
            self.program.append(_program.AddOuter(self.buffers[2], left, right))


class Variable(Generic[_T]):
    """Nested tensors that can be set again, in the same shapes and dtypes."""

    def __init__(self, program: ScalarProgram, initial: _T) -> None:
        self._program = program
        self._cells: _T = _map(lambda each: _copy(program, each), initial)

    def get(self) -> _T:
        return _map(lambda cell: _copy(self._program, cell), self._cells)

    def set(self, value: _T) -> None:
        _map(self._assign, self._cells, value)

    def add(self, value: _T) -> None:
        _map(lambda cell, more: self._assign(cell, cell + more), self._cells, value)

    def _assign(self, cell: SymTensor, value: Tensor) -> None:
        source = slots_of(lift(self._program, value, cell.dtype), cell.shape)
        self._program.variables.update(slots_of(cell).tolist())
        self._program.append(_program.Elementwise("copy", slots_of(cell), [source]))


def _map(function: Callable[..., Any], *trees: _T) -> _T:
    with torch.no_grad():
        return tree_map(lambda x, *rest: None if x is None else function(x, *rest), *trees)  # type: ignore[no-any-return]


class KernelBuilder:
    """Appends what a kernel's body does to `program`."""

    def __init__(self) -> None:
        self.program, self._numbers = ScalarProgram(), itertools.count()

    def buffer(self, tensor: Tensor, is_indexed: bool) -> Buffer:
        shape = tensor.shape[1 + is_indexed :]
        return Buffer(self.program, next(self._numbers), shape, tensor.dtype)

    def gradient_buffer(self, argument: Tensor) -> Buffer:
        return Buffer(self.program, next(self._numbers), argument.shape[1:], torch.float64)

    def matrix(self, weight: Tensor, is_trained: bool) -> SharedMatrix:
        buffers = list(itertools.islice(self._numbers, 3))
        return SharedMatrix(self.program, buffers, weight.shape, is_trained)

    def variable(self, initial: _T) -> Variable[_T]:
        return Variable(self.program, initial)

    def full(self, value: float, dtype: torch.dtype) -> Tensor:
        return _copy(self.program, torch.full((1,), value, dtype=dtype, device="cpu"))

    def if_any(self, rows: Tensor, body: Body, otherwise: Body = lambda: None) -> None:
        flag = self._flag(rows)
        self.program.append(_program.If(flag, self._block(body), self._block(otherwise)))

    def while_any(self, rows: Callable[[], Tensor], body: Body) -> None:
        with self.program.block() as test:
            flag = self._flag(rows())
        self.program.append(_program.While(test, flag, self._block(body)))

    def halt_if_any(self, rows: Tensor) -> None:
        """Let the groups that have not begun be left out, if any of `rows` is set."""
        self.program.append(_program.Halt(self._flag(rows)))

    def routine(self, function: Routine) -> Routine:
        """Return `function`, with one copy of its code for all calls. It has no graph."""
        defined: list[tuple[int, Variable[list[Tensor]], Sequence[Tensor]]] = []

        def call(*inputs: Tensor) -> Sequence[Tensor]:
            if not defined:
                with self.program.block():  # Each call sets them, so they start as nothing.
                    parameters = self.variable(list(inputs))
                with self.program.block() as body:
                    results = function(*parameters.get())
                self.program.routines.append(body)
                defined.append((len(self.program.routines) - 1, parameters, results))
            number, parameters, results = defined[0]
            parameters.set(list(inputs))
            self.program.append(_program.CallRoutine(number))
            return [_copy(self.program, each) for each in results]

        return call

    def _block(self, body: Body) -> Block:
        with self.program.block() as block:
            body()
        return block

    def _flag(self, rows: Tensor) -> int:
        return int(_slots(self.program, rows, torch.bool).item())

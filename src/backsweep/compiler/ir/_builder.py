"""What a kernel's body is written against: buffers, variables and structured control flow.

A body is torch code on symbolic tensors [1, ...], called once, whose only control flow is the
builder's. A back end runs the program on groups of rows. A block runs for a whole group if any of
its rows asks for it, so it must mask its effects. Only variables carry values out of a block.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from backsweep._torch import tree_map
from backsweep.compiler.ir import _program
from backsweep.compiler.ir._program import Block, ScalarProgram, Slots
from backsweep.compiler.ir._symbolic_tensor import SymTensor, lift, slots_of, symbol

_T = TypeVar("_T")
Body: TypeAlias = Callable[[], None]
Routine: TypeAlias = Callable[..., Sequence[Tensor]]


def masked_index(rows: Tensor, index: Tensor) -> Tensor:
    """Return `index` in `rows`, and elsewhere one that is out of range."""
    return torch.where(rows, index, -1)


def _slots(program: ScalarProgram, value: Tensor, dtype: torch.dtype) -> Slots:
    return slots_of(lift(program, torch.detach(value), dtype))


def _index(program: ScalarProgram, value: Tensor | None) -> int | None:
    return None if value is None else int(_slots(program, value, torch.int64).item())


def _copy(program: ScalarProgram, value: Tensor) -> Tensor:
    slots = slots_of(lift(program, value, value.dtype))
    copies = program.elementwise("copy", slots[None], value.dtype) if len(slots) else slots
    return symbol(program, copies.copy(), value.shape, value.dtype)


def known(like: Tensor, mask: npt.NDArray[np.bool_]) -> Tensor:
    """Return ones where `mask` is true, and elsewhere zeros that cost nothing."""
    assert isinstance(like, SymTensor)
    return symbol(
        like.program, mask * like.program.constant(1.0, like.dtype), mask.shape, like.dtype
    )


class Buffer:
    """A tensor [B, N, ...], in which each row has its own index, or else [B, ...] with none.

    An index that is out of range reads as zero, and a write to it is dropped.
    """

    def __init__(
        self, program: ScalarProgram, number: int, shape: Sequence[int], dtype: torch.dtype
    ):
        self._program, self.number, self._shape, self._dtype = program, number, (1, *shape), dtype

    def load(self, index: Tensor | None = None) -> Tensor:
        program = self._program
        results = program.allocate(math.prod(self._shape), self._dtype)
        program.append(_program.Load(self.number, _index(program, index), results))
        return symbol(program, results, self._shape, self._dtype)

    def search(self, values: Tensor, right: bool) -> Tensor:
        """`searchsorted`, if each entry is one number."""
        program = self._program
        operand, places = np.unique(_slots(program, values, self._dtype), return_inverse=True)
        results = program.allocate(len(operand), torch.int64)
        program.append(_program.Search(self.number, operand, results, right))
        return symbol(program, results[places], values.shape, torch.int64)

    def store(self, value: Tensor, index: Tensor | None = None, add: bool = False) -> None:
        program = self._program
        operand = _slots(program, value.reshape(self._shape), self._dtype)
        program.append(_program.Store(self.number, _index(program, index), operand, add))


class Matrix(NamedTuple):
    """A weight [k, m].

    Attributes:
        buffers: of its transpose, itself and its transpose's gradient, if the rows share it.
        own: each row's copy, flat, if they do not or if it has a tangent.
        total: each row's gradient, flat, if that is not summed over the rows at once.
    """

    program: ScalarProgram
    buffers: Sequence[int | None]
    shape: torch.Size
    is_trained: bool
    own: Tensor | None = None
    total: "Variable[Tensor] | None" = None

    def multiply(self, x: Tensor, transposed: bool = False) -> Tensor:
        """Return `x @ weight`, or else `x @ weight.T`, for `x` [B, groups, :]."""
        program, width, matrix = self.program, self.shape[not transposed], np.zeros(0, np.int64)
        if self.own is not None:
            matrix = _slots(program, self.own, x.dtype).reshape(self.shape)
            matrix = (matrix if transposed else matrix.T).flatten()
        products: dict[bytes, Slots] = {}
        lines = self._lines(x)
        for line in lines:
            if line is not None and line.tobytes() not in products:
                products[line.tobytes()] = results = program.allocate(width, x.dtype)
                program.append(_program.MatVec(self.buffers[transposed], results, line, matrix))
        found = [np.zeros(width, np.int64) if x is None else products[x.tobytes()] for x in lines]
        return symbol(program, np.stack(found), (*x.shape[:2], width), x.dtype)

    def add_gradient(self, cotangent: Tensor, x: Tensor) -> None:
        """Add up the outer products of `x` [B, groups, k] and `cotangent` [B, groups, m]."""
        if self.total is not None:
            self.total.add((x.unsqueeze(3) * cotangent.unsqueeze(2)).sum((0, 1)).view(1, -1))
            return
        buffer = self.buffers[2]
        assert buffer is not None
        for left, right in zip(self._lines(cotangent), self._lines(x), strict=True):
            if left is not None and right is not None:
                self.program.append(_program.AddOuter(buffer, left, right))

    def _lines(self, x: Tensor) -> list[Slots | None]:
        """Return the slots along the last axis, or None for zeros that may be left out."""
        lifted = lift(self.program, torch.detach(x), x.dtype)
        is_used = lifted.slots.flatten(0, 1).any(1).tolist()
        lines = slots_of(lifted).reshape(len(is_used), -1)
        return [
            x if used or not self.program.folds else None
            for x, used in zip(lines, is_used, strict=True)
        ]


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

    def __init__(self, is_differentiable: bool = False) -> None:
        self.program, self.numbers = ScalarProgram(is_differentiable), itertools.count()

    def buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Buffer:
        """Return the next buffer, for one row's entry of `shape`."""
        return Buffer(self.program, next(self.numbers), shape, dtype)

    def matrix(self, shape: torch.Size, is_trained: bool) -> Matrix:
        return Matrix(self.program, list(itertools.islice(self.numbers, 3)), shape, is_trained)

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

    def repeat(self, goes_on: Callable[[_T], Tensor], body: Callable[[_T], _T], first: _T) -> _T:
        """`while_any`, for a loop with one state."""
        state = self.variable(first)
        self.while_any(lambda: goes_on(state.get()), lambda: state.set(body(state.get())))
        return state.get()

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

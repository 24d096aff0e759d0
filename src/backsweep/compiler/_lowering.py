"""The machine that runs nothing, and writes down a program for one row."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from backsweep.compiler._spec import KernelSpec
from backsweep.compiler.ir import _program
from backsweep.compiler.ir._builder import Body, Buffer, KernelBuilder, Routine, Variable, Weight
from backsweep.compiler.ir._program import Block, Program, Slots
from backsweep.compiler.ir._symbolic_tensor import Symbol, emit, lift, slots_of, symbol


def lower(spec: KernelSpec) -> Program:
    """Tables are numbered as `spec.bind` meets them.

    A weight takes three numbers: for its transpose, itself and its transpose's gradient.
    """
    builder = _Lowering()
    spec.drive(builder, *spec.bind(builder))
    builder.program.prune()
    return builder.program


def _slots(program: Program, value: Tensor, dtype: torch.dtype) -> Slots:
    return slots_of(lift(program, value.detach(), dtype))


def _slot(program: Program, value: Tensor | None) -> int | None:
    return None if value is None else int(_slots(program, value, torch.int64).item())


class _Table(Buffer):
    def __init__(self, program: Program, number: int, shape: Sequence[int], dtype: torch.dtype):
        self._program, self._number, self._shape, self._dtype = program, number, (1, *shape), dtype

    def load(self, slot: Tensor | None = None) -> Tensor:
        program = self._program
        results = program.allocate(math.prod(self._shape), self._dtype)
        program.append(_program.Load(self._number, _slot(program, slot), results))
        return symbol(program, results, self._shape, self._dtype)

    def store(self, value: Tensor, slot: Tensor | None = None, add: bool = False) -> None:
        program = self._program
        operand = _slots(program, value.reshape(self._shape), self._dtype)
        program.append(_program.Store(self._number, _slot(program, slot), operand, add))


class _Weight(Weight):
    def __init__(self, program: Program, numbers: Sequence[int], shape: Sequence[int]) -> None:
        self._program, self._numbers, self._shape = program, numbers, shape

    def multiply(self, x: Tensor, transposed: bool = False) -> Tensor:
        program, groups, width = self._program, x.shape[1], self._shape[not transposed]
        results = program.allocate(groups * width, x.dtype)
        lines = _slots(program, x, x.dtype).reshape(groups, -1)
        for products, line in zip(results.reshape(groups, -1), lines, strict=True):
            program.append(_program.Multiply(self._numbers[transposed], products, line))
        return symbol(program, results, (1, groups, width), x.dtype)

    def add_gradient(self, cotangent: Tensor, x: Tensor) -> None:
        sides = (_slots(self._program, each, x.dtype) for each in (cotangent, x))
        for left, right in zip(*(each.reshape(x.shape[1], -1) for each in sides), strict=True):
            self._program.append(_program.Outer(self._numbers[2], left, right))


class _Lowering(KernelBuilder):
    batch, device = 1, torch.device("cpu")

    def __init__(self) -> None:
        self.program, self._numbers = Program(), itertools.count()

    def table(self, tensor: Tensor, has_slots: bool) -> Buffer:
        shape = tensor.shape[1 + has_slots :]
        return _Table(self.program, next(self._numbers), shape, tensor.dtype)

    def total(self, argument: Tensor) -> Buffer:
        return _Table(self.program, next(self._numbers), argument.shape[1:], torch.float64)

    def weight(self, weight: Tensor, is_trained: bool) -> Weight:
        return _Weight(self.program, list(itertools.islice(self._numbers, 3)), weight.shape)

    def if_any(self, rows: Tensor, body: Body, otherwise: Body | None = None) -> None:
        flag = self._flag(rows)
        self.program.append(_program.When(flag, self._block(body), self._block(otherwise)))

    def shortcut(self, rows: Tensor, body: Body) -> None:
        self.if_any(rows, body)

    def while_any(self, rows: Callable[[], Tensor], body: Body) -> None:
        with self.program.block() as test:
            flag = self._flag(rows())
        self.program.append(_program.Loop(test, flag, self._block(body)))

    def halt_if_any(self, rows: Tensor) -> None:
        self.program.append(_program.Halt(self._flag(rows)))

    def copy(self, value: Tensor) -> Tensor:
        return emit(self.program, "copy", [lift(self.program, value, value.dtype)], value.dtype)

    def assign(self, target: Tensor, value: Tensor) -> None:
        assert isinstance(target, Symbol)
        source = slots_of(lift(self.program, value, target.dtype), target.shape)
        self.program.variables.update(slots_of(target).tolist())
        self.program.append(_program.Map("copy", slots_of(target), [source]))

    def routine(self, function: Routine) -> Routine:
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
            self.program.append(_program.Call(number))
            return [self.copy(each) for each in results]

        return call

    def _block(self, body: Body | None) -> Block:
        with self.program.block() as block:
            if body is not None:
                body()
        return block

    def _flag(self, rows: Tensor) -> int:
        return int(_slots(self.program, rows, torch.bool).item())

"""The memory that a routine works in: a task's frame of slots, and the kernel's buffers."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from llvmlite import ir

from backsweep.compiler.backends.rows._planning import KernelPlan
from backsweep.compiler.backends.rows._pointwise import constant, scalar_type
from backsweep.compiler.ir._program import Slots
from backsweep.kernels.cpu import INDEX, VectorUnit

BYTES = ir.IntType(8).as_pointer()
# The frame, the context, the task, its group's first row, and how many rows that has.
ROUTINE = ir.FunctionType(ir.VoidType(), [BYTES, BYTES, INDEX, INDEX, INDEX])

Offsets: TypeAlias = Callable[[ir.Value], ir.Value]  # from an index to an offset in the frame
Spacing: TypeAlias = int | list[int]  # of slots: their stride, or how far each is from a start


class Header(NamedTuple):
    """A context is these words; in a `KernelSpec`'s, the rows of a group; and each buffer's."""

    frames: ir.Value
    batch: ir.Value
    tasks: ir.Value
    poll: ir.Value  # what task 0 calls now and then, with whether it is only waiting
    is_cancelled: ir.Value  # set by that
    unfinished: ir.Value  # tasks


class Descriptor(NamedTuple):
    """Strides count elements."""

    address: ir.Value
    task_stride: ir.Value
    group_stride: ir.Value
    row_stride: ir.Value
    index_stride: ir.Value
    length: ir.Value
    element_stride: ir.Value


def read_words(
    builder: ir.IRBuilder, context: ir.Value, start: ir.Value | int, count: int
) -> list[ir.Value]:
    words = builder.gep(builder.bitcast(context, INDEX.as_pointer()), [affine(builder, start)])
    return [builder.load(builder.gep(words, [INDEX(i)])) for i in range(count)]


def affine(
    builder: ir.IRBuilder, start: ir.Value | int, *terms: tuple[ir.Value, ir.Value | int]
) -> ir.Value:
    """Return `start` plus the product of each pair."""
    total = INDEX(start) if isinstance(start, int) else start
    for index, step in terms:
        step = INDEX(step) if isinstance(step, int) else step
        total = builder.add(total, builder.mul(index, step))
    return total


@contextlib.contextmanager
def do_while(builder: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    """Loop `count` times, at least once. LLVM takes quadratic time to bring loops to this form."""
    before, body = builder.block, builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(INDEX)
    index.add_incoming(INDEX(0), before)
    yield index
    following, after = builder.add(index, INDEX(1), flags=["nsw"]), builder.append_basic_block()
    index.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, count), body, after)
    builder.position_at_end(after)


def internal_function(module: ir.Module, kind: ir.FunctionType, name: str) -> ir.Function:
    """Its first argument is the frame."""
    function = ir.Function(module, kind, name)
    function.linkage = "internal"
    function.args[0].add_attribute("noalias")
    function.attributes.add("noinline")
    return function


class Frame:
    """`lanes` counts the rows in one of LLVM's values."""

    def __init__(self, plan: KernelPlan, function: ir.Function) -> None:
        self.plan, self.lanes = plan, plan.lanes
        self._registers: dict[int, ir.Value] = {}
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.base, self.context, self.task, self.first_row, self.rows = function.args[:5]

    def call_shared(self, form: object, define: Callable[..., None], *arguments: ir.Value) -> None:
        """Call the function that `form` describes, which `define(frame, *arguments)` emits once.

        LLVM's time grows faster than the number of loops in a function, and a wide state has
        hundreds that differ only in their length and their place.
        """
        module = self.builder.module
        name = f"shared_{hashlib.sha256(repr(form).encode()).hexdigest()}"
        passed = [*self.builder.function.args[:5], *arguments]
        if (function := module.globals.get(name)) is None:
            kind = ir.FunctionType(ir.VoidType(), [each.type for each in passed])
            function = internal_function(module, kind, name)
            define(inner := Frame(self.plan, function), *function.args[5:])
            inner.builder.ret_void()
        self.builder.call(function, passed)

    def read(self, slot: int) -> ir.Value:
        program = self.plan.program
        if slot in self._registers:
            return self._registers[slot]
        if slot in program.constants:
            return constant(program.constants[slot], program.dtypes[slot], self.lanes)
        assert self.plan.offsets[slot] >= 0
        return self.load(INDEX(int(self.plan.offsets[slot])), program.dtypes[slot])

    def write(self, slot: int, value: ir.Value) -> None:
        if slot not in self.plan.program.variables:
            self._registers[slot] = value
        if (offset := int(self.plan.offsets[slot])) >= 0:
            self.store(value, INDEX(offset), self.plan.program.dtypes[slot])

    def dtype(self, slots: Slots) -> torch.dtype:
        return self.plan.program.dtypes[int(slots[0])]

    def buffer(self, number: ir.Value | int) -> Descriptor:
        size = len(Descriptor._fields)
        start = self.affine(len(Header._fields) + 1, (self.affine(number), size))
        return Descriptor(*read_words(self.builder, self.context, start, size))

    def affine(self, start: ir.Value | int, *terms: tuple[ir.Value, ir.Value | int]) -> ir.Value:
        return affine(self.builder, start, *terms)

    def offsets_of(self, slots: Slots) -> Offsets:
        return self.offsets_from(*self.locate(slots))

    def locate(self, slots: Slots) -> tuple[ir.Value, Spacing]:
        offsets = self.plan.offsets[slots]
        steps = np.diff(offsets) if len(slots) > 1 else np.zeros(1, np.int64)
        if (steps == steps[0]).all():
            return INDEX(int(offsets[0])), int(steps[0])
        return INDEX(int(offsets.min())), (offsets - offsets.min()).tolist()

    def offsets_from(self, start: ir.Value, spacing: Spacing) -> Offsets:
        if isinstance(spacing, int):
            return lambda index: self.affine(start, (index, spacing))
        read = self.table(np.array(spacing))
        return lambda index: self.builder.add(start, read(index))

    def table(self, numbers: Slots) -> Offsets:
        read = self._array(numbers.astype(np.int32), torch.int32)
        return lambda index: self.builder.zext(read(index), INDEX)

    def store_constants(self) -> None:
        """Fill their slots in loops. LLVM takes quadratic time to schedule a long row of stores."""
        builder, program = self.builder, self.plan.program
        stored = [slot for slot in program.constants if self.plan.offsets[slot] >= 0]
        splat = VectorUnit(builder, 4, self.lanes).splat
        for dtype in dict.fromkeys(program.dtypes[slot] for slot in stored):
            slots = [slot for slot in stored if program.dtypes[slot] == dtype]
            name = str(dtype).removeprefix("torch.")
            values = np.array([program.constants[slot] for slot in slots], name)
            read, offsets = self._array(values, dtype), self.offsets_of(np.array(slots))
            with do_while(builder, INDEX(len(slots))) as index:
                value = splat(read(index))
                builder.store(value, self.pointer(offsets(index), value.type), align=dtype.itemsize)

    def _array(self, values: np.ndarray, dtype: torch.dtype) -> Callable[[ir.Value], ir.Value]:
        builder, content = self.builder, bytearray(values.tobytes())
        name = f"table_{hashlib.sha256(content).hexdigest()}"
        if (table := builder.module.globals.get(name)) is None:
            kind = ir.ArrayType(ir.IntType(8), len(content))
            table = ir.GlobalVariable(builder.module, kind, name)
            table.initializer, table.global_constant = ir.Constant(kind, content), True
            table.linkage, table.align = "private", 8
        start = table.bitcast(scalar_type(dtype).as_pointer())
        return lambda index: builder.load(builder.gep(start, [index]))

    def pointer(self, offset: ir.Value, kind: ir.Type) -> ir.Value:
        return self.builder.bitcast(self.builder.gep(self.base, [offset]), kind.as_pointer())

    def lane(self, offset: ir.Value, dtype: torch.dtype, lane: ir.Value) -> ir.Value:
        """Return a pointer to one row's scalar."""
        return self.builder.gep(self.pointer(offset, scalar_type(dtype)), [lane])

    def load(self, offset: ir.Value, dtype: torch.dtype) -> ir.Value:
        kind = ir.VectorType(scalar_type(dtype), self.lanes)
        value = self.builder.load(self.pointer(offset, kind), align=dtype.itemsize)
        if dtype == torch.bool:
            return self.builder.icmp_signed("!=", value, ir.Constant(kind, None))
        return value

    def store(self, value: ir.Value, offset: ir.Value, dtype: torch.dtype) -> None:
        kind = ir.VectorType(scalar_type(dtype), self.lanes)
        if dtype == torch.bool:
            value = self.builder.zext(value, kind)
        self.builder.store(value, self.pointer(offset, kind), align=dtype.itemsize)

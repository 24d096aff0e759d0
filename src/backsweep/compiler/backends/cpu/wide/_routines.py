"""The routines that work on one token, as LLVM IR, with features in the vector lanes.

Each is `void(data, bases)`. `bases` has the token's address in each region of memory. `data` is
32-bit words: sizes, the regions of the operands, and their offsets there in bytes.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from llvmlite import ir
from numba.core import cgutils

from backsweep.compiler.backends.rows._emitter import ENTRY
from backsweep.compiler.backends.rows._frame import affine
from backsweep.compiler.backends.rows._pointwise import compute, constant, scalar_type
from backsweep.kernels.cpu import INDEX, Vector, VectorUnit

_I32 = ir.IntType(32)
_IDENTITIES = {"add": 0.0, "maximum": -math.inf, "minimum": math.inf}
_CHAINS = 4  # of a long sum, so that each addition need not wait for the last


class Pattern(enum.IntEnum):
    """How an operand lies along a run."""

    CONTIGUOUS, UNIFORM, GATHERED = range(3)


class _Emitter:
    def __init__(self, lanes: int) -> None:
        self.module, self.lanes = ir.Module(), lanes
        kind = ir.FunctionType(ir.VoidType(), [_I32.as_pointer(), INDEX.as_pointer()])
        function = ir.Function(self.module, kind, ENTRY)
        for argument in function.args:
            argument.add_attribute("noalias")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._data, self._bases = function.args

    def finish(self) -> ir.Module:
        self.builder.ret_void()
        return self.module

    def at(self, start: ir.Value | int, *terms: tuple[ir.Value, ir.Value | int]) -> ir.Value:
        return affine(self.builder, start, *terms)

    def word(self, start: ir.Value | int, *terms: tuple[ir.Value, ir.Value | int]) -> ir.Value:
        pointer = self.builder.gep(self._data, [self.at(start, *terms)])
        return self.builder.sext(self.builder.load(pointer), INDEX)

    def base(self, position: int) -> ir.Value:
        """Return the address of the region whose number is at `position`."""
        return self.builder.load(self.builder.gep(self._bases, [self.word(position)]))

    def scalar(self, address: ir.Value, dtype: torch.dtype) -> ir.Value:
        return self.builder.inttoptr(address, scalar_type(dtype).as_pointer())

    def vector_of(self, pointers: Sequence[ir.Value], dtype: torch.dtype) -> ir.Value:
        """Load a scalar for each lane, or one for all. Gather instructions are often slower."""
        builder, kind = self.builder, ir.VectorType(scalar_type(dtype), self.lanes)
        vector = ir.Constant(kind, ir.Undefined)
        for lane, pointer in enumerate(pointers):
            vector = builder.insert_element(vector, builder.load(pointer), _I32(lane))
        if len(pointers) == 1:
            vector = self.shuffle(vector, [0] * self.lanes)
        return self._from_memory(vector, dtype)

    def shuffle(self, vector: ir.Value, lanes: Sequence[int]) -> ir.Value:
        order = ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes))
        return self.builder.shuffle_vector(vector, vector, order)

    def load(self, address: ir.Value, dtype: torch.dtype, mask: ir.Value | None) -> ir.Value:
        kind = ir.VectorType(scalar_type(dtype), self.lanes)
        pointer = self.builder.inttoptr(address, kind.as_pointer())
        if mask is None:
            return self._from_memory(self.builder.load(pointer, align=1), dtype)
        arguments = pointer, _I32(1), mask, ir.Constant(kind, None)
        return self._from_memory(self._masked("load", dtype, kind, *arguments), dtype)

    def store(
        self, value: ir.Value, address: ir.Value, dtype: torch.dtype, mask: ir.Value | None
    ) -> None:
        kind = ir.VectorType(scalar_type(dtype), self.lanes)
        value = self.builder.zext(value, kind) if dtype == torch.bool else value
        pointer = self.builder.inttoptr(address, kind.as_pointer())
        if mask is None:
            self.builder.store(value, pointer, align=1)
        else:
            self._masked("store", dtype, ir.VoidType(), value, pointer, _I32(1), mask)

    def along(self, length: ir.Value, body: Callable[[ir.Value, ir.Value | None], None]) -> None:
        """Call `body(first element, mask)` for the whole vectors of a run, and for the rest."""
        builder = self.builder
        whole = builder.and_(length, INDEX(-self.lanes))
        with cgutils.for_range_slice(builder, INDEX(0), whole, INDEX(self.lanes)) as (first, _):
            body(first, None)
        with builder.if_then(builder.icmp_signed("<", whole, length)):
            body(whole, VectorUnit(builder, 4, self.lanes).first_lanes(builder.sub(length, whole)))

    def _masked(self, name: str, dtype: torch.dtype, *call: ir.Value) -> ir.Value:
        suffix = f"v{self.lanes}{'f' if dtype.is_floating_point else 'i'}{8 * dtype.itemsize}"
        return VectorUnit(self.builder, 4, self.lanes).call(f"masked.{name}.{suffix}.p0", *call)

    def _from_memory(self, vector: ir.Value, dtype: torch.dtype) -> ir.Value:
        if dtype != torch.bool:
            return vector
        return self.builder.icmp_signed("!=", vector, ir.Constant(vector.type, None))


class LoopCode(NamedTuple):
    """Values are numbered: first those that are loaded, and then the results of the `body`.

    Its data is the number of runs and their length, the region of each load and store, and for each
    run their offsets. That of a gathered operand is the place in the data of its elements' offsets.
    """

    lanes: int
    loads: tuple[tuple[int, torch.dtype], ...]  # with a `Pattern`
    body: tuple[tuple[str, tuple[int, ...], torch.dtype], ...]
    stores: tuple[int, ...]

    def emit(self) -> ir.Module:
        code, count = _Emitter(self.lanes), len(self.loads) + len(self.stores)
        builder, bases = code.builder, [code.base(2 + i) for i in range(count)]
        dtypes = [dtype for _, dtype in self.loads] + [dtype for _, _, dtype in self.body]

        def load(i: int, first: ir.Value, mask: ir.Value | None) -> ir.Value:
            pattern, dtype = self.loads[i]
            if pattern == Pattern.CONTIGUOUS:
                return code.load(code.at(starts[i], (first, dtype.itemsize)), dtype, mask)
            if pattern == Pattern.UNIFORM:
                return uniform[i]
            places = (code.word(lane, (offsets[i], 1), (first, 1)) for lane in range(self.lanes))
            return code.vector_of(
                [code.scalar(builder.add(bases[i], x), dtype) for x in places], dtype
            )

        def body(first: ir.Value, mask: ir.Value | None) -> None:
            values = [load(i, first, mask) for i in range(len(self.loads))]
            for name, operands, dtype in self.body:
                given = [values[each] for each in operands]
                if name == "exp":  # In line it is twice as fast, and denormals are flushed anyway.
                    unit = VectorUnit(builder, dtype.itemsize, self.lanes)
                    values.append(Vector(unit, given[0]).exp().value)
                else:
                    values.append(compute(builder, name, given, dtypes[operands[-1]], dtype))
            for start, value in zip(starts[len(self.loads) :], self.stores, strict=True):
                address = code.at(start, (first, dtypes[value].itemsize))
                code.store(values[value], address, dtypes[value], mask)

        length = code.word(1)
        with cgutils.for_range(builder, code.word(0)) as run:
            offsets = [code.word(2 + count + i, (run.index, count)) for i in range(count)]
            starts = list(map(builder.add, bases, offsets))
            uniform = {
                i: code.vector_of([code.scalar(starts[i], dtype)], dtype)
                for i, (pattern, dtype) in enumerate(self.loads)
                if pattern == Pattern.UNIFORM
            }
            code.along(length, body)
        return code.finish()


class AlongCode(NamedTuple):
    """Reduces contiguous lines. Its data is their number and length, the regions of the source and
    the target, the target's offset, and each line's."""

    lanes: int
    operation: str
    dtype: torch.dtype

    def emit(self) -> ir.Module:
        code, dtype = _Emitter(self.lanes), self.dtype
        builder, source, length = code.builder, code.base(2), code.word(1)
        target = builder.add(code.base(3), code.word(4))
        identity = constant(_IDENTITIES[self.operation], dtype, self.lanes)
        total = cgutils.alloca_once(builder, identity.type)

        def combine(*pair: ir.Value) -> ir.Value:
            return compute(builder, self.operation, pair, dtype, dtype)

        def body(first: ir.Value, mask: ir.Value | None) -> None:
            terms = code.load(code.at(start, (first, dtype.itemsize)), dtype, mask)
            terms = terms if mask is None else builder.select(mask, terms, identity)
            builder.store(combine(builder.load(total), terms), total)

        with cgutils.for_range(builder, code.word(0)) as line:
            start = builder.add(source, code.word(5, (line.index, 1)))
            builder.store(identity, total)
            code.along(length, body)
            vector = builder.load(total)
            while (half := vector.type.count // 2) > 0:
                vector = combine(*(code.shuffle(vector, range(i, i + half)) for i in (0, half)))
            pointer = code.scalar(code.at(target, (line.index, dtype.itemsize)), dtype)
            builder.store(builder.extract_element(vector, _I32(0)), pointer)
        return code.finish()


class AcrossCode(NamedTuple):
    """Reduces runs of lines at once. Its data is the number of runs and their length, the regions
    of the source and the target, the target's offset, the number of terms, each term's offset, and
    each run's."""

    lanes: int
    operation: str
    dtype: torch.dtype

    def emit(self) -> ir.Module:
        code, dtype = _Emitter(self.lanes), self.dtype
        builder, source, length, terms = code.builder, code.base(2), code.word(1), code.word(5)
        target, whole = (
            builder.add(code.base(3), code.word(4)),
            builder.and_(terms, INDEX(-_CHAINS)),
        )
        identity = constant(_IDENTITIES[self.operation], dtype, self.lanes)
        totals = [cgutils.alloca_once(builder, identity.type) for _ in range(_CHAINS)]

        def combine(total: ir.Value, vector: ir.Value) -> None:
            pair = builder.load(total), vector
            builder.store(compute(builder, self.operation, pair, dtype, dtype), total)

        def body(first: ir.Value, mask: ir.Value | None) -> None:
            def term(number: ir.Value, chain: int) -> None:
                address = code.at(
                    start, (first, dtype.itemsize), (code.word(6 + chain, (number, 1)), 1)
                )
                combine(totals[chain], code.load(address, dtype, mask))

            for total in totals:
                builder.store(identity, total)
            with cgutils.for_range_slice(builder, INDEX(0), whole, INDEX(_CHAINS)) as (number, _):
                for chain in range(_CHAINS):
                    term(number, chain)
            with cgutils.for_range_slice(builder, whole, terms, INDEX(1)) as (number, _):
                term(number, 0)
            for total in totals[1:]:
                combine(totals[0], builder.load(total))
            address = code.at(target, (code.at(first, (run.index, length)), dtype.itemsize))
            code.store(builder.load(totals[0]), address, dtype, mask)

        with cgutils.for_range(builder, code.word(0)) as run:
            start = builder.add(source, code.word(6, (terms, 1), (run.index, 1)))
            code.along(length, body)
        return code.finish()


class LookupCode(NamedTuple):
    """Copies rows of a contiguous table. Its data is their number and length, the regions of the
    indices, the table and the target, the target's offset, and each index's."""

    lanes: int
    dtype: torch.dtype

    def emit(self) -> ir.Module:
        code, dtype = _Emitter(self.lanes), self.dtype
        builder, length = code.builder, code.word(1)
        target, size = builder.add(code.base(4), code.word(5)), code.at(0, (length, dtype.itemsize))

        def body(first: ir.Value, mask: ir.Value | None) -> None:
            row = code.load(
                code.at(code.base(3), (index, size), (first, dtype.itemsize)), dtype, mask
            )
            code.store(
                row, code.at(target, (line.index, size), (first, dtype.itemsize)), dtype, mask
            )

        with cgutils.for_range(builder, code.word(0)) as line:
            address = builder.add(code.base(2), code.word(6, (line.index, 1)))
            index = builder.load(code.scalar(address, torch.int64))
            code.along(length, body)
        return code.finish()


Code: TypeAlias = LoopCode | AlongCode | AcrossCode | LookupCode

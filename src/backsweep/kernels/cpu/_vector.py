"""Vector registers as Python values: arithmetic on them emits LLVM instructions.

The activations are accurate to a few ulp, saturate at infinity and propagate NaN. They reduce
`x = n ln 2 + r` as in Cody and Waite (1980) and sum the Taylor series of `exp(r) - 1`.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

INDEX = ir.IntType(64)
_I32 = ir.IntType(32)


class _Format(NamedTuple):
    scalar: ir.Type
    mantissa_bits: int
    exponent_bias: int
    series_terms: int  # enough for half an ulp on |r| <= ln(2) / 2


_FORMATS = {4: _Format(ir.FloatType(), 23, 127, 7), 8: _Format(ir.DoubleType(), 52, 1023, 13)}

# ln 2 in two parts; the first is short, so that its product with n is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058276787854e-4
_TANH_SATURATES = 20.0


class VectorUnit:
    """Makes, loads and stores vectors of `lanes` floats of `itemsize` bytes."""

    def __init__(self, builder: ir.IRBuilder, itemsize: int, lanes: int) -> None:
        self.builder, self.itemsize, self.lanes = builder, itemsize, lanes
        self.format = _FORMATS[itemsize]
        self.type = ir.VectorType(self.format.scalar, lanes)
        self.bits = ir.VectorType(ir.IntType(8 * itemsize), lanes)
        self.suffix = f"v{lanes}f{8 * itemsize}"

    def constant(self, number: float) -> "Vector":
        return Vector(self, ir.Constant(self.type, [float(number)] * self.lanes))

    def pointer(self, address: ir.Value, offset: ir.Value) -> ir.Value:
        """Return the place of the float `offset` elements after the integer `address`."""
        start = self.builder.inttoptr(address, self.format.scalar.as_pointer())
        return self.builder.gep(start, [offset])

    def if_equal(self, integer: ir.Value, number: int) -> Any:
        return self.builder.if_then(self.builder.icmp_signed("==", integer, INDEX(number)))

    def first_lanes(self, count: ir.Value) -> ir.Value:
        """Return a mask of the first `count` lanes."""
        lanes = ir.Constant(ir.VectorType(_I32, self.lanes), list(range(self.lanes)))
        return self.builder.icmp_signed("<", lanes, self.splat(self.builder.trunc(count, _I32)))

    def broadcast(self, pointer: ir.Value) -> "Vector":
        return Vector(self, self.splat(self.builder.load(pointer)))

    def load(self, pointer: ir.Value, mask: ir.Value | None = None) -> "Vector":
        pointer = self.builder.bitcast(pointer, self.type.as_pointer())
        if mask is None:
            return Vector(self, self.builder.load(pointer, align=self.itemsize))
        arguments = pointer, _I32(self.itemsize), mask, self.constant(0).value
        return Vector(self, self.call(f"masked.load.{self.suffix}.p0", self.type, *arguments))

    def store(self, vector: "Vector", pointer: ir.Value, mask: ir.Value | None = None) -> None:
        pointer = self.builder.bitcast(pointer, self.type.as_pointer())
        if mask is None:
            self.builder.store(vector.value, pointer, align=self.itemsize)
        else:
            arguments = vector.value, pointer, _I32(self.itemsize), mask
            self.call(f"masked.store.{self.suffix}.p0", ir.VoidType(), *arguments)

    def prefetch(self, address: ir.Value) -> None:
        """Ask for the line at the integer `address` in the second-level cache. It cannot fault."""
        pointer = self.builder.inttoptr(address, cgutils.voidptr_t)
        self.call("prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(2), _I32(1))

    def call(self, intrinsic: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
        kind = ir.FunctionType(returns, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{intrinsic}")
        return self.builder.call(function, arguments)

    def splat(self, scalar: ir.Value) -> ir.Value:
        empty = ir.Constant(ir.VectorType(scalar.type, self.lanes), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, _I32(0))
        zeros = ir.Constant(ir.VectorType(_I32, self.lanes), [0] * self.lanes)
        return self.builder.shuffle_vector(first, empty, zeros)


@dataclass(frozen=True, eq=False)
class Vector:
    unit: VectorUnit
    value: ir.Value

    def __add__(self, other: "Vector | float") -> "Vector":
        return self._binary("fadd", other)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self._binary("fsub", other)

    def __rsub__(self, other: float) -> "Vector":
        return self.unit.constant(other) - self

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._binary("fmul", other)

    def __truediv__(self, other: "Vector") -> "Vector":
        return self._binary("fdiv", other)

    def __neg__(self) -> "Vector":
        return Vector(self.unit, self.unit.builder.fneg(self.value))

    def __gt__(self, bound: float) -> "Vector":
        return self._choose(">", bound, 1.0, 0.0)

    def fma(self, factor: "Vector | float", addend: "Vector | float") -> "Vector":
        return self._intrinsic("fmuladd", factor, addend)

    def interleave(self, other: "Vector") -> list["Vector"]:
        """Return the two halves of `self[0], other[0], self[1], other[1], ...`."""
        unit, lanes = self.unit, self.unit.lanes
        order = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
        masks = (ir.Constant(ir.VectorType(_I32, lanes), order[i : i + lanes]) for i in (0, lanes))
        return [
            Vector(unit, unit.builder.shuffle_vector(self.value, other.value, m)) for m in masks
        ]

    def relu(self) -> "Vector":
        return self._at_least(0.0)

    def sigmoid(self) -> "Vector":
        # Within these bounds 2**n is normal, or at the top infinite, which makes the result 0.
        bias, ln2 = self.unit.format.exponent_bias, math.log(2)
        power, series = (-self)._at_least((1 - bias) * ln2)._at_most((1 + bias) * ln2)._exp_parts()
        return self.unit.constant(1) / power.fma(series + 1, 1)

    def tanh(self) -> "Vector":
        magnitude = self._intrinsic("fabs")._at_most(_TANH_SATURATES)
        power, series = (magnitude + magnitude)._exp_parts()
        expm1 = power.fma(series, power - 1)
        return (expm1 / (expm1 + 2))._intrinsic("copysign", self)

    def exp(self) -> "Vector":
        """A result that would be denormal is zero."""
        bias, ln2, is_positive = self.unit.format.exponent_bias, math.log(2), self > 0
        # The largest results are finite though 2**n is not, so they are doubled last.
        power, series = (
            self._at_least(-bias * ln2)._at_most((2 + bias) * ln2)._exp_parts(is_positive)
        )
        return (series + 1) * power * (is_positive + 1)

    def _exp_parts(self, less: "Vector | None" = None) -> tuple["Vector", "Vector"]:
        """Return `2**(n - less)` and `exp(r) - 1`."""
        unit, builder = self.unit, self.unit.builder
        _, mantissa_bits, bias, terms = unit.format
        # Adding this rounds to an integer, and leaves n + bias in the lowest bits.
        shifter = 1.5 * 2**mantissa_bits + bias
        shifted = self.fma(1 / math.log(2), shifter)
        n = shifted - shifter
        r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, self))
        tail = unit.constant(1 / math.factorial(terms))
        for order in range(terms - 1, 1, -1):
            tail = tail.fma(r, 1 / math.factorial(order))
        shift = ir.Constant(unit.bits, [mantissa_bits] * unit.lanes)
        shifted = shifted if less is None else shifted - less
        power = builder.shl(builder.bitcast(shifted.value, unit.bits), shift)
        return Vector(unit, builder.bitcast(power, unit.type)), tail.fma(r * r, r)

    # An ordered comparison is false for NaN, so these two keep it.
    def _at_least(self, bound: float) -> "Vector":
        return self._choose("<", bound, bound, self)

    def _at_most(self, bound: float) -> "Vector":
        return self._choose(">", bound, bound, self)

    def _choose(
        self, comparison: str, bound: float, then: float, otherwise: "Vector | float"
    ) -> "Vector":
        builder = self.unit.builder
        holds = builder.fcmp_ordered(comparison, self.value, self._lift(bound))
        return Vector(self.unit, builder.select(holds, self._lift(then), self._lift(otherwise)))

    def _binary(self, instruction: str, other: "Vector | float") -> "Vector":
        emit = getattr(self.unit.builder, instruction)
        return Vector(self.unit, emit(self.value, self._lift(other)))

    def _intrinsic(self, name: str, *others: "Vector | float") -> "Vector":
        unit, arguments = self.unit, map(self._lift, (self, *others))
        return Vector(unit, unit.call(f"{name}.{unit.suffix}", unit.type, *arguments))

    def _lift(self, operand: "Vector | float") -> ir.Value:
        return (operand if isinstance(operand, Vector) else self.unit.constant(operand)).value

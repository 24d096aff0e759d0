"""Dual numbers over the few operations that a cell is written in.

They differentiate a cell where PyTorch's own transforms cannot be nested: inside a derivative
rule, and while generating a kernel.
"""

from dataclasses import dataclass
from typing import Any


def _sum(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a + b


def _negative(a: Any) -> Any:
    return None if a is None else -a


def _product(a: Any, b: Any) -> Any:
    return None if a is None or b is None else a * b


@dataclass(frozen=True, slots=True)
class Dual:
    """A value and its derivative along one direction, None if that is zero.

    Both may be dual numbers themselves, for a second derivative.
    """

    value: Any
    tangent: Any = None

    def __add__(self, other: "Dual") -> "Dual":
        return Dual(self.value + other.value, _sum(self.tangent, other.tangent))

    def __neg__(self) -> "Dual":
        return Dual(-self.value, _negative(self.tangent))

    def __sub__(self, other: "Dual") -> "Dual":
        return Dual(self.value - other.value, _sum(self.tangent, _negative(other.tangent)))

    def __rsub__(self, constant: float) -> "Dual":
        return Dual(constant - self.value, _negative(self.tangent))

    def __mul__(self, other: "Dual") -> "Dual":
        tangent = _sum(_product(self.tangent, other.value), _product(self.value, other.tangent))
        return Dual(self.value * other.value, tangent)

    def __gt__(self, constant: float) -> "Dual":
        return Dual(self.value > constant)

    def sigmoid(self) -> "Dual":
        value = self.value.sigmoid()
        return Dual(value, _product(self.tangent, value * (1 - value)))

    def tanh(self) -> "Dual":
        value = self.value.tanh()
        return Dual(value, _product(self.tangent, 1 - value * value))

    def relu(self) -> "Dual":
        return Dual(self.value.relu(), _product(self.tangent, self.value > 0))

"""Complex arithmetic, on pairs of real values.

For a real loss, torch's gradient of a complex tensor is the pair of those of its two parts, so the
real graph has the right derivatives.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from backsweep import _torch
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.tracing.unbatching._values import Operations, Value

_LINEAR = {"sum", "mean", "cumsum", "neg", "zero"}


class Complex(NamedTuple):
    """A part that is None is zero, which spares the work on a real number made complex."""

    real: Value | None
    imag: Value | None


def is_complex(given: dict[str, Any]) -> bool:
    values = (x for each in given.values() for x in (each if type(each) is list else [each]))
    return any(isinstance(each, Complex) for each in values)


def _pair(value: Any) -> Complex:
    return value if isinstance(value, Complex) else Complex(value, None)


class ComplexArithmetic:
    """For one operation, whose real numbers have `dtype`.

    Args:
        real: translates that operation, given real arguments.
        matmul: multiplies two real matrices.
    """

    def __init__(
        self,
        ops: Operations,
        dtype: torch.dtype,
        real: Callable[[dict[str, Any]], Value],
        matmul: Callable[[Value, Value], Value],
    ) -> None:
        self._ops, self._dtype, self._real, self._matmul = ops, dtype, real, matmul

    def translate(self, name: str, given: dict[str, Any], moves: bool) -> Any:
        """`moves` tells that the operation only selects or arranges its complex arguments."""
        if moves or name in _LINEAR:
            return Complex(*(self._real(self._part(given, part)) for part in (0, 1)))
        if given.get("beta", 1) != 1 or given.get("alpha", 1) != 1 or given.get("rounding_mode"):
            raise Unsupported("has no kernel for complex numbers with these options")
        x, *rest = (_pair(each) for each in given.values())
        match name:
            case "add" | "sub":
                return self._add(x, rest[0], name)
            case "rsub":
                return self._add(rest[0], x, "sub")
            case "mul":
                return self._mul(x, rest[0])
            case "div":
                return self._div(x, rest[0])
            case "reciprocal":
                return self._div(self._one(x), x)
            case "pow" if type(exponent := given.get("exponent")) is int and 0 < exponent <= 16:
                return functools.reduce(self._mul, [x] * exponent)
            case "mm" | "bmm" | "mv" | "dot":
                return self._mul(x, rest[0], self._matmul)
            case "addmm" | "baddbmm" | "addmv":
                return self._add(x, self._mul(rest[0], rest[1], self._matmul))
            case "complex":
                return Complex(x.real, rest[0].real)
            case "polar":
                return self._polar(x.real, rest[0].real)
            case "conj_physical" | "_conj_physical":
                return Complex(x.real, self._apply("neg", x.imag))
        return self._function(name, *self._filled(x))

    def _function(self, name: str, real: Value, imag: Value) -> Any:
        apply = self._apply
        match name:
            case "abs":  # As a norm, its slope at zero is zero, as torch's is.
                pairs = real.moved(torch.stack([real.origins, imag.origins], -1))
                return self._ops.sum(pairs, -1, "linalg_vector_norm")
            case "angle":
                return apply("atan2", imag, real)
            case "exp":
                return self._polar(apply("exp", real), imag)
            case "log":
                return Complex(apply("log", apply("hypot", real, imag)), apply("atan2", imag, real))
            case "tanh":
                a, b = apply("tanh", real), apply("tan", imag)
                one = self._one(Complex(a, b)).real
                return self._div(Complex(a, b), Complex(one, apply("mul", a, b)))
            case "sigmoid":
                a, b = self._function("tanh", *(apply("mul", x, 0.5) for x in (real, imag)))
                return Complex(apply("mul", apply("add", a, 1.0), 0.5), apply("mul", b, 0.5))
        raise Unsupported("has no kernel for complex numbers")

    def _part(self, given: dict[str, Any], part: int) -> dict[str, Any]:
        def choose(key: str, value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return value.to_real()
            if isinstance(value, Complex):
                return self._filled(value)[part]
            is_data = key not in ("condition", "mask", "index", "indices")
            if part and is_data and isinstance(value, Value):
                return Value(torch.zeros_like(value.origins), self._dtype)
            return value

        is_leaf = lambda each: isinstance(each, Complex | Value)  # noqa: E731
        return {
            key: _torch.tree_map(functools.partial(choose, key), value, is_leaf=is_leaf)
            for key, value in given.items()
        }

    def _filled(self, x: Complex) -> tuple[Value, Value]:
        like = x.real or x.imag
        assert like is not None
        zero = Value(torch.zeros_like(like.origins), like.dtype)
        return x.real or zero, x.imag or zero

    def _apply(self, name: str, *operands: Any) -> Any:
        """The result is None if any operand is."""
        if any(each is None for each in operands):
            return None
        return self._ops.pointwise(name, self._dtype, *operands)

    def _one(self, like: Complex) -> Complex:
        real = self._filled(like)[0]
        return Complex(self._apply("add", real.moved(torch.zeros_like(real.origins)), 1.0), None)

    def _sum(self, first: Any, second: Any, name: str) -> Any:
        if first is None and name == "sub":
            return self._apply("neg", second)
        if first is None or second is None:
            return first or second
        return self._apply(name, first, second)

    def _add(self, x: Complex, y: Complex, name: str = "add") -> Complex:
        # Both parts get the whole shape, which tells the rows apart.
        shape = torch.broadcast_shapes(*(v.origins.shape for v in (*x, *y) if v is not None))
        x, y = (
            Complex(*(v and Value(v.origins.expand(shape), self._dtype) for v in z)) for z in (x, y)
        )
        return Complex(self._sum(x.real, y.real, name), self._sum(x.imag, y.imag, name))

    def _mul(self, x: Complex, y: Complex, times: Any = None) -> Complex:
        def product(a: Value | None, b: Value | None) -> Any:
            return a and b and (times(a, b) if times else self._apply("mul", a, b))

        real = self._sum(product(x.real, y.real), product(x.imag, y.imag), "sub")
        return Complex(real, self._sum(product(x.real, y.imag), product(x.imag, y.real), "add"))

    def _div(self, x: Complex, y: Complex) -> Complex:
        if y.imag is None:
            return Complex(*(self._apply("div", part, y.real) for part in x))
        # The divisor is brought to size one first, lest its square overflow.
        shape = torch.broadcast_shapes(*(v.origins.shape for v in (*x, *y) if v is not None))
        real, imag = (Value(v.origins.expand(shape), self._dtype) for v in self._filled(y))
        size = self._apply("hypot", real, imag)
        parts = (self._apply("div", each, size) for each in (real, self._apply("neg", imag)))
        return self._div(self._mul(x, Complex(*parts)), Complex(size, None))

    def _polar(self, size: Any, angle: Any) -> Complex:
        angle = angle.moved(torch.broadcast_tensors(angle.origins, size.origins)[0])
        parts = (self._apply("mul", size, self._apply(name, angle)) for name in ("cos", "sin"))
        return Complex(*parts)

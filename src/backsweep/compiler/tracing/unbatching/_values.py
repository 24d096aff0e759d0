"""Tensors of origins, and the three kinds of node that are made of them: pointwise operations,
operations along an axis, and products with a weight.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep.compiler.ir._graph import Apply, Node, Unsupported
from backsweep.compiler.ir._operands import GraphOperand
from backsweep.compiler.tracing.unbatching._graph_builder import GraphBuilder, WeightSource

ALONG_AXIS = {"_softmax", "_safe_softmax", "_log_softmax", "cumsum", "cumprod"}


class Value(NamedTuple):
    origins: Tensor
    dtype: torch.dtype | None  # None for a Python number
    capture: WeightSource | None = None  # if it is all of one

    def moved(self, origins: Tensor) -> "Value":
        return Value(origins, self.dtype)


class Operations:
    def __init__(self, batch: int) -> None:
        self.builder = GraphBuilder(batch)

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        """Origins are read in the dtype of their reader, so a cast must leave a node behind."""
        if value.dtype == dtype:
            return value
        return self.pointwise("to", dtype, Value(value.origins, value.dtype or dtype), dtype)

    def pointwise(self, name: str, dtype: torch.dtype, /, *positional: Any, **named: Any) -> Value:
        builder = self.builder
        values = [each for each in (*positional, *named.values()) if isinstance(each, Value)]
        shape = torch.broadcast_shapes(*(value.origins.shape for value in values))
        layout = builder.layout(*(v.origins.expand(shape).reshape(-1, 1) for v in values))
        leading = [v.dtype for v in values if v.origins.ndim and v.dtype]
        common = functools.reduce(torch.promote_types, leading, torch.bool)

        def operand(value: Any) -> Any:
            if not isinstance(value, Value):
                return value
            # Numbers and tensors without axes give way to the others in type promotion.
            own = value.dtype or (dtype if dtype.is_floating_point else torch.get_default_dtype())
            if not value.origins.ndim and common.is_floating_point and own != torch.bool:
                own = common
            return builder.operand(layout.by_row(value.origins.expand(shape).flatten()), own)

        keywords = tuple((key, operand(value)) for key, value in named.items())
        node = Apply(name, tuple(map(operand, positional)), keywords)
        origins = builder.add(node, shape.numel() // builder.batch, dtype)
        return Value(layout.flat(origins).view(shape), dtype)

    def along(
        self,
        value: Value,
        axes: Sequence[int],
        node: Callable[[GraphOperand], Node],
        width: int | None,
        dtype: torch.dtype,
    ) -> Value:
        """Apply `node(operand)` to lines along `axes`.

        It keeps their size, or else gives `width`, and the result is then [lines, width].
        """
        assert value.dtype is not None
        last = list(range(-len(axes), 0))
        moved = torch.atleast_1d(value.origins).movedim(list(axes), last)
        if not moved.numel():
            raise Unsupported("is given an empty tensor")
        lines = moved.reshape(-1, math.prod(moved.shape[-len(axes) :]))
        layout = self.builder.layout(lines)
        operand = self.builder.operand(layout.by_row(lines), value.dtype)
        groups, size = operand.shape[0], width or operand.shape[1]
        origins = self.builder.add(node(operand), groups * size, dtype)
        origins = layout.flat(origins.unflatten(1, (groups, size)))
        if not width:
            origins = origins.reshape(moved.shape).movedim(last, list(axes))
        return Value(origins, dtype)

    def reduce(self, name: str, dtype: torch.dtype, given: dict[str, Any]) -> Value:
        """`given` has the arguments of the ATen operation, by name."""
        others = {k: v for k, v in given.items() if k not in ("self", "dim", "keepdim")}
        value, axes = given["self"], given.get("dim")
        if axes in (None, []):
            name = {"max": "amax", "min": "amin"}.get(name, name)
            axes = list(range(max(value.origins.ndim, 1)))
        keywords, axes = (("dim", 2), *others.items()), [axes] if isinstance(axes, int) else axes
        width = None if name in ALONG_AXIS else 1
        return self.along(value, axes, lambda x: Apply(name, (x,), keywords), width, dtype)

    def sum(self, value: Value, axis: int, name: str = "sum") -> Value:
        assert value.dtype is not None
        total = self.reduce(name, value.dtype, {"self": value, "dim": axis})
        return total.moved(total.origins.reshape(value.origins.select(axis, 0).shape))

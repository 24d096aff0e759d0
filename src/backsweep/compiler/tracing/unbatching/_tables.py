"""Captured tensors that a solve reads or searches at places that its inputs decide.

Such a tensor is no row of numbers but a table, [B or 1, N, m], of which a kernel touches only the
entries that it needs.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backsweep.compiler.ir import _graph
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.ir._operands import NODE_SHIFT, GraphOperand
from backsweep.compiler.tracing.unbatching._values import Operations, Value


class Tables:
    def __init__(self, ops: Operations) -> None:
        self._ops, self._builder = ops, ops.builder
        self._largest: dict[int, int] = {}  # that a search can give, by the source of its origins

    def search(self, knots: Value, values: Value, right: bool) -> Value:
        """`searchsorted`, by bisection."""
        builder, (*lines, size) = self._builder, knots.origins.shape
        assert knots.capture is not None
        assert knots.dtype is not None
        assert values.dtype is not None
        columns = torch.arange(math.prod(lines)).view([*lines, 1] if lines else [])
        layout = builder.layout(values.origins.reshape(-1, 1))
        own = layout.by_row(columns.expand(values.origins.shape).flatten())
        if (own != own[:, :1]).any():
            raise Unsupported("searches several sequences for one row")
        dtype = torch.promote_types(knots.dtype, values.dtype)
        position, _, _ = builder.table(knots.capture, knots.origins.shape, len(lines), own, dtype)
        operand = builder.operand(layout.by_row(values.origins.flatten()), dtype)
        found = builder.add(_graph.TableSearch(operand, position, right), own.shape[1], torch.int64)
        self._largest[int(found[0, 0]) >> NODE_SHIFT] = size
        return Value(layout.flat(found).view(values.origins.shape), torch.int64)

    def read(
        self,
        table: Value,
        axis: int,
        indices: Value,
        columns: Tensor,
        in_range: Callable[[Value, Any], Value],
    ) -> Value:
        """Return for each of `indices` an element of `table`.

        Args:
            columns: which, counted over the other axes.
            in_range: from indices and the length of the axis to indices that are safe.
        """
        builder, shape = self._builder, table.origins.shape
        assert table.capture is not None
        assert table.dtype is not None
        layout = builder.layout(indices.origins.reshape(-1, 1))
        origins, columns = (layout.by_row(x.flatten()) for x in (indices.origins, columns))
        elements = builder.operand(origins, torch.int64).elements
        _, firsts, reads = np.unique(elements, return_index=True, return_inverse=True)
        index = indices.moved(origins[:, firsts])
        sources = (index.origins[0] >> NODE_SHIFT).tolist()
        if any(self._largest.get(each, shape[axis]) >= shape[axis] for each in sources):
            length = builder.length(table.capture, axis).expand_as(index.origins)
            index = in_range(index, Value(length, torch.int64))

        position, own, width = builder.table(table.capture, shape, axis, columns, table.dtype)
        operand: GraphOperand = builder.operand(index.origins, torch.int64)
        entries = builder.add(_graph.TableRead(operand, position), len(firsts) * width, table.dtype)
        found = entries[:, torch.from_numpy(reads) * width + own]
        return table.moved(layout.flat(found).view(indices.origins.shape))

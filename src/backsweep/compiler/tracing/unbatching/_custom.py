"""A custom `autograd.Function` as a node, whose backward pass is a graph of its own.

That pass is recorded after the whole function, and is cut off from the end of its graph.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backsweep.compiler.ir._editor import GraphCopy, GraphEditor
from backsweep.compiler.ir._graph import (
    Argument,
    CustomGradient,
    Input,
    Node,
    RowGraph,
    Unsupported,
)
from backsweep.compiler.ir._operands import DETACHED, Elements, GraphOperand, elements_of
from backsweep.compiler.tracing.unbatching._graph_builder import GraphBuilder
from backsweep.compiler.tracing.unbatching._values import Value


class _Call(NamedTuple):
    number: int  # of its node
    inputs: Sequence[Value]
    widths: list[int]  # of its outputs


def _is_computed(editor: GraphEditor, number: int) -> bool:
    return bool(number) and not isinstance(editor.nodes[number], Argument)


class CustomFunctions:
    """Each method translates one `Marker`, and returns the origins of its results."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder, self._editor = builder, builder.editor
        self._calls: list[_Call] = []
        self._backward: list[tuple[int, int, Sequence[GraphOperand]]] = []
        self._first = 0  # the node of the latest cotangent

    def forward(self, name: str, inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Tensor]:
        builder = self._builder
        if not all(isinstance(each, Value) for each in (*inputs, *outputs)):
            raise Unsupported("has complex numbers")
        if any(each.dtype != outputs[0].dtype for each in outputs):
            raise Unsupported("returns several dtypes")
        rows = [each.origins.reshape(builder.batch, -1) for each in outputs]
        value = builder.operand(torch.cat(rows, 1) | DETACHED, dtype := outputs[0].dtype)  # type: ignore[arg-type]
        origins = builder.add(CustomGradient(name, value, ()), value.elements.size, dtype)  # type: ignore[arg-type]
        widths = [each.shape[1] for each in rows]
        self._calls.append(_Call(len(self._editor.nodes) - 1, inputs, widths))
        return list(origins.split(widths, 1))

    def cotangents(self, call: int) -> list[Tensor]:
        number, _, widths = self._calls[call]
        self._first = len(self._editor.nodes)
        origins = self._builder.add(Input(-1), sum(widths), self._editor.dtypes[number])
        return list(origins.split(widths, 1))

    def gradients(
        self, call: int, gradients: Sequence[Value | None], is_differentiable: bool
    ) -> list[Tensor]:
        builder, editor, (number, given, _) = self._builder, self._editor, self._calls[call]
        node, inputs, outputs = editor.nodes[number], [], []
        assert isinstance(node, CustomGradient)
        for x, gradient in zip(given, gradients, strict=True):
            if gradient is None:
                continue
            # Autograd sums a gradient over the axes along which its input was broadcast.
            shape = gradient.origins.shape
            if not shape or shape[0] != builder.batch:
                raise Unsupported("sums a gradient over the batch; leave that to autograd")
            inputs.append(builder.operand(x.origins.expand(shape), x.dtype))  # type: ignore[arg-type]
            outputs.append(builder.operand(gradient.origins, x.dtype))  # type: ignore[arg-type]
        if not is_differentiable:
            cotangent = GraphOperand(elements_of(self._first, 1), editor.dtypes[self._first])
            for i, each in enumerate(outputs):
                barrier = CustomGradient(node.name, each, (cotangent, *inputs))
                width = each.elements.size
                elements = elements_of(editor.append(barrier, width, each.dtype), width)
                outputs[i] = each.holding(elements)
        editor.nodes[number] = node._replace(inputs=tuple(inputs))
        self._backward.append((number, self._first, outputs))
        return []

    def finish(self) -> None:
        """Give each node its backward pass. One may hold a later node, so the last come first."""
        editor = self._editor
        for number, first, outputs in reversed(self._backward):
            context, backward = self._cut(number, first, outputs)
            whole = [
                GraphOperand(elements_of(n, editor.widths[n]), editor.dtypes[n]) for n in context
            ]
            node = editor.nodes[number]
            editor.nodes[number] = node._replace(context=tuple(whole), backward=backward)  # type: ignore[call-arg]

    def _cut(
        self, number: int, first: int, outputs: Sequence[GraphOperand]
    ) -> tuple[list[int], RowGraph]:
        """Return the graph from node `first` on, and the earlier nodes that it reads."""
        old, new = self._editor, GraphEditor()
        whole = RowGraph(tuple(old.nodes), tuple(old.widths), tuple(old.dtypes), tuple(outputs))
        used = set(old.used_by(outputs, down_to=first))
        earlier = [n for n in sorted(used) if n < first and n != number and _is_computed(old, n)]
        if any(n > number for n in earlier):
            name = old.nodes[number].name  # type: ignore[union-attr]
            raise Unsupported(f"the backward pass of {name} reads what is computed after it")
        inputs = [first, number, *earlier]

        def as_input(n: int, _: Node) -> Elements | None:
            if n not in used:
                return np.zeros(old.widths[n], np.int64)
            is_input = n in inputs
            return (
                new.add(Input(inputs.index(n)), old.widths[n], old.dtypes[n]) if is_input else None
            )

        return earlier, new.finish(GraphCopy(new, whole, as_input).outputs)

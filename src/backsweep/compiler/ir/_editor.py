"""Builds graphs, from new nodes and from copies of other graphs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from backsweep.compiler.ir._graph import Apply, Node, RowGraph, Zero, map_operands, operands_of
from backsweep.compiler.ir._operands import (
    COLUMN,
    DETACHED,
    NODE_SHIFT,
    Elements,
    GraphOperand,
    elements_of,
)


class GraphEditor:
    """Equal nodes are added once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = [Zero()]
        self.widths, self.dtypes = [1], [torch.bool]
        self._numbers: dict[str, int] = {}

    def add(self, node: Node, width: int, dtype: torch.dtype) -> Elements:
        if (key := repr(node)) not in self._numbers:
            self._numbers[key] = self.append(node, width, dtype)
        return elements_of(self._numbers[key], width)

    def append(self, node: Node, width: int, dtype: torch.dtype) -> int:
        """Add `node` even if an equal one is there, and return its number."""
        self.nodes.append(node)
        self.widths.append(width)
        self.dtypes.append(dtype)
        return len(self.nodes) - 1

    def pointwise(self, name: str, dtype: torch.dtype, *operands: Elements) -> Elements:
        """Apply an operation whose operands and result all have `dtype`."""
        arguments = tuple(GraphOperand(each.ravel(), dtype) for each in operands)
        return self.add(Apply(name, arguments), operands[0].size, dtype).reshape(operands[0].shape)

    def where(
        self, flag: int, dtype: torch.dtype, chosen: Elements, other: Elements | None = None
    ) -> Elements:
        """Return `chosen` in the rows where the element `flag` is set, else `other` or zero."""
        sides = chosen, np.zeros_like(chosen) if other is None else other
        condition = GraphOperand(np.full(chosen.size, flag), torch.bool)
        node = Apply("where", (condition, *(GraphOperand(each.ravel(), dtype) for each in sides)))
        return self.add(node, chosen.size, dtype).reshape(chosen.shape)

    def used_by(self, operands: Iterable[GraphOperand], down_to: int = 0) -> list[int]:
        """Return `Zero` and what `operands` depend on, in order, through nodes from `down_to`."""
        used = {0}.union(*(each.nodes for each in operands))
        for number in reversed(range(down_to, len(self.nodes))):
            if number in used:
                used.update(*(each.nodes for each in operands_of(self.nodes[number])))
        return sorted(used)

    def finish(self, outputs: Sequence[GraphOperand]) -> RowGraph:
        """Return the graph of `outputs`, without the nodes that they do not need."""
        used, shifts = self.used_by(outputs), np.zeros(len(self.nodes), np.int64)
        used.sort(key=lambda number: bool(operands_of(self.nodes[number])))  # Sources come first.
        shifts[used] = (np.arange(len(used)) - used) << NODE_SHIFT

        def renumbered(operand: GraphOperand) -> GraphOperand:
            return operand.holding(operand.elements + shifts[operand.elements >> NODE_SHIFT])

        return RowGraph(
            tuple(map_operands(self.nodes[number], renumbered) for number in used),
            tuple(self.widths[number] for number in used),
            tuple(self.dtypes[number] for number in used),
            tuple(map(renumbered, outputs)),
        )


class GraphCopy:
    """`graph`, added to `editor`.

    Args:
        replace: given a node's number and the node, returns what stands for it, or None to copy it.
    """

    def __init__(
        self, editor: GraphEditor, graph: RowGraph, replace: Callable[[int, Node], Elements | None]
    ) -> None:
        self.editor, self.graph = editor, graph
        self._starts = np.cumsum([0, *graph.widths])
        self._elements = np.zeros(self._starts[-1], np.int64)
        for number, node in enumerate(graph.nodes[1:], 1):
            if (found := replace(number, node)) is None:
                found = editor.add(self.node(node), graph.widths[number], graph.dtypes[number])
            self.value(number)[:] = found.ravel()
        self.outputs = list(map(self.operand, graph.outputs))

    def value(self, number: int) -> Elements:
        return self._elements[self._starts[number] : self._starts[number + 1]]

    def operand(self, operand: GraphOperand) -> GraphOperand:
        old = operand.elements
        new = self._elements[self._starts[old >> NODE_SHIFT] + (old & COLUMN)]
        return operand.holding(np.where(new == 0, 0, new | (old & DETACHED)))

    def node(self, node: Node) -> Any:
        return map_operands(node, self.operand)

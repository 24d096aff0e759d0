"""Activity analysis at run time: which nodes of a graph have a cotangent at all, row by row.

Autograd never visits an operation that the loss does not reach. A kernel visits them all, and an
absent cotangent that it took for zero would become NaN at an infinite slope. So a backward pass is
told which outputs are active, and the gradients that leave an inactive node are dropped.

A `where` on one of the inputs, which is how rows end and restart, activates one side only.
A cotangent that is present and happens to be zero is not dropped: its product with an infinite
slope is unknown, here as in autograd.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep.compiler.ir import _graph
from backsweep.compiler.ir._graph import GraphOperand, RowGraph, gradient_targets, operands_of


def where_rows(rows: Tensor, value: Tensor, other: Tensor | None = None) -> Tensor:
    """Return `value` [B, ...] in `rows` [B], and elsewhere `other` or zero."""
    other = value.new_zeros(()) if other is None else other
    return torch.where(rows.view(-1, *[1] * (value.ndim - 1)), value, other)


class _Path(NamedTuple):
    """An output, and the values that boolean inputs need for its cotangent to arrive."""

    output: int
    conditions: frozenset[tuple[int, int, bool]] = frozenset()  # an input, its column, the value


_Paths: TypeAlias = frozenset[_Path]


def _condition(graph: RowGraph, node: _graph.Node) -> tuple[int, int] | None:
    """Return the input and the column that alone decide a `where`, if any do."""
    is_where = isinstance(node, _graph.Apply) and node.operation.partition(".")[0] == "where"
    if not is_where or not isinstance(mask := operands_of(node)[0], GraphOperand):
        return None
    [first, *others] = mask.slices
    source = graph.nodes[first.node]
    if others or (first.length > 1 and first.step) or not isinstance(source, _graph.Input):
        return None
    return source.position, first.start


@functools.lru_cache(256)
def _paths_to_nodes(graph: RowGraph) -> list[_Paths]:
    found: list[_Paths] = [frozenset()] * len(graph.nodes)
    for position, output in enumerate(graph.outputs):
        for target in gradient_targets(output):
            found[target] |= {_Path(position)}
    for index, node in reversed([*enumerate(graph.nodes)]):
        condition = _condition(graph, node)
        for position, value in enumerate(operands_of(node)):
            paths = found[index]
            # Two are enough for `lengths` and `reset`, and more could double the paths each time.
            if condition and position and all(len(path.conditions) < 2 for path in paths):
                side = {(*condition, position == 1)}
                paths = frozenset(x._replace(conditions=x.conditions | side) for x in paths)
            for target in gradient_targets(value):
                found[target] |= paths
    return found


class Activity:
    """For one evaluation of `graph`.

    Args:
        outputs: for each, the rows in which it has a cotangent, as booleans [B].
    """

    def __init__(self, graph: RowGraph, outputs: Sequence[Tensor], inputs: Sequence[Tensor]):
        self._graph, self._outputs, self._inputs = graph, outputs, inputs
        self._paths, self._rows = _paths_to_nodes(graph), dict[_Paths, Tensor]()
        self._all = {_Path(i) for i, each in enumerate(graph.outputs) if gradient_targets(each)}

    def rows(self, node: int) -> Tensor | None:
        """Return the rows [B] in which a node is active, or None if that is whenever any is."""
        paths = self._paths[node]
        return self._union(paths) if paths and not paths >= self._all else None

    def gate(self, node: int, operand: GraphOperand, value: Tensor) -> Tensor:
        """Return the `value` of a node's operand, whose gradient is dropped with the node's."""
        # An operation that is active just as often drops the gradient itself.
        is_needed = any(
            self._paths[target] != self._paths[node] or not operands_of(self._graph.nodes[target])
            for target in gradient_targets(operand)
        )
        if not (is_needed and value.requires_grad) or (rows := self.rows(node)) is None:
            return value
        return where_rows(rows, value, value.detach())

    def run(self, arguments: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        """Evaluate the graph in plain torch, with no gradient from its inactive nodes."""

        def matmul(x: Tensor, weight: int, node: int) -> Tensor:
            product = x @ weights[weight]
            if (rows := self.rows(node)) is None:
                return product
            return where_rows(rows, where_rows(rows, x) @ weights[weight], product.detach())

        return self._graph(self._inputs, arguments, matmul, self.gate)

    def of_inputs(self) -> list[Tensor]:
        """Return for each input the rows [B] in which it gets a gradient."""
        paths: list[_Paths] = [frozenset()] * len(self._inputs)
        for node, own in zip(self._graph.nodes, self._paths, strict=True):
            if isinstance(node, _graph.Input):
                paths[node.position] |= own
        return list(map(self._union, paths))

    def _union(self, paths: _Paths) -> Tensor:
        if paths not in self._rows:
            ordered = sorted((path.output, sorted(path.conditions)) for path in paths)
            terms = [self._along(*each) for each in ordered] or [torch.zeros_like(self._outputs[0])]
            self._rows[paths] = functools.reduce(operator.or_, terms)
        return self._rows[paths]

    def _along(self, output: int, conditions: Sequence[tuple[int, int, bool]]) -> Tensor:
        rows = self._outputs[output]
        for position, column, value in conditions:
            flags = self._inputs[position].reshape(len(rows), -1)[:, column].bool()
            rows = rows & (flags if value else ~flags)
        return rows

"""Which nodes of a graph have a cotangent at all, row by row.

Autograd never visits an operation that the loss does not reach. A kernel visits them all, and an
absent cotangent that it took for zero would become NaN at an infinite slope. So a backward pass is
told which outputs are in demand, and the gradients that leave any other node are dropped.

A `where` on one of the inputs, which is how rows end and restart, passes demand to one side only.
A cotangent that is present and happens to be zero is not dropped: its product with an infinite
slope is unknown, here as in autograd.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep.compiler.ir._graph import Apply, Input, Operand, Product, RowGraph


class _Path(NamedTuple):
    """An output, and the values that boolean inputs need for its cotangent to arrive."""

    output: int
    conditions: frozenset[tuple[int, int, bool]] = frozenset()  # an input, its column, the value


_Paths: TypeAlias = frozenset[_Path]


def _condition(graph: RowGraph, node: Apply) -> tuple[int, int] | None:
    """Return the input and the column that alone decide a `where`, if any do."""
    if node.operation.partition(".")[0] != "where" or not isinstance(node.arguments[0], Operand):
        return None
    [run, *others] = node.arguments[0].runs
    source = graph.nodes[run.node]
    is_single = not others and (run.length == 1 or not run.step)
    return (source.place, run.start) if is_single and isinstance(source, Input) else None


def _operands(graph: RowGraph, node: Any, paths: _Paths) -> Iterator[tuple[Any, _Paths]]:
    """Yield each argument of a node, and the paths that lead to it through that node."""
    if isinstance(node, Product):
        yield node.operand, paths
    elif isinstance(node, Apply):
        condition = _condition(graph, node)
        for place, value in enumerate((*node.arguments, *dict(node.keywords).values())):
            # Two are enough for `lengths` and `reset`, and more could double the paths each time.
            if condition and place and all(len(path.conditions) < 2 for path in paths):
                side = {(*condition, place == 1)}
                yield value, frozenset(x._replace(conditions=x.conditions | side) for x in paths)
            else:
                yield value, paths


def _flows(value: Any) -> Iterator[int]:
    """Yield the nodes that an argument sends gradients to."""
    if isinstance(value, Operand):
        yield from (run.node for run in value.runs if not run.is_detached)


@functools.lru_cache(256)
def _paths_to_nodes(graph: RowGraph) -> list[_Paths]:
    found: list[_Paths] = [frozenset()] * len(graph.nodes)
    for place, output in enumerate(graph.outputs):
        for source in _flows(output):
            found[source] |= {_Path(place)}
    for index in reversed(range(len(found))):
        for value, paths in _operands(graph, graph.nodes[index], found[index]):
            for source in _flows(value):
                found[source] |= paths
    return found


class Demand:
    """For one evaluation of `graph`.

    Args:
        outputs: for each, the rows in which it has a cotangent, as booleans [B].
    """

    def __init__(
        self, graph: RowGraph, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> None:
        self._graph, self._outputs, self._inputs = graph, outputs, inputs
        self._paths, self._rows = _paths_to_nodes(graph), dict[_Paths, Tensor]()
        self._all = {_Path(place) for place, each in enumerate(graph.outputs) if [*_flows(each)]}

    def rows(self, node: int) -> Tensor | None:
        """Return the rows [B] in which a node is in demand, or None if that is whenever any is."""
        paths = self._paths[node]
        return self._union(paths) if paths and not paths >= self._all else None

    def gate(self, node: int, operand: Operand, value: Tensor) -> Tensor:
        """Return the `value` of a node's operand, whose gradient is dropped with the node's."""
        paths, nodes = self._paths[node], self._graph.nodes
        # A source that is in demand just as often drops the gradient itself.
        is_needed = any(
            self._paths[source] != paths or not isinstance(nodes[source], Apply | Product)
            for source in _flows(operand)
        )
        if not (is_needed and value.requires_grad) or (rows := self.rows(node)) is None:
            return value
        return torch.where(rows.view(-1, *[1] * (value.ndim - 1)), value, value.detach())

    def of_inputs(self) -> list[Tensor]:
        """Return for each input the rows [B] in which it gets a gradient."""
        paths: list[_Paths] = [frozenset()] * len(self._inputs)
        for node, own in zip(self._graph.nodes, self._paths, strict=True):
            if isinstance(node, Input):
                paths[node.place] |= own
        return list(map(self._union, paths))

    def _union(self, paths: _Paths) -> Tensor:
        if paths not in self._rows:
            ordered = sorted((path.output, sorted(path.conditions)) for path in paths)
            terms = [self._along(*each) for each in ordered] or [torch.zeros_like(self._outputs[0])]
            self._rows[paths] = functools.reduce(operator.or_, terms)
        return self._rows[paths]

    def _along(self, output: int, conditions: Sequence[tuple[int, int, bool]]) -> Tensor:
        rows = self._outputs[output]
        for place, column, value in conditions:
            flags = self._inputs[place].reshape(len(rows), -1)[:, column].bool()
            rows = rows & (flags if value else ~flags)
        return rows

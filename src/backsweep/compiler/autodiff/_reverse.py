"""Reverse mode on a graph, whose result is more nodes. An operation's own formula is autograd's.

Autograd never visits an operation that the loss does not reach. A kernel visits them all, and an
absent cotangent that it took for zero would become NaN at an infinite slope. So a cotangent has a
*flag* for the rows in which it is there at all, and what leaves a node in other rows is dropped. A
`where` on such flags, which is how rows end and restart, activates one side only.

A cotangent that is present and happens to be zero is not dropped: its product with an infinite
slope is unknown, here as in autograd.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from backsweep.compiler.ir import _graph
from backsweep.compiler.ir._editor import GraphCopy, GraphEditor
from backsweep.compiler.ir._graph import Apply, CustomGradient, Derivative, Input, Node, operands_of
from backsweep.compiler.ir._operands import COLUMN, DETACHED, NODE_SHIFT, Elements, GraphOperand

ALWAYS = -1  # the flag of a cotangent that every row has

_LINEAR = {"add", "sub", "rsub", "neg", "sum", "mean", "cumsum", "to"}
_LOGICAL = {"bitwise_and", "bitwise_or", "bitwise_not"}


class Cotangent(NamedTuple):
    elements: Elements  # zero in the rows that lack it
    flag: int = ALWAYS  # or else a boolean element


class WeightUse(NamedTuple):
    """A node that applies a weight, as copied, and the cotangent of its value."""

    node: _graph.Weighted
    cotangent: GraphOperand
    flag: int


def matters(node: Node, operand: int) -> Collection[int]:
    """Return the operands whose values the derivative of `node` for `operand` depends on."""
    count = len(operands_of(node))
    if isinstance(node, Derivative) and operand == count - 1:  # It is linear in its cotangent.
        return matters(node.node, node.operand)
    if not isinstance(node, Apply) or (node.operation == "div" and node.keywords):
        return range(count)
    if node.operation in _LINEAR:
        return ()
    if node.operation == "where":
        return (0,)
    if node.operation == "mul" or (node.operation == "div" and count == 2 and not operand):
        return set(range(count)) - {operand}
    return range(count)


class Pullback:
    """The cotangents of the nodes of a graph, as nodes beside its `copy`.

    Args:
        seeds: operands of the graph, and their cotangents.
        wanted: the `RowGraph.sources` that are to get gradients.

    Attributes:
        found: the cotangent of each wanted input and argument that has one.
        uses: of the wanted weights.
    """

    def __init__(
        self,
        copy: GraphCopy,
        seeds: Sequence[tuple[GraphOperand, Cotangent]],
        wanted: set[tuple[str, int]],
    ) -> None:
        self._copy, self._editor, graph = copy, copy.editor, copy.graph
        self._is_varied = [not wanted.isdisjoint(each) for each in graph.node_sources]
        self._terms = defaultdict[int, list[tuple[Elements, Cotangent]]](list)
        self.found: dict[tuple[str, int], Cotangent] = {}
        self.uses: list[WeightUse] = []
        for operand, cotangent in seeds:
            self._send(operand, cotangent)
        for number, node in reversed([*enumerate(graph.nodes)]):
            if number not in self._terms:
                continue
            cotangent = self._total(number)
            match node:
                case Input(position) | _graph.Argument(position):
                    self.found[type(node).__name__.lower(), position] = cotangent
                case _graph.SharedMatmul() | _graph.Lookup():
                    self._through_weight(number, node, cotangent, wanted)
                case CustomGradient():
                    self._through_custom(number, node, cotangent)
                case Apply() | Derivative():
                    for position, operand in enumerate(operands_of(node)):
                        if self._varies(operand):
                            self._through_operation(number, node, position, cotangent)

    def _varies(self, operand: GraphOperand) -> bool:
        return any(self._is_varied[target] for target in operand.targets)

    def _send(self, operand: GraphOperand, cotangent: Cotangent) -> None:
        elements, values = operand.elements.ravel(), cotangent.elements.ravel()
        for target in filter(self._is_varied.__getitem__, operand.targets):
            mine = (elements // DETACHED == 2 * target) & (values != 0)
            if mine.any():
                term = elements[mine] & COLUMN, Cotangent(values[mine], cotangent.flag)
                self._terms[target].append(term)

    def _total(self, number: int) -> Cotangent:
        """Add up a node's terms. Those for different columns need no addition."""
        graph, terms = self._copy.graph, self._terms.pop(number)
        total, dtype = np.zeros(graph.widths[number], np.int64), graph.dtypes[number]
        for columns, (values, _) in terms:
            columns, values = _sum_repeats(self._editor, columns, values, dtype)
            if (both := total[columns] != 0).any():
                sums = self._editor.pointwise("add", dtype, total[columns[both]], values[both])
                values[both] = sums
            total[columns] = values
        flags = sorted({cotangent.flag for _, cotangent in terms})
        if flags[0] == ALWAYS:
            return Cotangent(total)
        return Cotangent(total, functools.reduce(functools.partial(self._logical, "or"), flags))

    def _logical(self, name: str, *flags: int) -> int:
        operands = (np.array([flag]) for flag in flags)
        return int(self._editor.pointwise(f"bitwise_{name}", torch.bool, *operands)[0])

    def _send_gated(self, operand: GraphOperand, gradient: Elements, flag: int) -> None:
        if flag != ALWAYS:
            gradient = self._editor.where(flag, operand.dtype, gradient)
        self._send(operand, Cotangent(gradient, flag))

    def _through_operation(
        self, number: int, node: Apply | Derivative, position: int, cotangent: Cotangent
    ) -> None:
        editor, operand, copied = self._editor, operands_of(node)[position], self._copy.node(node)
        name = node.operation if isinstance(node, Apply) and not node.keywords else None
        is_plain = isinstance(node, Apply) and len(node.arguments) == len(operands_of(node))
        if is_plain and (name == "add" or (name == "sub" and not position)):
            self._send(operand, cotangent)
            return
        if name == "where" and (side := self._flag_in(copied.arguments[0])) is not None:
            side = side if node.arguments[1] is operand else self._logical("not", side)  # type: ignore[union-attr]
            flag = side if cotangent.flag == ALWAYS else self._logical("and", side, cotangent.flag)
            self._send_gated(operand, cotangent.elements, flag)
            return
        # Zeros in place of what does not matter spare saving it, or computing it again.
        needed, positions = matters(node, position), iter(range(len(operands_of(node))))
        copied = _graph.map_operands(copied, lambda x: x if next(positions) in needed else _zero(x))
        seed = GraphOperand(cotangent.elements, self._copy.graph.dtypes[number])
        if _exists(derivative := Derivative(copied, position, seed)):
            gradient = editor.add(derivative, operand.elements.size, operand.dtype)
            self._send_gated(operand, gradient, cotangent.flag)

    def _flag_in(self, condition: GraphOperand) -> int | None:
        """Return the one element of `condition`, if boolean inputs alone decide it."""
        editor, flag = self._editor, int(condition.elements.flat[0]) & ~DETACHED
        if not flag or (condition.elements & ~DETACHED != flag).any():
            return None
        pending = [flag >> NODE_SHIFT]
        for number in pending:
            node = editor.nodes[number]
            is_logical = isinstance(node, Apply) and node.operation in _LOGICAL
            if editor.dtypes[number] != torch.bool or not (is_logical or isinstance(node, Input)):
                return None
            pending += {n for each in operands_of(node) for n in each.nodes if n} - set(pending)
        return flag

    def _through_weight(
        self, number: int, node: Any, cotangent: Cotangent, wanted: set[tuple[str, int]]
    ) -> None:
        lines = node.operand.shape if isinstance(node, _graph.Lookup) else node.operand.shape[:-1]
        dtype = self._copy.graph.dtypes[number]
        seed = GraphOperand(cotangent.elements.reshape(*lines, -1), dtype)
        if ("weight", node.position) in wanted:
            self.uses.append(WeightUse(self._copy.node(node), seed, cotangent.flag))
        if self._varies(node.operand):
            product = _graph.SharedMatmul(seed, node.position, not node.is_transposed)
            gradient = self._editor.add(product, node.operand.elements.size, dtype)
            self._send(node.operand, Cotangent(gradient, cotangent.flag))

    def _through_custom(self, number: int, node: CustomGradient, cotangent: Cotangent) -> None:
        if node.backward is None:
            raise RuntimeError(
                f"The backward pass of {node.name} is marked @once_differentiable, so it has no "
                "second or forward-mode derivative. Remove the decorator, if it is torch code."
            )
        context = (self._copy.operand(each).elements for each in node.context)
        given = [cotangent.elements, self._copy.value(number), *context]
        inlined = GraphCopy(
            self._editor,
            node.backward,
            lambda _, inner: given[inner.position] if isinstance(inner, Input) else None,
        )
        for operand, gradient in zip(node.inputs, inlined.outputs, strict=True):
            self._send_gated(operand, gradient.elements, cotangent.flag)


def _zero(operand: GraphOperand) -> GraphOperand:
    return operand.holding(np.zeros_like(operand.elements))


def _sum_repeats(
    editor: GraphEditor, columns: Elements, values: Elements, dtype: torch.dtype
) -> tuple[Elements, Elements]:
    """Return the distinct `columns`, in order, and the sum of the `values` at each."""
    order = columns.argsort(kind="stable")
    distinct, starts, counts = np.unique(columns[order], return_index=True, return_counts=True)
    if len(distinct) == len(columns):
        return distinct, values[order]
    totals = np.zeros_like(distinct)
    # Columns with about as many terms share a table, whose short lines are padded with zeros.
    classes = np.log2(counts).astype(int) // 4
    for chosen in (classes == each for each in np.unique(classes)):
        places = np.arange(counts[chosen].max())
        index = np.minimum(starts[chosen, None] + places, len(order) - 1)
        table = np.where(places < counts[chosen, None], values[order[index]], 0)
        node = Apply("sum", (GraphOperand(table, dtype),), (("dim", 2),))
        totals[chosen] = editor.add(node, len(table), dtype)
    return distinct, totals


_existing: dict[str, bool] = {}


def _exists(derivative: Derivative) -> bool:
    """Whether autograd has such a derivative. It raises what it would raise in a Python loop."""
    key = repr(_graph.map_operands(derivative, lambda each: (len(each.shape), each.dtype)))
    if key not in _existing:
        ones = [torch.ones(1, *each.shape, dtype=each.dtype) for each in operands_of(derivative)]
        _existing[key] = _graph.compute(derivative, ones) is not None
    return _existing[key]

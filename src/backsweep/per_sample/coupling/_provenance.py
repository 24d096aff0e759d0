"""Which values in a graph come from data, and which are only used as weights.

The observer has marked the nodes that made constants. Any other may take data, if it has an operand
from outside the graph.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from torch.autograd.graph import Node

from backsweep._torch import leaf_of, outputs_of, saved_constants, walk
from backsweep.per_sample._graph import LossGraph, kind_of
from backsweep.per_sample.coupling._constants import Constants
from backsweep.per_sample.rules._aten import BroadcastRule, EmbeddingRule
from backsweep.per_sample.rules._base import TapeRule

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Addcmul", "Addcdiv", "Lerp"),
    *("Where", "MaskedFill", "Clamp", "Maximum", "Minimum"),
}
_BROADCASTS = {*_ELEMENTWISE, "Expand", "Repeat"}
_PRODUCTS = {"Mm", "Addmm", "Bmm"}
_JOINS = {"Stack", "Cat"}
_VIEWS = {"Unsqueeze", "View", "Slice", "Transpose", "ToCopy"}


class Provenance:
    def __init__(self, graph: LossGraph, constants: Constants, rules: Sequence[TapeRule]) -> None:
        self.graph, self.constants, self.rules = graph, constants, rules

    @functools.cached_property
    def from_data(self) -> set[Node | None]:
        """The nodes whose results may depend on data."""
        found, masked = set[Node | None](), set[Node | None]()
        nodes = [*self.graph.other_nodes, *self.graph.edges]  # upstream first
        fixed = walk(node for node in nodes if self.constants.made_by(node))
        for node in (node for node in nodes if node not in fixed):
            children = [child for child, _ in node.next_functions]
            changed = masked.intersection(children)
            # Several of those, once joined, are no weight but the results of a loop over samples.
            if found.intersection(children) or (len(changed) > 1 and kind_of(node) in _JOINS):
                found.add(node)
            elif self._takes_data(node, children):
                (masked if self._changes_weight(node) else found).add(node)
            elif changed:
                masked.add(node)
        return found

    def has_weight_on_left(self, rule: TapeRule) -> bool:
        """Whether the matrix product of `rule` has data in its right factor alone."""
        left, right = factors = [child for child, _ in rule.node.next_functions[-2:]]
        is_on_right = rule.x is not None and right in self.from_data and left not in self.from_data
        return is_on_right and not self._takes_data(rule.node, factors)

    def _takes_data(self, node: Node, children: Sequence[Node | None]) -> bool:
        """Whether `node` may have an operand of its own that is no constant."""
        if (leaf := leaf_of(node)) is not None:
            return node not in self.graph.leaves and not self.constants.holds(leaf)
        layers = [r for r in self._rules_at.get(node, ()) if not isinstance(r, BroadcastRule)]
        if any(isinstance(rule, EmbeddingRule) and self._adds_positions(rule) for rule in layers):
            return False
        saved = saved_constants(node)
        if saved is None or not all(map(self.constants.holds, saved)):
            return True
        # An operand that was not saved is unknown. A layer saves all that can be data.
        has_saved_input = any(rule.x is not None for rule in layers)
        return children.count(None) > len(saved) and not has_saved_input

    def _adds_positions(self, rule: EmbeddingRule) -> bool:
        """Whether `rule` looks up 0, 1, 2 and so on, just to add each row to a token of its own."""
        node = rule.node
        if not np.array_equal(rule.taken, np.arange(len(rule.taken))):
            return False
        while len(users := self._users[node]) == 1 and kind_of(users[0]) in _VIEWS:
            node = users[0]
        return all(kind_of(user) == "Add" and self._adds_to_tokens(user, node) for user in users)

    def _adds_to_tokens(self, node: Node, rows: Node) -> bool:
        """Whether the sum `node` repeats `rows`, but not its other operand, as a score would."""
        size = _elements_in(node)
        return _elements_in(rows) != size and all(
            kind_of(child) not in ("Expand", "Repeat") and _elements_in(child, number) == size
            for child, number in node.next_functions
            if child is not None and child is not rows
        )

    @functools.cached_property
    def _users(self) -> dict[Node | None, list[Node]]:
        found = defaultdict(list)
        for node, edges in self.graph.edges.items():
            for child, _ in edges:
                found[child].append(node)
        return found

    def _changes_weight(self, node: Node) -> bool:
        """Whether `node` changes an operand element by element, as a mask or noise does."""
        edges = self.graph.edges.get(node, ())
        is_unary = len(edges) == 1 and saved_constants(node) is None  # It may have no other.
        if not (is_unary or kind_of(node) in _ELEMENTWISE):
            return False
        return any(
            child is not None
            and child in self.graph.edges
            and _elements_in(child, number) == _elements_in(node)
            and not (child in self._rules_at and len(self.graph.edges[child]) == 1 < len(edges))
            and not (len(edges) > 1 and child in self._states and node in self.activations)
            for child, number in edges
        )

    @functools.cached_property
    def _states(self) -> set[Node | None]:
        """The nodes that may have a row for each sample before they meet data.

        `decay * zeros + x` and `zeros @ weight + x` have the form of noise on a weight. This asks
        for no rule, since complex operations have none.
        """
        return self.graph.downstream_of([*filter(self._makes_rows, self.graph.edges)])

    def _makes_rows(self, node: Node) -> bool:
        """Whether `node` repeats all its weights, or multiplies a matrix that is none by one."""
        kind, edges = kind_of(node), self.graph.edges[node]
        weights = [(child, n) for child, n in edges if child and child in self.graph.edges]
        if kind in _PRODUCTS:
            return len(weights) < len(edges)
        return kind in _BROADCASTS and all(_elements_in(*w) != _elements_in(node) for w in weights)

    @functools.cached_property
    def activations(self) -> set[Node | None]:
        """The nodes with a path from the losses on which nothing is used as a weight."""
        weights = {(rule.node, slot) for rule in self.rules for slot in rule.slots}
        found: set[Node | None] = {self.graph.root[0]}
        for node, edges in reversed(self.graph.edges.items()):
            if node in found:
                found.update(e[0] for slot, e in enumerate(edges) if (node, slot) not in weights)
        return found

    @functools.cached_property
    def _rules_at(self) -> dict[Node, list[TapeRule]]:
        found = defaultdict(list)
        for rule in self.rules:
            found[rule.node].append(rule)
        return dict(found)


def _elements_in(node: Node, number: int = 0) -> int | None:
    output = outputs_of(node)[number]
    return None if output.is_nested_tensor else math.prod(output.shape)

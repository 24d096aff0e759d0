"""Which values in a graph come from data, and which are only used as weights.

The trace has marked the nodes that made constants. Any other may take data, if it has an operand
from outside the graph.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from backsweep._torch_private import Output, outputs_of
from backsweep._torch_private.nodes import saved_constants
from backsweep.per_sample._coupling._constants import Constants
from backsweep.per_sample._graph import Graph, kind_of, leaf_of, output_of, walk
from backsweep.per_sample._sites import Broadcast, Site

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Addcmul", "Addcdiv", "Lerp"),
    *("Where", "MaskedFill", "Clamp", "Maximum", "Minimum"),
}


class Provenance:
    def __init__(self, graph: Graph, constants: Constants, sites: Sequence[Site]) -> None:
        self.graph, self.constants, self.sites = graph, constants, sites

    @functools.cached_property
    def from_data(self) -> set[Node | None]:
        """The nodes whose results may depend on data."""
        graph, found = self.graph, set[Node | None]()
        nodes = [*graph.beyond, *graph.edges]  # upstream first
        fixed = walk(filter(self.constants.made_by, nodes))
        for node in nodes:
            if node not in fixed and self._takes_data(node, found):
                found.add(node)
        return found

    def _takes_data(self, node: Node, found: set[Node | None]) -> bool:
        """Whether `node` comes from data, given those that are `found` to upstream of it."""
        if (leaf := leaf_of(node)) is not None:
            return node not in self.graph.leaves and not self.constants.holds(leaf)
        children = [child for child, _ in node.next_functions]
        if any(child in found for child in children):
            return True
        layers = [s for s in self._sites_at.get(node, ()) if not isinstance(s, Broadcast)]
        if not layers and self._changes_weight(node):
            return False
        saved = saved_constants(node)
        if saved is None or not all(map(self.constants.holds, saved)):
            return True
        # An operand that was not saved is unknown. A layer saves all that can be data.
        has_saved_input = any(site.rows_in is not None for site in layers)
        return children.count(None) > len(saved) and not has_saved_input

    def _changes_weight(self, node: Node) -> bool:
        """Whether `node` changes an operand element by element, as a mask or noise does."""
        edges = self.graph.edges.get(node, ())
        if not (isinstance(node, BackwardCFunction) or kind_of(node) in _ELEMENTWISE):
            return False
        return any(
            child is not None
            and child in self.graph.edges
            and _elements_in(output_of((child, number))) == _elements_in(outputs_of(node)[0])
            and not (child in self._sites_at and len(self.graph.edges[child]) == 1 < len(edges))
            for child, number in edges
        )

    @functools.cached_property
    def activations(self) -> set[Node | None]:
        """The nodes with a path from the losses on which nothing is used as a weight."""
        weights = {(site.node, slot) for site in self.sites for slot in site.slots}
        found: set[Node | None] = {self.graph.root[0]}
        for node, edges in reversed(self.graph.edges.items()):
            if node in found:
                found.update(e[0] for slot, e in enumerate(edges) if (node, slot) not in weights)
        return found

    @functools.cached_property
    def _sites_at(self) -> dict[Node, list[Site]]:
        found = defaultdict(list)
        for site in self.sites:
            found[site.node].append(site)
        return dict(found)


def _elements_in(output: Output) -> int | None:
    return None if output.is_nested_tensor else math.prod(output.shape)

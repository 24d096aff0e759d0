"""Which values in a graph come from data, and which are only used as weights.

Data is any constant but the model's own tensors, scalars, and indices that count positions.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from backsweep._torch_private import Output, outputs_of
from backsweep._torch_private.nodes import saved_constants
from backsweep.per_sample._graph import Graph, kind_of, output_of, walk
from backsweep.per_sample._sites import Broadcast, Site

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Addcmul", "Addcdiv", "Lerp"),
    *("Where", "MaskedFill", "Clamp", "Maximum", "Minimum"),
}


class Provenance:
    def __init__(self, graph: Graph, model: nn.Module, sites: Sequence[Site]) -> None:
        self.graph, self.model, self.sites = graph, model, sites
        self._has_data: dict[Node | None, bool] = {}

    def comes_from_data(self, node: Node) -> bool:
        if node not in self._has_data:
            for each in walk([node]):
                if each in self.graph.edges and each not in self._has_data:
                    self._has_data[each] = self._has_data_operand(each)
        return self._has_data[node]

    def _has_data_operand(self, node: Node) -> bool:
        """`comes_from_data`, once that is known upstream of `node`."""
        graph, edges = self.graph, self.graph.edges[node]
        layers = [s for s in self._sites_at.get(node, ()) if not isinstance(s, Broadcast)]
        if not layers and (operands := self.mapped_operands(node)):  # such as a masked weight
            return any(self._has_data[child] for child in operands)
        if not edges or any(self._has_data.get(child) for child, _ in edges):
            return bool(edges)
        constants = saved_constants(node)
        if constants is None or not all(map(self._is_fixed, constants)):
            return True
        outside = [child for child, _ in edges if child not in graph.edges]
        if constants or any(getattr(site, "x", ()) is not None for site in layers):
            return any(child is not None for child in outside)
        # An operand that was not saved is judged by how the result is used.
        return bool(outside) and (bool(layers) or node in self.activations)

    def mapped_operands(self, node: Node) -> list[Node]:
        """Return the operands that `node` changes element by element, but for expanded ones."""
        edges = self.graph.edges[node]
        is_simple = len(edges) == 1 or isinstance(node, BackwardCFunction)
        if not (is_simple or kind_of(node) in _ELEMENTWISE):
            return []
        return [
            child
            for child, number in edges
            if child is not None
            and child in self.graph.edges
            and elements_in(output_of((child, number))) == elements_in(outputs_of(node)[0])
            and not (child in self._sites_at and len(self.graph.edges[child]) == 1 < len(edges))
        ]

    def _is_fixed(self, constant: Tensor) -> bool:
        if constant.ndim == 0 or constant.layout != torch.strided or constant.is_nested:
            return constant.ndim == 0
        return constant.untyped_storage().data_ptr() in self._storages or _counts(constant)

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

    @functools.cached_property
    def _storages(self) -> set[int]:
        tensors = (*self.model.parameters(), *self.model.buffers())
        return {t.untyped_storage().data_ptr() for t in tensors if t.layout == torch.strided}


def elements_in(output: Output) -> int | None:
    return None if output.is_nested_tensor else math.prod(output.shape)


def _counts(indices: Tensor) -> bool:
    """Whether `indices` are positions: all equal, consecutive, or a square of distances."""
    indices = indices.squeeze()
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        return False
    if indices.ndim == 2 and 2 < len(indices) == indices.shape[1]:
        return indices[1:, 1:].equal(indices[:-1, :-1])
    return indices.ndim == 0 or (
        indices.ndim == 1 and indices.diff().unique().tolist() in ([0], [1])
    )

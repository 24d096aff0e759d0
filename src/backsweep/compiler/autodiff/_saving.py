"""What a scan saves for its derivatives: states, and the values of its matrix products.

The rest of a step is pointwise, and cheaper to compute again than to store. What is saved is one
more differentiable result of the scan, so second derivatives flow through it.
"""

import functools
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from backsweep.compiler.autodiff._reverse import matters
from backsweep.compiler.ir import _graph
from backsweep.compiler.ir._graph import RowGraph, operands_of
from backsweep.compiler.ir._operands import GraphOperand, elements_of
from backsweep.compiler.ir._scan import Scan


class SavingScan(NamedTuple):
    """A scan whose last ys are the values of `nodes`."""

    scan: Scan
    nodes: tuple[int, ...]

    @property
    def saved(self) -> range:
        """The positions of those among its results."""
        return range(self.scan.n_y - len(self.nodes), self.scan.n_y)


@functools.lru_cache(256)
def saving(scan: Scan) -> SavingScan:
    graph, products, nodes = scan.graph, _ends_of_products(scan.graph), []
    needed = {n for i in range(len(graph.nodes)) for x in _read_back(graph, i) for n in x.nodes}
    for number, node in reversed([*enumerate(graph.nodes)]):
        if number not in needed:
            continue
        if number in products or (isinstance(node, _graph.Input) and node.position >= scan.n_x):
            nodes.append(number)
        else:
            needed.update(*(each.nodes for each in operands_of(node)))
    values = (_whole(graph, number) for number in nodes)
    outputs = *graph.outputs[: scan.n_y], *values, *graph.outputs[scan.n_y :]
    return SavingScan(replace(scan, graph=replace(graph, outputs=outputs)), tuple(nodes))


def _whole(graph: RowGraph, number: int) -> GraphOperand:
    return GraphOperand(elements_of(number, graph.widths[number]), graph.dtypes[number])


def _read_back(graph: RowGraph, number: int) -> list[GraphOperand]:
    """Return the values that the derivatives of a node depend on."""
    node, sources = graph.nodes[number], graph.node_sources
    if not sources[number]:
        return []
    if isinstance(node, _graph.CustomGradient):
        inner = node.backward.nodes if node.backward else ()
        reads_own = any(isinstance(each, _graph.Input) and each.position == 1 for each in inner)
        return [*node.context, *[_whole(graph, number)] * reads_own]
    operands = operands_of(node)
    if isinstance(node, _graph.Weighted):
        return operands
    varied = [i for i, each in enumerate(operands) if any(sources[n] for n in each.targets)]
    return [operands[i] for position in varied for i in matters(node, position)]


def _ends_of_products(graph: RowGraph) -> set[int]:
    """Follow each product through the sums that alone read it, so that `Wx + Uh + b` is one."""
    readers = defaultdict[int, set[int]](set)
    for number, node in enumerate(graph.nodes):
        for read in (n for each in operands_of(node) for n in each.nodes):
            readers[read].add(number)
    ends = set()
    for number, node in enumerate(graph.nodes):
        if not isinstance(node, _graph.SharedMatmul):
            continue
        while len(readers[number]) == 1:
            [reader] = readers[number]
            is_sum = getattr(graph.nodes[reader], "operation", None) in ("add", "sub")
            if not is_sum or graph.widths[reader] > graph.widths[number]:
                break
            number = reader
        ends.add(number)
    return ends

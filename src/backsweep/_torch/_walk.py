"""Depth-first search of autograd's graph, from results towards leaves. It does not recurse."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

Edge: TypeAlias = tuple[Node, int]  # a node, and which of its operation's results is meant
Edges: TypeAlias = Sequence[tuple[Node | None, int]]


def edge_of(tensor: Tensor) -> Edge:
    """Return where the gradient of `tensor` goes. It must require one."""
    return tensor.grad_fn or get_gradient_edge(tensor).node, tensor.output_nr


def walk(
    roots: Iterable[Node | None],
    stop: Callable[[Node], bool] | None = None,
    cut: Collection[Edge] = (),
) -> dict[Node, Edges]:
    """Map each node that `roots` lead to, themselves included, to its `next_functions`.

    A node comes after all that it leads to. So `walk([y.grad_fn])` is the whole graph of `y`, and
    is empty if it has none.

    Args:
        stop: true for a node that is left out and not followed, even if it is a root.
        cut: edges that are not followed. Another edge may still lead to their nodes.
    """
    return _search([(root, -1) for root in roots], stop, cut)[0]


def frontier(tensor: Tensor, stop: Callable[[Node], bool]) -> set[Edge]:
    """Return the edges by which the graph of `tensor` first arrives at nodes where `stop` holds."""
    return _search([edge_of(tensor)], stop, ())[1]


def _search(
    pending: list[Any], stop: Callable[[Node], bool] | None, cut: Collection[Edge]
) -> tuple[dict[Node, Edges], set[Edge]]:
    """`pending` has edges to follow and, under the edges of each open node, a None for its end."""
    found: dict[Node, Edges] = {}
    seen: set[Node | None] = {None}
    path: list[tuple[Node, Edges]] = []
    stopped: set[Edge] = set()
    while pending:
        if (edge := pending.pop()) is None:
            node, edges = path.pop()
            found[node] = edges
        elif (node := edge[0]) in seen or edge in cut:
            continue
        elif stop is not None and stop(node):
            stopped.add(edge)
        else:
            seen.add(node)
            path.append((node, edges := node.next_functions))
            pending.append(None)
            pending += edges
    return found, stopped

"""The autograd graph between some losses and some parameters.

*Upstream* is towards the parameters. A set of parameters is an integer with a bit for each.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils.checkpoint import CheckpointFunction

from backsweep import _torch
from backsweep._tape_context import without_observers
from backsweep._torch import Edge, Edges, leaf_of, walk
from backsweep.recurrence import without_autocast

_FREED = (
    "The graph of these losses has been freed: trying to backward through the graph a second time. "
    "Pass retain_graph=True to the earlier backward call, or run the forward pass again."
)
_DONATED = (
    "The model was compiled for a single backward pass, which overwrites what the next would need. "
    "Run the forward pass inside `with bs.record(model):`, or set "
    "torch._functorch.config.donated_buffer = False before compiling."
)


def kind_of(node: Node) -> str:
    """Return the name of the node's operation, such as "Addmm"."""
    return type(node).__name__.rpartition("Backward")[0]


def output_of(edge: Edge) -> _torch.Output:
    return _torch.outputs_of(edge[0])[edge[1]]


def indices_in(parameters: int) -> list[int]:
    """Return the indices in a set of parameters."""
    return [index for index, bit in enumerate(reversed(f"{parameters:b}")) if bit == "1"]


def _check_custom(node: Node) -> None:
    # Other libraries have copies of it, under the same name.
    if _torch.function_of(node) is CheckpointFunction or kind_of(node) == "CheckpointFunction":
        raise ValueError(
            "The losses pass through a reentrant checkpoint, which hides the parameters "
            "inside it. Call checkpoint with use_reentrant=False."
        )
    if _torch.starts_static_graph(node):
        raise ValueError(
            "DDP with static_graph=True would learn from this pass, and then stop averaging "
            "gradients. Take one ordinary backward pass first, or leave static_graph out."
        )


class LossGraph:
    """The nodes that lead from `losses` to any of `parameters`, whose None entries are skipped.

    Args:
        through: further nodes to include, with all that lead to them.
    """

    def __init__(
        self, losses: Tensor, parameters: Sequence[Tensor | None], through: Iterable[Node] = ()
    ) -> None:
        self.losses, self.parameters = losses, parameters
        self.root = _torch.edge_of(losses)
        self.edges: dict[Node, Edges] = {}  # upstream first
        self.reach: dict[Node | None, int] = {}  # the parameters at a node or upstream of it
        self.leaves: dict[Node, int] = {}  # to the index of the parameter
        self.other_nodes: list[Node] = []  # the other nodes that the losses lead to

        self.reach.update(dict.fromkeys(through, 1 << len(parameters)))
        indices = {id(p): index for index, p in enumerate(parameters) if p is not None}
        for index, parameter in enumerate(parameters):
            if parameter is not None and (maker := parameter.grad_fn) is not None:
                self.reach[maker] = self.reach.get(maker, 0) | 1 << index
        _torch.require("BackwardCFunction")
        for node, edges in walk([self.root[0]]).items():
            if isinstance(node, BackwardCFunction):
                _check_custom(node)
            reach = self.reach.get(node, 0)
            if not edges and (key := id(leaf_of(node))) in indices:
                self.leaves[node], reach = indices[key], 1 << indices[key]
            for child, _ in edges:
                reach |= self.reach.get(child, 0)
            if reach:
                self.edges[node], self.reach[node] = edges, reach
            else:
                self.other_nodes.append(node)

    @property
    def used(self) -> int:
        return self.reach.get(self.root[0], 0)

    def downstream_of(self, nodes: Collection[Node]) -> set[Node | None]:
        """Return `nodes` and all that have one of them upstream."""
        found: set[Node | None] = set(nodes)
        for node, edges in self.edges.items():
            if any(child in found for child, _ in edges):
                found.add(node)
        return found

    def reached_around(self, cut: Collection[tuple[Node, int]]) -> int:
        """Return the parameters with a path from the losses that takes no (node, slot) in `cut`."""
        reach: dict[Node | None, int] = {node: 1 << index for node, index in self.leaves.items()}
        for node, edges in self.edges.items():
            for slot, (child, _) in enumerate(edges):
                if child in reach and (node, slot) not in cut:
                    reach[node] = reach.get(node, 0) | reach[child]
        return reach.get(self.root[0], 0)

    def dominators(self) -> dict[Node, Node]:
        """Map each node to the nearest other one that all paths from the losses to it pass."""
        rank = {node: position for position, node in enumerate(self.edges)}
        nearest: dict[Node, Node] = {}
        for node in reversed(self.edges):
            for child, _ in self.edges[node]:
                if child in rank:
                    first, second = node, nearest.get(child, node)
                    while first is not second:
                        if rank[first] < rank[second]:
                            first = nearest[first]
                        else:
                            second = nearest[second]
                    nearest[child] = first
        return nearest

    def free(self) -> None:
        """Drop what the nodes have saved, as an ordinary backward pass does."""
        for node in self.edges:
            _torch.free_saved(node, _FREED)


@contextlib.contextmanager
def differentiating(device: torch.device) -> Iterator[None]:
    """The state in which graphs are read and gradients formed."""
    try:
        with (
            torch.inference_mode(False),
            without_observers(),
            torch.no_grad(),
            without_autocast(device),
        ):
            yield
    except RuntimeError as error:
        if "Trying to backward through the graph a second time" in str(error):
            raise RuntimeError(_FREED) from None
        if "non-empty donated buffers" in str(error):
            raise RuntimeError(_DONATED) from None
        raise

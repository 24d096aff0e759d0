"""Fused attention, whose backward pass runs once however many passes measure ownership."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

from backsweep._torch import outputs_of, saved
from backsweep.per_sample._graph import LossGraph, kind_of, output_of
from backsweep.per_sample.ownership._monitors import Cotangents, RowMonitor

_INPUTS = "query", "key", "value"
_KINDS = {
    "ScaledDotProductFlashAttentionForCpu",
    "ScaledDotProductFlashAttention",
    "ScaledDotProductEfficientAttention",
}


class AttentionMonitor(RowMonitor):
    """`scaled_dot_product_attention` of [batch, heads, steps, width].

    A hook can withhold a node's cotangent, but cannot then supply its gradients. So a pass also
    starts at the node's inputs, from tensors that the hook fills before the engine reads them.
    """

    takes_activations = False  # It serves no parameter, so its owners are not worth group testing.

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        # A gradient that is laid out like its input passes the views upstream without a copy.
        strides = (saved(node, name).stride() for name in _INPUTS)
        self._layouts = [sorted(range(4), key=each.__getitem__, reverse=True) for each in strides]

    @classmethod
    def all_in(cls, graph: LossGraph) -> list["AttentionMonitor"]:
        """Return a monitor for each such node that alone uses its inputs, a row for each row."""
        nodes = [n for n in graph.edges if kind_of(n) in _KINDS]
        uses = Counter(edge for edges in graph.edges.values() for edge in edges) if nodes else {}
        return [
            cls(node)
            for node in nodes
            if not isinstance(node, BackwardCFunction)
            and _is_batch((node, 0), node)
            and outputs_of(node)[0].shape[0] >= len(graph.losses)  # or samples lie within a row
            and all(
                slot < len(_INPUTS)
                and uses[child, number] == 1
                and _is_batch((child, number), node)
                for slot, (child, number) in enumerate(graph.edges[node])
                if child is not None
            )
        ]

    def begin(self, may_rescale: bool) -> None:
        super().begin(may_rescale)
        self._gradients: dict[int, Tensor] = {}  # from the plain pass, by slot
        self._rescaled: dict[int, Tensor] = {}

    def roots(self) -> Sequence[tuple[GradientEdge, Tensor]]:
        gradients = self._gradients if self.may_rescale and self.is_intact else {}
        self._rescaled = {
            slot: torch.empty_permuted(g.shape, self._layouts[slot], dtype=g.dtype, device=g.device)
            for slot, g in gradients.items()
        }
        self.has_rescaled |= bool(gradients)
        edges = self.node.next_functions
        return [(GradientEdge(*edges[slot]), each) for slot, each in self._rescaled.items()]  # type: ignore[arg-type]

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        with self.node.register_prehook(self._before), self.node.register_hook(self._after):
            yield

    def _before(self, cotangents: Cotangents) -> Cotangents | None:
        self.observe(cotangents)
        if not self._rescaled:
            return None
        factors = self.factors().view(-1, 1, 1, 1)
        while self._rescaled:
            slot, result = self._rescaled.popitem()
            torch.mul(self._gradients[slot], factors, out=result)
        return (None,) * len(cotangents)

    def _after(self, gradients: Cotangents, _: Cotangents) -> None:
        if self.may_rescale and len(self.sketches) == 1:
            self._gradients = {slot: g for slot, g in enumerate(gradients) if g is not None}
            self.guard(gradients)


def _is_batch(edge: tuple[Node, int], node: Node) -> bool:
    """Whether `edge` has four axes, and as many rows as the result of `node`."""
    output = output_of(edge)
    return (
        not output.is_nested_tensor
        and len(output.shape) == 4
        and 0 not in output.shape
        and output.shape[0] == outputs_of(node)[0].shape[0]
    )

"""The general path: a backward pass through part of a graph, batched over the objectives."""

import contextlib
import functools
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node
from torch.utils.weak import WeakIdKeyDictionary

from backsweep import _torch
from backsweep._torch import Edge, Edges, walk
from backsweep._warnings import warn_slow_path
from backsweep.kernels import prefer_huge_pages
from backsweep.per_sample._graph import LossGraph, indices_in, kind_of, output_of
from backsweep.per_sample._losses import separate_losses
from backsweep.per_sample.jacobian import _blocks
from backsweep.per_sample.jacobian._blocks import ALL, DenseBlock, JacobianBlock, MaskedBlock
from backsweep.per_sample.jacobian._real_view import from_real
from backsweep.recurrence import VendorNode

_STOCK_LAYER = "a recurrent layer from torch.nn, which bs.convert(model) replaces"
_UNBATCHABLE = {
    **dict.fromkeys(("CudnnRnn", "MiopenRnn", "MkldnnRnnLayer", "LstmMps"), _STOCK_LAYER),
    "CompiledFunction": "a compiled model",
    "SyncBatchNorm": "a SyncBatchNorm",
}

_warned = WeakIdKeyDictionary()


def warn_once(graph: LossGraph, message: str) -> None:
    """Warn, unless these parameters have had this warning."""
    warned = _warned.setdefault(next(p for p in graph.parameters if p is not None), set())
    if message not in warned:
        warn_slow_path(message)
        warned.add(message)


class Seed(NamedTuple):
    """Every objective's cotangent at an edge."""

    edge: Edge
    block: JacobianBlock


class BatchedPasses:
    """Takes `count` passes through `nodes`, `chunk_size` at a time for as long as that works."""

    message = (
        "backsweep is running one backward pass for each loss, which is slow, because the graph "
        "cannot be batched: {}. To accept that in silence, pass chunk_size=1."
    )

    def __init__(
        self, graph: LossGraph, nodes: Sequence[Node], chunk_size: int, count: int
    ) -> None:
        self.graph, self.chunk_size = graph, min(chunk_size, count)
        if self.chunk_size > 1 and (obstacle := _first_obstacle(nodes)):
            self._stop(f"it contains {obstacle}")

    def attempt(self, function: Callable[[Any], Any], stack: Any, alone: Callable[[], Any]) -> Any:
        """Return `function` mapped over `stack`, or None if the passes must go one at a time.

        Args:
            alone: runs one pass, to learn whether batching was at fault for an error.
        """
        if self.chunk_size > 1:
            try:
                return torch.vmap(function)(stack)
            except Exception as error:
                alone()
                self._stop(f"vmap raised {textwrap.shorten(str(error), 150)!r}")
        return None

    def _stop(self, reason: str) -> None:
        self.chunk_size = 1
        warn_once(self.graph, self.message.format(reason))


class Pullback:
    """The gradients that `seeds` give to the set `parameters`.

    Args:
        separate: an edge for each objective, to start from when they go one at a time.
    """

    def __init__(
        self,
        graph: LossGraph,
        seeds: Sequence[Seed],
        parameters: int,
        chunk_size: int | None,
        separate: Edges | None = None,
    ) -> None:
        self.graph, self.seeds, self.separate = graph, seeds, separate
        self._edges = [seed.edge for seed in seeds]
        self.indices, self.count = indices_in(parameters), len(graph.losses)
        nodes = [n for n in walk(s.edge[0] for s in seeds) if graph.reach.get(n, 0) & parameters]
        chunk_size = chunk_size or _chunk_size(nodes, graph.losses.device)
        self._batching = BatchedPasses(graph, nodes, chunk_size, self.count)

    @classmethod
    def from_losses(cls, graph: LossGraph, parameters: int, chunk_size: int | None) -> "Pullback":
        losses = graph.losses
        rows = torch.arange(len(losses), device=losses.device)
        seed = Seed(graph.root, MaskedBlock(torch.ones_like(losses), rows, len(losses)))
        return cls(graph, [seed], parameters, chunk_size, separate_losses(losses))

    def chunks(
        self, indices: Sequence[int], objectives: slice = ALL
    ) -> Iterator[tuple[slice, Sequence[Tensor]]]:
        """Yield some of `objectives`, and their gradients of the parameters at `indices`."""
        targets, chosen = self._targets(indices), range(self.count)[objectives]
        function = functools.partial(_dense_vjp, self._edges, targets=targets)
        for place in _blocks.spans(len(chosen), self._batching.chunk_size):
            span = slice(chosen.start + place.start, chosen.start + place.stop)
            if self._batching.chunk_size > 1:
                alone = functools.partial(self._single, span.start, targets)
                if gradients := self._batching.attempt(function, self._cotangents(span), alone):
                    yield span, gradients
                    continue
            for row in range(self.count)[span]:
                yield slice(row, row + 1), [g.unsqueeze(0) for g in self._single(row, targets)]

    def dense(self, indices: Sequence[int], objectives: slice = ALL) -> list[Tensor]:
        """Return a new tensor, [objectives, *shape], for each parameter at `indices`."""
        chosen = range(self.count)[objectives]
        results = [t.new_empty(len(chosen), *t.shape) for t in self._targets(indices)]
        for result in results:
            prefer_huge_pages(result)
        for span, gradients in self.chunks(indices, objectives):
            for result, gradient in zip(results, gradients, strict=True):
                result[span.start - chosen.start : span.stop - chosen.start] = gradient
        return results

    def blocks(self, indices: Sequence[int], objectives: slice = ALL) -> dict[int, DenseBlock]:
        return dict(zip(indices, map(DenseBlock, self.dense(indices, objectives)), strict=True))

    def weighted(self, weights: Tensor) -> Sequence[Tensor]:
        """Return the gradients of the weighted sum of the objectives: one ordinary pass."""
        cotangents = []
        for edge, block in self.seeds:
            total, output = block.weighted(weights.to(block.device)), output_of(edge)
            cotangents.append(from_real(total, output.shape, output.dtype).to(output.dtype))
        return _dense_vjp(self._edges, cotangents, self._targets(self.indices))

    def _targets(self, indices: Sequence[int]) -> list[Tensor]:
        return [p for index in indices if (p := self.graph.parameters[index]) is not None]

    def _cotangents(self, span: slice) -> list[Tensor]:
        return [block.dense(output_of(edge).dtype, span) for edge, block in self.seeds]

    def _single(self, row: int, targets: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.separate is None:
            cotangents = [cotangent[0] for cotangent in self._cotangents(slice(row, row + 1))]
            return _dense_vjp(self._edges, cotangents, targets)
        node, number = self.separate[row]
        return _dense_vjp([] if node is None else [(node, number)], None, targets)


def _dense_vjp(
    edges: Sequence[Edge], cotangents: Sequence[Tensor] | None, targets: Sequence[Tensor]
) -> list[Tensor]:
    # `to_dense` has no batching rule, so only sparse gradients may meet it.
    return [
        torch.zeros_like(target) if g is None else g.to_dense() if g.is_sparse else g
        for g, target in zip(vjp(edges, cotangents, targets), targets, strict=True)
    ]


def vjp(
    edges: Sequence[Edge], cotangents: Sequence[Tensor] | None, targets: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """`autograd.grad` from edges, keeping the graph. Without `cotangents` they are scalars."""
    if not (edges and targets):
        return [None] * len(targets)
    outputs = [GradientEdge(*edge) for edge in edges]
    return torch.autograd.grad(outputs, targets, cotangents, retain_graph=True, allow_unused=True)


def _first_obstacle(nodes: Sequence[Node]) -> str | None:
    # The vendor's graph behind one of our layers gets no gradient from a batched pass.
    bypassed: set[Node] = set()
    for vendor_node in filter(None, map(VendorNode.of, nodes)):
        roots = (node for node, _ in vendor_node.to_vendor if node is not None)
        bypassed.update(walk(roots, cut=vendor_node.to_inputs))
    return next(filter(None, (_obstacle(node) for node in nodes if node not in bypassed)), None)


def _obstacle(node: Node) -> str | None:
    with contextlib.suppress(AttributeError):  # If it is sparse, vmap will say so.
        if kind_of(node) == "Embedding" and _torch.saved(node, "sparse"):
            return "an embedding with sparse=True"
    if type(node) is _cdist_type():
        return "torch.cdist, whose backward pass is wrong under vmap"
    return _UNBATCHABLE.get(kind_of(node))


@functools.cache
def _cdist_type() -> type:
    """Found by example, so that a new name cannot hide it."""
    with torch.inference_mode(False), torch.enable_grad():
        points = torch.zeros(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
        return type(torch.cdist(points, points, p=1).grad_fn)


def largest_cotangent(nodes: Sequence[Node]) -> int:
    outputs = (output for node in nodes for output in _torch.outputs_of(node))
    sizes = (math.prod(output.shape) for output in outputs if not output.is_nested_tensor)
    gates = (vendor_node.gates for vendor_node in filter(None, map(VendorNode.of, nodes)))
    return max([1, *sizes, *gates])


def _chunk_size(nodes: Sequence[Node], device: torch.device) -> int:
    """Return how many objectives to take at once."""
    largest, tile = largest_cotangent(nodes), _blocks.tile_size(device)
    if device.type == "cpu" and 2 * largest > tile:
        return 1  # One keeps the cores busy, and more would leave the cache.
    return max(8 * tile // largest, 1)

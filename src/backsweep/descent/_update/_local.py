"""One rank's part in a step of Jacobian descent: its Jacobian, and accumulation in `.grad`."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.descent._update._heads import Features, TaskHeads
from backsweep.descent._update._shards import FactorSize, factor_sizes
from backsweep.per_sample import Tape
from backsweep.per_sample._graph import LossGraph, kind_of
from backsweep.per_sample._planner import CotangentOverflow
from backsweep.per_sample._tape import planner_for
from backsweep.per_sample.jacobian._jacobian import MAX_DENSE_BYTES, Jacobian
from backsweep.per_sample.jacobian._pullback import Pullback
from backsweep.per_sample.jacobian._real_view import as_real, from_real, real_numel


class GradientSummary(NamedTuple):
    """What the other ranks must know of a rank's gradients."""

    overflowed: bool
    has_heads: bool
    shared: list[bool]  # which parameters have rows in the Jacobian
    reached: list[bool]  # which get any gradient, as a head or otherwise
    extras: list[torch.Size]  # the shapes of the heads' parameters that the caller did not list
    factors: list[FactorSize | None]


class LocalGradients:
    def __init__(
        self, losses: Tensor, parameters: Sequence[Tensor], features: Features | None
    ) -> None:
        self.losses, self.parameters = losses, parameters
        self.jacobian = Jacobian(len(losses), parameters, parameters[0].device)
        self.graph = self.heads = None  # An empty shard has neither.
        self.extras: list[Tensor] = []
        self._own: dict[int, Tensor] = {}  # the heads' gradients, by id
        if not all(parameter.is_leaf for parameter in parameters):
            raise ValueError(
                "params holds a tensor that was computed from others, whose .grad no optimiser "
                "reads. Pass the model's parameters; for a shared representation, use features=."
            )
        if len(losses):
            self.heads = None if features is None else TaskHeads(losses, features, parameters)
            self.graph = LossGraph(losses, self.heads.trunk if self.heads else parameters)

    def differentiate(self, tape: Tape | None, chunk_size: int | None) -> GradientSummary:
        graph, heads, overflowed = self.graph, self.heads, False
        if graph and tape:
            try:
                planner = planner_for(tape, graph, chunk_size, [CotangentOverflow])
                self.jacobian = planner.jacobian(self.parameters)
                self.jacobian.materialize(MAX_DENSE_BYTES)
            except CotangentOverflow:
                overflowed = True
        elif graph and graph.used:
            self.jacobian.pullbacks.append(
                heads.trunk_pullback(graph, chunk_size)
                if heads
                else Pullback.from_losses(graph, graph.used, chunk_size)
            )
            self.jacobian.materialize()
        if heads:
            pairs = zip(heads.parameters, heads.gradients(), strict=True)
            self._own = {id(p): gradient for p, gradient in pairs if gradient is not None}
            unlisted = self._own.keys() - set(map(id, self.parameters))
            self.extras = [p for p in heads.parameters if id(p) in unlisted]
        used = graph.used if graph else 0
        shared = [bool(used >> index & 1) for index in range(len(self.parameters))]
        reached = [s or id(p) in self._own for s, p in zip(shared, self.parameters, strict=True)]
        shapes = [parameter.shape for parameter in self.extras]
        return GradientSummary(
            overflowed, heads is not None, shared, reached, shapes, factor_sizes(self.jacobian)
        )

    def matrix(self, columns: Sequence[bool]) -> Tensor:
        """Return this rank's Jacobian, [m, n], of the parameters that `columns` picks."""
        jacobian, sizes = self.jacobian, self._sizes(columns)
        matrix = torch.zeros(
            jacobian.count, sum(sizes), dtype=jacobian.dtype, device=jacobian.device
        )
        for part, block in zip(matrix.split(sizes, 1), jacobian.in_order(), strict=True):
            if block is not None and part.numel():
                part.copy_(block.dense(jacobian.dtype).reshape(part.shape))
        return matrix

    def unflatten(self, vector: Tensor, columns: Sequence[bool]) -> list[Tensor | None]:
        """Return each parameter's part of a vector that is laid out as a row of `matrix`."""
        parts = zip(vector.split(self._sizes(columns)), self.parameters, columns, strict=True)
        return [from_real(part, p.shape, p.dtype) if chosen else None for part, p, chosen in parts]

    def _sizes(self, columns: Sequence[bool]) -> list[int]:
        return [real_numel(p) * chosen for p, chosen in zip(self.parameters, columns, strict=True)]

    def updates(
        self, sums: Sequence[Tensor | None] | None, reached: Sequence[bool]
    ) -> list[tuple[Tensor, Tensor]]:
        """Return parameters and their updates, each a new contiguous tensor in at least float32.

        Args:
            sums: for each parameter, what its rows add up to; None if the gradients overflowed.
            reached: which of `parameters` get an update, if only of zeros.
        """
        filler = torch.nan if sums is None else 0
        sums = [None] * len(reached) if sums is None else sums
        chosen = itertools.compress(zip(self.parameters, sums, strict=True), reached)
        updates = []
        for parameter, total in [*chosen, *((extra, None) for extra in self.extras)]:
            total = self._own.get(id(parameter), total)
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            update = parameter.new_empty(parameter.shape, dtype=dtype)
            if total is None:
                as_real(update).fill_(filler)
            else:
                update.copy_(total.to_dense())
            updates.append((parameter, update))
        return updates

    def apply(self, updates: Sequence[tuple[Tensor, Tensor]], retain_graph: bool) -> None:
        graph = self.graph
        if graph and self.heads:
            graph = LossGraph(self.losses, [*self.parameters, *self.extras])
        sparse = _sparse_tables(graph) if graph else set()
        for parameter, update in updates:
            update = update.to(parameter.grad_dtype or parameter.dtype)
            if id(parameter) in sparse:
                update = update.to_sparse(1)
            elif update.stride() != parameter.stride():  # Fused optimisers need the same layout.
                update = torch.empty_like(parameter, dtype=update.dtype).copy_(update)
            if parameter.grad is None:
                parameter.grad = update
            elif parameter.grad.is_sparse:
                parameter.grad = update + parameter.grad
            else:
                parameter.grad.add_(update)
        if graph and not retain_graph:
            graph.free()


def _sparse_tables(graph: LossGraph) -> set[int]:
    """Return the ids of the parameters that an ordinary backward pass gives a sparse gradient."""
    lookups = {
        (node, 0)
        for node, edges in graph.edges.items()
        if edges
        and edges[0][0] in graph.leaves
        and kind_of(node) == "Embedding"
        and _torch.saved(node, "sparse")
    }
    sparse = graph.used & ~graph.reached_around(lookups) if lookups else 0
    return {id(p) for index, p in enumerate(graph.parameters) if sparse >> index & 1}

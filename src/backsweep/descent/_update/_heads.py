"""Losses that reach a shared trunk through heads of their own."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from backsweep._torch import Edge, edge_of, leaf_of, walk
from backsweep.per_sample._graph import LossGraph, kind_of
from backsweep.per_sample._losses import separate_losses
from backsweep.per_sample.jacobian._blocks import DenseBlock
from backsweep.per_sample.jacobian._pullback import Pullback, Seed, vjp

Features: TypeAlias = Tensor | Sequence[Tensor]


class TaskHeads:
    """The part of the graph between `losses` and `features`."""

    def __init__(self, losses: Tensor, features: Features, parameters: Sequence[Tensor]) -> None:
        self.losses, self.features = losses, _read_features(features)
        root = edge_of(losses)
        above = {} if root in self.features else walk([root[0]], cut=self.features)
        below = walk(node for node, _ in self.features)
        if any(node in above and kind_of(node) == "CompiledFunction" for node, _ in self.features):
            raise ValueError(
                "features comes from a compiled function whose other results the losses use, so "
                "its heads cannot be told from its trunk. Compile the two apart, or run the "
                "forward pass inside `with bs.record(model):`."
            )
        if above and not any(edge in self.features for edges in above.values() for edge in edges):
            raise ValueError(
                "The losses were not computed from features. Pass the very tensor that the heads "
                "take as input, not a copy or a view made for this call."
            )
        in_heads, in_trunk = (
            {id(leaf): leaf for node in nodes if (leaf := leaf_of(node)) is not None}
            for nodes in (above, below)
        )
        shared = {id(parameter) for parameter in parameters} & in_trunk.keys()
        if not shared:
            raise ValueError(
                "features was computed from none of params. Pass the trunk's parameters as params, "
                "and its output as features."
            )
        self.trunk = [parameter if id(parameter) in shared else None for parameter in parameters]
        self.parameters = [leaf for key, leaf in in_heads.items() if key not in shared]
        is_nested = any(edge in self.features for edges in below.values() for edge in edges)
        # Whether each path from a loss to the trunk crosses exactly one of the features.
        self._features_divide = not (is_nested or shared & in_heads.keys())
        self._gradients: list[Tensor | None] | None = None

    def trunk_pullback(self, graph: LossGraph, chunk_size: int | None) -> Pullback:
        """Return the trunk's Jacobian. If it can, each loss goes through its own head alone."""
        separate = separate_losses(self.losses)
        if separate is None or not self._features_divide:
            return Pullback.from_losses(graph, graph.used, chunk_size)
        features = list(self.features.values())
        stacks = [feature.new_zeros(len(separate), *feature.shape) for feature in features]
        totals: list[Tensor | None] = [None] * len(self.parameters)
        for row, (node, number) in enumerate(separate):
            edges = [] if node is None else [(node, number)]
            gradients = vjp(edges, None, [*self.parameters, *features])
            for stack, gradient in zip(stacks, gradients[len(totals) :], strict=True):
                if gradient is not None:
                    stack[row] = gradient
            totals = [
                old if new is None else new if old is None else new + old
                for old, new in zip(totals, gradients, strict=False)
            ]
        self._gradients = totals
        seeds = [Seed(e, DenseBlock(stack)) for e, stack in zip(self.features, stacks, strict=True)]
        return Pullback(graph, seeds, graph.used, chunk_size)

    def gradients(self) -> Sequence[Tensor | None]:
        """Return the gradient of the summed losses for each of `parameters`."""
        if self._gradients is not None:
            return self._gradients
        return vjp([edge_of(self.losses)], [torch.ones_like(self.losses)], self.parameters)


def _read_features(features: Features) -> dict[Edge, Tensor]:
    tensors: list[Any] = list(features) if isinstance(features, list | tuple) else [features]
    if not (tensors and all(isinstance(tensor, Tensor) for tensor in tensors)):
        raise TypeError(
            "features must be a tensor or a list of tensors. For a PackedSequence pass its .data, "
            "and for an LSTM's result the parts that the heads use, such as [out, h]."
        )
    if not all(tensor.requires_grad for tensor in tensors):
        raise ValueError(
            "features does not require grad. Pass the trunk's output, without .detach()."
        )
    return {edge_of(tensor): tensor for tensor in tensors}

"""The one-sweep rule for a compiled cell.

Its adjoint scan gives each weight's gradient as two factors for each token, and that of any other
shared tensor as a sum for each row. As for a built-in layer, it is rows whose owners are measured.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node

from backsweep.compiler import Factors
from backsweep.per_sample._graph import LossGraph
from backsweep.per_sample._readback import Array
from backsweep.per_sample.jacobian._blocks import DenseBlock, JacobianBlock, joined
from backsweep.per_sample.jacobian._factored import CompiledOuterBlock, LookupBlock, add_blocks
from backsweep.per_sample.jacobian._sample_index import SampleIndex
from backsweep.per_sample.ownership._monitors import Cotangents, project, random_matrix
from backsweep.per_sample.rules._base import TapeRule
from backsweep.per_sample.rules._recurrent import SweepRule
from backsweep.recurrence import Adjoint, ScanNode


class TracedRule(SweepRule):
    x: Tensor

    def __init__(self, node: Node, sweep: ScanNode, slots: Collection[int]) -> None:
        super().__init__(node, slots)
        self.sweep = sweep
        self.x = (self.inputs or sweep.inputs[:1])[-1]  # Random draws come first, and masks last.

    @classmethod
    def match(cls, graph: LossGraph, node: Node) -> list[TapeRule]:
        if not ScanNode.matches(node) or (sweep := ScanNode(node)).has_groups:
            return []
        offsets, edges = sweep.scan.offsets, graph.edges[node]
        shared = (
            slot
            for slot in range(offsets["argument"], len(edges))
            if slot >= offsets["weight"] or len(sweep.inputs[slot]) == 1
        )
        return [cls(node, sweep, [slot for slot in shared if edges[slot][0] in graph.edges])]

    @property
    def input_slots(self) -> Collection[int]:
        return range(self.sweep.scan.n_x)

    @property
    def inputs(self) -> list[Tensor]:
        return [x for x in self.sweep.inputs[: self.sweep.scan.n_x] if x.dtype != torch.bool]

    def owners_of_input(self, of_token: Array) -> Array:
        return np.tile(of_token, self.sweep.steps)

    def counts_steps(self, count: int) -> bool:
        steps, batch = self.sweep.steps, self.sweep.batch
        return count != batch and count in (steps, steps * batch)

    def begin(self, may_rescale: bool) -> None:
        super().begin(may_rescale)
        self._adjoint: Adjoint | None = None
        self._gradients: Cotangents = ()

    def sketch(self, cotangents: Cotangents) -> Tensor:
        def of_row(values: Tensor) -> Tensor:
            if values.ndim == 2:
                return values
            weights = random_matrix(1, len(values), values.dtype, values.device)
            return (weights @ values.reshape(len(values), -1)).view(self.sweep.batch, -1)

        return project(joined([of_row(each) for each in cotangents if each is not None], 1))

    def hooks(self) -> contextlib.AbstractContextManager[object]:
        return self.sweep.replaced_by(self._backward)

    def blocks(self, of_token: Array, count: int) -> dict[int, JacobianBlock]:
        adjoint = self._adjoint or self.sweep.adjoint(self.cotangents, self.slots)
        if adjoint is None:
            return {}
        rows, parts = (
            SampleIndex(of_token, count, self.x.device),
            defaultdict[int, list[JacobianBlock]](list),
        )
        for slot in self.slots:
            if (sums := adjoint.result(slot)) is not None:
                parts[slot].append(DenseBlock(rows.sum(sums).unsqueeze(1)))
        owners: dict[int, SampleIndex] = {}
        for factors in (each for each in adjoint.linear.factors if each.weight in self.slots):
            if (lines := factors.lines[-1]) not in owners:
                of_line = self.owners_of_input(of_token.repeat(lines))
                owners[lines] = SampleIndex(of_line, count, self.x.device)
            parts[factors.weight].append(self._block(adjoint, factors, owners[lines]))
        return {slot: add_blocks(blocks) for slot, blocks in parts.items()}

    def _block(self, adjoint: Adjoint, factors: Factors, owners: SampleIndex) -> JacobianBlock:
        *blocks, lines = factors.lines
        tokens, shape = self.sweep.steps * self.sweep.batch, self.sweep.inputs[factors.weight].shape
        pair: Any = adjoint.pool[factors.left], adjoint.pool[factors.right]
        lined = (each.reshape(tokens, math.prod(blocks), lines, -1) for each in pair)
        left, right = (each.transpose(0, 1).flatten(1, 2) for each in lined)
        if factors.is_lookup:
            return LookupBlock(shape[0], left.flatten(), right[0], owners)
        parts = [CompiledOuterBlock.of(*pair, owners) for pair in zip(left, right, strict=True)]
        return _DiagonalBlocks(parts) if blocks else parts[0]

    def capturing(self) -> contextlib.AbstractContextManager[object]:
        def backward(cotangents: Cotangents, wanted: Sequence[bool]) -> Cotangents:
            self._adjoint, gradients = self._sweep(cotangents, wanted)
            return gradients

        self._adjoint = None
        return self.sweep.replaced_by(backward)

    def capture(self, cotangents: Cotangents) -> dict[int, Tensor]:
        if (adjoint := self._adjoint or self.sweep.adjoint(cotangents, self.slots)) is None:
            return {}
        # The rest of the pool is the same for every pass.
        first = len(self.sweep.primals)
        self._form = adjoint._replace(
            pool=[*adjoint.pool[:first], *[None] * (len(adjoint.pool) - first)]
        )
        return {i: x for i, x in enumerate(adjoint.pool) if i >= first and x is not None}

    def restore(self, captured: dict[int, Tensor]) -> None:
        self.cotangents, self._adjoint = [None] * len(self.cotangents), None
        if captured:
            pool = [captured.get(place, each) for place, each in enumerate(self._form.pool)]
            self._adjoint = self._form._replace(pool=pool)

    def _sweep(
        self, cotangents: Cotangents, wanted: Sequence[bool]
    ) -> tuple[Adjoint | None, Cotangents]:
        places = {*self.slots, *(place for place, want in enumerate(wanted) if want)}
        adjoint = self.sweep.adjoint(cotangents, places)
        return adjoint, adjoint.gradients(wanted) if adjoint else [None] * len(wanted)

    def _backward(self, cotangents: Cotangents, wanted: Sequence[bool]) -> Cotangents:
        passes = len(self.sketches)
        self.observe(cotangents)
        if len(self.sketches) == passes:
            return [None] * len(wanted)
        # Any other gradient has a row for each of the batch, until autograd sums those.
        has_weight = any(wanted[self.sweep.scan.offsets["weight"] :])
        if passes and self.may_rescale and self.is_intact and not has_weight:
            factors = self.factors().unsqueeze(1)
            return [None if each is None else each * factors for each in self._gradients]
        adjoint, gradients = self._sweep(cotangents, wanted)
        if not passes:
            self._adjoint, self._gradients = adjoint, gradients
            self.guard(gradients)
        return gradients


class _DiagonalBlocks(JacobianBlock):
    """A block-diagonal weight, [blocks, k, m]."""

    def __init__(self, parts: Sequence[JacobianBlock]) -> None:
        super().__init__(parts[0].count, (len(parts), *parts[0].shape), parts[0].device)
        self._parts, self.skips_tokens = parts, parts[0].skips_tokens

    def fill(self, out: Tensor, samples: slice, rows: slice) -> None:
        for target, part in zip(out.unbind(1), self._parts[rows], strict=True):
            target.copy_(part.tile(out.dtype, samples).flatten(1))

    def weighted(self, weights: Tensor) -> Tensor:
        return torch.stack([part.weighted(weights).flatten() for part in self._parts])

    def uncancelled_norms(self, dtype: torch.dtype) -> Tensor | None:
        norms = [part.uncancelled_norms(dtype) for part in self._parts]
        return None if norms[0] is None else torch.stack(norms).norm(dim=0)  # type: ignore[arg-type]

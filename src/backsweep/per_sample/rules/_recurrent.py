"""The one-sweep rule for our recurrent layers.

The adjoint sweep gives the cotangent of the gates at every token, and a sample's weight gradient
is the product of its own with its inputs or states. Rows of the batch are independent, so it is
rows whose owners are measured, and the sweep runs once however many passes that takes.
"""

import abc
import contextlib
import functools
from collections.abc import Collection

import numpy as np
from torch import Tensor
from torch.autograd.graph import Node

from backsweep import kernels
from backsweep.kernels import STATES, InputTangents, SweepInputs, Trajectory
from backsweep.per_sample._graph import LossGraph
from backsweep.per_sample._readback import Array
from backsweep.per_sample.jacobian._blocks import DenseBlock, JacobianBlock, joined
from backsweep.per_sample.jacobian._factored import CompiledOuterBlock, OuterBlock
from backsweep.per_sample.jacobian._sample_index import SampleIndex
from backsweep.per_sample.ownership._monitors import Cotangents, RowMonitor, project, random_matrix
from backsweep.per_sample.rules._base import TapeRule
from backsweep.recurrence import SweepNode

_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"


class SweepRule(TapeRule, RowMonitor):
    """The rule for a sweep over time, of a built-in or a traced cell."""

    @abc.abstractmethod
    def counts_steps(self, count: int) -> bool:
        """Whether `count` is the number of steps or of tokens, and not that of rows."""


class RecurrentRule(SweepRule):
    x: Tensor

    def __init__(self, node: Node, sweep: SweepNode, names: dict[int, str]) -> None:
        super().__init__(node, names)
        self.sweep, self.names, self.x = sweep, names, sweep.inputs.x

    @classmethod
    def match(cls, graph: LossGraph, node: Node) -> list[TapeRule]:
        """A frozen layer has a rule too, without slots: that saves its sweep in later passes."""
        if not SweepNode.matches(node):
            return []
        sweep, edges = SweepNode(node), graph.edges[node]
        if sweep.has_groups or not len(sweep.inputs.x):
            return []
        slots = {sweep.slots[name]: name for name in _WEIGHTS if name in sweep.slots}
        return [cls(node, sweep, {s: n for s, n in slots.items() if edges[s][0] in graph.edges})]

    @property
    def input_slots(self) -> Collection[int]:
        return [self.sweep.slots["x"]]

    def owners_of_input(self, of_token: Array) -> Array:
        if self._packed_rows is None:
            return np.tile(of_token, len(self.x) // self.sweep.batch)
        return of_token[self._packed_rows]

    def begin(self, may_rescale: bool) -> None:
        super().begin(may_rescale)
        self._adjoint: InputTangents | None = None
        self._gradients: Cotangents = ()

    def sketch(self, cotangents: Cotangents) -> Tensor:
        given = {f: c for f, c in zip(Trajectory._fields, cotangents, strict=True) if c is not None}
        parts = [c for field, c in given.items() if field in STATES]
        parts += [self._over_time(c) for field, c in given.items() if field not in STATES]
        return project(joined(parts, 1))

    def hooks(self) -> contextlib.AbstractContextManager[object]:
        return self.sweep.replaced_by(self._backward)

    def blocks(self, of_token: Array, count: int) -> dict[int, JacobianBlock]:
        sweep, cell = self.sweep, self.sweep.cell
        adjoint = self._adjoint or sweep.adjoint(self.cotangents)
        assert adjoint.z is not None
        z = adjoint.z
        owners = SampleIndex(self.owners_of_input(of_token), count, z.device)
        outer = (CompiledOuterBlock if sweep.is_compiled_for_cpu else OuterBlock).of
        sums = functools.cache(lambda: owners.sum(z))

        def block(name: str) -> JacobianBlock:
            if name == "weight_hr":
                assert adjoint.y is not None
                return outer(adjoint.y, sweep.unprojected(), owners)
            side = kernels.input_side if "ih" in name else kernels.hidden_side
            if "bias" in name:
                return DenseBlock(side(cell, sums()))
            return outer(side(cell, z), self.x if "ih" in name else sweep.result.h, owners)

        return {slot: block(name) for slot, name in self.names.items()}

    def counts_steps(self, count: int) -> bool:
        tokens, batch = len(self.x), self.sweep.batch
        return count != batch and tokens in (count, count * batch)

    def capturing(self) -> contextlib.AbstractContextManager[object]:
        def backward(cotangents: Cotangents, wanted: SweepInputs) -> Cotangents:
            self._adjoint = self.sweep.adjoint(cotangents)
            return self.sweep.gradients(self._adjoint, wanted)

        self._adjoint = None
        return self.sweep.replaced_by(backward)

    def capture(self, cotangents: Cotangents) -> dict[int, Tensor]:
        return super().capture(self._adjoint or self.sweep.adjoint(cotangents))

    def restore(self, captured: dict[int, Tensor]) -> None:
        self._adjoint = InputTangents._make(map(captured.get, range(len(InputTangents._fields))))

    def _backward(self, cotangents: Cotangents, wanted: SweepInputs) -> Cotangents:
        passes = len(self.sketches)
        self.observe(cotangents)
        if len(self.sketches) == passes:
            return [None] * len(wanted)
        may_rescale = passes and self.may_rescale and self.is_intact
        if may_rescale and not any(getattr(wanted, name) for name in _WEIGHTS):
            (x, *others), factors = self._gradients, self.factors().unsqueeze(1)
            x = None if x is None else self._scaled_tokens(x, factors)
            return [x, *(None if g is None else g * factors for g in others)]
        adjoint = self.sweep.adjoint(cotangents)
        gradients = self.sweep.gradients(adjoint, wanted)
        if not passes:
            self._adjoint, self._gradients = adjoint, gradients
            self.guard(gradients)
        return gradients

    @functools.cached_property
    def _packed_rows(self) -> Array | None:
        """The row of each token, if the input was packed."""
        if self.sweep.schedule.batch_sizes is None:
            return None
        sizes = np.array(self.sweep.schedule.batch_sizes.tolist())
        return np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)  # type: ignore[no-any-return]

    @functools.cached_property
    def _packed_index(self) -> Tensor | None:
        rows = self._packed_rows
        return None if rows is None else kernels.send(rows, self.x.device)

    def _scaled_tokens(self, tokens: Tensor, factors: Tensor) -> Tensor:
        """Multiply `tokens` [N, F] by the `factors` [B, 1] of their rows."""
        if self._packed_index is not None:
            return tokens * factors[self._packed_index]
        return (tokens.unflatten(0, (-1, self.sweep.batch)) * factors).flatten(0, 1)  # type: ignore[no-any-return]

    def _over_time(self, tokens: Tensor) -> Tensor:
        """Return a random combination of each row's `tokens` [N, F], [B, some]."""
        batch, like = self.sweep.batch, (tokens.dtype, tokens.device)
        if self._packed_index is None:
            steps = len(tokens) // batch
            return (random_matrix(1, steps, *like) @ tokens.reshape(steps, -1)).view(batch, -1)
        sketch = project(tokens) * random_matrix(1, len(tokens), *like)
        return sketch.new_zeros(len(sketch), batch).index_add_(1, self._packed_index, sketch).T

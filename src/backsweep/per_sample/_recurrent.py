"""The one-sweep rule for our recurrent layers.

The adjoint sweep gives the cotangent of the gates at every token, and a sample's weight gradient
is the product of its own with its inputs or states. Rows of the batch are independent, so it is
rows whose owners are measured, and the sweep runs once however many passes that takes.
"""

import contextlib
import functools

import torch
from torch import Tensor
from torch.autograd.graph import Node

from backsweep.kernels import STATES, Drive, Inputs, Trajectory, hidden_side, input_side, send
from backsweep.per_sample._factored import CompiledOuter, Outer
from backsweep.per_sample._graph import Graph
from backsweep.per_sample._owners import Owners
from backsweep.per_sample._ownership import Cotangents, common_factors, project, random_matrix
from backsweep.per_sample._sites import Site
from backsweep.per_sample._terms import Dense, Term
from backsweep.recurrence import SweepNode

_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"


def sweep_site(graph: Graph, node: Node) -> Site | None:
    if not SweepNode.matches(node):
        return None
    sweep = SweepNode(node)
    if sweep.has_groups or not len(sweep.inputs.x):
        return None
    slots = {sweep.slots[name]: name for name in _WEIGHTS if name in sweep.slots}
    # A frozen layer is a site too, without slots: that saves its sweep in the later passes.
    return Sweep(
        node, sweep, {s: n for s, n in slots.items() if graph.edges[node][s][0] in graph.edges}
    )


class Sweep(Site):
    def __init__(self, node: Node, sweep: SweepNode, names: dict[int, str]) -> None:
        super().__init__(node, names)
        self.sweep, self.names = sweep, names

    @property
    def rows_in(self) -> Tensor:
        return self.sweep.inputs.x

    def begin(self, tolerance: float) -> None:
        super().begin(tolerance)
        self._adjoint: Drive | None = None
        self._gradients: Cotangents = ()

    def sketch(self, cotangents: Cotangents) -> Tensor:
        parts = [
            cotangent if field in STATES else self._over_time(cotangent)
            for field, cotangent in zip(Trajectory._fields, cotangents, strict=True)
            if cotangent is not None
        ]
        return torch.cat(parts, 1)

    def listening(self) -> contextlib.AbstractContextManager[object]:
        return self.sweep.replaced_by(self._backward)

    def terms(self, of_token: Tensor, count: int) -> dict[int, Term]:
        sweep, cell = self.sweep, self.sweep.cell
        adjoint = self._adjoint or sweep.adjoint(self.cotangents)
        assert adjoint.z is not None
        z, owners = adjoint.z, Owners(self._for_tokens(of_token), count)
        outer = (CompiledOuter if sweep.is_compiled_for_cpu else Outer).of
        sums = functools.cache(lambda: owners.sum(z))

        def term(name: str) -> Term:
            if name == "weight_hr":
                assert adjoint.y is not None
                return outer(adjoint.y, sweep.unprojected(), owners)
            side, x = (
                (input_side, sweep.inputs.x) if "ih" in name else (hidden_side, sweep.result.h)
            )
            return Dense(side(cell, sums())) if "bias" in name else outer(side(cell, z), x, owners)

        return {slot: term(name) for slot, name in self.names.items()}

    def counts_steps(self, count: int) -> bool:
        """Whether `count` is the number of steps or of tokens, and not that of rows."""
        tokens, batch = len(self.sweep.inputs.x), self.sweep.batch
        return count != batch and tokens in (count, count * batch)

    def passing(self) -> contextlib.AbstractContextManager[object]:
        def backward(cotangents: Cotangents, wanted: Inputs) -> Cotangents:
            self._adjoint = self.sweep.adjoint(cotangents)
            return self.sweep.gradients(self._adjoint, wanted)

        self._adjoint = None
        return self.sweep.replaced_by(backward)

    def hold(self, cotangents: Cotangents) -> dict[int, Tensor]:
        return super().hold(self._adjoint or self.sweep.adjoint(cotangents))

    def restore(self, held: dict[int, Tensor]) -> None:
        self._adjoint = Drive._make(held.get(place) for place in range(len(Drive._fields)))

    def _backward(self, cotangents: Cotangents, wanted: Inputs) -> Cotangents:
        passes = len(self.sketches)
        self.observe(cotangents)
        if len(self.sketches) == passes:
            return [None] * len(wanted)
        if passes and self.is_intact and not any(getattr(wanted, name) for name in _WEIGHTS):
            factors = common_factors(self.sketches[0], self.sketches[-1], self.tolerance)
            if factors is not None:
                x, *others = self._gradients
                x = None if x is None else x * self._for_tokens(factors).unsqueeze(1)
                return [x, *(None if g is None else g * factors.unsqueeze(1) for g in others)]
        adjoint = self.sweep.adjoint(cotangents)
        gradients = self.sweep.gradients(adjoint, wanted)
        if not passes:
            self._adjoint, self._gradients = adjoint, gradients
            self.guard(gradients)
        return gradients

    @functools.cached_property
    def _packed_rows(self) -> Tensor | None:
        """The row of each token, if the input was packed."""
        sizes = self.sweep.schedule.batch_sizes
        if sizes is None:
            return None
        starts = (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
        return send(torch.arange(len(starts), device="cpu") - starts, self.sweep.inputs.x.device)

    def _for_tokens(self, of_row: Tensor) -> Tensor:
        if self._packed_rows is not None:
            return of_row[self._packed_rows]
        return of_row.repeat(len(self.sweep.inputs.x) // self.sweep.batch)

    def _over_time(self, tokens: Tensor) -> Tensor:
        """Return a random combination of each row's `tokens` [N, F]."""
        batch, like = self.sweep.batch, (tokens.dtype, tokens.device)
        if self._packed_rows is None:
            steps = len(tokens) // batch
            return (random_matrix(1, steps, *like) @ tokens.reshape(steps, -1)).view(batch, -1)
        sketch = project(tokens) * random_matrix(len(tokens), 1, *like)
        return sketch.new_zeros(batch, sketch.shape[1]).index_add_(0, self._packed_rows, sketch)

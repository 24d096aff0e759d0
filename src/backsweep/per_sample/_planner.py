"""Choose, for each parameter, the cheapest way to its exact per-sample gradients.

1. If every path from the losses to it crosses a site whose tokens each have one owner, the sites'
   terms are its gradients. What lies between a site and the parameter, such as a parametrisation,
   is pulled back for all samples at once.
2. Otherwise, if all those paths meet at a nearby node whose elements each have one owner, a
   batched backward pass starts there, and covers one module.
3. Otherwise a batched backward pass starts at the losses.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils.checkpoint import GraphExecGroup

from backsweep import _torch
from backsweep._torch import Edge, has_node_hooks, leaf_of
from backsweep.kernels import send
from backsweep.per_sample._graph import LossGraph, indices_in, kind_of, output_of
from backsweep.per_sample._hooks import has_tensor_hook
from backsweep.per_sample._readback import Array, Readback
from backsweep.per_sample.coupling._check import Coupling
from backsweep.per_sample.coupling._observer import ForwardObserver
from backsweep.per_sample.jacobian._blocks import JacobianBlock, MaskedBlock
from backsweep.per_sample.jacobian._factored import OuterBlock, add_blocks
from backsweep.per_sample.jacobian._jacobian import Jacobian
from backsweep.per_sample.jacobian._pullback import Pullback, Seed, warn_once
from backsweep.per_sample.ownership._attention import AttentionMonitor
from backsweep.per_sample.ownership._measure import Ownership
from backsweep.per_sample.ownership._monitors import ElementMonitor
from backsweep.per_sample.rules._aten import TapeRule, aten_rules
from backsweep.per_sample.rules._recurrent import RecurrentRule, sweep_rule

_NEARBY = 6  # meeting points to try for each parameter

_COUPLED = (
    "a row of some layer's output reaches more than one loss, as it does when samples are coupled "
    "by batch norm in train mode or by a contrastive loss"
)
_SHARED = "samples share a row of some layer's output, as they do when it computes a weight"


class CotangentOverflow(Exception):
    """A cotangent is not finite, so that no owner can be found for it."""


class StepsAsSamples(Exception):
    """There is a loss for each step or token of a recurrent layer, not for each of its rows."""


SLOW_PATH_ERRORS = CotangentOverflow, StepsAsSamples


class _Dominator(ElementMonitor):
    """A node that all the paths to some parameters pass."""

    def seeds(self, owners: Array, count: int) -> list[Seed]:
        present = {
            n: cotangent for n, cotangent in enumerate(self.cotangents) if cotangent is not None
        }
        device = next(iter(present.values())).device
        pieces = send(owners, device).split([each.numel() for each in present.values()])
        return [
            Seed((self.node, number), MaskedBlock(cotangent, piece, count))
            for (number, cotangent), piece in zip(present.items(), pieces, strict=True)
        ]


class Coverage(NamedTuple):
    """How far the sites serve the parameters."""

    owned: dict[TapeRule, Array | None]  # each token's sample; None if no cotangent arrives
    cut: set[tuple[Node, int]]  # the sites' edges that no path crosses two of
    remaining: int  # the parameters that they do not serve
    shared: list[Node]  # the sites whose activations samples share
    coupling: Coupling


class Planner:
    """Fill a Jacobian from `graph`, whose losses are one for each sample.

    Args:
        stops: those of `SLOW_PATH_ERRORS` to raise, instead of going on to a slow result.
        unhooked: the serial numbers of the nodes that are known to have no hook.
        readback: has requests to serve before anything is decided.
    """

    def __init__(
        self,
        graph: LossGraph,
        model: nn.Module,
        observer: ForwardObserver,
        chunk_size: int | None,
        raises: Collection[type[Exception]],
        unhooked: range,
        readback: Readback,
    ) -> None:
        self.graph, self.count, self.model = graph, len(graph.losses), model
        self.chunk_size, self.raises, self.unhooked = chunk_size, raises, unhooked
        self.observer, self.readback = observer, readback
        self.shared = 0  # the parameters upstream of activations that samples share
        self.reason = _SHARED
        self._scales: Array | None = None  # of each sample's cotangents
        self._reading = GraphExecGroup()  # A checkpoint is recomputed once for all that is read.
        self._hooked: dict[Edge, bool] = {}

    def fill(self, jacobian: Jacobian, independent: bool = False) -> None:
        """With `independent`, raise if the samples are coupled."""
        graph = self.graph
        if self.count == 1:
            self.readback.wait()
            jacobian.pullbacks.append(Pullback.from_losses(graph, graph.used, 1))
            return
        coverage = self.find_coverage()
        if independent:
            coverage.coupling.check()
        self.use_coverage(coverage, jacobian)
        remaining = coverage.remaining
        if self._scales is not None and not remaining:
            jacobian.expect(self._scales)
        if remaining & ~self.shared:
            sweeps = [rule for rule in self._rules if isinstance(rule, RecurrentRule)]
            remaining &= ~self._use_meetings(remaining & ~self.shared, sweeps, jacobian)
        if remaining:
            reason = self.reason if remaining & self.shared else "no one-sweep rule applies"
            self._warn(remaining, "from the losses", reason)
            jacobian.pullbacks.append(Pullback.from_losses(graph, remaining, self.chunk_size))

    @functools.cached_property
    def _rules(self) -> list[TapeRule]:
        graph, rules = self.graph, []
        activations: set[Node | None] = set()
        with self._reading:
            for node, edges in graph.edges.items():
                sweep = sweep_rule(graph, node)
                found = [sweep] if sweep else aten_rules(graph, node, activations)
                rules += found
                if found or any(child in activations for child, _ in edges):
                    activations.add(node)
        return rules

    def _attention(self) -> list[AttentionMonitor]:
        """Return the attention nodes that the later passes may skip, as no hook would miss them."""
        try:
            with self._reading:
                found = AttentionMonitor.all_in(self.graph)
        except _torch.UnsupportedTorchError:  # It has other names for what they save.
            return []
        return [each for each in found if _torch.serial_number(each.node) in self.unhooked]

    def find_coverage(self) -> Coverage:
        graph, rules = self.graph, self._rules
        if not rules:
            self.readback.wait()
            return Coverage(
                {}, set(), graph.used, [], Coupling(graph, self.model, self.observer, [], {})
            )
        for rule in rules:
            rule.request(self.readback)
        ownership, owned, shared = (
            Ownership(graph, [*rules, *self._attention()], self.readback),
            {},
            [],
        )
        self._scales = ownership.scales
        for rule in rules:
            if (owners := ownership.owners(rule)) is not None or not rule.sketches:
                owned[rule] = owners
            elif rule.takes_activations:
                shared.append(rule.node)
                self.shared |= graph.reach[rule.node]
        coupling = Coupling(graph, self.model, self.observer, rules, owned)
        if len(owned) < len(rules) and ownership.largest == math.inf:
            if CotangentOverflow in self.raises:
                raise CotangentOverflow
            self.reason = "some gradients are not finite"
        elif any(
            isinstance(s, RecurrentRule) and s.node in shared and s.counts_steps(self.count)
            for s in rules
        ):
            if StepsAsSamples in self.raises:
                raise StepsAsSamples
            self.reason = "the losses are for a recurrent layer's steps, not its samples"
        elif shared and coupling.coupled:
            self.reason = _COUPLED

        # With no such edge upstream of another, no path crosses two and is counted twice.
        activations = graph.downstream_of([rule.node for rule in owned])
        cut = {
            (rule.node, slot)
            for rule in owned
            for slot in rule.slots
            if graph.edges[rule.node][slot][0] not in activations
        }
        remaining = graph.reached_around(cut)
        for node, index in graph.leaves.items():  # A hook is owed each sample's gradient.
            remaining |= _torch.has_gradient_hooks(leaf_of(node)) << index  # type: ignore[arg-type]
        return Coverage(owned, cut, remaining, shared, coupling)

    def use_coverage(self, coverage: Coverage, jacobian: Jacobian) -> None:
        """Serve the parameters that the sites cover, from the cotangents that they now hold."""
        graph, (owned, cut, remaining, shared, _) = self.graph, coverage
        blocks: defaultdict[Edge, list[JacobianBlock]] = defaultdict(list)
        for rule, owners in owned.items():
            edges = {slot: graph.edges[rule.node][slot] for slot in rule.slots}
            slots = [
                s
                for s, e in edges.items()
                if (rule.node, s) in cut and graph.reach[e[0]] & ~remaining
            ]
            if slots and owners is not None:
                for slot, block in rule.blocks(owners, self.count).items():
                    if slot in slots:
                        edge, block = self._past_casts(edges[slot], block)  # type: ignore[arg-type]
                        blocks[edge].append(block)
        seeds = [Seed(edge, add_blocks(parts)) for edge, parts in blocks.items()]
        self._use_seeds(seeds, ~remaining, graph.downstream_of(shared) if shared else (), jacobian)

    def _use_seeds(
        self, seeds: Sequence[Seed], covered: int, slow: Collection[Node | None], jacobian: Jacobian
    ) -> None:
        """Make terms of the seeds at parameters, and pullbacks of those that lead to the same."""
        groups: dict[int, list[Seed]] = {}
        for seed in seeds:
            parameters, group = self.graph.reach[seed.edge[0]] & covered, [seed]
            for other in [other for other in groups if other & parameters]:
                parameters, group = parameters | other, groups.pop(other) + group
            groups[parameters] = group
        for parameters, group in groups.items():
            (node, _), block = group[0]
            if len(group) == 1 and node in self.graph.leaves:
                jacobian.blocks[self.graph.leaves[node]] = block
                continue
            if any(seed.edge[0] in slow for seed in group):
                self._warn(parameters, "through part of the model", self.reason)
            jacobian.pullbacks.append(Pullback(self.graph, group, parameters, self.chunk_size))

    def _use_meetings(
        self, parameters: int, sweeps: Sequence[RecurrentRule], jacobian: Jacobian
    ) -> int:
        """Serve those of `parameters` whose paths meet nearby, and return them."""
        graph, dominators = self.graph, self.graph.dominators()
        meetings: dict[Node, _Dominator] = {}
        chains: dict[int, list[_Dominator]] = defaultdict(list)
        for node, index in graph.leaves.items():
            while parameters >> index & 1 and len(chains[index]) < _NEARBY and node in dominators:
                node = dominators[node]
                outputs = _torch.outputs_of(node)
                # A pass that began with a hook's result would run the hook again.
                if all(
                    _is_real(o) and not self._has_hook((node, n)) for n, o in enumerate(outputs)
                ):
                    chains[index].append(meetings.setdefault(node, _Dominator(node)))
        if not meetings:
            return 0
        on_the_way = graph.downstream_of(meetings) - meetings.keys()
        ownership = Ownership(
            graph, [*meetings.values(), *(s for s in sweeps if s.node in on_the_way)]
        )

        owners: dict[_Dominator, Array | None] = {}
        served: defaultdict[_Dominator, int] = defaultdict(int)
        for index, chain in chains.items():
            for meeting in chain:
                if meeting not in owners:
                    owners[meeting] = ownership.owners(meeting)
                if owners[meeting] is not None:
                    served[meeting] |= 1 << index
                    break
        for meeting, group in served.items():
            seeds = meeting.seeds(owners[meeting], self.count)  # type: ignore[arg-type]
            jacobian.pullbacks.append(Pullback(graph, seeds, group, self.chunk_size))
        if served:
            kinds = ", ".join(sorted({kind_of(meeting.node) for meeting in served}))
            self._warn(
                sum(served.values()),
                "through their own module",
                f"no one-sweep rule applies ({kinds})",
            )
        return sum(served.values())

    def _past_casts(self, edge: Edge, block: JacobianBlock) -> tuple[Edge, JacobianBlock]:
        """Move a term upstream past casts and transposes, which need no pullback unless hooked."""
        while (kind := kind_of(edge[0])) in ("T", "ToCopy"):
            if isinstance(edge[0], BackwardCFunction) or self._has_hook(edge):
                break
            source: Edge = edge[0].next_functions[0]  # type: ignore[assignment]
            if kind == "T" and isinstance(block, OuterBlock):
                block = block.transposed()
            elif (
                kind == "T"
                or output_of(source).device != block.device
                or not _is_real(output_of(source))
            ):
                break
            edge = source
        return edge, block

    def _has_hook(self, edge: Edge) -> bool:
        if _torch.serial_number(edge[0]) in self.unhooked:
            return False
        if edge not in self._hooked:
            self._hooked[edge] = has_node_hooks(edge[0]) or has_tensor_hook(edge)
        return self._hooked[edge]

    def _warn(self, parameters: int, where: str, reason: str) -> None:
        known = {id(parameter): name for name, parameter in self.model.named_parameters()}
        chosen = (self.graph.parameters[index] for index in indices_in(parameters))
        names = [
            known.get(id(p), f"a parameter of shape {list(p.shape)}")
            for p in chosen
            if p is not None
        ]
        listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        warn_once(
            self.graph,
            f"backsweep is taking the per-sample gradients of {listed} by a batched backward pass "
            f"{where}, which is exact but slower, because {reason}.",
        )


def _is_real(output: _torch.Output) -> bool:
    return not (output.is_nested_tensor or output.dtype.is_complex)

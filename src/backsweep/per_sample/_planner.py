"""Choose, for each parameter, the cheapest way to its exact per-sample gradients.

1. If every path from the losses to it crosses a rule whose tokens each have one owner, the rules'
   blocks are its gradients. What lies between a rule and the parameter, such as a parametrisation,
   is pulled back for all samples at once.
2. Otherwise, if a nearby dominator, a node on all those paths, has elements that each have one
   owner, a batched backward pass starts there, and covers one module.
3. Otherwise a batched backward pass starts at the losses.
"""

import dataclasses
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Collection, Sequence

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.checkpoint import GraphExecGroup

from backsweep import _torch
from backsweep._torch import Edge
from backsweep.kernels import send
from backsweep.per_sample._graph import LossGraph, indices_in, kind_of
from backsweep.per_sample._readback import Array, Readback
from backsweep.per_sample.coupling._check import Coupling
from backsweep.per_sample.coupling._observer import ForwardObserver
from backsweep.per_sample.coupling._provenance import Provenance
from backsweep.per_sample.jacobian._blocks import JacobianBlock, MaskedBlock
from backsweep.per_sample.jacobian._factored import add_blocks
from backsweep.per_sample.jacobian._jacobian import Jacobian
from backsweep.per_sample.jacobian._pullback import Pullback, Seed, warn_once
from backsweep.per_sample.jacobian._views import cross_view
from backsweep.per_sample.ownership._attention import AttentionMonitor
from backsweep.per_sample.ownership._measure import Ownership
from backsweep.per_sample.ownership._monitors import ElementMonitor
from backsweep.per_sample.rules._aten import ColumnMatmulRule, MatmulRule, aten_rules
from backsweep.per_sample.rules._base import TapeRule
from backsweep.per_sample.rules._recurrent import RecurrentRule, SweepRule
from backsweep.per_sample.rules._traced import TracedRule

_NEARBY = 6  # dominators to try for each parameter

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


@dataclasses.dataclass
class Planner:
    """Forms the Jacobian of `graph`, whose losses are one for each sample."""

    graph: LossGraph
    observer: ForwardObserver
    chunk_size: int | None
    raises: Collection[type[Exception]]  # those of `SLOW_PATH_ERRORS` that replace a slow result
    unhooked: range  # the serial numbers of the nodes that are known to have no hook
    readback: Readback  # has requests to serve before anything is decided

    def __post_init__(self) -> None:
        self.count, self.reason = len(self.graph.losses), _SHARED
        # What `measure` finds:
        self.owned: dict[TapeRule, Array | None] = {}  # None if no cotangent arrives
        self.remaining = self.graph.used  # the parameters that those rules do not cover
        self._cut: set[tuple[Node, int]] = set()  # their edges, of which no path crosses two
        self._shared: list[Node] = []  # the other rules' nodes, whose activations samples share
        self._scales: Array | None = None  # of each sample's cotangents
        self._reading = GraphExecGroup()  # A checkpoint is recomputed once for all that is read.
        self._hooked: dict[Edge, bool] = {}

    def jacobian(self, parameters: Sequence[Tensor], independent: bool = False) -> Jacobian:
        """With `independent`, raise if the samples are coupled."""
        graph, jacobian = self.graph, Jacobian(self.count, parameters, self.graph.losses.device)
        if self.count == 1:
            self.readback.wait()
            jacobian.pullbacks.append(Pullback.from_losses(graph, graph.used, 1))
            return jacobian
        coupling = self.measure()
        if independent:
            coupling.check()
        self.apply_rules(jacobian)
        remaining = self.remaining
        if self._scales is not None and not remaining:
            jacobian.expect(self._scales)
        shared = functools.reduce(operator.or_, map(graph.reach.__getitem__, self._shared), 0)
        if remaining & ~shared:
            remaining &= ~self._use_dominators(remaining & ~shared, jacobian)
        if remaining:
            reason = self.reason if remaining & shared else "no one-sweep rule applies"
            self._warn(remaining, "from the losses", reason)
            jacobian.pullbacks.append(Pullback.from_losses(graph, remaining, self.chunk_size))
        return jacobian

    @functools.cached_property
    def _rules(self) -> list[TapeRule]:
        graph, rules = self.graph, []
        activations: set[Node | None] = set()
        with self._reading:
            for node, edges in graph.edges.items():
                found = RecurrentRule.match(graph, node) or TracedRule.match(graph, node)
                found = found or aten_rules(graph, node, activations)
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

    def measure(self) -> Coupling:
        """Find the owners of the rules' tokens, and the parameters that those rules cover."""
        graph, rules, owned, shared = self.graph, self._rules, self.owned, self._shared
        if not rules:
            self.readback.wait()
            return Coupling(graph, self.observer, [], {})
        for rule in rules:
            rule.request(self.readback)
        ownership = Ownership(graph, [*rules, *self._attention()], self.readback)
        if self._turn_products(ownership):
            ownership = Ownership(graph, [*rules, *self._attention()])
        self._scales = ownership.scales
        for rule in rules:
            if (owners := ownership.owners(rule)) is not None or not rule.sketches:
                owned[rule] = owners
            elif rule.takes_activations:
                shared.append(rule.node)
        coupling = Coupling(graph, self.observer, rules, owned)
        sweeps = (rule for rule in rules if isinstance(rule, SweepRule) and rule.node in shared)
        if len(owned) < len(rules) and ownership.largest == math.inf:
            if CotangentOverflow in self.raises:
                raise CotangentOverflow
            self.reason = "some gradients are not finite"
        elif any(sweep.counts_steps(self.count) for sweep in sweeps):
            if StepsAsSamples in self.raises:
                raise StepsAsSamples
            self.reason = "the losses are for a recurrent layer's steps, not its samples"
        elif shared and coupling.coupled:
            self.reason = _COUPLED

        # With no such edge upstream of another, no path crosses two and is counted twice.
        activations = graph.downstream_of([rule.node for rule in owned])
        self._cut = {
            (rule.node, slot)
            for rule in owned
            for slot in rule.slots
            if graph.edges[rule.node][slot][0] not in activations
        }
        self.remaining = graph.reached_around(self._cut)
        for index in graph.leaves.values():  # A hook must see each sample's gradient.
            self.remaining |= _torch.has_gradient_hooks(graph.parameters[index]) << index  # type: ignore[arg-type]
        return coupling

    def _turn_products(self, ownership: Ownership) -> bool:
        """Take the columns of each `weight @ data` for its tokens, where samples share its rows."""
        provenance = Provenance(self.graph, self.observer.constants, rules := self._rules)
        with self._reading:
            turned: dict[TapeRule, TapeRule] = {
                rule: ColumnMatmulRule(self.graph, rule.node)
                for rule in rules
                if isinstance(rule, MatmulRule) and rule.sketches and ownership.owners(rule) is None
                if provenance.has_weight_on_left(rule)
            }
        rules[:] = [new for rule in rules if (new := turned.get(rule, rule)).slots]
        return bool(turned)

    def apply_rules(self, jacobian: Jacobian) -> None:
        """Serve the parameters that the rules cover, from the cotangents that they now hold."""
        graph, covered = self.graph, ~self.remaining
        blocks: defaultdict[Edge, list[JacobianBlock]] = defaultdict(list)
        for rule, owners in self.owned.items():
            edges = {
                s: graph.edges[rule.node][s] for s in rule.slots if (rule.node, s) in self._cut
            }
            slots = [slot for slot, edge in edges.items() if graph.reach[edge[0]] & covered]
            if slots and owners is not None:
                for slot, block in rule.blocks(owners, self.count).items():
                    if slot in slots:
                        edge, block = self._past_casts(edges[slot], block)  # type: ignore[arg-type]
                        blocks[edge].append(block)
        self._use_seeds([Seed(edge, add_blocks(parts)) for edge, parts in blocks.items()], jacobian)

    def _use_seeds(self, seeds: Sequence[Seed], jacobian: Jacobian) -> None:
        """Make blocks of the seeds at parameters, and pullbacks of those that lead to the same."""
        slow = self.graph.downstream_of(self._shared) if self._shared else ()
        groups: dict[int, list[Seed]] = {}
        for seed in seeds:
            parameters, group = self.graph.reach[seed.edge[0]] & ~self.remaining, [seed]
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

    def _use_dominators(self, parameters: int, jacobian: Jacobian) -> int:
        """Serve those of `parameters` that have a nearby dominator with owners, and return them."""
        graph, dominators = self.graph, self.graph.dominators()
        monitors: dict[Node, ElementMonitor] = {}
        chains: dict[int, list[ElementMonitor]] = defaultdict(list)
        for node, index in graph.leaves.items():
            while parameters >> index & 1 and len(chains[index]) < _NEARBY and node in dominators:
                node = dominators[node]
                outputs = enumerate(_torch.outputs_of(node))
                # A pass that began with a hook's result would run the hook again.
                if all(_is_real(o) and not self._has_hook((node, n)) for n, o in outputs):
                    chains[index].append(monitors.setdefault(node, ElementMonitor(node)))
        if not monitors:
            return 0
        on_the_way = graph.downstream_of(monitors) - monitors.keys()
        sweeps = (r for r in self._rules if isinstance(r, SweepRule) and r.node in on_the_way)
        owners_of = functools.cache(Ownership(graph, [*monitors.values(), *sweeps]).owners)
        served: defaultdict[ElementMonitor, int] = defaultdict(int)
        for index, chain in chains.items():
            if nearest := next((each for each in chain if owners_of(each) is not None), None):
                served[nearest] |= 1 << index
        for monitor, group in served.items():
            seeds = _seeds_at(monitor, owners_of(monitor), self.count)  # type: ignore[arg-type]
            jacobian.pullbacks.append(Pullback(graph, seeds, group, self.chunk_size))
        if found := sum(served.values()):
            kinds = ", ".join(sorted({kind_of(monitor.node) for monitor in served}))
            self._warn(found, "through their own module", f"no one-sweep rule applies ({kinds})")
        return found

    def _past_casts(self, edge: Edge, block: JacobianBlock) -> tuple[Edge, JacobianBlock]:
        """Move a block upstream past casts and views, which need no pullback unless hooked."""
        while (step := cross_view(edge, block)) and not any(map(self._has_hook, step.passed)):
            edge, block = step.source, step.block
        return edge, block

    def _has_hook(self, edge: Edge) -> bool:
        if _torch.serial_number(edge[0]) in self.unhooked:
            return False
        if edge not in self._hooked:
            self._hooked[edge] = _torch.has_edge_hooks(*edge)
        return self._hooked[edge]

    def _warn(self, parameters: int, where: str, reason: str) -> None:
        known = {id(p): name for name, p in self.observer.model.named_parameters()}
        chosen = [p for i in indices_in(parameters) if (p := self.graph.parameters[i]) is not None]
        names = [known.get(id(p), f"a parameter of shape {list(p.shape)}") for p in chosen]
        listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        warn_once(
            self.graph,
            f"backsweep is taking the per-sample gradients of {listed} by a batched backward pass "
            f"{where}, which is exact but slower, because {reason}.",
        )


def _seeds_at(monitor: ElementMonitor, owners: Array, count: int) -> list[Seed]:
    """Give each sample the elements that it owns of a node's cotangents."""
    present = [(n, each) for n, each in enumerate(monitor.cotangents) if each is not None]
    pieces = send(owners, present[0][1].device).split([each.numel() for _, each in present])
    return [
        Seed((monitor.node, number), MaskedBlock(cotangent, piece, count))
        for (number, cotangent), piece in zip(present, pieces, strict=True)
    ]


def _is_real(output: _torch.Output) -> bool:
    return not (output.is_nested_tensor or output.dtype.is_complex)

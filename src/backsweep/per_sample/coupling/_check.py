"""Tell coupled samples from those that merely share a value.

`Ownership` finds the values that several losses share, but samples may share a constant: a table of
positions, or a weight that was computed. Any other shared value couples them.

Batch norm is checked apart, since it may couple samples where no gradient goes.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node

from backsweep._torch import fault, leaf_of, outputs_of, uses_batch_statistics
from backsweep.per_sample._graph import LossGraph, indices_in
from backsweep.per_sample._readback import Array
from backsweep.per_sample.coupling._batch_norm import BatchNormCall, call_of, may_be_within_samples
from backsweep.per_sample.coupling._observer import SEES_BATCH_NORM, ForwardObserver
from backsweep.per_sample.coupling._provenance import Provenance
from backsweep.per_sample.coupling._sequences import crossed_sequences
from backsweep.per_sample.jacobian._sample_index import NO_OWNER
from backsweep.per_sample.ownership._measure import Ownership
from backsweep.per_sample.ownership._monitors import ChannelMonitor, ElementMonitor, NodeMonitor
from backsweep.per_sample.rules._aten import BroadcastRule
from backsweep.per_sample.rules._base import TapeRule

_COMPARED = 8  # earlier calls, which keeps a long loop linear


class Coupling:
    """Judges what the samples of `graph` share.

    Args:
        owned: those of `rules` whose tokens each have one owner, and those owners.
    """

    def __init__(
        self,
        graph: LossGraph,
        observer: ForwardObserver,
        rules: Sequence[TapeRule],
        owned: Mapping[TapeRule, Array | None],
    ) -> None:
        self.graph, self.observer, self.owned = graph, observer, owned
        self._shared = [rule for rule in rules if rule not in owned]
        self._provenance = Provenance(graph, observer.constants, rules)

    @functools.cached_property
    def coupled(self) -> list[Node]:
        """The nodes of the rules that show samples to be coupled."""
        return [r.node for r in self._shared if r.mixes_token and self._is_data(r.node)]

    def check(self) -> None:
        """Raise if samples are coupled."""
        if fault(SEES_BATCH_NORM):
            raise RuntimeError(
                f"backsweep cannot see batch norm in torch {torch.__version__}, and so cannot tell "
                "whether samples are coupled. Upgrade backsweep, or install an earlier torch."
            )
        if self.coupled:
            self._refuse(self.coupled[0])
        self._check_repeated_inputs()
        norms, owners = self._batch_norms(self.observer.batch_norms)
        nodes = *self._sources(), *self._inputs()
        sources = [ElementMonitor(node) for node in dict.fromkeys(nodes)]
        if monitors := [*norms, *sources]:
            graph = LossGraph(self.graph.losses, [], [each.node for each in monitors])
            ownership = Ownership(graph, monitors)
            for monitor, call in norms.items():
                if (found := ownership.owners(monitor)) is not None:
                    owners[call] = set(np.unique(found).tolist()) - {NO_OWNER}
                elif monitor.sketches:
                    _refuse_batch_norm(call)
            for source in sources:
                if source.sketches and ownership.owners(source) is None:
                    self._refuse(source.node)
        _check_layers(owners, len(self.graph.losses))

    def _batch_norms(
        self, calls: Sequence[BatchNormCall]
    ) -> tuple[dict[NodeMonitor, BatchNormCall], dict[BatchNormCall, set[int]]]:
        """Return monitors for the batch norms in the graph, and an empty set for each call."""
        graph, monitors = self.graph, dict[NodeMonitor, BatchNormCall]()
        owners = {call: set[int]() for call in calls}
        is_mapped = any(call.copies > 1 for call in calls)  # Then `call_of` finds none.
        for node in (*graph.edges, *graph.other_nodes):
            call = call_of(node) if calls else None
            if not (call := call or (None if is_mapped else _unobserved_call(node))):
                continue
            is_activation = node not in graph.edges or node in self._provenance.activations
            if is_activation or self._is_data(node):
                monitors[ChannelMonitor(node)], owners[call] = call, set()
            else:  # It standardises a weight.
                owners.pop(call, None)
        return monitors, owners

    def _is_data(self, node: Node | None) -> bool:
        return node in self._provenance.from_data

    @functools.cached_property
    def _from_layers(self) -> Collection[Node | None]:
        """The layers whose tokens have owners, and all that is downstream of them."""
        layers = [rule.node for rule in self.owned if not isinstance(rule, BroadcastRule)]
        return self.graph.downstream_of(layers)

    def _is_first(self, rule: TapeRule) -> bool:
        """Whether the input of `rule` has passed no such layer. Its initial state may have."""
        edges = self.graph.edges[rule.node]
        return not any(edges[slot][0] in self._from_layers for slot in rule.input_slots)

    def _sources(self) -> list[Node]:
        """Return the nodes where data first meets a parameter, and no token shows its owner."""
        owned = {rule.node for rule in self.owned}
        return [
            node
            for node, edges in self.graph.edges.items()
            if self._is_data(node)
            and node not in owned
            and not any(child in self.graph.edges and self._is_data(child) for child, _ in edges)
        ]

    def _inputs(self) -> list[Node]:
        """Return the nodes of the inputs that require grad."""
        return [n for n in self.graph.other_nodes if leaf_of(n) is not None and self._is_data(n)]

    def _check_repeated_inputs(self) -> None:
        """Raise if two first layers take the same rows of data, and give them different owners."""
        alike: defaultdict[object, list[tuple[Tensor, Array]]] = defaultdict(list)
        firsts = [
            (rule, x, rule.owners_of_input(owners))
            for rule, owners in self.owned.items()
            if owners is not None and (x := rule.x) is not None
            if self._is_first(rule)
        ]
        firsts = [
            (rule, x, owners)
            for rule, x, owners in (firsts if len(firsts) > 1 else ())
            if self._is_data(rule.node) and not self.observer.constants.holds(x)
        ]
        if crossed := crossed_sequences(self.graph, [(rule, owners) for rule, _, owners in firsts]):
            self._refuse(crossed.node)
        for rule, x, owners in firsts:
            # Equal values are a sign only if the same samples have them, in another order.
            samples = np.unique(owners[owners != NO_OWNER]).tolist()
            for key in (x.data_ptr(), x.stride()), frozenset(samples):
                earlier = alike[key, x.shape, x.dtype, x.device, len(owners)]
                if any(_disagree(owners, o) and x.equal(other) for other, o in earlier):
                    if len(x) > 1 and x.equal(x[:1].expand_as(x)):  # alike in any order
                        break
                    self._refuse(rule.node)
                earlier[:] = [*earlier[-_COMPARED:], (x, owners)]

    def _refuse(self, node: Node) -> NoReturn:
        reach = self.graph.reach.get(node, 0)
        used = {id(self.graph.parameters[index]) for index in indices_in(reach)}
        names = [name for name, p in self.observer.model.named_parameters() if id(p) in used]
        place = f"what is computed with {names[-1]}" if names else "an input"
        raise ValueError(
            f"The samples are coupled, so clipping cannot bound the influence of one: a row of "
            f"{place} reaches more than one loss. Look for batch norm in train mode, a mean over "
            "the batch, a contrastive loss, or losses that are not one for each sample. If those "
            "rows are no sample's data, register the tensor that they come from as a buffer of "
            "the recorded model."
        )


def _disagree(first: Array, second: Array) -> bool:
    return bool(((first != second) & (first != NO_OWNER) & (second != NO_OWNER)).any())


def _check_layers(owners: Mapping[BatchNormCall, set[int]], count: int) -> None:
    """Raise for a batch norm that neither its gradients nor its shapes confine to one sample.

    Args:
        owners: the samples whose gradients reach each call, no two at the same statistic.
    """
    layers: defaultdict[object, list[BatchNormCall]] = defaultdict(list)
    for call in owners:
        layers[call.layer, call.shape[1]].append(call)
    for calls in layers.values():
        seen = [owners[call] for call in calls]
        is_measured = all(seen) and len(set.union(*seen)) > 1
        if not (is_measured or may_be_within_samples(calls, count)):
            _refuse_batch_norm(calls[0])


def _unobserved_call(node: Node) -> BatchNormCall | None:
    """Return the use of batch statistics that `node` is, in a scripted or exported model."""
    if not uses_batch_statistics(node):
        return None
    shape = tuple(outputs_of(node)[0].shape)
    return BatchNormCall(shape, None, 1) if shape[0] > 1 else None  # Instance norm has one row.


def _refuse_batch_norm(call: BatchNormCall) -> NoReturn:
    raise ValueError(
        "The samples are coupled, so clipping cannot bound the influence of one: a batch norm "
        f"inside bs.record took its statistics from an input of shape {list(call.shape)}. Call "
        ".eval() on it, even if it is frozen, and keep its running statistics; or use GroupNorm, "
        "LayerNorm or InstanceNorm."
    )

"""Tell coupled samples from those that merely share a value.

A survey finds the values that several losses share, but samples may share a value that is none of
theirs: a table of positions, or a weight that was computed. A shared value couples samples if it
comes from data, and either has the batch's size or is used other than as a weight.

Batch norm is checked apart, since it may couple samples where no gradient goes.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NoReturn

from torch import Tensor, nn
from torch.autograd.graph import Node

from backsweep._torch_private import Output, outputs_of
from backsweep._torch_private.nodes import uses_batch_statistics
from backsweep.per_sample._coupling._batch_norm import (
    Call,
    call_of,
    check_calls_are_noted,
    may_be_within_samples,
)
from backsweep.per_sample._coupling._provenance import Provenance, elements_in
from backsweep.per_sample._graph import Graph, leaf_of, members
from backsweep.per_sample._owners import NOBODY
from backsweep.per_sample._ownership import Cotangents, Elements, Survey, Watch, project
from backsweep.per_sample._sites import Broadcast, Site


class Coupling:
    """Judges what the samples of `graph` share.

    Args:
        owned: the sites whose tokens each have one owner, and those owners.
    """

    def __init__(
        self,
        graph: Graph,
        model: nn.Module,
        sites: Sequence[Site],
        owned: Mapping[Site, Tensor | None],
    ) -> None:
        self.graph, self.model, self.count = graph, model, len(graph.losses)
        self.sites, self.owned = sites, owned
        self._shared = [site for site in sites if site not in owned]
        self._provenance = Provenance(graph, model, sites)

    @functools.cached_property
    def coupled(self) -> list[Node]:
        """The nodes of the sites that show samples to be coupled."""
        return [s.node for s in self._shared if s.mixes_token and self._holds_samples(s)]

    def check(self, calls: Sequence[Call]) -> None:
        """Raise if samples are coupled. `calls` are those of batch norm in the forward pass."""
        check_calls_are_noted()
        if self.coupled:
            self._refuse(self.coupled[0])
        norms, owners = self._batch_norms(calls)
        nodes = *self._unwatched_sources(), *self._doubtful_sources(), *self._inputs()
        sources = [Elements(node) for node in dict.fromkeys(nodes)]
        if watches := [*norms, *sources]:
            survey = Survey(Graph(self.graph.losses, [], [w.node for w in watches]), watches)
            for watch, call in norms.items():
                if (found := survey.owners(watch)) is not None:
                    owners[call] = set(found.unique().tolist()) - {NOBODY}
                elif watch.sketches:
                    _refuse_batch_norm(call)
            for source in sources:
                if source.sketches and survey.owners(source) is None:
                    self._refuse(source.node)
        _check_layers(owners, self.count)

    def _batch_norms(self, calls: Sequence[Call]) -> tuple[dict[Watch, Call], dict[Call, set[int]]]:
        """Return watches for the batch norms in the graph, and an empty set for each call."""
        graph, watches = self.graph, dict[Watch, Call]()
        owners = {call: set[int]() for call in calls}
        is_mapped = any(call.copies > 1 for call in calls)  # Then nodes do not bear their calls.
        for node in (*graph.edges, *graph.beyond):
            call = call_of(node) if calls else None
            if not (call := call or (None if is_mapped else _unnoted_call(node))):
                continue
            if (
                node not in graph.edges
                or node in self._provenance.activations
                or self._provenance.comes_from_data(node)
            ):
                watches[_Channels(node)], owners[call] = call, set()
            else:  # It standardises a weight.
                owners.pop(call, None)
        return watches, owners

    def _doubtful_sources(self) -> list[Node]:
        """Return the sites where data enters and samples share tokens, but maybe not elements."""
        return [
            site.node
            for site in self._shared
            if not site.mixes_token
            and site.node not in self._after_layers
            and self._holds_samples(site)
        ]

    def _holds_samples(self, site: Site) -> bool:
        is_data = self._provenance.comes_from_data(site.node)
        return is_data and (site.node in self._provenance.activations or self._fits_batch(site))

    @functools.cached_property
    def _after_layers(self) -> set[Node]:
        """The nodes downstream of a layer whose tokens have owners."""
        edges = self.graph.edges
        shown = self.graph.downstream_of(
            [s.node for s in self.owned if not isinstance(s, Broadcast)]
        )
        return {node for node in edges if any(child in shown for child, _ in edges[node])}

    def _unwatched_sources(self) -> list[Node]:
        """Return the nodes without a rule where a batch of data first meets a parameter."""
        watched = self.graph.downstream_of([site.node for site in self.sites])
        return [
            node
            for node, edges in self.graph.edges.items()
            if edges
            and node not in watched
            and not self._provenance.mapped_operands(node)
            and self._has_batch_axis(outputs_of(node)[0])
            and self._provenance.comes_from_data(node)
        ]

    def _inputs(self) -> list[Node]:
        """Return the nodes of the batch's inputs, if they require grad."""
        return [
            node
            for node in self.graph.beyond
            if (leaf := leaf_of(node)) is not None
            and not isinstance(leaf, nn.Parameter)
            and leaf.is_floating_point()
            and self._has_batch_axis(outputs_of(node)[0])
        ]

    def _fits_batch(self, site: Site) -> bool:
        """Whether the site has the batch on an axis, or as many tokens as one that samples own."""
        tokens, output = len(site.sketches[0]), outputs_of(site.node)[0]
        alike = (o for o in self.owned.values() if o is not None and len(o) == tokens)
        if any(len(owners[owners != NOBODY].unique()) > 1 for owners in alike):
            return True
        users = (n for n, edges in self.graph.edges.items() if edges and edges[0][0] is site.node)
        views = [v for n in users if elements_in(v := outputs_of(n)[0]) == elements_in(output)]
        return tokens == self.count or any(
            len(each.shape) > 2 and self._has_batch_axis(each) for each in [output, *views]
        )

    def _has_batch_axis(self, output: Output) -> bool:
        if output.is_nested_tensor or len(shape := output.shape) < 2:
            return False
        return shape[0] == self.count or (shape[0] > 1 and shape[1] == self.count)

    def _refuse(self, node: Node) -> NoReturn:
        reach = self.graph.reach.get(node, 0)
        used = {id(self.graph.parameters[index]) for index in members(reach)}
        names = [name for name, p in self.model.named_parameters() if id(p) in used]
        place = f"what is computed with {names[-1]}" if names else "an input"
        raise ValueError(
            f"The samples are coupled, so clipping cannot bound the influence of one: a row of "
            f"{place} reaches more than one loss. Look for batch norm in train mode, a mean over "
            "the batch, a contrastive loss, or losses that are not one for each sample. If those "
            "rows come from a constant that all samples share, make it a buffer of the model."
        )


class _Channels(Watch):
    """A batch norm. The numbers that share a statistic are a token."""

    def sketch(self, cotangents: Cotangents) -> Tensor:
        assert cotangents[0] is not None
        return project(cotangents[0].transpose(0, 1).flatten(1))


def _check_layers(owners: Mapping[Call, set[int]], count: int) -> None:
    """Raise for a batch norm that neither its gradients nor its shapes confine to one sample.

    Args:
        owners: the samples whose gradients reach each call, no two at the same statistic.
    """
    layers: defaultdict[object, list[Call]] = defaultdict(list)
    for call in owners:
        layers[call.layer, call.shape[1]].append(call)
    for calls in layers.values():
        seen = [owners[call] for call in calls]
        is_measured = all(seen) and len(set.union(*seen)) > 1
        if not (is_measured or may_be_within_samples(calls, count)):
            _refuse_batch_norm(calls[0])


def _unnoted_call(node: Node) -> Call | None:
    """Return the use of batch statistics that `node` is, in a scripted or exported model."""
    if not uses_batch_statistics(node):
        return None
    shape = tuple(outputs_of(node)[0].shape)
    return Call(shape, None, 1) if shape[0] > 1 else None  # Instance norm has one row.


def _refuse_batch_norm(call: Call) -> NoReturn:
    raise ValueError(
        "The samples are coupled, so clipping cannot bound the influence of one: a batch norm "
        f"inside bs.record took its statistics from an input of shape {list(call.shape)}. Call "
        ".eval() on it, even if it is frozen, and keep its running statistics; or use GroupNorm, "
        "LayerNorm or InstanceNorm."
    )

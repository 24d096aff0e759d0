"""Per-sample gradients for many cotangents of one output, as an exact Fisher needs.

Owners are found once, with a random cotangent that reaches whatever any of them does. Then one
batched pass brings all the cotangents to the sites, which is one sweep for each recurrent layer.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from backsweep import _torch
from backsweep.per_sample._graph import Graph
from backsweep.per_sample._planner import STOPS
from backsweep.per_sample._tape import Tape, planner_for, sample_jacobian
from backsweep.per_sample.jacobian._blocks import spans
from backsweep.per_sample.jacobian._jacobian import HELD_BYTES, Jacobian
from backsweep.per_sample.jacobian._pullback import Batching, largest_cotangent
from backsweep.per_sample.rules._aten import Site


class _Classes(Batching):
    message = (
        "backsweep is running one backward pass for each class, which is slower, because the graph "
        "cannot be batched: {}. kind='sampled' needs only one."
    )


def paired(output: Tensor, cotangent: Tensor) -> Tensor:
    """Return a loss for each sample, [B], whose gradient at `output` [B, ...] is `cotangent`."""
    with torch.enable_grad():
        return (output * cotangent).flatten(1).sum(1)


def folded_jacobians(
    tape: Tape,
    output: Tensor,
    mask: Tensor,
    count: int,
    cotangents: Callable[[slice], Tensor],
    parameters: Sequence[Tensor],
) -> Iterator[Jacobian]:
    """Yield the samples' Jacobian for each of `count` cotangents of `output` [B, ...].

    Args:
        mask: where any cotangent may be other than zero.
        cotangents: returns some of them, [k, B, ...].
    """
    probe = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    graph = Graph(paired(output, probe.to(output) * mask), parameters)
    planner = planner_for(tape, graph, stops=STOPS)
    cover = planner.find_cover()
    if cover.remaining:
        for index in range(count):
            losses = paired(output, cotangents(slice(index, index + 1))[0])
            yield sample_jacobian(tape, Graph(losses, parameters), parameters, stops=STOPS)
        return
    sites = [site for site, owners in cover.owned.items() if owners is not None]
    size = largest_cotangent(list(graph.edges)) * output.itemsize
    batching = _Classes(graph, list(graph.edges), max(HELD_BYTES // size, 1), count)
    bring = functools.partial(_bring_to_sites, sites, output)
    for span in spans(count, batching.chunk_size):
        stack = cotangents(span)
        batched = batching.attempt(bring, stack, functools.partial(bring, stack[0]))
        for index, cotangent in enumerate(stack):
            for site, held in zip(sites, batched or bring(cotangent), strict=True):
                site.restore({key: t[index] for key, t in held.items()} if batched else held)
            jacobian = Jacobian(len(output), parameters, output.device)
            planner.use_cover(cover, jacobian)
            yield jacobian


def _bring_to_sites(sites: Sequence[Site], output: Tensor, cotangent: Tensor) -> Any:
    """Return what each site needs for its terms, by `Site.hold`."""
    edges = [
        [GradientEdge(site.node, n) for n in range(len(_torch.outputs_of(site.node)))]
        for site in sites
    ]
    with contextlib.ExitStack() as stack:
        for site in sites:
            stack.enter_context(site.passing())
        targets = [edge for own in edges for edge in own]
        found = iter(torch.autograd.grad(output, targets, cotangent, True, allow_unused=True))
    return [site.hold([next(found) for _ in own]) for site, own in zip(sites, edges, strict=True)]

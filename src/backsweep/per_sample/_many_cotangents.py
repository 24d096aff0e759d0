"""Per-sample gradients for many cotangents of one output, as an exact Fisher needs.

Owners are found once, with a random cotangent that reaches whatever any of them does. Then one
batched pass brings all the cotangents to the rules, which is one sweep for each recurrent layer.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from backsweep import _torch
from backsweep.per_sample._graph import LossGraph
from backsweep.per_sample._planner import SLOW_PATH_ERRORS
from backsweep.per_sample._tape import Tape, planner_for
from backsweep.per_sample.jacobian._blocks import spans
from backsweep.per_sample.jacobian._jacobian import MAX_DENSE_BYTES, Jacobian
from backsweep.per_sample.jacobian._pullback import BatchedPasses, largest_cotangent
from backsweep.per_sample.rules._base import TapeRule


class _ClassPasses(BatchedPasses):
    message = (
        "backsweep is running one backward pass for each class, which is slower, because the graph "
        "cannot be batched: {}. kind='sampled' needs only one."
    )


def surrogate_losses(output: Tensor, cotangent: Tensor) -> Tensor:
    """Return a loss for each sample, [B], whose gradient at `output` [B, ...] is `cotangent`."""
    with torch.enable_grad():
        return (output * cotangent).flatten(1).sum(1)


def jacobians_per_cotangent(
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
    graph = LossGraph(surrogate_losses(output, probe.to(output) * mask), parameters)
    planner = planner_for(tape, graph, raises=SLOW_PATH_ERRORS)
    planner.measure()
    if planner.remaining:
        for index in range(count):
            losses = surrogate_losses(output, cotangents(slice(index, index + 1))[0])
            planner = planner_for(tape, LossGraph(losses, parameters), raises=SLOW_PATH_ERRORS)
            yield planner.jacobian(parameters)
        return
    rules = [rule for rule, owners in planner.owned.items() if owners is not None]
    size = largest_cotangent(list(graph.edges)) * output.itemsize
    batching = _ClassPasses(graph, list(graph.edges), max(MAX_DENSE_BYTES // size, 1), count)
    backward = functools.partial(_backward_to_rules, rules, output)
    for span in spans(count, batching.chunk_size):
        stack = cotangents(span)
        batched = batching.attempt(backward, stack, functools.partial(backward, stack[0]))
        for index, cotangent in enumerate(stack):
            for rule, captured in zip(rules, batched or backward(cotangent), strict=True):
                rule.restore({n: t[index] for n, t in captured.items()} if batched else captured)
            jacobian = Jacobian(len(output), parameters, output.device)
            planner.apply_rules(jacobian)
            yield jacobian


def _backward_to_rules(rules: Sequence[TapeRule], output: Tensor, cotangent: Tensor) -> Any:
    """Return what each rule needs for its blocks, by `TapeRule.capture`."""
    edges = [
        [GradientEdge(rule.node, n) for n in range(len(_torch.outputs_of(rule.node)))]
        for rule in rules
    ]
    with contextlib.ExitStack() as stack:
        for rule in rules:
            stack.enter_context(rule.capturing())
        targets = [edge for own in edges for edge in own]
        found = iter(torch.autograd.grad(output, targets, cotangent, True, allow_unused=True))
    return [r.capture([next(found) for _ in own]) for r, own in zip(rules, edges, strict=True)]

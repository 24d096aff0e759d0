"""The backward passes that measure ownership, which form no weight's gradient."""

import contextlib
import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from backsweep import _torch
from backsweep.per_sample._graph import LossGraph, kind_of
from backsweep.per_sample.ownership._monitors import Cotangents, NodeMonitor

Pass: TypeAlias = Callable[[Tensor], None]  # given a factor for each loss

_CANCELLED = 128  # roundings of the terms of a sum that may be left when they cancel


@contextlib.contextmanager
def observing(graph: LossGraph, monitors: Sequence[NodeMonitor]) -> Iterator[Pass]:
    """Yield a function that runs one pass, no further upstream than the last monitored node."""
    below = graph.downstream_of([monitor.node for monitor in monitors])
    last: list[tuple[NodeMonitor, slice]] = []
    targets: list[GradientEdge] = []

    def run(factors: Tensor) -> None:
        roots = [(graph.losses, factors), *(root for each in monitors for root in each.roots())]
        starts, cotangents = zip(*roots, strict=True)
        captured = torch.autograd.grad(
            starts, targets, cotangents, retain_graph=True, allow_unused=True
        )
        for monitor, span in last:
            monitor.observe(captured[span])

    with contextlib.ExitStack() as stack:
        for monitor in monitors:
            if any(child in below for child, _ in graph.edges[monitor.node]):
                stack.enter_context(monitor.hooks())
            else:
                outputs = len(_torch.outputs_of(monitor.node))
                last.append((monitor, slice(len(targets), len(targets) + outputs)))
                targets += [GradientEdge(monitor.node, number) for number in range(outputs)]
        for node, edges in graph.edges.items():
            if (kind := kind_of(node)) == "Logcumsumexp":
                _normalise_scan(node, stack)
            elif kind == "Sub" and len(edges) == 2 and _is_extreme(edges[1][0]):
                stack.enter_context(node.register_hook(_drop_cancelled_shift))
        yield run


def _is_extreme(node: Node | None) -> bool:
    """Whether `node` is a maximum or a minimum that gives one number."""
    if node is None or kind_of(node) not in ("Max", "Amax", "Min", "Amin"):
        return False
    return math.prod(_torch.outputs_of(node)[0].shape) == 1


def _drop_cancelled_shift(gradients: Cotangents, cotangents: Cotangents) -> Cotangents | None:
    """Zero the gradient of the maximum in `a - a.max()` if only rounding is left of it."""
    shift, terms = gradients[1], cotangents[0]
    if shift is None or terms is None or (precision := torch.finfo(terms.dtype)).bits < 32:
        return None
    noise = _CANCELLED * precision.eps * terms.abs().sum()
    return gradients[0], shift.masked_fill(shift.abs() < noise, 0)


def _normalise_scan(node: Node, stack: contextlib.ExitStack) -> None:
    """Have a `logcumsumexp`, which takes the log of its cotangent, round alike at every scale."""
    try:
        # A negative axis is shown without its sign.
        axis, scales = ctypes.c_int64(_torch.saved(node, "dim")).value, []
    except (AttributeError, _torch.UnsupportedTorchError):  # Group testing will serve.
        return

    def divide(cotangents: Cotangents) -> Cotangents | None:
        if (cotangent := cotangents[0]) is None or not cotangent.numel():
            return None
        scale = cotangent.abs().amax(axis, keepdim=True)
        scales.append(scale.masked_fill_(scale == 0, 1))
        return (cotangent / scale,)

    stack.enter_context(node.register_prehook(divide))
    stack.enter_context(node.register_hook(lambda g, _: (g[0] * scales.pop(),) if scales else None))

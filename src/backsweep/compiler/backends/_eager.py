"""A scan as a Python loop, for a derivative that has no kernel."""

import functools
from collections.abc import Sequence

from torch import Tensor

from backsweep.compiler.ir._graph import apply_weight
from backsweep.compiler.ir._scan import Scan


def launch(scan: Scan, inputs: Sequence[Tensor], results: Sequence[Tensor], groups: int) -> None:
    """Fill `results`, whose sums are zero. They have an axis of `groups` if any input has."""
    has_groups = [tensor.ndim > rank for tensor, rank in zip(inputs, scan.ranks, strict=True)]
    for group in range(groups):
        own = [x[group] if has else x for x, has in zip(inputs, has_groups, strict=True)]
        _loop(
            scan, [x.detach() for x in own], [x[group] if any(has_groups) else x for x in results]
        )


def _loop(scan: Scan, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    (xs, state, arguments, weights), out = scan.inputs(inputs), scan.results(results)
    steps, batch, _ = xs[0].shape
    state = [part.expand(batch, -1) for part in state]
    for time in reversed(range(steps)) if scan.reverse else range(steps):
        step = [*(x[time] for x in xs), *state]
        outputs = scan.graph(step, arguments, functools.partial(apply_weight, weights))
        ys, state, terms = scan.results([each.reshape(batch, -1) for each in outputs])
        for target, y in zip(out.ys, ys, strict=True):
            target[time] = y
        for total, term in zip(out.sums, terms, strict=True):
            total.add_(term)
    for target, part in zip(out.state, state, strict=True):
        target.copy_(part)

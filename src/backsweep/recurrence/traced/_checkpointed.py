"""A scan that keeps one state every so many steps, and repeats the rest when differentiated."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep import _torch, compiler
from backsweep.compiler import BackwardWatch, Scan
from backsweep.kernels import prefer_huge_pages
from backsweep.recurrence._linearization import sum_present
from backsweep.recurrence._shared_rules import saved_for_rule, swept_together, wanted_gradients
from backsweep.recurrence.traced._rules import (
    Adjoint,
    ScanConfig,
    mark_constant_results,
    with_saved,
)


def run_checkpointed_scan(
    scan: Scan, tensors: Sequence[Tensor], every: int, watch: BackwardWatch | None
) -> list[Tensor]:
    """As `sweep_scan`, forwards in time, for tensors to which no transform or tangent applies."""
    settings = ScanConfig(scan, watch=watch), every
    return list(_torch.apply_untransformed(_CheckpointedScan, settings, *tensors))


class _CheckpointedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[ScanConfig, int], *tensors: Tensor) -> Any:
        config, every = ctx.settings = settings
        scan = config.scan
        xs, state, arguments, weights = scan.inputs(tensors)
        (steps, batch, _), kept = xs[0].shape, list[Tensor]()
        layouts = scan.results(scan.graph.outputs).ys
        outputs = [xs[0].new_empty(steps, batch, y.elements.size, dtype=y.dtype) for y in layouts]
        for output in outputs:
            prefer_huge_pages(output)
        for pieces in zip(*(each.split(every) for each in (*xs, *outputs)), strict=True):
            kept += state
            segment = *pieces[: scan.n_x], *state, *arguments, *weights
            _, state, sums = scan.results(compiler.run_scan(scan, segment, ys=pieces[scan.n_x :]))
        ctx.present = range(len(tensors))
        ctx.save_for_backward(*tensors, *kept[scan.n_state :])
        ctx.set_materialize_grads(False)
        mark_constant_results(ctx, scan, steps, results := (*outputs, *state, *sums))
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        (config, every), wanted = ctx.settings, wanted_gradients(ctx, len(ctx.present))
        config.check(cotangents)
        scan = config.scan
        parts = slice(scan.n_x, scan.n_x + scan.n_state)
        of_ys, of_state, of_sums = scan.results(cotangents)
        of_xs: list[Sequence[tuple[Tensor, Tensor | None]]] = []  # with each piece of x
        totals: list[Tensor | None] = [None] * (len(wanted) - parts.stop)
        with saved_for_rule(ctx) as saved:
            inputs: Any = saved[: len(wanted)]
            xs, states = inputs[: scan.n_x], [*inputs[parts], *saved[len(wanted) :]]
            # The kept states have no graph, so a pass that builds one starts from the first.
            every = max(len(xs[0]), every) if torch.is_grad_enabled() else every
            steps, batch, _ = xs[0].shape
            for start, stop in reversed(swept_together(-(-steps // every), batch)):
                time, own = slice(start * every, stop * every), list(wanted)
                own[parts] = [True] * scan.n_state if start else wanted[parts]
                starts = states[start * scan.n_state : stop * scan.n_state]
                span: Any = [x[time] for x in xs], starts, inputs[parts.stop :]
                given = [*(y if y is None else y[time] for y in of_ys), *of_state, *of_sums]
                places = [position for position, want in enumerate(own) if want]
                primals = _sweep_again(config, stop - start, *span)
                adjoint = Adjoint.of(scan, primals, config.with_gaps(given), places)
                found = adjoint.gradients(own) if adjoint else [None] * len(own)
                of_xs.append([*zip(span[0], found, strict=False)])
                of_state, totals = found[parts], list(map(sum_present, totals, found[parts.stop :]))
        return None, *map(_joined, zip(*of_xs[::-1], strict=True)), *of_state, *totals


def _sweep_again(
    config: ScanConfig,
    count: int,
    xs: Sequence[Tensor],
    states: Sequence[Tensor],
    rest: Sequence[Tensor],
) -> list[Tensor | None]:
    """Return the inputs and the results of `count` segments, as if they had been one."""
    scan = config.scan
    inputs = [*xs, *states[: scan.n_state], *rest]
    if count == 1:
        return [*inputs, *with_saved(config, inputs)]
    starts = (torch.stack(list(states[part :: scan.n_state])) for part in range(scan.n_state))
    results = with_saved(config, [*(x.unflatten(0, (count, -1)) for x in xs), *starts, *rest])
    return [*inputs, *(each.flatten(0, 1) if each.ndim == 4 else None for each in results)]


def _joined(pieces: Sequence[tuple[Tensor, Tensor | None]]) -> Tensor | None:
    if all(gradient is None for _, gradient in pieces):
        return None
    return torch.cat([torch.zeros_like(x) if each is None else each for x, each in pieces])

"""Runs a scan: tensors in, tensors out, no autograd. The schedule is chosen by shape."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._warnings import warn_slow_path
from backsweep.compiler._launch import Launcher, backend_for, check_device
from backsweep.compiler._row_scan import spec_of
from backsweep.compiler.backends import _eager
from backsweep.compiler.ir._graph import Lookup, Unsupported
from backsweep.compiler.ir._scan import Scan
from backsweep.kernels import prefer_huge_pages

# Rows go in the lanes if there are enough to fill them, and no value has enough features to.
_FEWEST_ROWS, _MOST_FEATURES = 16, 8
_LONGEST_SUM = 4096  # of steps in float32, past which its rounding would show


def run_scan(
    scan: Scan, inputs: Sequence[Tensor], may_loop: bool = False, ys: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Return the `ScanResults` of the `ScanInputs`, both flat. `ys` are filled, if they are given.

    Raises:
        Unsupported: if the scan has no kernel. With `may_loop` it runs in Python, with a warning.
    """
    if scan.n_sums and inputs[0].shape[-3] > _LONGEST_SUM and (exact := _exact_sums(scan)) != scan:
        found = zip(run_scan(exact, inputs, may_loop, ys), scan.graph.outputs, strict=True)
        return [result.to(output.dtype) for result, output in found]
    groups = next(
        (x.shape[:1] for x, rank in zip(inputs, scan.ranks, strict=True) if x.ndim > rank), ()
    )
    steps, batch, _ = inputs[0].shape[-3:]
    results = list(ys)
    for position, output in enumerate(scan.graph.outputs[len(ys) :], len(ys)):
        shape = *groups, *[steps] * (position < scan.n_y), batch, output.elements.size
        make = torch.empty if position < scan.n_y + scan.n_state else torch.zeros
        results.append(make(shape, dtype=output.dtype, device=inputs[0].device))
        prefer_huge_pages(results[-1])
    if 0 in groups:
        return results
    try:
        inputs = _in_memory(inputs)
        if not groups and _is_tiny(scan, batch):
            Launcher(spec := spec_of(scan, inputs, results))(spec.tensors)
        else:
            backend = backend_for(check_device(inputs))
            backend.launch_wide(scan, inputs, results, groups[0] if groups else 1)
    except Unsupported as reason:
        if not may_loop:
            raise
        message = f"A derivative of this cell ran as a Python loop, because {reason}."
        warn_slow_path(message)
        with _torch.own_saved_tensors():
            for total in scan.results(results).sums:  # A launch may have failed after others.
                total.zero_()
            _eager.launch(scan, inputs, results, groups[0] if groups else 1)
    if scan.checks_indices and results[-1].any():
        row = int(results[-1].flatten().nonzero()[0]) % batch
        raise IndexError(
            f"The cell computes an index that is out of range, in row {row} of the batch. "
            "Run it with compile=False to see where."
        )
    return results


@functools.lru_cache(256)
def _exact_sums(scan: Scan) -> Scan:
    ys, state, sums = scan.results(scan.graph.outputs)
    wide = (replace(x, dtype=torch.promote_types(x.dtype, torch.float64)) for x in sums)
    return replace(scan, graph=replace(scan.graph, outputs=(*ys, *state, *wide)))


def _in_memory(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Write out lazy values, such as forward mode's zeros, since a kernel reads bare addresses."""
    if not _torch.is_intercepted() and _torch.are_in_memory(tensors):
        return tensors
    if not (_torch.is_only_transformed() and all(map(_torch.is_plain, tensors))):
        raise Unsupported("it runs under a tracer, or is given a tensor subclass")
    return [x if _torch.are_in_memory([x]) else x.to_dense().clone() for x in tensors]


def _is_tiny(scan: Scan, batch: int) -> bool:
    if batch < _FEWEST_ROWS or 3 in scan.weight_ranks or max(scan.graph.widths) > _MOST_FEATURES:
        return False
    return not any(isinstance(node, Lookup) for node in scan.graph.nodes)

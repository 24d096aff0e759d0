"""The schedule for tiny cells: a row in each lane, as solves have."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from backsweep.compiler._spec import Function, KernelSpec
from backsweep.compiler.autodiff._bound_function import BoundFunction
from backsweep.compiler.ir._builder import Buffer, KernelBuilder
from backsweep.compiler.ir._scan import Scan


def spec_of(scan: Scan, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> KernelSpec:
    """Return the kernel that fills `results`. There must be no groups, blocks or tables."""
    (xs, first, arguments, weights), (ys, last, sums) = scan.inputs(inputs), scan.results(results)
    steps, batch, _ = xs[0].shape
    dtype = torch.float32 if torch.float32 in scan.graph.dtypes else torch.float64
    steps_given = {"steps": torch.full((1,), steps, device=xs[0].device)}
    indexed = _named(x=xs, y=ys)
    captured = _named(argument=arguments), _named(weight=weights)
    tensors = (
        steps_given | _named(first=first, last=last, sum=sums) | indexed | captured[0] | captured[1]
    )
    step = Function(scan.graph, *map(list, captured))
    return KernelSpec(
        "a cell", _body, scan.reverse, batch, dtype, tensors, dict.fromkeys(indexed, 0), [step]
    )


def _named(**groups: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"{name} {i}": each for name, group in groups.items() for i, each in enumerate(group)}


def _body(
    builder: KernelBuilder,
    reverse: bool,
    buffers: Mapping[str, Buffer],
    functions: Sequence[BoundFunction],
) -> None:
    xs, ys, first, last, sums = (
        [buffer for key, buffer in buffers.items() if key.split()[0] == name]
        for name in ("x", "y", "first", "last", "sum")
    )
    steps = buffers["steps"].load()
    done = builder.variable(torch.zeros_like(steps))
    state, totals = (builder.variable([each.load() for each in group]) for group in (first, sums))

    def step() -> None:
        count = done.get()
        time = steps - 1 - count if reverse else count
        results = functions[0].evaluate(*(buffer.load(time) for buffer in xs), *state.get())
        flat = [each.reshape(1, -1) for each in results]
        for buffer, value in zip(ys, flat, strict=False):
            buffer.store(value, time)
        state.set(flat[len(ys) : len(ys) + len(last)])
        totals.add(flat[len(ys) + len(last) :])
        done.set(count + 1)

    builder.while_any(lambda: done.get() < steps, step)
    for buffer, value in zip((*last, *sums), (*state.get(), *totals.get()), strict=True):
        buffer.store(value)

"""The host's side of a wide cell: hoisted products for all steps at once, and the recurrence."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from backsweep import _devices
from backsweep.compiler._threads import outside_modes
from backsweep.compiler.backends._cache import in_compiler
from backsweep.compiler.backends.features._arrays import Array, ArrayProgram, Operation
from backsweep.compiler.backends.features._schedule import Stage
from backsweep.compiler.backends.gpu.wide._codegen import KernelCode, kernel_of
from backsweep.compiler.backends.gpu.wide._layout import Layout, Lifetime, Part
from backsweep.compiler.backends.gpu.wide._memory import BlockMemory
from backsweep.compiler.backends.gpu.wide._routines import WARPS
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.ir._scan import Scan
from backsweep.compiler.ir._straight_line import StraightLine
from backsweep.kernels import send
from backsweep.kernels.triton import _runtime, _variants

_BLOCK_BYTES = 1 << 28  # of the values between the stages. A longer sequence goes in blocks.
# A fused product and sum would round differently from the cell's own loop.
OPTIONS = _runtime.COMPILER_OPTIONS | {"enable_fp_fusion": False, "num_warps": WARPS}


@functools.lru_cache(256)
def layout_of(scan: Scan) -> Layout | str:
    """Return its layout, or why it has none."""
    ys, state, terms = scan.results(scan.graph.outputs)
    # The terms of a sum are kept as further outputs, so that their steps need not go in order.
    scan = replace(scan, graph=replace(scan.graph, outputs=(*ys, *terms, *state)), n_sums=0)
    try:
        return Layout(ArrayProgram(outside_modes(StraightLine, scan)))
    except Unsupported as reason:
        return str(reason)


def launch(scan: Scan, inputs: Sequence[Tensor], results: Sequence[Tensor], groups: int) -> None:
    """Fill `results`, whose sums are zero. They have an axis of `groups` if any input has."""
    (steps, batch, _), device = inputs[0].shape[-3:], inputs[0].device
    if _runtime.INTERPRETED and not _devices.emulation_of(device):
        raise Unsupported(
            "TRITON_INTERPRET is set, and the interpreter cannot reach a GPU's memory"
        )
    if isinstance(layout := layout_of(scan), str):
        raise Unsupported(layout)

    def grouped(tensors: Sequence[Tensor], ranks: Sequence[int]) -> list[Tensor]:
        return [
            x.detach() if x.ndim > n else x.detach()[None]
            for x, n in zip(tensors, ranks, strict=True)
        ]

    xs, state, arguments, weights = scan.inputs(grouped(inputs, scan.ranks))
    ranks = [3 if position < scan.n_y else 2 for position in range(len(results))]
    ys, last, sums = scan.results(grouped(results, ranks))
    step_bytes = groups * batch * layout.token_bytes + sum(each.nbytes for each in sums)
    starts = range(0, steps, length := max(_BLOCK_BYTES // (step_bytes + 1), 1))
    with _runtime.launching_on(device), _devices.without_autocast():
        for start in reversed(starts) if scan.reverse else starts:
            given, found = ([x[:, start : start + length] for x in each] for each in (xs, ys))
            terms = [x.new_empty(groups, given[0].shape[1], *x.shape[1:]) for x in sums]
            tensors = [*given, *state, *arguments, *weights, *found, *terms, *last]
            _Block(layout, BlockMemory(layout, tensors, groups)).run()
            for total, own in zip(sums, terms, strict=True):
                total += own.sum(1, dtype=total.dtype)
            state = last


class _Block:
    """The launches of consecutive steps."""

    def __init__(self, layout: Layout, memory: BlockMemory) -> None:
        self._layout, self._memory, self._device = layout, memory, memory.device
        self._steps, self._rows = memory.steps, memory.groups * memory.batch
        self._alive: list[Tensor] = []

    def run(self) -> None:
        layout = self._layout
        self._hoisted(Stage.BEFORE)
        if self._is_stepwise():
            step = [self._one_step(part) for part in layout.parts(Stage.RECURRENCE)]
            for done in range(self._steps):
                for launch in step:
                    launch(done)
        else:
            self._memory.pack_weights()
            for part in layout.parts(Stage.RECURRENCE, True):
                assert isinstance(part, KernelCode)
                self._kernel(part, (self._rows, layout.tiles, 1), self._steps)(0)
        self._hoisted(Stage.AFTER)
        self._memory.store_last_state()

    def _is_stepwise(self) -> bool:
        """As for a layer: a persistent program reads all the weights at each step, for one row."""
        if not (products := self._layout.weights):
            return False
        weights = sum(len(x.write.places) * packed.size for x, packed in products.items())
        waves = math.ceil(self._rows / _runtime.gpu_of(self._device).multiprocessors)
        name = str(next(iter(products.values())).dtype).removeprefix("torch.")
        return waves * weights > len(products) * _variants.ARITHMETICS[name].streamed_weights

    def _hoisted(self, stage: Stage) -> None:
        for part in self._layout.parts(stage):
            if isinstance(part, Operation):
                memory = self._memory
                _multiply(
                    memory.lines(part), memory.weight(part), memory.array(part.write.array)[0]
                )
            else:
                self._kernel(part, (self._rows * self._steps, 1, 1), 1)(0)

    def _one_step(self, part: Part) -> Callable[[int], None]:
        if isinstance(part, KernelCode):
            return self._kernel(part, (self._rows, 1, 1), 1)
        weight, is_reversed = self._memory.weight(part), self._layout.scan.reverse

        def by_step(array: Array, tensor: Tensor) -> Sequence[Tensor]:
            """Return what each step uses, or a few that the steps use in turn."""
            parts: Sequence[Tensor] = tensor.split(1)
            is_token = self._layout.lifetimes[array] is Lifetime.TOKEN
            return parts[::-1] if is_token and is_reversed else parts

        sources = by_step(part.reads[0].array, self._memory.lines(part))
        targets = by_step(part.write.array, self._memory.array(part.write.array)[0])
        return lambda done: _multiply(
            sources[done % len(sources)], weight, targets[done % len(targets)]
        )

    def _kernel(
        self, code: KernelCode, grid: tuple[int, int, int], steps: int
    ) -> Callable[[int], None]:
        regions = send(np.array([*map(self._memory.region, code.regions)], np.int64), self._device)
        self._alive.append(regions)  # Later launches know it by its address alone.
        arguments = self._layout.constant(id(code), code.words, None, self._device), regions
        scalars = self._memory.batch, self._rows, steps
        kernel = kernel_of(code.source)
        call = _runtime.KernelLaunch(kernel, grid, self._device, arguments, scalars, OPTIONS)
        return in_compiler("Triton")(_runtime.repeated(call))


def _multiply(lines: Tensor, weight: Tensor, target: Tensor) -> None:
    (copies, depth, width), (steps, groups, *_) = weight.shape, target.shape
    if copies == 1:
        torch.mm(lines.reshape(-1, depth), weight[0], out=target.view(-1, width))
    else:
        product = torch.bmm(lines.transpose(0, 1).reshape(groups, -1, depth), weight)
        target.copy_(product.view(groups, steps, *target.shape[2:]).transpose(0, 1))

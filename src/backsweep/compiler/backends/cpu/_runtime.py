"""The CPU back end as `_launch` sees it: run a kernel on PyTorch's threads."""

import functools
from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from backsweep.compiler._spec import KernelSpec
from backsweep.compiler.backends.cpu import _row_scan
from backsweep.compiler.backends.cpu._interrupts import handling_signals
from backsweep.compiler.backends.cpu._jit import kernel_for
from backsweep.compiler.backends.cpu._matmul import padded_shape
from backsweep.compiler.backends.cpu.wide import _launch as wide
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.ir._scan import Scan
from backsweep.kernels import CannotCompile, refuse_if_forced, requested_backend, thread_count
from backsweep.kernels.cpu import run_on_threads


def launch(spec: KernelSpec) -> list[Tensor]:
    """Return the wanted gradients."""
    kernel = kernel_for(spec)
    tasks = min(thread_count(), -(-spec.batch // kernel.lanes))
    frames = torch.empty(tasks, kernel.frame_bytes, dtype=torch.uint8, device="cpu")
    header = [frames.data_ptr(), spec.batch, tasks, 0, 0, tasks]
    context = _DescriptorWriter(tasks, kernel.lanes, header)
    spec.bind(context)
    words = array("q", context.words)
    with handling_signals(words):
        run_on_threads(kernel.address, tasks, words.buffer_info()[0])
    return [read() for read in context.gradients]


def launch_scan(
    scan: Scan, inputs: Sequence[Tensor], results: Sequence[Tensor], groups: int, in_rows: bool
) -> None:
    """Fill `results`, with a row in each lane or else with features."""
    if in_rows:
        launch(_row_scan.spec_of(scan, inputs, results))
        return
    try:
        wide.launch(scan, inputs, results, groups)
    except CannotCompile as error:
        refuse_if_forced(requested_backend(), str(error))
        raise Unsupported(f"there are no CPU kernels: {error}") from None


def _summed(total: Tensor) -> Tensor:
    return total if len(total) == 1 else total.sum(0, keepdim=True)


class _DescriptorWriter:
    """A `Binder` that appends a `Descriptor` for each buffer to `words`."""

    def __init__(self, tasks: int, lanes: int, header: list[int]) -> None:
        self.words, self._tasks, self._lanes = header, tasks, lanes
        self.gradients: list[Callable[[], Tensor]] = []
        self._alive: list[Tensor] = []

    def buffer(self, tensor: Tensor, is_indexed: bool) -> None:
        shape, strides = tensor.shape, tensor.stride()
        indices = (strides[1], shape[1]) if is_indexed else (0, 1)
        self.words += tensor.data_ptr(), 0, strides[0] * (shape[0] > 1), *indices, strides[-1]

    def gradient_buffer(self, argument: Tensor) -> None:
        if len(argument) > 1:
            total = argument.new_zeros(argument.shape, dtype=torch.float64)
            self.gradients.append(lambda: total)
            self.buffer(total, False)
        else:
            total = self._for_each_task(argument, argument.shape[1:])
            self.gradients.append(functools.partial(_summed, total))

    def matrix(self, weight: Tensor, is_trained: bool) -> None:
        weight = weight.detach()
        self._alive += (layouts := [weight.T.contiguous(), weight.contiguous()])
        for layout in layouts:
            self.words += layout.data_ptr(), 0, 0, 0, 0, 0
        if not is_trained:
            self.words += 0, 0, 0, 0, 0, 0
            return
        rows, columns = weight.shape
        total = self._for_each_task(weight, padded_shape(rows, columns, self._lanes))

        def read() -> Tensor:
            strides = (total.shape[2], 1) if rows < columns else (1, total.shape[2])
            return torch.empty_like(weight).copy_(_summed(total).as_strided(weight.shape, strides))

        self.gradients.append(read)

    def _for_each_task(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        total = like.new_zeros(self._tasks, *shape, dtype=torch.float64)
        self.words += total.data_ptr(), total.stride(0), 0, 0, 1, 1
        return total

"""The CPU back end as `_launch` sees it: run a kernel on PyTorch's threads."""

from array import array
from collections.abc import Container, Sequence

from torch import Tensor

from backsweep.compiler._spec import KernelSpec, Key
from backsweep.compiler.backends.cpu._interrupts import handling_signals
from backsweep.compiler.backends.cpu._jit import kernel_for
from backsweep.compiler.backends.cpu.wide import _launch as wide
from backsweep.compiler.backends.rows._launcher import RowLauncher
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.ir._scan import Scan
from backsweep.kernels import CannotCompile, refuse_if_forced, requested_backend, thread_count
from backsweep.kernels.cpu import run_on_threads


class Launcher(RowLauncher):
    def __init__(self, spec: KernelSpec, constants: Container[Key]) -> None:
        self._kernel = kernel = kernel_for(spec)
        super().__init__(spec, constants, kernel.frame_bytes, kernel.lanes)

    def tasks(self, rows: int, task_bytes: int) -> int:
        lanes = self._kernel.lanes
        return 1 if rows <= lanes else min(thread_count(), -(-rows // lanes))

    def run(self, context: "array[int]", tasks: int) -> None:
        with handling_signals(context):
            run_on_threads(self._kernel.address, tasks, context.buffer_info()[0])


def launch_wide(
    scan: Scan, inputs: Sequence[Tensor], results: Sequence[Tensor], groups: int
) -> None:
    """Fill `results`, with features in the lanes."""
    try:
        wide.launch(scan, inputs, results, groups)
    except CannotCompile as error:
        refuse_if_forced(requested_backend(), str(error))
        raise Unsupported(f"there are no CPU kernels: {error}") from None

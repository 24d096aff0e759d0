"""The CPU back end as `_launch` sees it: run a kernel on PyTorch's threads."""

from collections.abc import Sequence

from torch import Tensor

from backsweep.compiler.backends.cpu import _row_scan
from backsweep.compiler.backends.cpu._launcher import Launcher as Launcher
from backsweep.compiler.backends.cpu.wide import _launch as wide
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.ir._scan import Scan
from backsweep.kernels import CannotCompile, refuse_if_forced, requested_backend


def launch_scan(
    scan: Scan, inputs: Sequence[Tensor], results: Sequence[Tensor], groups: int, in_rows: bool
) -> None:
    """Fill `results`, with a row in each lane or else with features."""
    if in_rows:
        spec = _row_scan.spec_of(scan, inputs, results)
        Launcher(spec, ())(spec.tensors, None)
        return
    try:
        wide.launch(scan, inputs, results, groups)
    except CannotCompile as error:
        refuse_if_forced(requested_backend(), str(error))
        raise Unsupported(f"there are no CPU kernels: {error}") from None

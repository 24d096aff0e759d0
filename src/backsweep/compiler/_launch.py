"""Choose the back end for a kernel, and run the kernel there.

A back end is a module with `kernel_for`, `launch` and `launch_scan`. Only the CPU has one.
"""

from collections.abc import Iterable
from types import ModuleType

from torch import Tensor

from backsweep.compiler._spec import KernelSpec
from backsweep.compiler.ir._graph import Unsupported
from backsweep.kernels import cpu_obstacle, refuse_if_forced, requested_backend, summary


def precompile(spec: KernelSpec) -> None:
    """Compile `spec`, of whose tensors only the layouts matter, or raise `Unsupported`."""
    _backend_for(spec).kernel_for(spec)


def launch(spec: KernelSpec) -> list[Tensor]:
    """Return the gradients that `spec` wants, in the order of its functions' `tensors`."""
    return _backend_for(spec).launch(spec)  # type: ignore[no-any-return]


def check_device(tensors: Iterable[Tensor]) -> None:
    """Raise `Unsupported` unless the device of `tensors` has a back end. Ask before tracing."""
    for tensor in tensors:
        if not tensor.is_cpu:
            raise Unsupported(
                f"compile=True has kernels for the CPU only, and its tensors are on {tensor.device}"
                " (leave compile=True out, or move a small model to the CPU)"
            )


def _backend_for(spec: KernelSpec) -> ModuleType:
    check_device([*spec.per_row.values(), *spec.indexed.values()])
    return cpu_backend()


def cpu_backend() -> ModuleType:
    """Raises `Unsupported` if the CPU's kernels cannot be had."""
    if not (reason := cpu_obstacle()):
        try:
            from backsweep.compiler.backends.cpu import _runtime  # Numba is slow to import.
        except (ImportError, AttributeError) as error:
            reason = f"they fail to load ({summary(error)}); reinstall numba and llvmlite"
        else:
            return _runtime
    refuse_if_forced(requested_backend(), reason)
    raise Unsupported(f"there are no CPU kernels: {reason}")

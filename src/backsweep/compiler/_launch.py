"""Run a job as a CPU kernel."""

from types import ModuleType

from torch import Tensor

from backsweep.compiler._spec import KernelSpec
from backsweep.compiler.ir._graph import Unsupported
from backsweep.kernels import cpu_obstacle, refuse_if_forced, requested_backend, summary


def precompile(spec: KernelSpec) -> None:
    """Compile `spec`, of whose tensors only the layouts matter, or raise `Unsupported`."""
    _cpu().kernel_for(spec)


def launch(spec: KernelSpec) -> list[Tensor]:
    """Return the gradients that `spec` wants, in the order of its functions' `tensors`."""
    gradients: list[Tensor] = _cpu().launch(spec)
    return gradients


def _cpu() -> ModuleType:
    if not (obstacle := cpu_obstacle()):
        try:
            from backsweep.compiler.backends import cpu  # Numba is slow to import.
        except (ImportError, AttributeError) as error:
            obstacle = f"they fail to load ({summary(error)}); reinstall numba and llvmlite"
        else:
            return cpu
    refuse_if_forced(requested_backend(), obstacle)
    raise Unsupported(f"there are no CPU kernels: {obstacle}")

"""Run a job as a CPU kernel."""

from types import ModuleType

from torch import Tensor

from backsweep.compiler._spec import Job
from backsweep.compiler.ir._graph import Unsupported
from backsweep.kernels import cpu_obstacle, refuse_if_forced, requested_backend, summary


def prepare(job: Job) -> None:
    """Compile `job`, of whose tensors only the layouts matter, or raise `Unsupported`."""
    _cpu().kernel_for(job)


def launch(job: Job) -> list[Tensor]:
    """Return the gradients that `job` wants, in the order of its functions' `tensors`."""
    gradients: list[Tensor] = _cpu().launch(job)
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

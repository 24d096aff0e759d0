"""Run a job on the device that its tensors are on."""

from torch import Tensor

from backsweep.fusion import _cuda
from backsweep.fusion._graph import Unsupported
from backsweep.fusion._job import Job


def prepare(job: Job) -> None:
    """Compile `job`, of whose tensors only the layouts matter, or raise `Unsupported`."""
    if job.device.type == "cpu":
        from backsweep.fusion import cpu  # Numba is slow to import.

        cpu.kernel_for(job)
    elif job.device.type != "cuda":
        raise Unsupported(f"there are no kernels for {job.device.type}")


def launch(job: Job) -> list[Tensor]:
    """Return the gradients that `job` wants, in the order of its functions' `tensors`."""
    if job.device.type == "cpu":
        from backsweep.fusion import cpu

        return cpu.launch(job)
    prepare(job)
    return _cuda.launch(job)

"""Time, memory, and what the hardware can do."""

import ctypes
import gc
import re
import statistics
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from backsweep.cli._comparison import time_in_turns

Job: TypeAlias = Callable[[], object]


class Ratio(NamedTuple):
    """The quartiles of a ratio over the rounds."""

    low: float
    median: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"


def seconds(device: torch.device, *jobs: Job, rounds: int = 15) -> list[list[float]]:
    return time_in_turns(jobs, device, rounds, turn=0.05 if device.type == "cpu" else 0.02)


def ratio(numerators: list[float], denominators: list[float]) -> Ratio:
    ratios = (a / b for a, b in zip(numerators, denominators, strict=True))
    return Ratio(*statistics.quantiles(ratios, n=4))


def milliseconds(times: list[float]) -> str:
    return f"{1e3 * statistics.median(times):.2f}"


def relative_error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found - exact).norm() / exact.norm())


def large_matmul(device: torch.device) -> tuple[Job, float]:
    """Return a float32 product that runs at the machine's peak, and its operations."""
    size = 1536 if device.type == "cpu" else 4096
    a, b, product = torch.randn(3, size, size, device=device)
    return lambda: torch.mm(a, b, out=product), 2 * size**3


def peak_bytes(device: torch.device, job: Job) -> int:
    """Return the most memory that `job` adds. On the CPU this needs Linux and glibc."""
    job()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return torch.cuda.max_memory_allocated(device) - before
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    job()
    return _resident("VmHWM") - before


class _LiveTensors(TorchDispatchMode):
    """Counts the bytes of every storage that an operation makes, for as long as it lives."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        for each in result if isinstance(result, tuple | list) else [result]:
            if (
                isinstance(each, torch.Tensor)
                and (storage := each.untyped_storage()) not in self._known
            ):
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def live_bytes(device: torch.device, job: Job) -> int:
    """Return the peak of `job`'s own tensors, for jobs too small for `peak_bytes` on a CPU."""
    if device.type == "cuda":
        return peak_bytes(device, job)
    with _LiveTensors() as tensors:
        job()
    return tensors.peak


def retained_bytes(job: Job) -> int:
    """Return the resident memory that a second run of `job` leaves behind. This needs Linux."""
    job()
    before = _resident("VmRSS")
    job()
    return _resident("VmRSS") - before


def _resident(name: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", status)[0])

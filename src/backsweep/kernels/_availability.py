"""Whether the CPU kernels, cuDNN and Triton can run here. An *obstacle* is why one cannot."""

import functools
import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import torch

from backsweep import _devices
from backsweep._warnings import SlowPathWarning

T = TypeVar("T")

_OLDEST_TRITON = (3, 6)


class CannotCompile(Exception):
    """Why a native routine is missing, as a clause that follows "because"."""


def summary(error: Exception) -> str:
    """Return an error in one line. Those of compilers run to pages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])[:300]}"


@functools.cache
def _load() -> ModuleType | str:
    try:
        cpu = importlib.import_module("backsweep.kernels.cpu")  # Numba is slow to import.
        cpu.host_target()
    except Exception as error:  # of any kind: this loads LLVM and looks into torch's library
        return f"they fail to load ({summary(error)}); reinstall numba, llvmlite and torch"
    if importlib.import_module("numba").config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT turns off their compiler; unset it"
    return cpu


def cpu_obstacle() -> str | None:
    """Return why the CPU kernels cannot load, and the remedy; or None if they can."""
    return loaded if isinstance(loaded := _load(), str) else None


def refuse_if_forced(backend: str, obstacle: str, cause: Exception | None = None) -> None:
    if backend == "cpu":
        raise RuntimeError(
            f"backend('cpu') cannot run the CPU kernels: {obstacle}. "
            "Or use backend('auto') or backend('reference')."
        ) from cause


def try_cpu(backend: str, work: Callable[[ModuleType], T]) -> T | None:
    """Return `work(kernels.cpu)`. If those cannot load or compile, warn and return None.

    Args:
        backend: as requested. `"cpu"` raises instead.
    """
    obstacle, cause = _load(), None
    if not isinstance(obstacle, str):
        try:
            return work(obstacle)
        except CannotCompile as error:
            obstacle, cause = str(error), error
    refuse_if_forced(backend, obstacle, cause)
    warnings.warn(
        f"backsweep is running in plain torch, which is slow, without its CPU kernels: {obstacle}. "
        "To accept that in silence, use bs.backend('reference').",
        SlowPathWarning,
        stacklevel=1,
    )
    return None


def cudnn_serves(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch's layers would call cuDNN."""
    return _devices.is_cuda(device) and torch.backends.cudnn.enabled and _has_cudnn(device, dtype)


@functools.cache
def _has_cudnn(device: torch.device, dtype: torch.dtype) -> bool:
    version = _devices.cudnn_version(device)
    if version is None or dtype != torch.bfloat16:
        return version is not None
    return bool(version >= 91300 and _devices.capability(device) >= (8, 0))


def triton_obstacle(device: torch.device) -> str | None:
    """Return why the kernels cannot serve `device`, and the remedy; or None if they can."""
    if _devices.emulation_of(device):
        return None
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error}); it comes with PyTorch's CUDA builds for Linux"
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        return f"Triton {triton.__version__} is installed; install 3.6 or later"
    if triton.knobs.runtime.interpret and (device.type == "cpu" or _devices.is_cuda(device)):
        return None
    if not _devices.is_nvidia(device):
        return "the kernels need an NVIDIA GPU, or TRITON_INTERPRET=1 to be emulated on a CPU"
    return _gpu_obstacle(device)


@functools.cache
def _gpu_obstacle(device: torch.device) -> str | None:
    import triton

    major, minor = _devices.capability(device)
    if major < 8:
        return f"the kernels need compute capability 8.0, and this GPU has {major}.{minor}"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # of any kind: Triton builds and loads a C module here
        return f"Triton cannot start ({error}); it needs a C compiler and Python's headers"
    return None

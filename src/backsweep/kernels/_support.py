"""What cuDNN and Triton can serve on this machine."""

import functools

import torch

from backsweep import _devices

_LEAST_VERSION = (3, 6)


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
    if tuple(map(int, triton.__version__.split(".")[:2])) < _LEAST_VERSION:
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

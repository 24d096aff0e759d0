"""What kind a device is, and what it can do. No other module tests for CUDA.

The tests run the CUDA branches on a device of their own, which they declare with `emulate_cuda`.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

CUDA = "cuda"


class Emulation(NamedTuple):
    """What a device that emulates CUDA has in place of NVIDIA's libraries."""

    cudnn_version: int
    sweeps: Any  # the `Kernels` that stand in for Triton's
    driver: Any  # for libcuda
    machine_code: Callable[[str, tuple[int, int]], bytes]  # from LLVM IR to what that loads


_emulations: dict[str, Emulation] = {}


def emulate_cuda(device_type: str, emulation: Emulation) -> None:
    """Drive `device_type` as CUDA. Its module in torch must answer as `torch.cuda` does."""
    _emulations[device_type] = emulation


def emulation_of(device: torch.device) -> Emulation | None:
    return _emulations.get(device.type)


def is_cuda(device: torch.device) -> bool:
    """Whether `device` is driven as CUDA is. ROCm's GPUs are."""
    return device.type == CUDA or device.type in _emulations


def kind(device: torch.device) -> str:
    """Return the type that `device` is driven as, for reports."""
    return CUDA if is_cuda(device) else device.type


def is_nvidia(device: torch.device) -> bool:
    return is_cuda(device) and not torch.version.hip


def current_cuda() -> torch.device | None:
    """Return what `device="cuda"` means, or None if this machine has no such device."""
    device = torch.device(next(iter(_emulations), CUDA))
    return device if torch.get_device_module(device).is_available() else None


def cuda_devices() -> list[torch.device]:
    """Return this machine's CUDA devices."""
    if (current := current_cuda()) is None:
        return []
    count = torch.get_device_module(current).device_count()
    return [torch.device(current.type, index) for index in range(count)]


def cudnn_version(device: torch.device) -> int | None:
    """Return the version of the cuDNN that serves `device`, such as 91300; or None."""
    if emulation := emulation_of(device):
        return emulation.cudnn_version
    return torch.backends.cudnn.version() if is_nvidia(device) else None


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` is being recorded in a CUDA graph."""
    return device.type == CUDA and torch.cuda.is_current_stream_capturing()


def capability(device: torch.device) -> tuple[int, int]:
    """Return a CUDA device's compute capability."""
    major, minor = torch.get_device_module(device).get_device_capability(device)
    return major, minor


def name(device: torch.device) -> str:
    """Return a CUDA device's model."""
    return str(torch.get_device_module(device).get_device_name(device))


def properties(device: torch.device) -> Any:
    """Return what `torch.cuda.get_device_properties` does for a CUDA device."""
    return torch.get_device_module(device).get_device_properties(device)


def as_current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make a CUDA device the one that kernels are launched on."""
    return torch.get_device_module(device).device(device)  # type: ignore[no-any-return]


def stream(device: torch.device) -> int:
    """Return the driver's handle of the stream that a CUDA device's work goes to."""
    return int(torch.get_device_module(device).current_stream(device).cuda_stream)


def default_generator(device: torch.device) -> torch.Generator:
    """Return what the CPU or a CUDA device draws from, unless it is given a generator."""
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]  # type: ignore[no-any-return]


def multiplies_in_tf32() -> bool:
    """Whether the user lets CUDA round the operands of float32 products to TF32."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


@contextlib.contextmanager
def fork_rng(devices: Iterable[torch.device]) -> Iterator[None]:
    """Restore the random state of the CPU, and of `devices`, when the block ends."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in set(devices):
            if device.type not in ("cpu", "meta"):
                module = torch.get_device_module(device)
                stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Turn it off for the CPU and for CUDA."""
    with contextlib.ExitStack() as stack:
        for each in filter(torch.is_autocast_enabled, ("cpu", CUDA, *_emulations)):
            stack.enter_context(torch.autocast(each, enabled=False))
        yield


class RandomState:
    """That of the default generators of the CPU and of `device`, at one moment."""

    def __init__(self, device: torch.device) -> None:
        generators = torch.default_generator, default_generator(device)
        self._states = {each: each.get_state() for each in generators}

    def has_changed(self) -> bool:
        return not all(each.get_state().equal(state) for each, state in self._states.items())

    def restore(self) -> None:
        for generator, state in self._states.items():
            generator.set_state(state)


def seed_cuda(seed: int) -> None:
    """Seed every CUDA device's default generator."""
    if device := current_cuda():
        torch.get_device_module(device).manual_seed_all(seed)

"""Choose the back end for a kernel, and run the kernel there.

A back end is a module with `Launcher` and `launch_wide`. The CPU has one, and NVIDIA's GPUs.
"""

import importlib
from collections.abc import Container, Iterable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from backsweep import _devices
from backsweep.compiler._spec import KernelSpec, Key
from backsweep.compiler.ir._graph import Unsupported
from backsweep.kernels import (
    cpu_obstacle,
    refuse_if_forced,
    requested_backend,
    summary,
    triton_obstacle,
)


class Launcher:
    """A kernel, ready to run again and again on tensors like those of `spec`.

    Args:
        constants: the keys of the tensors that it keeps. Each launch is given the others.

    Raises:
        Unsupported: if it cannot be compiled, or a driver refuses it.
    """

    def __init__(self, spec: KernelSpec, constants: Container[Key] = ()) -> None:
        self._launch = backend_for(check_device(spec.tensors.values())).Launcher(spec, constants)

    def __call__(
        self, tensors: Mapping[Any, Tensor], groups: int | None = None
    ) -> dict[str, Tensor]:
        """Return the wanted gradients. Lengths, strides and the use of groups may differ."""
        return self._launch(tensors, groups)  # type: ignore[no-any-return]


def check_device(tensors: Iterable[Tensor]) -> torch.device:
    """Return the one device of `tensors`, if that has a back end. Ask before tracing.

    Raises:
        Unsupported: otherwise.
    """
    device, *others = dict.fromkeys(each.device for each in tensors)
    if others:  # A kernel would read a bare address.
        raise Unsupported(f"its tensors are on both {device} and {others[0]}")
    if device.type == "cpu":
        return device
    if not _devices.is_nvidia(device):
        raise Unsupported(
            f"compile=True has kernels for CPUs and NVIDIA GPUs, and its tensors are on {device} "
            "(leave compile=True out, or move a small model to the CPU)"
        )
    if reason := triton_obstacle(device):
        raise Unsupported(f"there are no GPU kernels: {reason}")
    if _devices.is_capturing(device):
        raise Unsupported("it is being captured in a CUDA graph")
    return device


def backend_for(device: torch.device) -> ModuleType:
    """Raises `Unsupported` if the kernels of a device that `check_device` passes cannot be had."""
    name = "CPU" if device.type == "cpu" else "GPU"
    if not (reason := cpu_obstacle()):  # Both emit their code through Numba's LLVM.
        try:  # Numba is slow to import.
            return importlib.import_module(f"backsweep.compiler.backends.{name.lower()}._runtime")
        except (ImportError, AttributeError) as error:
            reason = f"they fail to load ({summary(error)}); reinstall numba and llvmlite"
    refuse_if_forced(requested_backend(), reason)
    raise Unsupported(f"there are no {name} kernels: {reason}")

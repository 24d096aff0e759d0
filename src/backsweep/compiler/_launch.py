"""Choose the back end for a kernel, and run the kernel there.

A back end is a module with `Launcher` and `launch_scan`. Only the CPU has one.
"""

from collections.abc import Container, Iterable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor

from backsweep.compiler._spec import KernelSpec, Key
from backsweep.compiler.ir._graph import Unsupported
from backsweep.kernels import cpu_obstacle, refuse_if_forced, requested_backend, summary


class Launcher:
    """A kernel, ready to run again and again on tensors like those of `spec`.

    Args:
        constants: the keys of the tensors that it keeps. Each launch is given the others.

    Raises:
        Unsupported: if it cannot be compiled.
    """

    def __init__(self, spec: KernelSpec, constants: Container[Key] = ()) -> None:
        check_device(spec.tensors.values())
        self._launch = cpu_backend().Launcher(spec, constants)

    def __call__(
        self, tensors: Mapping[Any, Tensor], groups: int | None = None
    ) -> dict[str, Tensor]:
        """Return the wanted gradients. Lengths, strides and the use of groups may differ."""
        return self._launch(tensors, groups)  # type: ignore[no-any-return]


def check_device(tensors: Iterable[Tensor]) -> None:
    """Raise `Unsupported` unless the device of `tensors` has a back end. Ask before tracing."""
    for tensor in tensors:
        if not tensor.is_cpu:
            raise Unsupported(
                f"compile=True has kernels for the CPU only, and its tensors are on {tensor.device}"
                " (leave compile=True out, or move a small model to the CPU)"
            )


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

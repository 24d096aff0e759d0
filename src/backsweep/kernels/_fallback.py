"""The CPU kernels where they load and compile, and plain torch where they do not."""

import functools
import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from backsweep._warnings import SlowPathWarning
from backsweep.kernels import _reference

T = TypeVar("T")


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


class CpuSweeps:
    """The `Kernels` of a CPU. A routine compiles at its first use, before any result is written."""

    def __init__(self, backend: str) -> None:
        self._backend = backend

    def forward(self, *operands: Any) -> None:
        self._run("forward", operands)

    def tangent(self, *operands: Any) -> None:
        self._run("tangent", operands)

    def adjoint(self, *operands: Any) -> None:
        self._run("adjoint", operands)

    def scan(self, *operands: Any) -> None:
        _reference.scan(*operands)

    def _run(self, name: str, operands: tuple[Any, ...]) -> None:
        if not try_cpu(self._backend, lambda cpu: getattr(cpu, name)(*operands) or True):
            getattr(_reference, name)(*operands)

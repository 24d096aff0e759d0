"""Marking functions as Triton code and launching them, on a GPU and in the interpreter."""

import contextlib
import functools
import hashlib
import linecache
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from backsweep import _devices
from backsweep.kernels.triton._variants import Gpu

Function = TypeVar("Function")

INTERPRETED: bool = triton.knobs.runtime.interpret

_SIZES = "steps", "batch", "tokens", "set_rows", "units", "outputs", "width", "done"

COMPILER_OPTIONS = {
    "enable_fp_fusion": True,  # Triton 3.9 warns if this is left to its default
    "maxnreg": 255,  # left free, ptxas can settle for 32 registers and spill the rest
}


def kernel(function: Any) -> Any:
    """Mark an entry point. It is compiled once for all sizes."""
    return triton.jit(function, do_not_specialize=_SIZES)


def scalar(value: int) -> Any:
    """Return an integer or boolean argument of a kernel."""
    # Triton 3.6's interpreter fails on a boolean, and with NumPy 2.4 on a loop up to an integer.
    return tl.constexpr(value) if INTERPRETED else value


def device_function(function: Function) -> Function:
    """Mark a function that kernels call."""
    # The interpreter would spend milliseconds on each call, patching what it has patched already.
    return function if INTERPRETED else triton.jit(function)


def from_source(source: str, names: dict[str, Any]) -> dict[str, Any]:
    """Return the functions that generated code defines, with `names` as their globals."""
    # Triton reads a function's source through `inspect`, which looks here.
    filename = f"<backsweep {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    functions: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), names, functions)
    return functions


class KernelLaunch(NamedTuple):
    """A call of a kernel."""

    kernel: Any
    grid: tuple[int, int, int]
    device: torch.device
    arguments: Sequence[Any]
    scalars: Sequence[int]
    options: dict[str, Any]  # its constants, and the compiler's options


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if not _devices.is_cuda(device):
        return Gpu(132, 227 * 1024)  # an H100, for the interpreter
    properties = _devices.properties(device)
    return Gpu(properties.multi_processor_count, properties.shared_memory_per_block_optin)


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Send the block's launches to the current stream of `device`."""
    # NumPy would warn of the overflow in a saturated gate.
    return np.errstate(all="ignore") if INTERPRETED else _devices.as_current(device)


def run(launch: KernelLaunch) -> Any:
    """Launch a kernel, and return it as compiled. In the interpreter that is None."""
    call = launch.kernel[launch.grid]
    return call(*launch.arguments, *map(scalar, launch.scalars), **launch.options)


def repeated(launch: KernelLaunch) -> Callable[[int], None]:
    """Return a function that launches the kernel with one more integer, after its scalars.

    Triton takes far longer to find the compiled kernel for these arguments than the GPU takes to
    run a step. So only the first call goes through it, and the others pass bare addresses.
    """
    compiled: Any = None
    before = *_addresses(tuple(launch.arguments)), *launch.scalars
    constants: list[Any] = []

    def call(last: int) -> None:
        nonlocal compiled
        if compiled is not None:
            compiled(*before, last, *constants)
        elif (found := run(launch._replace(scalars=(*launch.scalars, last)))) is not None:
            compiled = found[launch.grid]
            constants.extend(launch.options[n] for n in launch.kernel.arg_names[len(before) + 1 :])

    return call


def _addresses(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple([_addresses(part) for part in value])
    return value.data_ptr() if isinstance(value, Tensor) else value

"""How functions become Triton code, on a GPU and in the interpreter."""

from typing import Any, TypeVar

import triton
import triton.language as tl

Function = TypeVar("Function")

INTERPRETED: bool = triton.knobs.runtime.interpret

_SIZES = "steps", "batch", "tokens", "set_rows", "units", "outputs", "width", "done"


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

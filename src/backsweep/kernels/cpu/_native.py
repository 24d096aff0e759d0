"""Native routines: their one signature, their cache on disk, and PyTorch's thread pool.

Every routine is `void(begin, end, context)`, the callback of `torch_parallel_for` in PyTorch's
stable C interface. Using that pool, and not a second one, means that `torch.set_num_threads`
applies and that no two pools compete for the cores.
"""

import ctypes
import functools
import hashlib
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from numba import types

from backsweep._warnings import SlowPathWarning
from backsweep.kernels.cpu._target import describe_cpu

_SIGNATURE = types.void(types.int64, types.int64, types.voidptr)
_LIBRARIES = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}

TORCH_CPU = ctypes.CDLL(
    str(Path(torch.__file__).with_name("lib") / _LIBRARIES.get(sys.platform, "libtorch_cpu.so"))
)
PARALLEL_FOR = ctypes.cast(TORCH_CPU.torch_parallel_for, ctypes.c_void_p).value or 0

# Calling one releases the GIL.
Routine = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)

_parallel_for = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(PARALLEL_FOR)

_routines: list[Any] = []  # Their addresses stay in use for the life of the process.


def run_on_threads(routine: int, tasks: int, context: int) -> None:
    _parallel_for(0, tasks, 1, routine, context)


def compile_routine(name: str, function: Callable[[int, int, Any], None]) -> int:
    """Return the address of `function` as native code. `name` identifies all it closes over."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "backsweep's CPU kernels need Numba's compiler, and NUMBA_DISABLE_JIT turns it off. "
            "Unset it, or call the layer inside `with backsweep.backend('reference'):`."
        )
    # Numba names cache files after the function and notices edits to its own file only. A file
    # for each variant also keeps processes that compile at once from mixing up their entries.
    function.__qualname__ = f"{name}_{_fingerprint()}"
    build = functools.partial(numba.cfunc, _SIGNATURE, error_model="numpy")
    try:
        routine = build(cache=True)(function)
    except (RuntimeError, OSError):
        routine = build(cache=False)(function)
        _warn_not_cached()
    _routines.append(routine)
    return int(routine.address)


@functools.cache  # Numba resets the record that would make a warning appear only once.
def _warn_not_cached() -> None:
    warnings.warn(
        "backsweep cannot write its compiled kernels to disk, so every process compiles them "
        "again. Set NUMBA_CACHE_DIR to a writable folder.",
        SlowPathWarning,
        stacklevel=1,
    )


@functools.cache
def _fingerprint() -> str:
    digest = hashlib.sha256(repr(describe_cpu()).encode())
    for source in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]

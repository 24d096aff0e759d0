"""Native routines: their one signature, their cache on disk, and PyTorch's thread pool.

Every routine is `void(begin, end, context)`, the callback of `torch_parallel_for` in PyTorch's
stable C interface. Using that pool, and not a second one, means that `torch.set_num_threads`
applies and that no two pools compete for the cores.
"""

import ctypes
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy
import torch
from numba import types
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from backsweep.kernels._availability import CannotCompile, summary
from backsweep.kernels._disk_cache import DiskCache, source_digest
from backsweep.kernels.cpu._target import describe_cpu

_SIGNATURE = (types.int64, types.int64, types.voidptr), types.void
_LIBRARIES = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}

TORCH_CPU = ctypes.CDLL(
    str(Path(torch.__file__).with_name("lib") / _LIBRARIES.get(sys.platform, "libtorch_cpu.so"))
)
PARALLEL_FOR = ctypes.cast(TORCH_CPU.torch_parallel_for, ctypes.c_void_p).value or 0

# Calling one releases the GIL.
Routine = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)

_parallel_for = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(PARALLEL_FOR)

_routines: list[Any] = []  # Their addresses stay in use for the life of the process.
_failures: dict[str, str] = {}  # by name, so that no routine fails slowly twice


def run_on_threads(routine: int, tasks: int, context: int) -> None:
    _parallel_for(0, tasks, 1, routine, context)


def compile_routine(name: str, function: Callable[[int, int, Any], None]) -> int:
    """Return the address of `function` as native code. `name` identifies all it closes over."""
    if name in _failures:
        raise CannotCompile(_failures[name])
    function.__qualname__ = f"{name}_{_fingerprint()}"
    routine: Any = CFunc(function, _SIGNATURE, locals={}, options={"error_model": "numpy"})
    routine._cache = _RoutineCache(function.__qualname__)
    try:
        routine.compile()
    except Warning:  # which the user has made an error
        raise
    except Exception as error:
        _failures[name] = (
            f"Numba {numba.__version__} fails to compile them ({summary(error)}); "
            "try another version"
        )
        raise CannotCompile(_failures[name]) from error
    _routines.append(routine)
    return int(routine.address)


class _RoutineCache:
    """Stands for Numba's `FunctionCache`, which has its own folder and runs files unchecked."""

    def __init__(self, key: str) -> None:
        self._disk, self._key = DiskCache(), key

    def load_overload(self, signature: object, context: Any) -> Any:
        if (content := self._disk.read(self._key)) is None:
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, signature: object, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # addresses that hold in this process alone
            self._disk.write(self._key, dumps(result._reduce()))


@functools.cache
def _fingerprint() -> str:
    """Return a digest of all that the routines depend on."""
    versions = sys.version, numba.__version__, llvmlite.__version__, numpy.__version__
    build = source_digest(Path(__file__).parent.parent), versions, describe_cpu()
    return hashlib.sha256(repr(build).encode()).hexdigest()[:16]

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
import torch
from numba import types
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.serialize import dumps

from backsweep.kernels._disk_cache import DiskCache, warn_not_cached
from backsweep.kernels._fallback import CannotCompile, summary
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
    _cache_on_disk(routine)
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


def _cache_on_disk(routine: Any) -> None:
    """Keep `routine` in Numba's folder, but in our files. Numba runs its own without a check."""
    try:
        routine.enable_caching()
        cache = routine._cache
        folder, _ = Path(cache.cache_path), cache._cache_file
    except (RuntimeError, OSError, AttributeError):
        routine._cache = NullCache()
        warn_not_cached("Numba has no folder for them", "NUMBA_CACHE_DIR")
    else:
        cache._cache_file = _CacheFile(DiskCache(folder, "NUMBA_CACHE_DIR"), routine.__qualname__)


class _CacheFile:
    """Stands for Numba's `IndexDataCacheFile`."""

    def __init__(self, cache: DiskCache, name: str) -> None:
        self._cache, self._name = cache, name

    def load(self, key: object) -> Any:
        content = self._cache.read(f"{self._name}{key!r}")
        return None if content is None else pickle.loads(content)

    def save(self, key: object, data: object) -> None:
        self._cache.write(f"{self._name}{key!r}", dumps(data))


@functools.cache
def _fingerprint() -> str:
    """Return a digest of all that the routines depend on."""
    versions = sys.version, numba.__version__, llvmlite.__version__
    digest = hashlib.sha256(repr((versions, describe_cpu())).encode())
    for source in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]

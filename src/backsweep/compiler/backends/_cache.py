"""Machine code for any device: compiled once, kept on disk, and loaded while it is in use."""

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import llvmlite
import torch
from llvmlite import binding as llvm
from numba.core.compiler_lock import global_compiler_lock

from backsweep.compiler.ir._graph import Unsupported
from backsweep.kernels import DiskCache, source_digest, summary

_T = TypeVar("_T")

_log = logging.getLogger("backsweep")
_LOADED_KERNELS = 256  # at most; the others are read from disk again
_kernels: dict[Hashable, Any] = {}  # or why there is none; the most recently used last


class CompilerFailure(Unsupported):
    """The reason is in a compiler or a driver, and not in the kernel."""


def announce(title: str) -> None:
    _log.warning("backsweep is compiling %s, to keep in %s.", title, DiskCache().folder)


def cached(
    signature: Hashable,
    build: Callable[[], bytes],
    load: Callable[[bytes], _T],
    device: torch.device | None = None,
) -> _T:
    """Return the code that `signature` names, which must tell its processor from others.

    It stays loaded for as long as the caller holds it. Each `device` loads its own copy.
    """
    if (kernel := _kernels.pop(key := (signature, device), None)) is None:
        with global_compiler_lock:
            kernel = _kernels[key] = _kernels.get(key) or _fetch(signature, build, load)
            for stale in list(_kernels)[:-_LOADED_KERNELS]:
                _kernels.pop(stale, None)
    else:
        _kernels[key] = kernel
    if isinstance(kernel, Unsupported):
        raise type(kernel)(str(kernel))
    return kernel  # type: ignore[no-any-return]


def _fetch(signature: Hashable, build: Callable[[], bytes], load: Callable[[bytes], Any]) -> Any:
    cache, key = DiskCache(), f"{signature!r}{_environment_key()}"
    try:
        if (content := cache.read(key)) is None:
            cache.write(key, content := build())
        return load(content)
    except Unsupported as reason:
        return type(reason)(str(reason))  # without the traceback, which holds tensors


@functools.cache
def _environment_key() -> str:
    sources = source_digest(Path(__file__).parents[2])  # Any of backsweep may be in a body.
    return repr((sources, torch.__version__, llvmlite.__version__))


@contextlib.contextmanager
def in_compiler(name: str = f"llvmlite {llvmlite.__version__}") -> Iterator[None]:
    """Turn any error of the block into a `CompilerFailure`."""
    try:
        yield
    except (Unsupported, Warning):
        raise
    except Exception as error:
        raise CompilerFailure(f"{name} fails to compile it ({summary(error)})") from error


def optimise(module: Any, machine: Any) -> None:
    """The emitters have vectorised and unrolled what is worth it, so LLVM does neither."""
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)

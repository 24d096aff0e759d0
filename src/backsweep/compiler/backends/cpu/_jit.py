"""Machine code for a job: compiled by Numba's LLVM, kept on disk, and loaded into the process."""

import contextlib
import functools
import hashlib
import logging
import os
import struct
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import torch
from llvmlite import binding as llvm
from numba.core.compiler_lock import global_compiler_lock
from numba.misc.appdirs import user_cache_dir

from backsweep.compiler._lowering import lower
from backsweep.compiler._spec import KernelSpec
from backsweep.compiler.backends.cpu._codegen import ENTRY, emit_module
from backsweep.compiler.backends.cpu._pointwise import sleef_functions
from backsweep.compiler.backends.cpu._schedule import Plan
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.tracing._trace import outside_modes
from backsweep.kernels import DiskCache, refuse_if_forced, requested_backend, summary
from backsweep.kernels.cpu import describe_cpu, host_target

_log = logging.getLogger("backsweep")
_FRAME_BYTES = struct.Struct("<q")
_LOADED_KERNELS = 256  # at most; the others are read from disk again


class Kernel(NamedTuple):
    address: int
    frame_bytes: int
    lanes: int
    engine: Any  # It owns the code.


class _CompilerFailure(Unsupported):
    """The obstacle is in LLVM, and not in the job."""


_kernels: dict[Hashable, Kernel | Unsupported] = {}  # the most recently used last


def kernel_for(spec: KernelSpec) -> Kernel:
    """Return the job's kernel. Its code stays loaded for as long as the caller holds it."""
    if (kernel := _kernels.pop(signature := spec.signature(), None)) is None:
        with global_compiler_lock:
            kernel = _kernels[signature] = _kernels.get(signature) or _build(spec, signature)
            for stale in list(_kernels)[:-_LOADED_KERNELS]:
                _kernels.pop(stale, None)
    else:
        _kernels[signature] = kernel
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, _CompilerFailure):
        refuse_if_forced(requested_backend(), str(kernel))
    raise Unsupported(str(kernel))


def cache_folder() -> Path:
    return Path(os.environ.get("BACKSWEEP_CACHE_DIR") or user_cache_dir("backsweep", False))


def _build(spec: KernelSpec, signature: Hashable) -> Kernel | Unsupported:
    lanes = host_target().vector_bytes // spec.dtype.itemsize
    cache, key = DiskCache(), f"{signature!r}{_surroundings()}"
    try:
        if (content := cache.read(key)) is None:
            _log.warning("backsweep is compiling %s, to keep in %s.", spec.title, cache.folder)
            plan = Plan(outside_modes(lower, spec), lanes)
            with _in_llvm():
                code = outside_modes(_compile, str(emit_module(plan)))  # This thread hears Ctrl-C.
            cache.write(key, content := _FRAME_BYTES.pack(plan.frame_bytes) + code)
        with _in_llvm():
            return _load(content, lanes)
    except Unsupported as obstacle:
        return type(obstacle)(str(obstacle))  # without the traceback, which holds tensors


@contextlib.contextmanager
def _in_llvm() -> Iterator[None]:
    try:
        yield
    except (Unsupported, Warning):
        raise
    except Exception as error:
        raise _CompilerFailure(
            f"llvmlite {llvmlite.__version__} fails to compile it ({summary(error)})"
        ) from error


def _load(content: bytes, lanes: int) -> Kernel:
    for symbol, address in sleef_functions().items():
        llvm.add_symbol(symbol, address)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(content[_FRAME_BYTES.size :]))
    engine.finalize_object()
    [frame_bytes] = _FRAME_BYTES.unpack_from(content)
    return Kernel(engine.get_function_address(ENTRY), frame_bytes, lanes, engine)


def _target_machine() -> Any:
    triple, name, features = describe_cpu()
    return llvm.Target.from_triple(triple).create_target_machine(name, features, 2, jit=True)


def _compile(source: str) -> bytes:
    builder, module = _target_machine(), llvm.parse_assembly(source)
    module.triple, module.data_layout = builder.triple, str(builder.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(builder, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(builder.emit_object(module))


@functools.cache
def _surroundings() -> str:
    """Return all that a kernel depends on, besides its job."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parents[3].rglob("*.py")):
        digest.update(source.read_bytes())
    versions = torch.__version__, llvmlite.__version__
    return repr((digest.hexdigest(), versions, describe_cpu(), list(sleef_functions())))

"""A kernel's machine code: compiled by Numba's LLVM, cached on disk, and loaded by its JIT."""

import contextlib
import functools
import logging
import struct
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import llvmlite
import torch
from llvmlite import binding as llvm
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

from backsweep.compiler._spec import KernelSpec
from backsweep.compiler._threads import outside_modes
from backsweep.compiler.backends.cpu._codegen import ENTRY, emit_module
from backsweep.compiler.backends.cpu._planning import KernelPlan
from backsweep.compiler.backends.cpu._pointwise import sleef_functions
from backsweep.compiler.ir._graph import Unsupported
from backsweep.kernels import DiskCache, refuse_if_forced, requested_backend, source_digest, summary
from backsweep.kernels.cpu import describe_cpu, host_target

_log = logging.getLogger("backsweep")
_Emit: TypeAlias = Callable[[], tuple[ir.Module, int]]
_FRAME_BYTES = struct.Struct("<q")
_LOADED_KERNELS = 256  # at most; the others are read from disk again


class LoadedKernel(NamedTuple):
    address: int
    frame_bytes: int
    lanes: int
    engine: Any  # It owns the code.


class CompilerFailure(Unsupported):
    """The reason is in LLVM, and not in the kernel."""


_kernels: dict[Hashable, LoadedKernel | Unsupported] = {}  # the most recently used last


def announce(title: str) -> None:
    _log.warning("backsweep is compiling %s, to keep in %s.", title, DiskCache().folder)


def kernel_for(spec: KernelSpec) -> LoadedKernel:
    lanes = host_target().vector_bytes // spec.dtype.itemsize

    def emit() -> tuple[ir.Module, int]:
        announce(spec.title)
        plan = KernelPlan(outside_modes(spec.lower), lanes)
        with _in_llvm():
            return emit_module(plan), plan.frame_bytes

    return compiled(spec.signature(), lanes, emit)


def compiled(signature: Hashable, lanes: int, emit: _Emit) -> LoadedKernel:
    """Return the code that `signature` names. It stays loaded for as long as the caller holds it.

    Args:
        emit: returns a module that defines `ENTRY`, and the size of its frame.
    """
    if (kernel := _kernels.pop(signature, None)) is None:
        with global_compiler_lock:
            kernel = _kernels[signature] = _kernels.get(signature) or _build(signature, lanes, emit)
            for stale in list(_kernels)[:-_LOADED_KERNELS]:
                _kernels.pop(stale, None)
    else:
        _kernels[signature] = kernel
    if isinstance(kernel, LoadedKernel):
        return kernel
    if isinstance(kernel, CompilerFailure):
        refuse_if_forced(requested_backend(), str(kernel))
    raise type(kernel)(str(kernel))


def _build(signature: Hashable, lanes: int, emit: _Emit) -> LoadedKernel | Unsupported:
    cache, key = DiskCache(), f"{signature!r}{_environment_key()}"
    try:
        if (content := cache.read(key)) is None:
            module, frame_bytes = emit()
            with _in_llvm():  # On another thread, so that this one can handle Ctrl-C.
                code = outside_modes(_compile, str(module))
            cache.write(key, content := _FRAME_BYTES.pack(frame_bytes) + code)
        with _in_llvm():
            return _load(content, lanes)
    except Unsupported as reason:
        return type(reason)(str(reason))  # without the traceback, which holds tensors


@contextlib.contextmanager
def _in_llvm() -> Iterator[None]:
    try:
        yield
    except (Unsupported, Warning):
        raise
    except Exception as error:
        reason = f"llvmlite {llvmlite.__version__} fails to compile it ({summary(error)})"
        raise CompilerFailure(reason) from error


def _load(content: bytes, lanes: int) -> LoadedKernel:
    for symbol, address in sleef_functions().items():
        llvm.add_symbol(symbol, address)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(content[_FRAME_BYTES.size :]))
    engine.finalize_object()
    [frame_bytes] = _FRAME_BYTES.unpack_from(content)
    return LoadedKernel(engine.get_function_address(ENTRY), frame_bytes, lanes, engine)


def _target_machine() -> Any:
    triple, name, features = describe_cpu()
    return llvm.Target.from_triple(triple).create_target_machine(name, features, 2, jit=True)


def _compile(source: str) -> bytes:
    machine, module = _target_machine(), llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


@functools.cache
def _environment_key() -> str:
    """Return all that a kernel depends on, besides its spec."""
    sources = source_digest(Path(__file__).parents[3])  # Any of backsweep may be in its body.
    versions = torch.__version__, llvmlite.__version__
    return repr((sources, versions, describe_cpu(), list(sleef_functions())))

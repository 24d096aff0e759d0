"""A kernel's machine code: compiled by Numba's LLVM, and loaded by its JIT."""

import functools
import struct
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from llvmlite import binding as llvm
from llvmlite import ir

from backsweep.compiler._spec import KernelSpec
from backsweep.compiler._threads import outside_modes
from backsweep.compiler.backends import _cache
from backsweep.compiler.backends.cpu._codegen import emit_module
from backsweep.compiler.backends.cpu._planning import VectorPlan
from backsweep.compiler.backends.rows._emitter import ENTRY
from backsweep.compiler.backends.rows._pointwise import sleef_functions
from backsweep.kernels import refuse_if_forced, requested_backend
from backsweep.kernels.cpu import describe_cpu, host_target

_Emit: TypeAlias = Callable[[], tuple[ir.Module, int]]
_FRAME_BYTES = struct.Struct("<q")


class LoadedKernel(NamedTuple):
    address: int
    frame_bytes: int
    lanes: int
    engine: Any  # It owns the code.


def kernel_for(spec: KernelSpec) -> LoadedKernel:
    lanes = host_target().vector_bytes // spec.dtype.itemsize

    def emit() -> tuple[ir.Module, int]:
        _cache.announce(spec.title)
        plan = VectorPlan(outside_modes(spec.lower), lanes)
        with _cache.in_compiler():
            return emit_module(plan), plan.frame_bytes

    return compiled(spec.signature(), lanes, emit)


def compiled(signature: Hashable, lanes: int, emit: _Emit) -> LoadedKernel:
    """Return the code that `signature` names.

    Args:
        emit: returns a module that defines `ENTRY`, and the size of its frame.
    """

    def build() -> bytes:
        module, frame_bytes = emit()
        with _cache.in_compiler():  # On another thread, so that this one can handle Ctrl-C.
            return _FRAME_BYTES.pack(frame_bytes) + outside_modes(_compile, str(module))

    try:
        return _cache.cached((signature, _processor()), build, lambda code: _load(code, lanes))
    except _cache.CompilerFailure as failure:
        refuse_if_forced(requested_backend(), str(failure))
        raise


@_cache.in_compiler()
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
    _cache.optimise(module, machine)
    return bytes(machine.emit_object(module))


@functools.cache
def _processor() -> str:
    return repr((describe_cpu(), list(sleef_functions())))

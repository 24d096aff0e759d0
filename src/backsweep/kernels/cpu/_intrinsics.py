"""What the routines need and Numba lacks: vectors, raw addresses, and the floating-point mode."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from backsweep.kernels.cpu._target import describe_cpu
from backsweep.kernels.cpu._vector import INDEX, VectorUnit

FLUSH_DENORMALS = 0x8040  # the FTZ and DAZ bits of x86's MXCSR


def _codegen(emit: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, builder, signature, arguments: emit(builder, *arguments)


def vector_intrinsic(itemsize: int, lanes: int, emit: Callable[..., None], *constants: Any) -> Any:
    """Return a Numba function of the integers `at`, whose code is `emit(unit, *constants, at)`."""

    def emit_call(builder: ir.IRBuilder, at: ir.Value) -> None:
        emit(VectorUnit(builder, itemsize, lanes), *constants, cgutils.unpack_tuple(builder, at))

    @intrinsic
    def call(typing_context: Any, at: Any) -> Any:
        return types.void(types.UniTuple(types.int64, len(at))), _codegen(emit_call)

    return call


@intrinsic
def pointer_to(typing_context: Any, address: Any) -> Any:
    return types.voidptr(types.int64), _codegen(lambda b, at: b.inttoptr(at, cgutils.voidptr_t))


@intrinsic
def address_of(typing_context: Any, pointer: Any) -> Any:
    return types.int64(types.voidptr), _codegen(lambda b, at: b.ptrtoint(at, INDEX))


@intrinsic
def call_address(typing_context: Any, address: Any, words: Any) -> Any:
    """Call the C function at `address` with a tuple of 64-bit integers or addresses."""

    def emit(builder: ir.IRBuilder, function: ir.Value, values: ir.Value) -> None:
        kind = ir.FunctionType(ir.VoidType(), [INDEX] * len(words)).as_pointer()
        builder.call(builder.inttoptr(function, kind), cgutils.unpack_tuple(builder, values))

    return types.void(types.int64, types.UniTuple(types.int64, len(words))), _codegen(emit)


def _mxcsr(builder: ir.IRBuilder, instruction: str, mode: ir.Value) -> ir.Value:
    """Pass `mode` through `stmxcsr` or `ldmxcsr`. Other processors take denormals at full speed."""
    slot = cgutils.alloca_once(builder, mode.type)
    builder.store(mode, slot)
    if describe_cpu()[0].startswith("x86_64"):
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        function = cgutils.get_or_insert_function(
            builder.module, kind, f"llvm.x86.sse.{instruction}"
        )
        builder.call(function, [builder.bitcast(slot, cgutils.voidptr_t)])
    return builder.load(slot)


@intrinsic
def get_float_mode(typing_context: Any) -> Any:
    return types.int32(), _codegen(lambda b: _mxcsr(b, "stmxcsr", cgutils.int32_t(0)))


@intrinsic
def set_float_mode(typing_context: Any, mode: Any) -> Any:
    return types.int32(types.int32), _codegen(lambda b, mode: _mxcsr(b, "ldmxcsr", mode))

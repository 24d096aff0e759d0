"""What the driver needs and Numba lacks: raw addresses, and the floating-point mode."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from backsweep.kernels.cpu._target import describe_cpu

FLUSH_DENORMALS = 0x8040  # the FTZ and DAZ bits of x86's MXCSR


@intrinsic
def pointer_to(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


@intrinsic
def address_of(typing_context: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], ir.IntType(64))

    return types.int64(types.voidptr), generate


@intrinsic
def call_address(typing_context: Any, address: Any, words: Any) -> Any:
    """Call the C function at `address` with a tuple of 64-bit integers or addresses."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        values = cgutils.unpack_tuple(builder, arguments[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), values)

    return types.void(types.int64, types.UniTuple(types.int64, len(words))), generate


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
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return _mxcsr(builder, "stmxcsr", cgutils.int32_t(0))

    return types.int32(), generate


@intrinsic
def set_float_mode(typing_context: Any, mode: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        _mxcsr(builder, "ldmxcsr", arguments[0])

    return types.void(types.int32), generate

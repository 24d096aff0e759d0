"""A program's pointwise operations, on vectors. Nothing is contracted or reordered.

Elementary functions come from where those of PyTorch's own kernels do: NVIDIA's libdevice on a GPU,
and on a CPU the SLEEF (Shibata and Petrogalli, IEEE TPDS 2020) inside PyTorch. Where that has none
for this processor, libm computes a lane at a time.
"""

import ctypes
import functools
from collections.abc import Sequence

import torch
from llvmlite import ir
from numba.core import cgutils

from backsweep.compiler.ir._symbolic_tensor import FUNCTIONS
from backsweep.kernels.cpu import TORCH_CPU, Vector, VectorUnit, host_target

NVPTX = "nvptx64-nvidia-cuda"
_I32 = ir.IntType(32)
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_BITWISE = {"bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor", "bitwise_not": "not_"}
_BITWISE["bitwise_right_shift"] = "ashr"
_ON_BOOLEANS = {"add": "or_", "maximum": "or_", "mul": "and_", "minimum": "and_"}
_ON_FLOATS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_INTRINSICS = {"abs": "fabs", "round": "nearbyint"}
_ACCURACIES = {"erfc": "_u15", "hypot": "_u05", "fmod": ""}


def scalar_type(dtype: torch.dtype) -> ir.Type:
    """Return the type in memory."""
    if dtype.is_floating_point:
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(8 * dtype.itemsize)


def vector_type(dtype: torch.dtype, lanes: int) -> ir.VectorType:
    return ir.VectorType(ir.IntType(1) if dtype == torch.bool else scalar_type(dtype), lanes)


def constant(value: float, dtype: torch.dtype, lanes: int) -> ir.Constant:
    number = float(value) if dtype.is_floating_point else int(value)
    return ir.Constant(vector_type(dtype, lanes), [number] * lanes)


def _sleef_name(name: str, itemsize: int) -> str:
    letter, lanes = "f" if itemsize == 4 else "d", host_target().vector_bytes // itemsize
    return f"Sleef_{name}{letter}{lanes}{_ACCURACIES.get(name, '_u10')}"


@functools.cache
def sleef_functions() -> dict[str, int]:
    """Return the addresses of those that exist, by name."""
    names = (_sleef_name(name, itemsize) for name in sorted(FUNCTIONS) for itemsize in (4, 8))
    return {
        name: ctypes.cast(getattr(TORCH_CPU, name), ctypes.c_void_p).value or 0
        for name in names
        if hasattr(TORCH_CPU, name)
    }


def compute(
    builder: ir.IRBuilder,
    name: str,
    operands: Sequence[ir.Value],
    source: torch.dtype,
    target: torch.dtype,
) -> ir.Value:
    """Apply an operation, whose last operand has the dtype `source`."""
    if name == "copy":
        return _cast(builder, operands[0], source, target)
    if name == "where":
        return builder.select(*operands)
    if name in _COMPARISONS:
        return _compare(builder, _COMPARISONS[name], source, *operands)
    if name in _BITWISE:
        return getattr(builder, _BITWISE[name])(*operands)
    if source == torch.bool:
        return getattr(builder, _ON_BOOLEANS[name])(*operands)
    if name in ("maximum", "minimum"):
        wins = _compare(builder, ">" if name == "maximum" else "<", source, *operands)
        if source.is_floating_point:
            wins = builder.or_(wins, builder.fcmp_unordered("uno", operands[0], operands[0]))
        return builder.select(wins, *operands)
    if source.is_floating_point:
        unit = VectorUnit(builder, source.itemsize, operands[0].type.count)
        return _on_floats(unit, name, operands)
    if name in ("srem", "sdiv"):  # An unused lane may hold a zero, on which they trap.
        one = constant(1, source, operands[0].type.count)
        operands = operands[0], compute(builder, "maximum", [operands[1], one], source, source)
    negated = builder.sub(ir.Constant(operands[0].type, None), operands[0])
    if name == "abs":
        return builder.select(builder.icmp_signed("<", operands[0], negated), negated, operands[0])
    return negated if name == "neg" else getattr(builder, name)(*operands)


def _compare(
    builder: ir.IRBuilder, relation: str, dtype: torch.dtype, left: ir.Value, right: ir.Value
) -> ir.Value:
    if dtype.is_floating_point:
        compare = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
    else:
        compare = builder.icmp_unsigned if dtype == torch.bool else builder.icmp_signed
    return compare(relation, left, right)


def _cast(
    builder: ir.IRBuilder, value: ir.Value, source: torch.dtype, target: torch.dtype
) -> ir.Value:
    kind = vector_type(target, value.type.count)
    if source == target:
        return value
    if target == torch.bool:
        return _compare(builder, "!=", source, value, ir.Constant(value.type, None))
    if source == torch.bool:
        return builder.select(value, *(constant(each, target, kind.count) for each in (1, 0)))
    widens = target.itemsize > source.itemsize
    if not source.is_floating_point:
        convert = builder.sext if widens else builder.trunc
        return (builder.sitofp if target.is_floating_point else convert)(value, kind)
    if target.is_floating_point:
        return (builder.fpext if widens else builder.fptrunc)(value, kind)
    # What does not fit would be poison. It becomes the lowest integer, as on x86.
    unit, lowest = VectorUnit(builder, source.itemsize, kind.count), torch.iinfo(target).min
    size = _on_floats(unit, "abs", [value])
    fits = builder.fcmp_ordered("<", size, unit.constant(-lowest).value)
    return builder.select(fits, builder.fptosi(value, kind), constant(lowest, target, kind.count))


def _on_floats(unit: VectorUnit, name: str, operands: Sequence[ir.Value]) -> ir.Value:
    if name in _ON_FLOATS:
        return getattr(unit.builder, _ON_FLOATS[name])(*operands)
    if name in ("tanh", "sigmoid"):
        return getattr(Vector(unit, operands[0]), name)().value
    if name not in FUNCTIONS:
        return unit.call(f"{_INTRINSICS.get(name, name)}.{unit.suffix}", unit.type, *operands)
    in_c = name + "f" * (unit.itemsize == 4)
    if unit.builder.module.triple == NVPTX:
        return _by_lanes(unit, f"__nv_{in_c}", operands)
    if (vectorised := _sleef_name(name, unit.itemsize)) in sleef_functions():
        return _by_registers(unit, vectorised, operands)
    return _by_lanes(unit, in_c, operands)


def _call(builder: ir.IRBuilder, name: str, operands: Sequence[ir.Value]) -> ir.Value:
    kind = ir.FunctionType(operands[0].type, [each.type for each in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _by_registers(unit: VectorUnit, name: str, operands: Sequence[ir.Value]) -> ir.Value:
    """Call a function of one register on vectors that fill half of one, one or two."""
    native = host_target().vector_bytes // unit.itemsize

    def shuffle(first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
        order = ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes))
        return unit.builder.shuffle_vector(first, second, order)

    parts = [
        _call(unit.builder, name, [shuffle(x, x, range(start, start + native)) for x in operands])
        for start in range(0, unit.lanes, native)
    ]
    return shuffle(parts[0], parts[-1], range(unit.lanes))


def _by_lanes(unit: VectorUnit, name: str, operands: Sequence[ir.Value]) -> ir.Value:
    builder, result = unit.builder, operands[0]
    for lane in map(_I32, range(unit.lanes)):
        value = _call(builder, name, [builder.extract_element(each, lane) for each in operands])
        result = builder.insert_element(result, value, lane)
    return result

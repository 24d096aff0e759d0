"""Tensors of slots, whose operations append statements to a program.

Autograd works above them, so a backward pass is lowered as any other code is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backsweep import _torch
from backsweep.compiler.ir._decompositions import DECOMPOSITIONS
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.ir._operators import tensors_in, traits_of
from backsweep.compiler.ir._program import Composite, ScalarProgram, Slots

# What a back end must provide, besides "copy", which also casts, "where", "srem" and "sdiv".
FUNCTIONS = {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "pow", "hypot"}
FUNCTIONS |= {"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "fmod"}
FUNCTIONS |= {"sinh", "cosh", "asinh", "acosh", "atanh"}
_ON_FLOATS = {"tanh", "sigmoid", "sqrt", "div", "floor", "ceil", "trunc", "round", "copysign"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_ON_ANY = {"add", "sub", "mul", "neg", "abs", "maximum", "minimum", *_COMPARISONS}
_ON_ANY |= {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "bitwise_right_shift"}
_PRIMITIVES = FUNCTIONS | _ON_FLOATS | _ON_ANY

_DATA_MOVEMENT = {"clone", "_unsafe_view", "flip", "repeat", "select_backward", "slice_backward"}
_DATA_MOVEMENT |= {"index", "index_select"}  # by constants

# Forward mode sees through these, to arithmetic. Any other float is the result of a `Composite`.
_ARITHMETIC = {"add", "sub", "rsub", "neg", "mul", "div", "reciprocal", "addcmul", "lerp", "sum"}
_ARITHMETIC |= {"mean", "cumsum", "constant_pad_nd", "index_add", "masked_fill", *_COMPARISONS}


class SymTensor(Tensor):
    slots: Tensor
    program: ScalarProgram

    __torch_function__ = _torch.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, program: ScalarProgram, slots: Tensor, dtype: torch.dtype) -> "SymTensor":
        symbol: SymTensor = _torch.make_wrapper(cls, slots, dtype)
        symbol.program, symbol.slots = program, slots
        return symbol

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SymTensor({self.slots}, {self.dtype})"

    def detach(self) -> Tensor:
        """A constant for forward mode too. `torch.detach` leaves only autograd's graph."""
        plain = torch.detach(self)
        if not (self.program.is_differentiable and self.is_floating_point()):
            return plain
        return emit(self.program, "stop", [plain], self.dtype)  # type: ignore[list-item]

    def reduce_lines(self, operation: str) -> Tensor | None:
        """Reduce the last axis in one statement, if the program has one for `operation`."""
        lines = slots_of(self).reshape(-1, self.shape[-1])
        if (slots := self.program.reduce(operation, lines, self.dtype)) is None:
            return None
        return symbol(self.program, slots, self.shape[:-1], self.dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in([*args, *kwargs.values()])
        program = next(each.program for each in tensors if isinstance(each, SymTensor))
        return _lower(program, operation, args, kwargs)


def symbol(
    program: ScalarProgram, slots: Slots, shape: Sequence[int], dtype: torch.dtype
) -> SymTensor:
    return SymTensor(program, torch.from_numpy(slots).reshape(tuple(shape)), dtype)


def lift(program: ScalarProgram, value: Any, dtype: torch.dtype) -> SymTensor:
    """Return a symbol of `dtype` for a symbol, a constant tensor or a number."""
    if not isinstance(value, SymTensor):
        exact = torch.float64 if isinstance(value, float) else None
        known = torch.as_tensor(value, dtype=exact).detach().to(dtype)
        slots = [program.constant(each, dtype) for each in known.flatten().tolist()]
        return symbol(program, np.array(slots, np.int64), known.shape, dtype)
    if value.dtype == dtype:
        return value
    return emit(program, "copy", [value], dtype)


def slots_of(value: SymTensor, shape: Sequence[int] | None = None) -> Slots:
    """Return the slots, flat, as a statement may name them."""
    slots = (value.slots if shape is None else value.slots.expand(tuple(shape))).numpy().flatten()
    if not slots.all():
        zero = torch.zeros((), dtype=value.dtype).item()
        slots[slots == 0] = value.program.constant(zero, value.dtype)
    return slots


def emit(
    program: ScalarProgram, name: str, operands: Sequence[SymTensor], dtype: torch.dtype
) -> SymTensor:
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    columns = np.stack([slots_of(each, shape) for each in operands])
    slots, todo = np.zeros(columns.shape[1], np.int64), np.ones(columns.shape[1], bool)
    if name in ("add", "stop") or program.folds:
        raw = [each.slots.expand(shape).numpy().flatten() for each in operands]
        slots, todo = _folded(program, name, raw, dtype) or (slots, todo)
    # A batch of directions has one value.
    count = shape[0] if program.folds and shape and len(slots) else 1
    lines = columns.reshape(len(columns), count, -1)
    if count > 1 and (lines == lines[:, :1]).all():
        slots, todo, columns = slots[: lines.shape[2]], todo[: lines.shape[2]], lines[:, 0]
    else:
        count = 1
    if todo.any():
        slots[todo] = program.elementwise(name, columns if todo.all() else columns[:, todo], dtype)
    return symbol(program, np.tile(slots, count), shape, dtype)


def _folded(
    program: ScalarProgram, name: str, operands: Sequence[Slots], dtype: torch.dtype
) -> tuple[Slots, Any] | None:
    """Return the results that need no statement, and where the others are."""
    first, last, zeros = operands[0], operands[-1], np.zeros_like(operands[0])
    if name == "add":  # Autograd adds up gradients that are mostly the zeros around a slice.
        return first + last, (first != 0) & (last != 0)
    if name == "sub":
        return first.copy(), last != 0
    if name == "mul":
        one = program.constant(1.0, dtype) if dtype.is_floating_point else -1
        is_needed = (first != 0) & (last != 0)
        kept = np.where(first == one, last, first) * is_needed
        return kept, is_needed & (first != one) & (last != one)
    if name == "where":
        return zeros, (operands[1] != 0) | (last != 0)
    return (zeros, first != 0) if name in ("div", "neg", "copy", "stop") else None


def is_nonzero(value: Any) -> Tensor:
    if not (value.program.is_differentiable and value.is_floating_point()):
        return value != 0  # type: ignore[no-any-return]
    return emit(value.program, "nonzero", [value], torch.bool)


def as_one_operation(
    function: Callable[..., Any], operands: Sequence[Any], lower: Callable[[], Any]
) -> Any:
    """Return `lower()`, which forward mode is to differentiate as `function(*operands)`."""
    program = operands[0].program
    if not program.is_differentiable:
        return lower()

    def own(x: Any) -> SymTensor:
        slots = lift(program, x, x.dtype).slots.numpy().flatten()
        if (used := slots != 0).any():
            slots[used] = program.elementwise("copy", slots[used][None], x.dtype)
        return symbol(program, slots, x.shape, x.dtype)

    def kept(x: Any) -> SymTensor:  # as it is now, whatever is written to it later
        return SymTensor(program, x.slots.clone(), x.dtype)

    program.is_differentiable = False
    with program.block() as body:
        result = lower()
        results = [own(each) for each in tensors_in([result])]
    program.is_differentiable = True
    program.append(Composite(function, [*map(kept, operands)], [*map(kept, results)], body))
    remaining = iter(results)
    return _torch.tree_map(lambda x: next(remaining) if isinstance(x, Tensor) else x, result)


def _index_add(x: Any, dim: int, index: Tensor, source: Any, alpha: float = 1) -> Tensor:
    """For constant indices. Each line of the table has the terms of one sum, and then zeros."""
    order = index.numpy().argsort(kind="stable")
    places = index.numpy()[order]
    turns = np.arange(len(order)) - np.searchsorted(places, places)
    table = np.full((x.shape[dim], turns.max(initial=0) + 1), len(order))
    table[places, turns] = order
    terms = source.movedim(dim, -1)
    padded = torch.cat([terms, terms.new_zeros(*terms.shape[:-1], 1)], -1)
    terms = padded[..., torch.from_numpy(table)]
    return torch.add(x, terms.sum(-1).movedim(-1, dim), alpha=alpha)


def _stand_ins(values: Sequence[Any]) -> list[Any]:
    """Return plain tensors that promote as those among `values` do."""
    return [torch.ones([1] * x.ndim, dtype=x.dtype) if isinstance(x, Tensor) else x for x in values]


def _divides_integers(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """The divisor must be a positive number, since the processor traps on some others."""
    is_whole = name != "div" or kwargs.get("rounding_mode") is not None
    has_integers = args[0].dtype in (torch.int32, torch.int64) and type(args[1]) is int
    return is_whole and has_integers and 0 < args[1] <= torch.iinfo(args[0].dtype).max


def _with_operands(operation: Any, args: Any, kwargs: Any, *operands: Tensor) -> Any:
    remaining = iter(operands)
    args, kwargs = _torch.tree_map(
        lambda x: next(remaining) if isinstance(x, SymTensor) else x, (args, kwargs)
    )
    return operation(*args, **kwargs)


def _lower(
    program: ScalarProgram, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    traits, first = traits_of(operation), args[0]
    name = traits.name
    if traits.writes:
        is_copy = name in ("copy", "prims::copy_to")
        result = args[1] if is_copy else getattr(torch.ops.aten, name)(*args, **kwargs)
        first.slots.copy_(lift(program, result, first.dtype).slots.clone())
        return first
    if traits.is_view or name in _DATA_MOVEMENT:
        moved = operation(first.slots, *args[1:], **kwargs)
        if isinstance(moved, Tensor):
            return SymTensor(program, moved, first.dtype)
        return [SymTensor(program, each, first.dtype) for each in moved]
    if traits.reads_shape_only:
        known = operation(torch.zeros(first.shape, dtype=first.dtype), *args[1:], **kwargs)
        if "zeros" in name or "empty" in name:
            return SymTensor(program, torch.zeros_like(known, dtype=torch.int64), known.dtype)
        return lift(program, known, known.dtype)
    if name in ("cat", "stack"):
        dtype = torch.cat([each.flatten() for each in _stand_ins(first)]).dtype
        parts = [lift(program, each, dtype).slots for each in first]
        return SymTensor(program, operation(parts, *args[1:], **kwargs), dtype)
    if name in ("_to_copy", "prims::convert_element_type"):
        dtype = (args[1] if args[1:] else kwargs.get("dtype")) or first.dtype
        return lift(program, first, dtype).clone()
    if name == "where":
        dtype = torch.result_type(*_stand_ins(args[1:]))
        choices = [lift(program, each, dtype) for each in args[1:]]
        return emit(program, name, [lift(program, first, torch.bool), *choices], dtype)
    if name == "index_add" and not isinstance(args[2], SymTensor):
        return _index_add(*args, **kwargs)
    is_arithmetic = name in _ARITHMETIC and not kwargs.get("rounding_mode")
    if program.is_differentiable and not (is_arithmetic or name.startswith("prims::")):
        symbols = [
            each for each in tensors_in([*args, *kwargs.values()]) if isinstance(each, SymTensor)
        ]
        if any(each.is_floating_point() for each in symbols):
            function = functools.partial(_with_operands, operation, args, kwargs)
            return as_one_operation(
                function, symbols, lambda: _lower(program, operation, args, kwargs)
            )
    if name in ("fmod", "floor_divide", "div") and _divides_integers(name, args, kwargs):
        floors = name == "floor_divide" or kwargs.get("rounding_mode") == "floor"
        operands = first - first % args[1] if floors else first, lift(program, args[1], first.dtype)
        return emit(program, "srem" if name == "fmod" else "sdiv", operands, first.dtype)

    result = DECOMPOSITIONS[name](*args, **kwargs) if name in DECOMPOSITIONS else NotImplemented
    if result is not NotImplemented:
        return result
    if name in _PRIMITIVES and not kwargs:
        dtype = operation(*_stand_ins(args)).dtype
        common = torch.result_type(*_stand_ins(args)) if name in _COMPARISONS else dtype
        if common.is_floating_point or name in _ON_ANY:
            return emit(program, name, [lift(program, each, common) for each in args], dtype)
    if name in _PRIMITIVES or not (decomposition := _torch.decomposition_of(operation)):
        raise Unsupported(f"it needs {name.removeprefix('prims::')}, which has no kernel")
    return decomposition(*args, **kwargs)

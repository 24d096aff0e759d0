"""Translates a recording, operation by operation. That proves its rows independent."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.compiler.ir._graph import Apply, Input, RowGraph, Unsupported
from backsweep.compiler.ir._operands import DETACHED, GraphOperand
from backsweep.compiler.ir._operators import traits_of
from backsweep.compiler.tracing import _recording
from backsweep.compiler.tracing._recording import Capture, Marker, RecordedOp, Recording, View
from backsweep.compiler.tracing.unbatching import _products
from backsweep.compiler.tracing.unbatching._complex import Complex, ComplexArithmetic, is_complex
from backsweep.compiler.tracing.unbatching._custom import CustomFunctions
from backsweep.compiler.tracing.unbatching._graph_builder import (
    NUMBERS,
    AnyArgument,
    WeightSource,
)
from backsweep.compiler.tracing.unbatching._indexing import INDEXING, Indexing, has_computed_index
from backsweep.compiler.tracing.unbatching._values import ALONG_AXIS, Operations, Value

_DTYPES = {torch.float32, torch.float64, torch.int64, torch.int32, torch.bool}
_DTYPES |= {torch.complex64, torch.complex128}

_DATA_MOVEMENT = {"cat", "stack", "clone", "_unsafe_view", "flip", "roll", "repeat", "tril", "triu"}
_DATA_MOVEMENT |= {"index", "index_select", "gather", "index_put", "constant_pad_nd", "diag_embed"}
_DATA_MOVEMENT |= {"select_backward", "slice_backward", "select_scatter", "slice_scatter"}
_DATA_MOVEMENT |= {f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)}
_COPIES = {"copy", "fill", "_to_copy"}
_UNTAGGED_POINTWISE = {"log_sigmoid_forward", "_prelu_kernel", "hardswish", "floor_divide", "rsub"}
_UNTAGGED_POINTWISE |= {"softplus_backward", "elu_backward", "gelu"}
_UNTAGGED_POINTWISE |= {"leaky_relu", "leaky_relu_backward"}
_REDUCTIONS = {"sum", "mean", "prod", "amax", "amin", "any", "all", "logsumexp", "var", "std"}
_REDUCTIONS |= {"linalg_vector_norm", "max", "min", "argmax", "argmin"}
_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"}


class Translation(NamedTuple):
    """A complex input or output is its real parts, followed by its imaginary ones."""

    graph: RowGraph
    arguments: Sequence[AnyArgument]
    weights: Sequence[WeightSource]
    draws: Sequence[_recording.Draw]
    checks_indices: bool


def _has_number_bounds(given: dict[str, Any]) -> bool:
    bounds = given.get("min"), given.get("max")
    is_number = any(isinstance(each, Value) and each.dtype is None for each in bounds)
    return is_number and bool(given["self"].dtype.is_floating_point)


@functools.cache
def _is_flat_at_a_bound() -> bool:
    """Whether `clamp` has no slope on a bound that is a number, as it has none from torch 2.14."""
    node: Any = torch.zeros((), requires_grad=True).clamp(min=0).grad_fn
    return not node(torch.ones(()))


def _leaves(kind: type, *values: Any) -> list[Any]:
    is_leaf = lambda each: type(each) not in (tuple, _recording.ComplexScalar)  # noqa: E731
    return [each for each in _torch.tree_leaves(values, is_leaf=is_leaf) if isinstance(each, kind)]


def _live_ops(recording: Recording) -> list[RecordedOp]:
    wanted, ops = {view.storage for view in _leaves(View, recording.outputs)}, []
    for op in reversed(recording.ops):
        is_read = any(view.storage in wanted and math.prod(view.shape) for view in op.results)
        if is_read or isinstance(op.operation, Marker):
            wanted |= {view.storage for view in _leaves(View, op.arguments, op.keywords)}
            ops.append(op)
    return ops[::-1]


def _is_pointwise(name: str, operation: Any) -> bool:
    """In-place operations often lack the tag, so any overload's counts."""
    if name in _UNTAGGED_POINTWISE or torch.Tag.pointwise in operation.tags:
        return "::" not in name
    packet = getattr(torch.ops.aten, name, None)
    overloads = (getattr(packet, each) for each in packet.overloads()) if packet else ()
    return any(torch.Tag.pointwise in each.tags for each in overloads)


class Translator:
    def __init__(self, recording: Recording) -> None:
        self._is_cell = recording.is_cell
        self._ops = Operations(recording.inputs[0].shape[0])
        self._builder = builder = self._ops.builder
        self._indexing, self._custom = (
            Indexing(self._ops, recording.is_cell),
            CustomFunctions(builder),
        )
        self._storages: dict[int, tuple[Tensor, torch.dtype]] = {}  # of real numbers
        numbers = len(_leaves(_recording.DynamicScalar, *(op.arguments for op in recording.ops)))
        self._numbers = builder.capture(NUMBERS, numbers, torch.float64) | DETACHED
        for position, view in enumerate(recording.inputs, len(recording.draws)):
            if view.dtype not in _DTYPES:
                raise Unsupported(f"it is given {view.dtype}")
            self._add_input(position, view)
        subject = "it"
        for op in _live_ops(recording):
            if op.operation is Marker.BACKWARD:
                subject = "the backward pass of an autograd.Function"
            is_marker = isinstance(op.operation, Marker)
            name = "an autograd.Function" if is_marker else traits_of(op.operation).name
            try:
                self._mark(op) if is_marker else self._translate(name, op)
            except Unsupported as fault:
                raise Unsupported(f"{subject} uses {name}, which {fault}") from None
        try:
            fault_flag = self._index_fault()
            outputs = [self._output(each, fault_flag) for each in recording.outputs]
            if checks := fault_flag is not None and self._is_cell:
                outputs.append(builder.operand(fault_flag.origins, torch.int64))
        except Unsupported as fault:
            raise Unsupported(f"its result {fault}") from None
        self._custom.finish()
        graph, sources = builder.editor.finish(outputs), (builder.arguments, builder.weights)
        self.translation = Translation(graph, *sources, recording.draws, checks)

    def _add_input(self, position: int, view: View) -> None:
        if width := math.prod(view.shape[1:]) * (parts := 1 + view.dtype.is_complex):
            origins = self._builder.add(Input(position), width, dtype := view.dtype.to_real())
            values = [Value(each.reshape(view.shape), dtype) for each in origins.chunk(parts, 1)]
            self._write(view, Complex(*values) if view.dtype.is_complex else values[0])

    def _output(self, result: View | Capture, fault: Value | None) -> GraphOperand:
        """A solve cannot raise for an index out of range, so there the row's result is NaN."""
        value, batch = self._read(result), self._builder.batch
        zeros = torch.zeros(result.shape, dtype=torch.int64)
        parts = value if isinstance(value, Complex) else [value]
        rows = [(zeros if each is None else each.origins).reshape(batch, -1) for each in parts]
        whole = Value(torch.cat(rows, 1), dtype := result.dtype.to_real())
        if fault is not None and not self._is_cell:
            if not dtype.is_floating_point:
                raise Unsupported("is no float, and so cannot show an index that is out of range")
            whole = self._ops.pointwise("masked_fill", dtype, whole, fault, math.nan)
        return self._builder.operand(whole.origins, dtype)

    def _index_fault(self) -> Value | None:
        """Return for each row, [B, 1], whether it has an index that is out of range."""
        if not (flags := [each.origins.reshape(-1, 1) for each in self._indexing.faults]):
            return None
        rows = torch.cat([self._builder.layout(each).by_row(each) for each in flags], 1)
        fault = self._ops.sum(Value(rows[..., 0], torch.bool), 1, "any")
        return fault.moved(fault.origins.unsqueeze(1))

    def _read(self, value: Any) -> Any:
        if isinstance(value, View | Capture) and value.dtype not in _DTYPES:
            raise Unsupported(f"works in {value.dtype}")
        match value:
            case View(shape=shape, dtype=dtype) if not math.prod(shape):
                return Value(torch.zeros(shape, dtype=torch.int64), dtype.to_real())
            case View():
                return self._read_view(value)
            case Capture(position, shape, dtype) if dtype.is_complex:
                origins = self._builder.capture(position, 2 * math.prod(shape), dtype.to_real())
                parts = enumerate(origins.view(*shape, 2).unbind(-1))
                return Complex(
                    *(Value(x, dtype.to_real(), WeightSource(position, i)) for i, x in parts)
                )
            case Capture(position, shape, dtype):
                origins = self._builder.capture(position, math.prod(shape), dtype)
                return Value(origins.view(shape), dtype, WeightSource(position))
            case _recording.DynamicScalar(position):
                return Value(self._numbers[position], None)
            case _recording.ComplexScalar():
                return Complex(*map(self._read, value))
            case _recording.StaticFloat(text):
                return float(text)
            case _recording.StaticIndices(values, shape, dtype):
                return torch.tensor(values, dtype=dtype).view(shape)
            case tuple():
                return list(map(self._read, value))
        return value

    def _read_view(self, view: View) -> Value | Complex:
        dtype, flag = view.dtype.to_real(), 0 if view.requires_grad else DETACHED
        if self._storages.get(view.storage, (None, None))[1] != dtype:
            raise Unsupported("reads indices, statistics or raw bits of another operation")
        parts = [Value(each | flag, dtype) for each in self._parts(view)]
        if view.is_negated:
            parts[-1] = self._ops.pointwise("neg", dtype, parts[-1])
        if not view.dtype.is_complex:
            return parts[0]
        return Complex(parts[0], parts[1] if (parts[1].origins & ~DETACHED).any() else None)

    def _parts(self, view: View) -> list[Tensor]:
        """Return the origins in a view's storage, for its one or two parts."""
        count, origins = 1 + view.dtype.is_complex, self._storages[view.storage][0]
        strides = [count * step for step in view.stride]
        return [
            origins.as_strided(view.shape, strides, count * view.offset + i) for i in range(count)
        ]

    def _write(self, view: View, value: Value | Complex) -> None:
        if view.dtype not in _DTYPES or view.is_negated:
            raise Unsupported(
                "writes to a conjugate" if view.is_negated else f"works in {view.dtype}"
            )
        if view.storage not in self._storages:
            size = 1 + sum((n - 1) * step for n, step in zip(view.shape, view.stride, strict=True))
            size = (view.offset + size) * (1 + view.dtype.is_complex)
            self._storages[view.storage] = (
                torch.zeros(size, dtype=torch.int64),
                view.dtype.to_real(),
            )
        parts = value if isinstance(value, Complex) else (value, None)
        for target, part in zip(self._parts(view), parts, strict=False):
            target.copy_(0 if part is None else part.origins.reshape(view.shape))  # type: ignore[arg-type]

    def _mark(self, op: RecordedOp) -> None:
        if op.operation is Marker.DRAW:
            self._add_input(op.arguments[0], op.results[0])
            return
        custom = self._custom
        methods: dict[Marker, Any] = {
            Marker.CUSTOM: custom.forward,
            Marker.BACKWARD: custom.cotangents,
        }
        results = methods.get(op.operation, custom.gradients)(*self._read(op.arguments))
        for view, origins in zip(op.results, results, strict=True):
            self._write(view, Value(origins, view.dtype))

    def _translate(self, name: str, op: RecordedOp) -> None:
        names = _torch.argument_names(op.operation)
        pairs = *zip(names, op.arguments, strict=False), *op.keywords
        given, result = {key: self._read(value) for key, value in pairs}, op.results[0]
        real, dtype = functools.partial(self._compute, name, op), result.dtype.to_real()
        if not (result.dtype.is_complex or is_complex(given)):
            value: Any = real(given)
        elif not dtype.is_floating_point:
            raise Unsupported("has no kernel for complex numbers")
        else:
            moves = name in _DATA_MOVEMENT | _COPIES | INDEXING | {"where", "masked_fill"}
            arithmetic = ComplexArithmetic(self._ops, dtype, real, self._multiply)
            value = arithmetic.translate(name, given, moves)
        if traits_of(op.operation).writes and isinstance(value, Value):
            value = self._ops.cast(Value(value.origins, None), dtype)  # It may have been wider.
        self._write(result, value)
        if name in ("max", "min") and len(op.results) > 1:
            self._write(op.results[1], self._ops.reduce(f"arg{name}", torch.int64, given))

    def _compute(self, name: str, op: RecordedOp, given: dict[str, Any]) -> Value:
        ops, first, dtype = self._ops, next(iter(given.values())), op.results[0].dtype.to_real()
        is_binary = name in ("max", "min") and "other" in given
        if name in INDEXING and has_computed_index(given):
            return self._indexing.translate(name, given)
        if name in ("searchsorted", "bucketize"):
            return ops.cast(self._indexing.search(given), dtype)
        if name in _DATA_MOVEMENT or (name == "scatter" and "src" in given and len(given) == 4):
            return Value(_move(op.operation, given), dtype)
        if name in _COPIES:
            source = given.get("src", given.get("value", first))
            if not isinstance(source, Value):
                raise Unsupported("fills a tensor of integers or booleans")
            if not source.origins.any():
                return Value(torch.zeros(op.results[0].shape, dtype=torch.int64), dtype)
            return ops.cast(source.moved(source.origins.expand(op.results[0].shape)), dtype)
        if name == "zero":
            return Value(torch.zeros_like(first.origins), dtype)
        if name == "masked_fill" and isinstance(given["value"], Value):
            value = given["value"]._replace(dtype=dtype)
            return ops.pointwise("where", dtype, given["mask"], value, first)
        if name in _PRODUCTS:
            return self._product(given, dtype)
        if name == "convolution" and self._is_cell:
            return _products.convolve(ops, given)
        if name == "native_layer_norm":
            return self._layer_norm(given)
        if (name in _REDUCTIONS or name in ALONG_AXIS) and not is_binary:
            return ops.reduce(name, dtype, given)
        if name.startswith("clamp") and _has_number_bounds(given) and _is_flat_at_a_bound():
            return self._clamp_to_numbers(given, dtype)
        if not _is_pointwise(name, op.operation):
            raise Unsupported("has no kernel")
        named = {key: given[key] for key, _ in op.keywords}
        return ops.pointwise(name, dtype, *[*given.values()][: len(op.arguments)], **named)

    def _clamp_to_numbers(self, given: dict[str, Any], dtype: torch.dtype) -> Value:
        """A graph holds its numbers as tensors, for which `clamp` has another slope at a bound."""
        x, bounds, apply = given["self"], [given.get("min"), given.get("max")], self._ops.pointwise
        clamped = x.moved(apply("clamp", dtype, x, *bounds).origins | DETACHED)
        result: Value = x
        for relation, bound in zip(("gt", "lt"), bounds, strict=True):
            if bound is not None:
                inside = apply(relation, torch.bool, x, bound)
                result = apply("where", dtype, inside, result, clamped)
        return result

    def _layer_norm(self, given: dict[str, Any]) -> Value:
        value, eps = given["input"], given["eps"]
        result = self._ops.along(
            value,
            range(-len(given["normalized_shape"]), 0),
            lambda operand: Apply("layer_norm", (operand, operand.shape[1:]), (("eps", eps),)),
            None,
            value.dtype,
        )
        for name, other in ("mul", given["weight"]), ("add", given["bias"]):
            if other is not None:
                result = self._ops.pointwise(name, value.dtype, result, other)
        return result

    def _multiply(self, left: Value, right: Value) -> Value:
        return _products.multiply(self._ops, left, right, has_blocks=self._is_cell)

    def _product(self, given: dict[str, Any], dtype: torch.dtype) -> Value:
        *added, left, right = (each for each in given.values() if isinstance(each, Value))
        product = self._multiply(left, right)
        if not added:
            return product
        if given.get("beta", 1) != 1:
            raise Unsupported("has no kernel with beta=")
        scale = {"alpha": given["alpha"]} if "alpha" in given else {}
        return self._ops.pointwise("add", dtype, *added, product, **scale)


def _move(operation: Any, given: dict[str, Any]) -> Tensor:
    if given.get("accumulate") or given.get("value"):
        raise Unsupported("has no kernel with these options")
    arguments = _torch.tree_map(
        lambda each: each.origins if isinstance(each, Value) else each,
        [value for key, value in given.items() if key != "memory_format"],
        is_leaf=lambda each: isinstance(each, Value),
    )
    return operation(*arguments)  # type: ignore[no-any-return]

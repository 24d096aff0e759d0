"""The inverse of `vmap`: from the recording of a call on a batch to the graph of one row."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.compiler.ir._graph import Apply, Input, RowGraph, SharedMatmul, Unsupported
from backsweep.compiler.ir._operators import traits_of
from backsweep.compiler.tracing import _graph_builder, _recorder
from backsweep.compiler.tracing._graph_builder import DETACHED, ArgumentSource, GraphBuilder
from backsweep.compiler.tracing._recorder import Capture, RecordedOp, Recording, View

_DTYPES = torch.float32, torch.float64, torch.int64, torch.int32, torch.bool

_DATA_MOVEMENT = {"cat", "stack", "clone", "_unsafe_view", "flip", "roll", "repeat", "tril", "triu"}
_DATA_MOVEMENT |= {"index", "index_select", "gather", "index_put", "constant_pad_nd", "diag_embed"}
_DATA_MOVEMENT |= {"select_backward", "slice_backward", "select_scatter", "slice_scatter"}
_UNTAGGED_POINTWISE = {"log_sigmoid_forward", "_prelu_kernel", "hardswish", "floor_divide", "rsub"}
_UNTAGGED_POINTWISE |= {"softplus_backward", "elu_backward", "gelu"}
_UNTAGGED_POINTWISE |= {"leaky_relu", "leaky_relu_backward"}
_REDUCTIONS = {"sum", "mean", "prod", "amax", "amin", "any", "all", "logsumexp", "var", "std"}
_REDUCTIONS |= {"linalg_vector_norm", "max", "min", "argmax", "argmin"}
_ALONG_AXIS = {"_softmax", "_log_softmax", "cumsum", "cumprod"}
_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"}


class Translation(NamedTuple):
    graph: RowGraph
    arguments: Sequence[ArgumentSource]
    weights: Sequence[tuple[int, bool]]  # the capture behind each, and whether to transpose it


class _Value(NamedTuple):
    origins: Tensor
    dtype: torch.dtype | None  # None for a Python number
    capture: int | None = None

    def moved(self, origins: Tensor) -> "_Value":
        return _Value(origins, self.dtype)


def _has_number_bounds(given: dict[str, Any]) -> bool:
    bounds = given.get("min"), given.get("max")
    is_number = any(isinstance(each, _Value) and each.dtype is None for each in bounds)
    return is_number and bool(given["self"].dtype.is_floating_point)


@functools.cache
def _is_flat_at_a_bound() -> bool:
    """Whether `clamp` has no slope on a bound that is a number, as it has none from torch 2.14."""
    node: Any = torch.zeros((), requires_grad=True).clamp(min=0).grad_fn
    return not node(torch.ones(()))


def _storages(*values: Any) -> set[int]:
    leaves = _torch.tree_leaves(values, is_leaf=lambda each: type(each) is not tuple)
    return {each.storage for each in leaves if isinstance(each, View)}


def _live_ops(recording: Recording) -> list[RecordedOp]:
    wanted, ops = _storages(recording.outputs), []
    for op in reversed(recording.ops):
        if any(view.storage in wanted and math.prod(view.shape) for view in op.results):
            wanted |= _storages(op.arguments, op.keywords)
            ops.append(op)
    return ops[::-1]


class Translator:
    def __init__(self, recording: Recording) -> None:
        batch = recording.inputs[0].shape[0]
        self._builder = builder = GraphBuilder(batch)
        self._storages: dict[int, tuple[Tensor, torch.dtype]] = {}
        self._weights: list[tuple[int, bool]] = []
        self._numbers = builder.capture(_graph_builder.NUMBERS, 2**16)
        for position, view in enumerate(recording.inputs):
            if view.dtype not in _DTYPES:
                raise Unsupported(f"it is given {view.dtype}")
            if width := math.prod(view.shape[1:]):
                self._write(view, builder.add(Input(position), width))
        for op in _live_ops(recording):
            name = traits_of(op.operation).name
            try:
                self._translate(name, op)
            except Unsupported as fault:
                raise Unsupported(f"it uses {name}, which {fault}") from None
        try:
            outputs = tuple(
                builder.operand(self._read(each).origins.reshape(batch, -1), each.dtype)
                for each in recording.outputs
            )
        except Unsupported as fault:
            raise Unsupported(f"its result {fault}") from None
        graph = RowGraph(tuple(builder.nodes), outputs)
        self.translation = Translation(graph, builder.arguments, self._weights)

    def _read(self, value: Any) -> Any:
        if isinstance(value, View | Capture) and value.dtype not in _DTYPES:
            raise Unsupported(f"works in {value.dtype}")
        match value:
            case View(storage, shape, stride, offset, dtype, requires_grad):
                if not math.prod(shape):
                    return _Value(torch.zeros(shape, dtype=torch.int64), dtype)
                if self._storages.get(storage, (None, None))[1] != dtype:
                    raise Unsupported("reads indices, statistics or raw bits of another operation")
                origins = self._storages[storage][0].as_strided(shape, stride, offset)
                return _Value(origins | (0 if requires_grad else DETACHED), dtype)
            case Capture(position, shape, dtype):
                origins = self._builder.capture(position, math.prod(shape))
                return _Value(origins.view(shape), dtype, position)
            case _recorder.DynamicScalar(position):
                return _Value(self._numbers[position], None)
            case _recorder.StaticFloat(text):
                return float(text)
            case _recorder.StaticIndices(values, shape, dtype):
                return torch.tensor(values, dtype=dtype).view(shape)
            case tuple():
                return list(map(self._read, value))
        return value

    def _write(self, view: View, origins: Tensor) -> None:
        if view.dtype not in _DTYPES:
            raise Unsupported(f"works in {view.dtype}")
        if view.storage not in self._storages:
            size = 1 + sum((n - 1) * step for n, step in zip(view.shape, view.stride, strict=True))
            self._storages[view.storage] = origins.new_zeros(view.offset + size), view.dtype
        target = self._storages[view.storage][0].as_strided(view.shape, view.stride, view.offset)
        target.copy_(origins.reshape(view.shape))

    def _translate(self, name: str, op: RecordedOp) -> None:
        names = _torch.argument_names(op.operation)
        pairs = *zip(names, op.arguments, strict=False), *op.keywords
        given = {key: self._read(value) for key, value in pairs}
        result, first = op.results[0], next(iter(given.values()))
        is_binary = name in ("max", "min") and "other" in given
        if name in _DATA_MOVEMENT:
            origins = self._move(op.operation, given)
        elif name in ("copy", "fill", "_to_copy"):
            source = given.get("src", given.get("value", first))
            if not isinstance(source, _Value):
                raise Unsupported("fills a tensor of integers or booleans")
            origins = self._cast(source.moved(source.origins.expand(result.shape)), result.dtype)
        elif name == "zero":
            origins = torch.zeros_like(first.origins)
        elif name == "masked_fill" and isinstance(given["value"], _Value):
            value = given["value"]._replace(dtype=result.dtype)
            origins = self._pointwise("where", [given["mask"], value, first], {}, result.dtype)
        elif name in _PRODUCTS:
            origins = self._product(name, given, result.dtype)
        elif name == "native_layer_norm":
            origins = self._layer_norm(given)
        elif (name in _REDUCTIONS or name in _ALONG_AXIS) and not is_binary:
            origins = self._reduce(name, given)
        elif name.startswith("clamp") and _has_number_bounds(given) and _is_flat_at_a_bound():
            origins = self._clamp_to_numbers(given, result.dtype)
        elif _is_pointwise(name, op.operation):
            positional = [given.pop(key) for key in names[: len(op.arguments)]]
            origins = self._pointwise(name, positional, given, result.dtype)
        else:
            raise Unsupported("has no kernel")
        if traits_of(op.operation).writes:  # It may have been computed in a wider dtype.
            origins = self._cast(_Value(origins, None), result.dtype)
        self._write(result, origins)

    def _move(self, operation: Any, given: dict[str, Any]) -> Tensor:
        indices = given.get("indices", [given.get("index")])
        if any(isinstance(index, _Value) for index in indices):
            raise Unsupported("has an index or a mask that the inputs decide; write torch.where")
        given.pop("memory_format", None)
        if given.get("accumulate") or given.get("value"):
            raise Unsupported("has no kernel with these options")
        arguments = _torch.tree_map(
            lambda each: each.origins if isinstance(each, _Value) else each,
            list(given.values()),
            is_leaf=lambda each: isinstance(each, _Value),
        )
        return operation(*arguments)  # type: ignore[no-any-return]

    def _clamp_to_numbers(self, given: dict[str, Any], dtype: torch.dtype) -> Tensor:
        """A graph holds its numbers as tensors, for which `clamp` has another slope at a bound."""
        x, bounds = given["self"], [given.get("min"), given.get("max")]
        clamped = self._pointwise("clamp", [x, *bounds], {}, dtype) | DETACHED
        origins: Tensor = x.origins
        for relation, bound in zip(("gt", "lt"), bounds, strict=True):
            if bound is not None:
                inside = _Value(self._pointwise(relation, [x, bound], {}, torch.bool), torch.bool)
                choices = x.moved(origins), x.moved(clamped)
                origins = self._pointwise("where", [inside, *choices], {}, dtype)
        return origins

    def _cast(self, value: _Value, dtype: torch.dtype) -> Tensor:
        """Origins are read in the dtype of their reader, so a cast must leave a node behind."""
        if value.dtype == dtype:
            return value.origins
        source = value._replace(dtype=value.dtype or dtype)
        return self._pointwise("to", [source, dtype], {}, dtype)

    def _pointwise(
        self, name: str, positional: list[Any], named: dict[str, Any], dtype: torch.dtype
    ) -> Tensor:
        values = [each for each in (*positional, *named.values()) if isinstance(each, _Value)]
        shape = torch.broadcast_shapes(*(value.origins.shape for value in values))
        layout = self._builder.layout(*(v.origins.expand(shape).reshape(-1, 1) for v in values))
        leading = [v.dtype for v in values if v.origins.ndim and v.dtype]
        common = functools.reduce(torch.promote_types, leading, torch.bool)

        def operand(value: Any) -> Any:
            if not isinstance(value, _Value):
                return value
            # Numbers and tensors without axes give way to the others in type promotion.
            own = value.dtype or (dtype if dtype.is_floating_point else torch.get_default_dtype())
            if not value.origins.ndim and common.is_floating_point and own != torch.bool:
                own = common
            return self._builder.operand(layout.by_row(value.origins.expand(shape).flatten()), own)

        keywords = tuple((key, operand(value)) for key, value in named.items())
        node = Apply(name, tuple(map(operand, positional)), keywords)
        origins = self._builder.add(node, shape.numel() // self._builder.batch)
        return layout.flat(origins).view(shape)

    def _along(self, value: _Value, axes: Sequence[int], node: Any, width: int | None) -> Tensor:
        """Apply `node(operand)` to lines along `axes`. It keeps their size, or gives `width`."""
        assert value.dtype is not None
        last = list(range(-len(axes), 0))
        moved = torch.atleast_1d(value.origins).movedim(list(axes), last)
        if not moved.numel():
            raise Unsupported("is given an empty tensor")
        lines = moved.reshape(-1, math.prod(moved.shape[-len(axes) :]))
        layout = self._builder.layout(lines)
        operand = self._builder.operand(layout.by_row(lines), value.dtype)
        groups, size = operand.shape[0], width or operand.shape[1]
        origins = self._builder.add(node(operand), groups * size)
        origins = layout.flat(origins.unflatten(1, (groups, size)))
        return origins if width else origins.reshape(moved.shape).movedim(last, list(axes))

    def _reduce(self, name: str, given: dict[str, Any]) -> Tensor:
        value, axes = given.pop("self"), given.pop("dim", None)
        given.pop("keepdim", None)
        if axes in (None, []):
            name = {"max": "amax", "min": "amin"}.get(name, name)
            axes = list(range(max(value.origins.ndim, 1)))
        keywords, axes = (("dim", 2), *given.items()), [axes] if isinstance(axes, int) else axes
        width = None if name in _ALONG_AXIS else 1
        return self._along(value, axes, lambda operand: Apply(name, (operand,), keywords), width)

    def _layer_norm(self, given: dict[str, Any]) -> Tensor:
        value, eps = given["input"], given["eps"]
        origins = self._along(
            value,
            range(-len(given["normalized_shape"]), 0),
            lambda operand: Apply("layer_norm", (operand, operand.shape[1:]), (("eps", eps),)),
            None,
        )
        for name, other in ("mul", given["weight"]), ("add", given["bias"]):
            if other is not None:
                origins = self._pointwise(name, [value.moved(origins), other], {}, value.dtype)
        return origins

    def _product(self, name: str, given: dict[str, Any], dtype: torch.dtype) -> Tensor:
        *added, left, right = (each for each in given.values() if isinstance(each, _Value))
        is_matrices = left.origins.ndim == right.origins.ndim == 2
        if is_matrices and right.capture is not None and left.capture is None:
            origins = self._times_weight(left, right.capture, False, right.origins.shape[1])
        elif is_matrices and left.capture is not None and right.capture is None:
            transposed = right.moved(right.origins.T)
            origins = self._times_weight(transposed, left.capture, True, len(left.origins)).T
        else:
            if right.origins.ndim > 1:
                left = left.moved(left.origins.unsqueeze(-2))
                right = right.moved(right.origins.mT.unsqueeze(-3))
            terms = self._pointwise("mul", [left, right], {}, dtype)
            origins = self._reduce("sum", {"self": _Value(terms, dtype), "dim": -1})
            origins = origins.reshape(terms.shape[:-1])
        if not added:
            return origins
        if given.get("beta", 1) != 1:
            raise Unsupported("has no kernel with beta=")
        scale = {"alpha": given["alpha"]} if "alpha" in given else {}
        return self._pointwise("add", [*added, _Value(origins, dtype)], scale, dtype)

    def _times_weight(self, value: _Value, capture: int, transposes: bool, width: int) -> Tensor:
        if value.dtype is None or not value.dtype.is_floating_point:
            raise Unsupported(f"works in {value.dtype}")
        position = len(self._weights)
        self._weights.append((capture, transposes))
        return self._along(value, [1], lambda operand: SharedMatmul(operand, position), width)


def _is_pointwise(name: str, operation: Any) -> bool:
    """In-place operations often lack the tag, so any overload's counts."""
    if name in _UNTAGGED_POINTWISE or torch.Tag.pointwise in operation.tags:
        return "::" not in name
    packet = getattr(torch.ops.aten, name, None)
    overloads = (getattr(packet, each) for each in packet.overloads()) if packet else ()
    return any(torch.Tag.pointwise in each.tags for each in overloads)

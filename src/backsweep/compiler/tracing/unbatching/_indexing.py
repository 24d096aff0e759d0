"""Indices that a function's inputs decide.

A solve reads any captured tensor as a table, and a cell looks up a captured matrix's rows. Any
other read compares its index with every place along the axis, and selects; so does a write. That
costs what autograd's dense gradient does.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep.compiler.ir import _graph
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.ir._operands import DETACHED, GraphOperand
from backsweep.compiler.tracing.unbatching._tables import Tables
from backsweep.compiler.tracing.unbatching._values import Operations, Value

INDEXING = {"embedding", "index", "index_select", "gather", "index_put", "scatter", "scatter_add"}

_MOST_WRITES = 64  # to one line, which are made in turn
_MOST_CANDIDATES = 1 << 19  # for a row


class _Access(NamedTuple):
    """`pick(tensor, indices)` reads what the operation touches, given other tensors."""

    axis: int
    chosen: Value
    pick: Callable[[Tensor, Tensor], Tensor]
    wraps: bool = False  # whether a negative index counts from the end


def has_computed_index(given: dict[str, Any]) -> bool:
    indices = given.get("indices", given.get("index"))
    return any(isinstance(x, Value) for x in (indices if type(indices) is list else [indices]))


class Indexing:
    """`faults` collects, for each operation, the indices that are out of range."""

    def __init__(self, ops: Operations, is_cell: bool) -> None:
        self._ops, self.faults = ops, list[Value]()
        self._tables = None if is_cell else Tables(ops)

    def search(self, given: dict[str, Any]) -> Value:
        """`searchsorted` or `bucketize`."""
        knots, values = given.get("sorted_sequence") or given["boundaries"], given["self"]
        right = bool(given.get("right")) or given.get("side") == "right"
        if given.get("sorter") is not None or not isinstance(values, Value):
            raise Unsupported("has no kernel with sorter=, or for a Python number")
        if self._tables and knots.capture:
            return self._tables.search(knots, values, right)
        lines = knots.origins.unsqueeze(-2) if knots.origins.ndim > 1 else knots.origins
        pair = knots.moved(lines), values.moved(values.origins.unsqueeze(-1))
        is_past = self._ops.pointwise("gt" if right else "ge", torch.bool, *pair)
        is_below = self._ops.pointwise("bitwise_not", torch.bool, is_past)
        return self._ops.sum(self._ops.cast(is_below, torch.int64), -1)

    def translate(self, name: str, given: dict[str, Any]) -> Value:
        if name == "embedding":
            return self._embedding(given)
        x, access = given["self"], _access(name, given)
        source = given.get("values", given.get("src", given.get("value")))
        if access.chosen.dtype == torch.bool:
            return self._masked_write(given, source, access)
        is_write = name in ("index_put", "scatter", "scatter_add")
        if self._tables and x.capture and not is_write:
            return self._read_table(self._tables, x, access)
        index = self._in_range(access.chosen, x.origins.shape[access.axis], access.wraps)
        access = access._replace(chosen=index)
        if is_write:
            if given.get("reduce"):
                raise Unsupported("has no kernel with reduce=")
            if isinstance(source, Value) and name != "index_put" and source.origins.ndim:
                source = source.moved(source.origins[tuple(map(slice, index.origins.shape))])
            return self._write(
                x, access, source, name == "scatter_add" or bool(given.get("accumulate"))
            )
        is_rows = name == "index_select" or len(given.get("indices", ())) == 1
        if is_rows and x.capture and not access.axis and x.dtype.is_floating_point:
            return self._look_up(x, index)
        places, is_chosen = self._candidates(x, access)
        chosen = self._where(is_chosen, x.moved(x.origins.flatten()[places]), None)
        return self._ops.sum(chosen, -1, "any" if x.dtype == torch.bool else "sum")

    def _embedding(self, given: dict[str, Any]) -> Value:
        table, padding = given["weight"], given.get("padding_idx", -1)
        if given.get("scale_grad_by_freq") or given.get("sparse") or not table.capture:
            raise Unsupported("has no kernel with these options")
        if self._tables:
            index = given["indices"]
            rows = self._read_table(self._tables, table, _Access(0, index, lambda x, i: x[i]))
        else:
            index = self._in_range(given["indices"], len(table.origins), wraps=False)
            rows = self._look_up(table, index)
        if padding < 0:
            return rows
        is_real = self._ops.pointwise("ne", torch.bool, index, padding)
        is_real = is_real.moved(is_real.origins.unsqueeze(-1))
        return self._where(is_real, rows, rows.moved(rows.origins | DETACHED))

    def _read_table(self, tables: Tables, x: Value, access: _Access) -> Value:
        others = x.origins.select(access.axis, 0)
        columns = torch.arange(others.numel()).view(others.shape).unsqueeze(access.axis)
        columns = access.pick(columns, torch.zeros_like(access.chosen.origins))
        indices = access.chosen.moved(_index_of_each(x, access))
        in_range = functools.partial(self._in_range, wraps=access.wraps)
        return tables.read(x, access.axis, indices, columns, in_range)

    def _look_up(self, table: Value, index: Value) -> Value:
        assert table.capture is not None
        assert table.dtype is not None
        count, *shape = table.origins.shape
        width = table.origins[0].numel()
        source = table.capture if len(shape) == 1 else table.capture._replace(shape=(count, width))
        position = self._ops.builder.weight(source)

        def node(operand: GraphOperand) -> _graph.Lookup:
            return _graph.Lookup(GraphOperand(operand.elements.ravel(), torch.int64), position)

        lines = index.moved(index.origins.unsqueeze(-1))
        rows = self._ops.along(lines, [-1], node, width, table.dtype)
        return rows.moved(rows.origins.reshape(*index.origins.shape, *shape))

    def _in_range(self, index: Value, size: int | Value, wraps: bool) -> Value:
        """Return `index` from zero. One out of range is noted, and meanwhile reads the first."""
        apply, index = self._ops.pointwise, self._ops.cast(index, torch.int64)
        if wraps:
            from_end = apply("add", torch.int64, index, size)
            index = self._where(apply("lt", torch.bool, index, 0), from_end, index)
        sides = apply("lt", torch.bool, index, 0), apply("ge", torch.bool, index, size)
        self.faults.append(fault := apply("bitwise_or", torch.bool, *sides))
        return self._where(fault, index.moved(torch.zeros_like(index.origins)), index)

    def _where(self, condition: Value, chosen: Value, other: Value | None) -> Value:
        other = other or chosen.moved(torch.zeros_like(chosen.origins))
        assert other.dtype is not None
        return self._ops.pointwise("where", other.dtype, condition, chosen, other)

    def _candidates(self, x: Value, access: _Access) -> tuple[Tensor, Value]:
        """Return the places in `x` that each element may touch, [..., n], and which it does."""
        axis, index, pick, _ = access
        shape, size, builder = x.origins.shape, x.origins.shape[axis], self._ops.builder
        places = torch.arange(x.origins.numel()).view(shape)
        first = pick(places, torch.zeros_like(index.origins))
        if first.numel() * size > _MOST_CANDIDATES * builder.batch:
            raise Unsupported(f"chooses among more than {_MOST_CANDIDATES:,} values for a row")
        own = _index_of_each(x, access)
        # Each row has its own positions, which its index is compared with.
        layout = builder.layout(own.reshape(-1, 1))
        positions = builder.add(_graph.Positions(size), size, torch.int64)
        positions = layout.flat(
            positions.unsqueeze(1).expand(-1, own.numel() // len(positions), -1)
        )
        sides = own.unsqueeze(-1), positions.view(*own.shape, size)
        is_chosen = self._ops.pointwise("eq", torch.bool, *map(index.moved, sides))
        return first.unsqueeze(-1) + places.stride(axis) * torch.arange(size), is_chosen

    def _write(self, x: Value, access: _Access, source: Any, adds: bool) -> Value:
        assert x.dtype is not None
        places, is_chosen = self._candidates(x, access)
        if not isinstance(source, Value):
            source = self._ops.pointwise("add", x.dtype, x.moved(places[..., 0] * 0), source)
        new = source.origins.unsqueeze(-1).expand(places.shape).flatten(0, -2)
        places, flags = places.flatten(0, -2), is_chosen.origins.flatten(0, -2)
        lines, order = places[:, 0].sort(stable=True)
        turns = torch.empty_like(order)
        turns[order] = torch.arange(len(order)) - torch.searchsorted(lines, lines)
        if turns.max() >= _MOST_WRITES:
            raise Unsupported(f"writes more than {_MOST_WRITES} times along one line")
        origins = x.origins.flatten().clone()
        for now in (turns == turn for turn in range(int(turns.max()) + 1)):
            old, value = x.moved(origins[places[now]]), x.moved(new[now])
            value = self._ops.pointwise("add", x.dtype, old, value) if adds else value
            origins[places[now]] = self._where(is_chosen.moved(flags[now]), value, old).origins
        return x.moved(origins.view(x.origins.shape))

    def _masked_write(self, given: dict[str, Any], source: Any, access: _Access) -> Value:
        x, mask = given["self"], access.chosen
        is_simple = len(given["indices"]) == 1 and not given.get("accumulate")
        if not (is_simple and source is not None and source.origins.numel() == 1):
            raise Unsupported("has a mask that the inputs decide; write torch.where")
        origins = mask.origins.reshape(
            mask.origins.shape + (1,) * (x.origins.ndim - mask.origins.ndim)
        )
        return self._where(mask.moved(origins), x.moved(source.origins.reshape(())), x)


def _index_of_each(x: Value, access: _Access) -> Tensor:
    """Return for each element that is touched the origin of its index."""
    (axis, index, pick, _), shape = access, x.origins.shape
    listed = index.origins.reshape(-1, *[1] * (len(shape) - axis - 1))
    listed = listed.expand(*shape[:axis], -1, *shape[axis + 1 :])
    return pick(listed, torch.arange(index.origins.numel()).view(index.origins.shape))


def _access(name: str, given: dict[str, Any]) -> _Access:
    if "indices" not in given:
        axis = given["dim"] % given["self"].origins.ndim
        pick = torch.index_select if name == "index_select" else torch.gather
        return _Access(axis, given["index"], lambda x, index: pick(x, axis, index))
    indices = given["indices"]
    [axis, *others] = [i for i, each in enumerate(indices) if isinstance(each, Value)]
    if others or any(isinstance(each, Tensor) and each.dtype == torch.bool for each in indices):
        raise Unsupported("has two indices that the inputs decide, or one beside a mask")

    def read(x: Tensor, index: Tensor) -> Tensor:
        return torch.ops.aten.index(x, [*indices[:axis], index, *indices[axis + 1 :]])  # type: ignore[no-any-return]

    return _Access(axis, indices[axis], read, wraps=True)

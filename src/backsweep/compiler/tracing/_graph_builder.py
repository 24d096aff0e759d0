"""Where each element of a tensor came from, and the graph that is built from that knowledge.

An origin is an integer: a source, a flag for "detached", and an offset in the source. Operations
that only move elements are run by torch on tensors of origins, so they need no rules here.
"""

from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.compiler.ir import _graph
from backsweep.compiler.ir._graph import ColumnSlice, GraphOperand, Node, Unsupported

DETACHED = 1 << 40
_SOURCE_SHIFT, _OFFSET = 41, DETACHED - 1
_MOST_SLICES = 2048

NUMBERS = -1  # stands among the captures for the function's Python numbers


class ArgumentSource(NamedTuple):
    """How to make an argument, [rows, n], of a capture."""

    capture: int
    rows: int
    offsets: Tensor | None  # None for all of it, in order

    def apply(self, capture: Tensor, device: torch.device) -> Tensor:
        if capture.device != device:  # The function may fetch it from a GPU.
            capture = capture.to(device)
        if self.offsets is None:
            return capture.reshape(self.rows, -1)
        return capture.reshape(-1)[self.offsets.to(capture.device)]


class _Source(NamedTuple):
    node: int | None
    capture: int | None
    size: int  # of a node's row, or of a whole capture


class BatchLayout(NamedTuple):
    """A flat tensor, seen as [outer, batch, inner]."""

    batch: int
    inner: int

    def by_row(self, flat: Tensor) -> Tensor:
        """Turn [N, ...] into [B, N / B, ...]."""
        return torch.unflatten(flat, 0, (-1, self.batch, self.inner)).transpose(0, 1).flatten(1, 2)

    def flat(self, rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 1, (-1, self.inner)).transpose(0, 1).flatten(0, 2)


class GraphBuilder:
    """Collects a graph's nodes. Origin 0 is the number zero."""

    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.nodes: list[Node] = []
        self.arguments: list[ArgumentSource] = []
        self._sources = [_Source(None, None, 1)]
        self._widths = array("q", [0])  # of the sources that are nodes

    def add(self, node: Node, width: int) -> Tensor:
        """Return the origins of the new node's value, [B, width]."""
        origins = self._origins(_Source(self._append(node), None, width), self.batch * width)
        return origins.view(self.batch, width)

    def capture(self, position: int, size: int) -> Tensor:
        return self._origins(_Source(None, position, size), size)

    def _origins(self, source: _Source, size: int) -> Tensor:
        self._sources.append(source)
        self._widths.append(0 if source.node is None else source.size)
        return torch.arange(size) + ((len(self._sources) - 1) << _SOURCE_SHIFT)

    def layout(self, *operands: Tensor) -> BatchLayout:
        """Find the batch in `operands`, each [N, k], whose N lines must each lie in one row."""
        widths = torch.frombuffer(array("q", self._widths), dtype=torch.int64)
        rows = torch.tensor(-1)
        for origins in operands:
            width = widths[origins >> _SOURCE_SHIFT]
            found = torch.where(width > 0, (origins & _OFFSET) // width.clamp(min=1), -1)
            rows = torch.maximum(rows, found.amax(1))
        if self.batch == 1:
            return BatchLayout(1, len(rows))
        inner = int((rows == 1).byte().argmax() - (rows == 0).byte().argmax())
        if rows.max() < 0:  # Nothing here depends on the inputs, so any split will do.
            inner = len(rows) // self.batch
        if inner <= 0 or len(rows) % (inner * self.batch):
            raise Unsupported("mixes the rows of the batch")
        return BatchLayout(self.batch, inner)

    def operand(self, origins: Tensor, dtype: torch.dtype) -> GraphOperand:
        """Describe `origins`, [B, ...], by the columns that every row reads."""
        shape, origins = tuple(origins.shape[1:]), origins.reshape(self.batch, -1)
        tags, offsets = origins // DETACHED, origins & _OFFSET
        if (tags != tags[0]).any():
            raise Unsupported("treats the rows of the batch differently")
        nodes, columns = torch.empty_like(tags[0]), torch.empty_like(tags[0])
        for tag in dict.fromkeys(tags[0].tolist()):
            mine = tags[0] == tag
            nodes[mine], columns[mine] = self._resolve(self._sources[tag >> 1], offsets[:, mine])
        slices = _slices(nodes.tolist(), (tags[0] & 1).tolist(), columns.tolist())
        return GraphOperand(slices, shape, dtype)

    def _resolve(self, source: _Source, offsets: Tensor) -> tuple[int, Tensor]:
        """Return a node and its columns, for `offsets` [B, n] in `source`."""
        if source.node is not None:
            columns = offsets - source.size * torch.arange(self.batch).unsqueeze(1)
            if (columns != columns[0]).any() or columns.max() >= source.size:
                raise Unsupported("mixes the rows of the batch, or indexes each in its own way")
            return source.node, columns[0]
        if source.capture is None:
            return self._append(_graph.Zero()), offsets[0]
        if source.capture == NUMBERS:
            return self._argument(ArgumentSource(NUMBERS, 1, None)), offsets[0]

        offsets = offsets[:1] if (offsets == offsets[0]).all() else offsets
        distinct, columns = offsets[0].unique(return_inverse=True)
        compact = offsets.new_empty(len(offsets), len(distinct))
        compact[:, columns] = offsets
        if not torch.equal(compact[:, columns], offsets):
            compact, columns = offsets, torch.arange(offsets.shape[1])
        is_whole = torch.equal(compact.flatten(), torch.arange(source.size))
        argument = ArgumentSource(source.capture, len(compact), None if is_whole else compact)
        return self._argument(argument), columns

    def _argument(self, argument: ArgumentSource) -> int:
        known = [i for i, each in enumerate(self.arguments) if each.capture == NUMBERS]
        if not (known and argument.capture == NUMBERS):
            known = [len(self.arguments)]
            self.arguments.append(argument)
        return self._append(_graph.Argument(known[0]))

    def _append(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1


def _slices(nodes: list[int], detached: list[int], columns: list[int]) -> tuple[ColumnSlice, ...]:
    slices: list[ColumnSlice] = []
    for node, is_detached, column in zip(nodes, map(bool, detached), columns, strict=True):
        last = slices[-1] if slices and slices[-1][:2] == (node, is_detached) else None
        if last is not None and last.length == 1:
            slices[-1] = last._replace(step=column - last.start, length=2)
        elif last is not None and column == last.start + last.step * last.length:
            slices[-1] = last._replace(length=last.length + 1)
        else:
            slices.append(ColumnSlice(node, is_detached, column, 1, 1))
    if len(slices) > _MOST_SLICES:
        raise Unsupported(f"gathers from more than {_MOST_SLICES} places")
    return tuple(slices)

"""Where each element of a tensor came from, and the graph that is built from that knowledge.

An origin is an integer: a source, a flag for "detached", and an offset in the source. Operations
that only move elements are run by torch on tensors of origins, so they need no rules here.
"""

from array import array
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep._tape_context import holding_no_data
from backsweep.compiler.ir import _graph
from backsweep.compiler.ir._editor import GraphEditor
from backsweep.compiler.ir._graph import Node, Unsupported
from backsweep.compiler.ir._operands import COLUMN, DETACHED, NODE_SHIFT, GraphOperand

NUMBERS = -1  # stands among the captures for the function's Python numbers


def in_kernel_dtype(tensor: Tensor) -> Tensor:
    """Kernels hold what autocast has narrowed in float32, and complex numbers as pairs."""
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


class ArgumentSource(NamedTuple):
    """How to make an argument, [rows, n], of a capture."""

    capture: int
    rows: int
    offsets: Tensor | slice | None  # in the flat capture; None for all of it, in order

    def apply(self, capture: Tensor, device: torch.device) -> Tensor:
        if capture.device != device:  # The function may fetch it from a GPU.
            capture = capture.to(device)
        capture = in_kernel_dtype(capture)
        if self.offsets is None:  # Even a view of the same shape would be one more autograd node.
            is_matrix = capture.ndim == 2 and len(capture) == self.rows
            return capture if is_matrix else capture.reshape(self.rows, -1)
        if isinstance(self.offsets, slice):
            return capture.reshape(-1)[self.offsets].reshape(self.rows, -1)
        return capture.reshape(-1)[holding_no_data(self.offsets.to(capture.device))]


class WeightSource(NamedTuple):
    """How to make a weight of a capture."""

    capture: int
    part: int | None = None  # of a complex one
    shape: tuple[int, ...] | None = None
    transposes: bool = False

    def apply(self, capture: Tensor) -> Tensor:
        weight = in_kernel_dtype(capture)
        weight = weight if self.part is None else weight.select(-1, self.part)
        weight = weight if self.shape is None else weight.reshape(self.shape)
        if not self.transposes:
            return weight
        return weight.t() if weight.ndim == 2 else weight.mT


class TableSource(NamedTuple):
    """How to make a table, [rows, N, m], of a capture."""

    whole: WeightSource
    axis: int  # which is indexed
    rows: int
    offsets: Tensor | slice | None  # of the columns, among all that the other axes have
    dtype: torch.dtype

    @property
    def capture(self) -> int:
        return self.whole.capture

    def apply(self, capture: Tensor, device: torch.device) -> Tensor:
        lines = self.whole.apply(capture.to(device)).movedim(self.axis, 0)
        lines = lines.reshape(len(lines), -1).to(self.dtype)
        if isinstance(self.offsets, Tensor):
            lines = lines[:, holding_no_data(self.offsets.flatten().to(device))]
        elif self.offsets is not None:
            lines = lines[:, self.offsets]
        return torch.unflatten(lines, 1, (self.rows, -1)).transpose(0, 1)


class LengthSource(NamedTuple):
    """The length of a capture's axis, as an argument, so that another needs no new kernel."""

    capture: int
    axis: int

    def apply(self, capture: Tensor, device: torch.device) -> Tensor:
        return holding_no_data(torch.full((1, 1), capture.shape[self.axis], device=device))


AnyArgument: TypeAlias = ArgumentSource | TableSource | LengthSource


class _Source(NamedTuple):
    node: int | None
    capture: int | None
    size: int  # of a node's row, or of a whole capture
    dtype: torch.dtype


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
        self.batch, self.editor = batch, GraphEditor()
        self.arguments: list[AnyArgument] = []
        self.weights: list[WeightSource] = []
        self._sources = [_Source(None, None, 1, torch.bool)]
        self._widths = array("q", [0])  # of the sources that are nodes

    def add(self, node: Node, width: int, dtype: torch.dtype) -> Tensor:
        """Return the origins of the new node's value, [B, width]."""
        source = _Source(self.editor.append(node, width, dtype), None, width, dtype)
        return self._origins(source, self.batch * width).view(self.batch, width)

    def capture(self, position: int, size: int, dtype: torch.dtype) -> Tensor:
        return self._origins(_Source(None, position, size, dtype), size)

    def weight(self, source: WeightSource) -> int:
        """Return its position."""
        if source not in self.weights:
            self.weights.append(source)
        return self.weights.index(source)

    def table(
        self, whole: WeightSource, shape: torch.Size, axis: int, columns: Tensor, dtype: torch.dtype
    ) -> tuple[int, Tensor, int]:
        """Return the position of a table with `columns` [B, n], their places, and its width."""
        compact, places = _compact(columns)
        offsets = _simplified(compact, shape.numel() // shape[axis])
        source = TableSource(whole, axis, len(compact), offsets, dtype)
        return self._position(source), places, compact.shape[1]

    def length(self, whole: WeightSource, axis: int) -> Tensor:
        """Return its origins, [B, 1]."""
        position = self._position(LengthSource(whole.capture, axis))
        return self.add(_graph.Argument(position), 1, torch.int64)

    def _origins(self, source: _Source, size: int) -> Tensor:
        self._sources.append(source)
        self._widths.append(0 if source.node is None else source.size)
        return torch.arange(size) + ((len(self._sources) - 1) << NODE_SHIFT)

    def layout(self, *operands: Tensor) -> BatchLayout:
        """Find the batch in `operands`, each [N, k], whose N lines must each lie in one row."""
        widths = torch.frombuffer(array("q", self._widths), dtype=torch.int64)
        rows = torch.tensor(-1)
        for origins in operands:
            width = widths[origins >> NODE_SHIFT]
            found = torch.where(width > 0, (origins & COLUMN) // width.clamp(min=1), -1)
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
        tags, offsets = origins // DETACHED, origins & COLUMN
        if (tags != tags[0]).any():
            raise Unsupported("treats the rows of the batch differently")
        elements = torch.zeros_like(tags[0])
        for tag in filter(lambda tag: tag > 1, tags[0].unique().tolist()):
            mine = tags[0] == tag
            node, columns = self._resolve(self._sources[tag >> 1], offsets[:, mine])
            elements[mine] = columns + ((node << NODE_SHIFT) + tag % 2 * DETACHED)
        return GraphOperand(elements.numpy().reshape(shape), dtype)

    def _resolve(self, source: _Source, offsets: Tensor) -> tuple[int, Tensor]:
        """Return a node and its columns, for `offsets` [B, n] in `source`."""
        if source.node is not None:
            columns = offsets - source.size * torch.arange(self.batch).unsqueeze(1)
            if (columns != columns[0]).any() or columns.max() >= source.size:
                raise Unsupported("mixes the rows of the batch, or indexes each in its own way")
            return source.node, columns[0]
        assert source.capture is not None
        if source.capture == NUMBERS:
            return self._argument(ArgumentSource(NUMBERS, 1, None), source), offsets[0]

        compact, columns = _compact(offsets)
        argument = ArgumentSource(source.capture, len(compact), _simplified(compact, source.size))
        return self._argument(argument, source._replace(size=compact.shape[1])), columns

    def _argument(self, argument: ArgumentSource, row: _Source) -> int:
        node = _graph.Argument(self._position(argument))
        return int(self.editor.add(node, row.size, row.dtype)[0]) >> NODE_SHIFT

    def _position(self, argument: AnyArgument) -> int:
        for position, each in enumerate(self.arguments):
            if _are_equal(each, argument):
                return position
        self.arguments.append(argument)
        return len(self.arguments) - 1


def _compact(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct ones of `offsets` [B, n], as [B or 1, k], and where each is in those."""
    offsets = offsets[:1] if (offsets == offsets[0]).all() else offsets
    distinct, columns = offsets[0].unique(return_inverse=True)
    compact = offsets.new_empty(len(offsets), len(distinct))
    compact[:, columns] = offsets
    if torch.equal(compact[:, columns], offsets):
        return compact, columns
    return offsets, torch.arange(offsets.shape[1])


def _simplified(offsets: Tensor, size: int) -> Tensor | slice | None:
    flat = offsets.flatten()
    step = int(flat[1] - flat[0]) if len(flat) > 1 else 1
    if step < 1 or (flat.diff() != step).any():
        return offsets
    return None if len(flat) == size else slice(int(flat[0]), int(flat[-1]) + 1, step)


def _are_equal(first: AnyArgument, second: AnyArgument) -> bool:
    return type(first) is type(second) and all(
        type(a) is type(b) and (torch.equal(a, b) if isinstance(a, Tensor) else a == b)  # type: ignore[arg-type]
        for a, b in zip(first, second, strict=True)
    )

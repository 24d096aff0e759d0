"""A scan's step as statements without control flow, with its reductions and products whole."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from backsweep.compiler.ir import _graph
from backsweep.compiler.ir._program import Elementwise, ScalarProgram, Slots
from backsweep.compiler.ir._scan import Scan
from backsweep.compiler.ir._symbolic_tensor import lift, slots_of, symbol


class Reduce(NamedTuple):
    operation: str
    results: Slots  # [n]
    lines: Slots  # [n, terms]


class Product(NamedTuple):
    """`results = lines @ weight[block]`, or times its transpose."""

    weight: int
    block: int
    is_transposed: bool
    results: Slots  # [n, m]
    lines: Slots  # [n, k]


class TableRows(NamedTuple):
    """`results = weight[rows]`."""

    weight: int
    results: Slots  # [n, m]
    rows: Slots  # [n]


Statement: TypeAlias = Elementwise | Reduce | Product | TableRows


class StraightLine(ScalarProgram):
    """No slot changes, so a statement that is there already is not added again. That is what lets
    each operation's derivative repeat the operation.

    Attributes:
        inputs: the slots of each input tensor that the step reads, by its position.
        outputs: those of each result.
    """

    def __init__(self, scan: Scan) -> None:
        super().__init__()
        self.scan, self._known = scan, dict[tuple[object, ...], Slots]()
        self.statements: list[Statement] = self.routines[0]  # type: ignore[assignment]
        self.inputs: dict[int, Slots] = {}
        graph, first_argument = scan.graph, scan.offsets["argument"]
        tensors: list[Tensor] = [symbol(self, np.zeros(1, np.int64), (1, 1), torch.bool)]
        tensors *= len(scan.ranks)
        for node, width, dtype in zip(graph.nodes, graph.widths, graph.dtypes, strict=True):
            if isinstance(node, _graph.Input | _graph.Argument):
                position = node.position + isinstance(node, _graph.Argument) * first_argument
                self.inputs[position] = slots = self.allocate(width, dtype)
                tensors[position] = symbol(self, slots, (1, width), dtype)
        self._widths = {id(node): n for node, n in zip(graph.nodes, graph.widths, strict=True)}
        with torch.autograd.set_detect_anomaly(False):
            results = graph(tensors[:first_argument], tensors[first_argument:], self._apply_weight)
        self.outputs = [slots_of(lift(self, each, each.dtype)) for each in results]

    def elementwise(self, operation: str, operands: Slots, dtype: torch.dtype) -> Slots:
        if (key := (operation, dtype, operands.tobytes())) not in self._known:
            self._known[key] = super().elementwise(operation, operands, dtype)
        return self._known[key]

    def reduce(self, operation: str, lines: Slots, dtype: torch.dtype) -> Slots | None:
        is_few = lines.shape[1] <= 2
        if is_few or operation not in ("add", "maximum", "minimum") or not dtype.is_floating_point:
            return None
        if (key := (operation, lines.shape, lines.tobytes())) not in self._known:
            self._known[key] = results = self.allocate(len(lines), dtype)
            self.statements.append(Reduce(operation, results, lines))
        return self._known[key].copy()

    def _apply_weight(self, operand: Tensor, node: _graph.Weighted) -> Tensor:
        graph, width = self.scan.graph, self._widths[id(node)]
        dtype = graph.dtypes[next(i for i, each in enumerate(graph.nodes) if each is node)]
        results, read = self.allocate(width, dtype), slots_of(lift(self, operand, operand.dtype))
        if isinstance(node, _graph.Lookup):
            self.statements.append(TableRows(node.position, results.reshape(len(read), -1), read))
        else:
            *_, groups, depth = node.operand.shape
            blocks = read.reshape(-1, groups, depth)
            for block, own in enumerate(results.reshape(len(blocks), groups, -1)):
                product = Product(node.position, block, node.is_transposed, own, blocks[block])
                self.statements.append(product)
        return symbol(self, results.copy(), (1, width), dtype)

    def needed_by(self, outputs: Sequence[Slots]) -> npt.NDArray[np.bool_]:
        """Return for each slot whether `outputs` depend on it."""
        live = np.zeros(len(self.dtypes), bool)
        for slots in outputs:
            live[slots] = True
        for statement in reversed(self.statements):
            wanted = live[statement.results]
            if isinstance(statement, Elementwise):
                for operand in statement.operands:
                    live[operand[wanted]] = True
            elif isinstance(statement, Reduce):
                live[statement.lines[wanted]] = True
            elif wanted.any():
                live[statement[-1]] = True
        return live

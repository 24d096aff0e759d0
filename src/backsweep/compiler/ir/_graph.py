"""The graph IR: what a function does to one row, whatever the batch. Torch can run it."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from backsweep.compiler.ir._operands import GraphOperand


class Unsupported(Exception):
    """Why something cannot be compiled, as a clause that follows "because"."""


class Zero(NamedTuple):
    pass


class Positions(NamedTuple):
    """The integers from zero."""

    length: int


class Input(NamedTuple):
    position: int


class Argument(NamedTuple):
    """What does not depend on the inputs: shared by the rows, or each row's own."""

    position: int


class Apply(NamedTuple):
    operation: str  # in `torch.ops.aten`
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()


class Derivative(NamedTuple):
    """The vjp of `node`, for one of its operands. Its formula is autograd's."""

    node: "Apply | Derivative"
    operand: int
    cotangent: GraphOperand


class SharedMatmul(NamedTuple):
    """`operand @ weight`, for an operand [groups, k] and a weight [k, m] that the rows share.

    For a block-diagonal weight, both have a leading axis of blocks.
    """

    operand: GraphOperand
    position: int  # of the weight
    is_transposed: bool = False  # so that the operand is [groups, m]


class Lookup(NamedTuple):
    """`weight[index]`, for an index [n] that is in range."""

    operand: GraphOperand
    position: int


class TableRead(NamedTuple):
    """The entries [n, m] at an index [n] that is in range, of an argument that is a `Table`."""

    operand: GraphOperand
    position: int


class TableSearch(NamedTuple):
    """`searchsorted` for values [n], in such an argument that has one column."""

    operand: GraphOperand
    position: int
    right: bool


class Table(Protocol):
    """An argument [B or 1, N, m]."""

    def read(self, index: Tensor) -> Tensor: ...

    def search(self, values: Tensor, right: bool) -> Tensor: ...


class _PlainTable(NamedTuple):
    entries: Tensor

    def read(self, index: Tensor) -> Tensor:
        if len(self.entries) == 1:
            return torch.nn.functional.embedding(index, self.entries[0])
        return self.entries.gather(1, index.unsqueeze(2).expand(-1, -1, self.entries.shape[2]))

    def search(self, values: Tensor, right: bool) -> Tensor:
        knots = self.entries[..., 0].squeeze(0).contiguous()
        return torch.searchsorted(knots, values.contiguous(), right=right)


def _as_table(argument: Tensor | Table) -> Table:
    return _PlainTable(argument) if isinstance(argument, Tensor) else argument


class CustomGradient(NamedTuple):
    """`value`, with the backward pass that a user wrote for it.

    Attributes:
        inputs: what gets a gradient.
        backward: from the cotangent, this node's value and `context` to those gradients. It has
            the same arguments and weights. None if differentiating this node is an error.
    """

    name: str
    value: GraphOperand
    inputs: tuple[GraphOperand, ...]
    context: tuple[GraphOperand, ...] = ()
    backward: "RowGraph | None" = None


Weighted: TypeAlias = SharedMatmul | Lookup
_Leaf: TypeAlias = Zero | Positions | Input | Argument
Node: TypeAlias = _Leaf | Apply | Derivative | Weighted | TableRead | TableSearch | CustomGradient
_SOURCES = {Input: "input", Argument: "argument", SharedMatmul: "weight", Lookup: "weight"}
_SOURCES[TableRead] = "argument"


def map_operands(node: Any, function: Callable[[GraphOperand], Any]) -> Any:
    """Return `node` with `function` applied to each of its operands, in order."""
    if isinstance(node, GraphOperand):
        return function(node)
    if not isinstance(node, tuple):
        return node
    parts = [map_operands(each, function) for each in node]
    return type(node)(*parts) if hasattr(node, "_fields") else tuple(parts)


def operands_of(node: Node) -> list[GraphOperand]:
    found: list[GraphOperand] = []
    map_operands(node, found.append)
    return found


def differentiated_by(node: Node) -> Sequence[GraphOperand]:
    """Return the operands that `node` may send gradients to."""
    return node.inputs if isinstance(node, CustomGradient) else operands_of(node)


def compute(node: Apply | Derivative, operands: Sequence[Tensor]) -> Tensor | None:
    """Return the value of `node`, or None for a derivative that autograd says there is not."""
    if isinstance(node, Apply):
        remaining = iter(operands)
        name, arguments, keywords = map_operands(node, lambda _: next(remaining))
        result = getattr(torch.ops.aten, name)(*arguments, **dict(keywords))
        return result if isinstance(result, Tensor) else result[0]
    *inner, cotangent = operands
    with torch.enable_grad():
        x = inner[node.operand]
        x = inner[node.operand] = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
        if (y := compute(node.node, inner)) is None or not y.requires_grad:
            return None
        return torch.autograd.grad(y, x, cotangent.view(y.shape), True, True, allow_unused=True)[0]


@dataclass(frozen=True, eq=False)
class RowGraph:
    """Each node's value is a matrix [B, width]. The first node is `Zero`."""

    nodes: tuple[Node, ...]
    widths: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    outputs: tuple[GraphOperand, ...]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowGraph) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()

    @functools.cached_property
    def operations(self) -> list[Apply]:
        return [node for node in self.nodes if isinstance(node, Apply)]

    def multiplications(self, weights: Sequence[Tensor]) -> int:
        """Count those by the entries of `weights`, for one row."""
        products = (node for node in self.nodes if isinstance(node, SharedMatmul))
        return sum(x.operand.shape[-2] * weights[x.position].numel() for x in products)

    @property
    def searches(self) -> bool:
        return any(isinstance(node, TableSearch) for node in self.nodes)

    @functools.cached_property
    def node_sources(self) -> list[set[tuple[str, int]]]:
        """What the gradient of each node reaches: a kind of tensor, and its position."""
        reached: list[set[tuple[str, int]]] = []
        node: Any
        for node, dtype in zip(self.nodes, self.dtypes, strict=True):
            own = {(_SOURCES[type(node)], node.position)} if type(node) in _SOURCES else set()
            targets = (reached[x] for each in differentiated_by(node) for x in each.targets)
            reached.append(own.union(*targets) if dtype.is_floating_point else set())
        return reached

    @functools.cached_property
    def sources(self) -> list[set[tuple[str, int]]]:
        """The same for each output."""
        reached = self.node_sources
        return [set().union(*(reached[x] for x in each.targets)) for each in self.outputs]

    def __call__(
        self,
        inputs: Sequence[Tensor],
        arguments: Sequence[Any],
        apply_weight: Callable[[Tensor, Any], Tensor],
    ) -> list[Tensor]:
        """Evaluate on `inputs` [B, ...] and `arguments`, which are [B or 1, n] or tables.

        Args:
            apply_weight: computes a `Weighted` node, given its operand and itself.
        """
        values: list[Tensor] = []
        batch = len(inputs[0])
        for node in self.nodes:
            match node:
                case Zero():
                    value = inputs[0].new_zeros(batch, 1)
                case Positions(length):
                    value = inputs[0].new_zeros(batch, 1, dtype=torch.int64)
                    value = value + torch.arange(length, device=value.device)
                case Input(position):
                    value = inputs[position]
                case Argument(position):
                    value = arguments[position].expand(batch, -1)
                case SharedMatmul(operand) | Lookup(operand):
                    value = apply_weight(operand.read(values), node)
                case TableRead(operand, position):
                    value = _as_table(arguments[position]).read(operand.read(values))
                case TableSearch(operand, position, right):
                    value = _as_table(arguments[position]).search(operand.read(values), right)
                case CustomGradient(value=operand):
                    value = operand.read(values)
                case Apply() | Derivative():
                    result = compute(node, [each.read(values) for each in operands_of(node)])
                    assert result is not None
                    value = result if isinstance(node, Apply) else result.detach()
            values.append(value.reshape(batch, -1))
        return [output.read(values) for output in self.outputs]


def apply_weight(weights: Sequence[Tensor], operand: Tensor, node: Weighted) -> Tensor:
    """Compute `node` in plain torch."""
    weight = weights[node.position]
    if isinstance(node, Lookup):
        return weight[operand]
    return operand @ (weight.mT if node.is_transposed else weight)

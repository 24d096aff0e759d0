"""The graph IR: what a function does to one row, whatever the batch. Torch can run it."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor


class Unsupported(Exception):
    """Why something cannot be compiled, as a clause that follows "because"."""


class ColumnSlice(NamedTuple):
    """Evenly spaced columns of a node."""

    node: int
    is_detached: bool
    start: int
    step: int
    length: int

    def read(self, values: Sequence[Tensor]) -> Tensor:
        value = values[self.node].detach() if self.is_detached else values[self.node]
        low, high = sorted([self.start, self.start + self.step * (self.length - 1)])
        part = value[:, low : high + 1 : abs(self.step) or 1]
        return part.flip(1) if self.step < 0 else part.expand(-1, self.length)


class GraphOperand(NamedTuple):
    slices: tuple[ColumnSlice, ...]
    shape: tuple[int, ...]  # without the batch
    dtype: torch.dtype

    def read(self, values: Sequence[Tensor]) -> Tensor:
        parts = [piece.read(values).to(self.dtype) for piece in self.slices]
        return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).reshape(-1, *self.shape)


class Input(NamedTuple):
    position: int


class Argument(NamedTuple):
    """What does not depend on the inputs: shared by the rows, or each row's own."""

    position: int


class Zero(NamedTuple):
    pass


class Apply(NamedTuple):
    operation: str  # in `torch.ops.aten`
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]


class SharedMatmul(NamedTuple):
    """`operand @ weight`, for an operand [groups, k] and a weight [k, m] that the rows share."""

    operand: GraphOperand
    position: int  # of the weight


Node: TypeAlias = Input | Argument | Zero | Apply | SharedMatmul
_SOURCES = {Input: "input", Argument: "argument", SharedMatmul: "weight"}


def operands_of(node: Node) -> tuple[Any, ...]:
    if isinstance(node, Apply):
        return *node.arguments, *dict(node.keywords).values()
    return (node.operand,) if isinstance(node, SharedMatmul) else ()


def gradient_targets(value: Any) -> list[int]:
    """Return the nodes that an operand sends gradients to."""
    slices = value.slices if isinstance(value, GraphOperand) else ()
    return [each.node for each in slices if not each.is_detached]


@dataclass(frozen=True, eq=False)
class RowGraph:
    """Each node's value is a matrix [B, n]."""

    nodes: tuple[Node, ...]
    outputs: tuple[GraphOperand, ...]

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()

    @functools.cached_property
    def operations(self) -> list[Apply]:
        return [node for node in self.nodes if isinstance(node, Apply)]

    @functools.cached_property
    def sources(self) -> list[set[tuple[str, int]]]:
        """What the gradient of each output reaches: a kind of tensor, and its position."""
        reached: list[set[tuple[str, int]]] = []

        def behind(*values: Any) -> set[tuple[str, int]]:
            return set().union(*(reached[x] for each in values for x in gradient_targets(each)))

        node: Any
        for node in self.nodes:
            own = {(_SOURCES[type(node)], node.position)} if type(node) in _SOURCES else set()
            reached.append(own | behind(*operands_of(node)))
        return list(map(behind, self.outputs))

    def __call__(
        self,
        inputs: Sequence[Tensor],
        arguments: Sequence[Tensor],
        matmul: Callable[[Tensor, int, int], Tensor],
        gate: Callable[[int, GraphOperand, Tensor], Tensor] | None = None,
    ) -> list[Tensor]:
        """Evaluate on `inputs` [B, ...] and `arguments` [B or 1, n].

        Args:
            matmul: of an operand, the position of a weight, and the number of the node.
            gate: given the number of a node, replaces the value of each of its operands.
        """
        values: list[Tensor] = []
        batch = len(inputs[0])

        def read(value: Any) -> Any:
            if not isinstance(value, GraphOperand):
                return value
            return gate(len(values), value, value.read(values)) if gate else value.read(values)

        for node in self.nodes:
            match node:
                case Input(position):
                    value = inputs[position]
                case Argument(position):
                    value = arguments[position].expand(batch, -1)
                case Zero():
                    value = inputs[0].new_zeros(batch, 1)
                case SharedMatmul(operand, weight):
                    value = matmul(read(operand), weight, len(values))
                case Apply(operation, positional, keywords):
                    named = {name: read(each) for name, each in keywords}
                    value = getattr(torch.ops.aten, operation)(*map(read, positional), **named)
            values.append((value if isinstance(value, Tensor) else value[0]).reshape(batch, -1))
        return [output.read(values) for output in self.outputs]

"""What a function does to one row, whatever the batch. Torch can run it and differentiate it."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor


class Unsupported(Exception):
    """Why something cannot be compiled, as a clause that follows "because"."""


class Run(NamedTuple):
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


class Operand(NamedTuple):
    runs: tuple[Run, ...]
    shape: tuple[int, ...]  # without the batch
    dtype: torch.dtype

    def read(self, values: Sequence[Tensor]) -> Tensor:
        parts = [run.read(values).to(self.dtype) for run in self.runs]
        return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).reshape(-1, *self.shape)


class Input(NamedTuple):
    place: int


class Argument(NamedTuple):
    """What does not depend on the inputs: shared by the rows, or each row's own."""

    place: int


class Zero(NamedTuple):
    pass


class Apply(NamedTuple):
    operation: str  # in `torch.ops.aten`
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]


class Product(NamedTuple):
    """`operand @ weight`, for an operand [groups, k] and a weight [k, m] that the rows share."""

    operand: Operand
    weight: int


Node: TypeAlias = Input | Argument | Zero | Apply | Product


class Gates(Protocol):
    """Keep gradients from leaving the nodes that have no cotangent. `Demand` has the details."""

    def rows(self, node: int) -> Tensor | None: ...

    def gate(self, node: int, operand: Operand, value: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class RowGraph:
    """Each node's value is a matrix [B, n]."""

    nodes: tuple[Node, ...]
    outputs: tuple[Operand, ...]

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()

    @functools.cached_property
    def operations(self) -> list[Apply]:
        return [node for node in self.nodes if isinstance(node, Apply)]

    @functools.cached_property
    def sources(self) -> list[set[tuple[str, int]]]:
        """What the gradient of each output reaches: a kind of tensor, and its place."""
        reached: list[set[Any]] = []

        def behind(*values: Any) -> set[Any]:
            runs = (run for each in values if isinstance(each, Operand) for run in each.runs)
            return set().union(*(reached[run.node] for run in runs if not run.is_detached))

        for node in self.nodes:
            match node:
                case Product(operand, weight):
                    reached.append(behind(operand) | {("weight", weight)})
                case Apply(_, positional, keywords):
                    reached.append(behind(*positional, *dict(keywords).values()))
                case Input(place):
                    reached.append({("input", place)})
                case Argument(place):
                    reached.append({("argument", place)})
                case Zero():
                    reached.append(set())
        return list(map(behind, self.outputs))

    def __call__(
        self,
        inputs: Sequence[Tensor],
        arguments: Sequence[Tensor],
        multiply: Callable[[Tensor, int, Tensor | None], Tensor],
        gates: Gates | None = None,
    ) -> list[Tensor]:
        """Evaluate on `inputs` [B, ...] and `arguments` [B or 1, n].

        Args:
            multiply: of an operand, the place of a weight, and perhaps the only rows that may add
                to that weight's gradient.
        """
        values: list[Tensor] = []
        batch = len(inputs[0])

        def read(value: Any) -> Any:
            if not isinstance(value, Operand):
                return value
            tensor = value.read(values)
            return gates.gate(len(values), value, tensor) if gates else tensor

        for node in self.nodes:
            match node:
                case Input(place):
                    value = inputs[place]
                case Argument(place):
                    value = arguments[place].expand(batch, -1)
                case Zero():
                    value = inputs[0].new_zeros(batch, 1)
                case Product(operand, weight):
                    value = multiply(
                        read(operand), weight, gates.rows(len(values)) if gates else None
                    )
                case Apply(operation, positional, keywords):
                    named = {name: read(each) for name, each in keywords}
                    value = getattr(torch.ops.aten, operation)(*map(read, positional), **named)
            values.append((value if isinstance(value, Tensor) else value[0]).reshape(batch, -1))
        return [output.read(values) for output in self.outputs]

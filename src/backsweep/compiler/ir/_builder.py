"""What a driver may ask of the machine that runs it.

A driver is torch code on tensors [B, ...], called once, whose only control flow is the machine's.
A machine may split the batch into groups of rows as it likes. A body runs for a whole group if any
of its rows asks for it, so it must mask its effects. Only variables carry values out of a body.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import torch
from torch import Tensor

from backsweep._torch import tree_map

_T = TypeVar("_T")
Body: TypeAlias = Callable[[], None]
Routine: TypeAlias = Callable[..., Sequence[Tensor]]


class Buffer(abc.ABC):
    """A tensor [B, N, ...], of which each row uses its own slots, or else [B, ...] with no slots.

    A slot that does not exist reads as zero, and a write to it is dropped.
    """

    @abc.abstractmethod
    def load(self, slot: Tensor | None = None) -> Tensor: ...

    @abc.abstractmethod
    def store(self, value: Tensor, slot: Tensor | None = None, add: bool = False) -> None: ...


class Weight(abc.ABC):
    """A matrix [k, m] that all rows share."""

    @abc.abstractmethod
    def multiply(self, x: Tensor, transposed: bool = False) -> Tensor:
        """Return `x @ weight`, or else `x @ weight.T`, for `x` [B, groups, :]."""

    @abc.abstractmethod
    def add_gradient(self, cotangent: Tensor, x: Tensor) -> None:
        """Add up the outer products of `x` [B, groups, k] and `cotangent` [B, groups, m]."""


class KernelBuilder(abc.ABC):
    batch: int
    device: torch.device

    @abc.abstractmethod
    def if_any(self, rows: Tensor, body: Body, otherwise: Body | None = None) -> None: ...

    @abc.abstractmethod
    def while_any(self, rows: Callable[[], Tensor], body: Body) -> None: ...

    @abc.abstractmethod
    def halt_if_any(self, rows: Tensor) -> None:
        """Let the groups that have not begun be left out, if any of `rows` is set."""

    @abc.abstractmethod
    def copy(self, value: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def assign(self, target: Tensor, value: Tensor) -> None:
        """Overwrite a result of `copy`."""

    @abc.abstractmethod
    def shortcut(self, rows: Tensor, body: Body) -> None:
        """Run `body`, which has no effect outside `rows`."""

    @abc.abstractmethod
    def routine(self, function: Routine) -> Routine:
        """Return `function`, with one copy of its code for all calls. It has no graph."""

    def variable(self, initial: _T) -> "Variable[_T]":
        return Variable(self, initial)

    def full(self, value: float, dtype: torch.dtype) -> Tensor:
        return self.copy(torch.full((self.batch,), value, dtype=dtype, device=self.device))


class Variable(Generic[_T]):
    """Nested tensors that can be set again, in the same shapes and dtypes."""

    def __init__(self, builder: KernelBuilder, initial: _T) -> None:
        self._builder = builder
        self._cells = _each(builder.copy, initial)

    def get(self) -> _T:
        return _each(self._builder.copy, self._cells)  # type: ignore[no-any-return]

    def set(self, value: _T) -> None:
        _each(self._builder.assign, self._cells, value)

    def add(self, value: _T) -> None:
        _each(lambda cell, more: self._builder.assign(cell, cell + more), self._cells, value)


def _each(function: Callable[..., Any], *structures: Any) -> Any:
    def visit(*leaves: Any) -> Any:
        return None if leaves[0] is None else function(*leaves)

    with torch.no_grad():
        return tree_map(visit, *structures)


def masked_index(rows: Tensor, slot: Tensor) -> Tensor:
    """Return `slot` in `rows`, and elsewhere one that does not exist."""
    return torch.where(rows, slot, -1)

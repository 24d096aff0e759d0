"""The operands of a graph's nodes, each of which gathers columns of earlier nodes.

An element is an integer that holds a node, a flag for "detached", and a column of the node's value.
Node 0 is the number zero, and so is element 0. Slices, broadcasts, concatenations and transposes
are thus no nodes: they only arrange elements.
"""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from backsweep.kernels import send

Elements: TypeAlias = npt.NDArray[np.int64]

NODE_SHIFT = 41
DETACHED = 1 << 40
COLUMN = DETACHED - 1

_MOST_SLICES = 2048


def elements_of(node: int, width: int) -> Elements:
    return np.arange(width) + (node << NODE_SHIFT)


class _Slice(NamedTuple):
    """Evenly spaced columns of a node."""

    first: int  # an element
    step: int
    length: int

    def read(self, values: Sequence[Tensor]) -> Tensor:
        value, start = values[self.first >> NODE_SHIFT], self.first & COLUMN
        value = value.detach() if self.first & DETACHED else value
        low, high = sorted([start, start + self.step * (self.length - 1)])
        part = value[:, low : high + 1 : abs(self.step) or 1]
        return part.flip(1) if self.step < 0 else part.expand(-1, self.length)


@dataclass(frozen=True, eq=False, repr=False)
class GraphOperand:
    elements: Elements  # shaped as the operand is, without the batch
    dtype: torch.dtype  # to which each is cast

    def __repr__(self) -> str:
        return self._text

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape

    @functools.cached_property
    def nodes(self) -> list[int]:
        return _nodes_in(self.elements)

    @functools.cached_property
    def targets(self) -> list[int]:
        """The nodes that it sends gradients to."""
        if not self.dtype.is_floating_point:
            return []
        return [n for n in _nodes_in(self.elements[self.elements & DETACHED == 0]) if n]

    def holding(self, elements: Elements) -> "GraphOperand":
        """Return an operand of the same shape and dtype."""
        return GraphOperand(elements.reshape(self.shape), self.dtype)

    def read(self, values: Sequence[Tensor]) -> Tensor:
        """Gather from `values`, each [B, n]."""
        # A kernel can differentiate slices, and not an index.
        is_tracked = self._is_detached or any(values[node].requires_grad for node in self.nodes)
        if is_tracked and self._slices:
            parts = [piece.read(values).to(self.dtype) for piece in self._slices]
            return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).reshape(-1, *self.shape)
        parts = [
            values[node].to(self.dtype) if node else torch.zeros_like(values[0], dtype=self.dtype)
            for node in self.nodes
        ]
        starts = np.zeros(self.nodes[-1] + 1, np.int64)
        starts[self.nodes[1:]] = np.cumsum([part.shape[1] for part in parts[:-1]])
        index = send(
            starts[self.elements >> NODE_SHIFT] + (self.elements & COLUMN), parts[0].device
        )
        return (torch.cat(parts, 1) if len(parts) > 1 else parts[0])[:, index]

    @functools.cached_property
    def _is_detached(self) -> bool:
        return self.dtype.is_floating_point and bool((self.elements & DETACHED).any())

    @functools.cached_property
    def _slices(self) -> list[_Slice]:
        """Return none if there would be too many."""
        slices: list[_Slice] = []
        for piece in _split(self.elements.ravel().tolist()):
            if len(slices) == _MOST_SLICES:
                return []
            slices.append(piece)
        return slices

    @functools.cached_property
    def _text(self) -> str:
        digest = hashlib.blake2b(self.elements.tobytes(), digest_size=16).hexdigest()
        return f"{digest}{self.shape}{self.dtype}"


def _nodes_in(elements: Elements) -> list[int]:
    return np.flatnonzero(np.bincount(elements.ravel() >> NODE_SHIFT)).tolist()


def _split(elements: list[int]) -> Iterator[_Slice]:
    last = _Slice(elements[0], 1, 1)
    for element in elements[1:]:
        is_alike = element // DETACHED == last.first // DETACHED
        if is_alike and last.length == 1:
            last = _Slice(last.first, element - last.first, 2)
        elif is_alike and element == last.first + last.step * last.length:
            last = _Slice(last.first, last.step, last.length + 1)
        else:
            yield last
            last = _Slice(element, 1, 1)
    yield last

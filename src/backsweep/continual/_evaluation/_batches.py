"""The tensors of a batch, however a loader nests them."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Leaf: TypeAlias = Tensor | PackedSequence


def map_batch(function: Callable[[Leaf], Any], batch: Any) -> Any:
    """Return `batch` in new containers of the same types. Other objects are shared."""
    if isinstance(batch, Leaf):
        return function(batch)
    if type(batch) in (tuple, list):
        return type(batch)(map_batch(function, item) for item in batch)
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make(map_batch(function, item) for item in batch)
    if isinstance(batch, dict | UserDict):
        result = copy.copy(batch)
        for key, item in batch.items():
            result[key] = map_batch(function, item)
        return result
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        twin = copy.copy(batch)
        for name in (field.name for field in dataclasses.fields(batch)):
            object.__setattr__(twin, name, map_batch(function, getattr(batch, name, None)))
        return twin
    return batch


def leaves_of(batch: Any) -> list[Leaf]:
    found: list[Leaf] = []

    def note(leaf: Leaf) -> Leaf:
        found.append(leaf)
        return leaf

    map_batch(note, batch)
    return found


def values_of(leaf: Leaf) -> Tensor:
    return leaf.data if isinstance(leaf, PackedSequence) else leaf


def with_values(leaf: Leaf, values: Tensor) -> Leaf:
    return leaf._replace(data=values) if isinstance(leaf, PackedSequence) else values


def copied(batch: Any) -> Any:
    """A loader may reuse its buffers, and a `forward=` may change the batch that it is given."""
    return map_batch(lambda leaf: with_values(leaf, values_of(leaf).clone()), batch)

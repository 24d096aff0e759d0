"""The tensors of a batch, however a loader nests them."""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from backsweep._torch import tree_leaves, tree_map

Leaf: TypeAlias = Tensor | PackedSequence


def map_batch(function: Callable[[Leaf], Any], batch: Any) -> Any:
    """Return `batch` in new containers of the same types. Other objects are shared."""
    return tree_map(
        lambda x: function(x) if _is_leaf(x) else x, batch, is_leaf=_is_leaf, keep_attributes=True
    )


def leaves_of(batch: Any) -> list[Leaf]:
    return list(filter(_is_leaf, tree_leaves(batch, is_leaf=_is_leaf)))


def _is_leaf(value: object) -> bool:
    return isinstance(value, Leaf)


def values_of(leaf: Leaf) -> Tensor:
    return leaf.data if isinstance(leaf, PackedSequence) else leaf


def with_values(leaf: Leaf, values: Tensor) -> Leaf:
    return leaf._replace(data=values) if isinstance(leaf, PackedSequence) else values


def copied(batch: Any) -> Any:
    """A loader may reuse its buffers, and a `forward=` may change the batch that it is given."""
    return map_batch(lambda leaf: with_values(leaf, values_of(leaf).clone()), batch)

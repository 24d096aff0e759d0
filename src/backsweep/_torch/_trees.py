"""Nested structures."""

from collections.abc import Callable
from typing import Any

import torch

from backsweep._torch._checks import require


def tree_map(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Map over the leaves of tuples, lists and dicts. None is a leaf."""
    require("torch.utils._pytree.tree_map")
    return torch.utils._pytree.tree_map(function, first, *others)


def tree_leaves(tree: Any) -> list[Any]:
    require("torch.utils._pytree.tree_leaves")
    return torch.utils._pytree.tree_leaves(tree)

"""What the recorder and the symbolic tensors both need to know of an ATen operator's call."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep import _torch


class OperatorTraits(NamedTuple):
    name: str  # without the underscore of an in-place form
    is_view: bool
    writes: bool
    reads_shape_only: bool
    is_random: bool
    has_data_dependent_shape: bool


@functools.cache
def traits_of(operation: Any) -> OperatorTraits:
    name = operation.overloadpacket.__name__
    is_view = operation.is_view or torch.Tag.inplace_view in operation.tags
    is_view = is_view or name.startswith("unsafe_split")  # a view that autograd is not told of
    name = name.removesuffix("_")
    return OperatorTraits(
        name if operation.namespace == "aten" else f"{operation.namespace}::{name}",
        is_view,
        _torch.is_mutating(operation) and not is_view,
        name.endswith("_like") or name.startswith("new_"),
        torch.Tag.nondeterministic_seeded in operation.tags,
        torch.Tag.dynamic_output_shape in operation.tags and name != "index",
    )


def tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    """Like torch's argument parser, and unlike a pytree, this opens any subclass of a list."""
    found = []
    for value in arguments:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found

"""Nested inputs and states, whose leaves are tensors or constants, and selecting their rows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep._torch import StructureError, tree_map
from backsweep.kernels import to_device

_LEAVES = Tensor, type(None), bool, int, float, str


def map_tensors(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply `function` to the corresponding tensors of structures that are otherwise equal."""

    def visit(value: Any, *rest: Any) -> Any:
        if isinstance(value, Tensor) and all(isinstance(other, Tensor) for other in rest):
            return function(value, *rest)
        if not isinstance(value, _LEAVES):
            raise TypeError(
                f"Found a {type(value).__name__} where tensors were expected. Nest them in tuples, "
                "lists, dicts, named tuples or dataclasses."
            )
        if any(type(other) is not type(value) or other != value for other in rest):
            raise ValueError(
                "The state holds a value that changes and is not always a tensor, so rows cannot "
                "be ended or reset one by one. Make it a tensor with a row for each sequence."
            )
        return value

    try:
        return tree_map(visit, first, *others)
    except StructureError as error:
        error.add_note("The state must be nested in the same way at every step, and in initial=.")
        raise


def tensors_of(structure: Any) -> list[Tensor]:
    if isinstance(structure, Tensor):
        return [structure]
    if type(structure) in (tuple, list):  # several times faster
        return [tensor for part in structure for tensor in tensors_of(part)]
    found: list[Tensor] = []
    map_tensors(found.append, structure)
    return found


def filled(structure: Any, tensors: Sequence[Tensor]) -> Any:
    """Return `structure` with `tensors` in place of its own, and any that are left over unused."""
    if isinstance(structure, Tensor):
        return tensors[0]
    if type(structure) is tuple and all(isinstance(part, Tensor) for part in structure):
        return tuple(tensors[: len(structure)])
    remaining = list(tensors)
    return map_tensors(lambda _: remaining.pop(0), structure)


def check_rows(tensor: Tensor, batch: int | None, axis: int) -> Tensor:
    if tensor.ndim <= axis or tensor.shape[axis] != batch:
        raise ValueError(
            f"The cell's state or output holds a tensor of shape {list(tensor.shape)}, but the "
            f"batch is {batch}. To end, reset or keep single rows, each needs the batch first."
        )
    return tensor


def where_rows(rows: Tensor, chosen: Any, others: Any, axis: int = 0) -> Any:
    """Take the `rows`, booleans [B], from `chosen` and the rest from `others`. None is zeros."""

    def pick(first: Tensor, second: Tensor | None = None) -> Tensor:
        if second is not None and second.shape != first.shape:
            raise ValueError(
                f"The state holds a tensor of shape {list(first.shape)} at one time and "
                f"{list(second.shape)} at another, so its rows cannot end or restart one by one. "
                "Keep its shape fixed, and give initial= without the batch axis."
            )
        mask = to_device(rows, first.device).view(-1, *[1] * (first.ndim - axis - 1))
        batch = rows.shape[0]  # `len` would fix a dynamic batch.
        second = first.new_zeros(()) if second is None else check_rows(second, batch, axis)
        return torch.where(mask, check_rows(first, batch, axis), second)

    if chosen is None:
        return None if others is None else where_rows(~rows, others, None, axis)
    return map_tensors(pick, chosen, *([] if others is None else [others]))

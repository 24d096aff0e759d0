"""The only way in which a solve reads its tensors, so that each synchronisation is in plain view.

Every decision of the host is of the form "does any row need this?". Under `vmap` it is taken over
the mapped axis too, and masks do the rest.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backsweep import _torch

_T = TypeVar("_T")


class _Unmapped(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int], values: Tensor) -> tuple[Tensor, None]:
        return _Unmapped.apply(values.amax(in_dims[0])), None


def largest(*columns: Tensor) -> list[Any]:
    """Return the largest value in each of `columns`, which are [B] and have no gradient."""
    values = torch.stack(columns).amax(1)
    if _torch.in_func_transform():
        return [value.item() for value in _Unmapped.apply(values)]
    return values.tolist()


def repeat(goes_on: Callable[[_T], Tensor], body: Callable[[_T], _T], state: _T) -> _T:
    """Apply `body` for as long as any row `goes_on`. It must leave the other rows as they are."""
    while largest(goes_on(state))[0]:
        state = body(state)
    return state


def is_mapped(tensor: Tensor) -> bool:
    """Whether `vmap` hides an axis of `tensor`."""
    return _torch.untransformed(tensor).ndim > tensor.ndim


def to_numpy(rows: int, *tables: Tensor) -> list[NDArray[np.float64]]:
    """Return the first `rows` of `tables`, which are [B or 1, n] and not mapped, in one copy."""
    table = torch.cat([each.detach()[:rows].expand(rows, -1) for each in tables], 1)
    with _torch.outside_func_transforms():
        values = _torch.untransformed(table).numpy(force=True)
    return np.split(values, np.cumsum([each.shape[1] for each in tables[:-1]]), 1)


def joined(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """Return all the entries of `tensors` as one row, [1, n], to be tested together."""
    return torch.cat([each.reshape(1, -1).to(device) for each in tensors], 1)


def first_row(rows: Tensor, *columns: Tensor) -> list[Any]:
    """Return the index of the first of `rows`, booleans [B], and each column's value there."""
    index = torch.arange(len(rows), device=rows.device)
    first = rows & (rows.cumsum(0) == 1)
    values = (torch.where(first, each.detach().double(), -torch.inf) for each in (index, *columns))
    row, *found = largest(*values)
    return [int(row), *found]

"""The affect of a vector of conditions, of which several may have crossed together.

To the user that is one event. But two neurons that happen to spike together each have a time of
their own, with its own derivative. So where the affect is the same when they fire one after the
other, they do, in steps of length zero. Otherwise the first condition decides the one time.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._indexing import RowFunction, least_column, select


class Firing(NamedTuple):
    after: Tensor  # [B, D]
    crossed: Tensor  # [B, K]: the conditions that fire now
    column: Tensor  # [B]: the first of them


def fire(affect: RowFunction | None, t: Tensor, u: Tensor, due: Tensor, ends: Tensor) -> Firing:
    """Fire the first of the conditions that are `due`, [B, K], or all if the callback `ends`."""
    column = least_column((~due).long())
    if affect is None:
        return Firing(u, due, column)
    first = due & (torch.arange(due.shape[1], device=due.device) == column.unsqueeze(1))
    together, alone, rest = affect(t, u, due), affect(t, u, first), due & ~first
    size = torch.maximum(together.abs(), u.abs()).amax(1, keepdim=True)
    is_same = (affect(t, alone, rest) - together).abs() <= 8 * torch.finfo(u.dtype).eps * size
    is_apart = rest.any(1) & is_same.all(1) & ~ends
    return Firing(select(is_apart, alone, together), select(is_apart, first, due), column)

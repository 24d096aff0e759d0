"""Tables with a row for each sample, [B, N, ...], of which each sample uses its own slots."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from backsweep.compiler import Buffer
from backsweep.ode._host_sync import is_mapped

RowFunction: TypeAlias = Callable[..., Tensor]  # of t [B], u [B, D] and perhaps values [B, ...]


def select(rows: Tensor, chosen: Tensor, others: Tensor | float) -> Tensor:
    """`torch.where`, with `rows` along the leading axes of `chosen`."""
    for _ in range(chosen.ndim - rows.ndim):
        rows = rows.unsqueeze(-1)
    return torch.where(rows, chosen, others)


def _expanded(slots: Tensor, trailing: torch.Size) -> Tensor:
    if not trailing:
        return slots
    return slots.view(*slots.shape, *[1] * len(trailing)).expand(*slots.shape, *trailing)


def take(table: Tensor, slots: Tensor) -> Tensor:
    """Return [B, n, ...] for `slots` [B, n]."""
    return table.gather(1, _expanded(slots, table.shape[2:]))


def take_one(table: Tensor | Buffer, slot: Tensor) -> Tensor:
    """Return [B, ...] for `slot` [B]."""
    if not isinstance(table, Tensor):
        return table.load(slot)
    return take(table, slot.unsqueeze(1)).squeeze(1)


def take_column(table: Tensor, column: Tensor) -> Tensor:
    """`take_one` for a table [B, N] that may be wide, where a kernel would unroll a gather."""
    columns = torch.arange(table.shape[1], device=table.device)
    return torch.where(columns == column.unsqueeze(1), table, 0).sum(1)


def least_column(table: Tensor) -> Tensor:
    """`argmin(1)`, likewise."""
    columns = torch.arange(table.shape[1], device=table.device)
    return torch.where(table == table.amin(1, keepdim=True), columns, columns[-1]).amin(1)


def take_where(table: Tensor, slots: Tensor, mask: Tensor) -> Tensor:
    """`take`, with zeros where `mask` is false. There the slot need not exist."""
    return select(mask, take(table, slots * mask), 0.0)


def count_below(table: Tensor, values: Tensor, right: bool = False) -> Tensor:
    """`searchsorted`, for a sorted `table` [B, N] and `values` [B, n], or [N] and any shape."""
    # Torch warns of a copy unless both have the mapped axis first.
    if is_mapped(table) or (table.ndim > 1 and is_mapped(values)):
        table, values = (
            torch.stack([x + torch.zeros_like(y.sum(), dtype=x.dtype)])[0]
            for x, y in ((table, values), (values, table))
        )
    return torch.searchsorted(table, values.contiguous(), right=right)


def add_at(table: Tensor, slots: Tensor, values: Tensor) -> None:
    """The transpose of `take`."""
    table.scatter_add_(1, _expanded(slots, values.shape[2:]), values)


class SlotTable:
    """A table [B, N, width] that is filled a few slots at a time, and is zero elsewhere.

    Args:
        like: gives the batch, dtype and device.
        deferred: write everything at the end, in one operation that autograd and `vmap` can follow.
    """

    def __init__(self, like: Tensor, width: int, deferred: bool) -> None:
        self._table = like.new_zeros(len(like), 1, width)  # Slot 0 takes what is masked out.
        self._entries: list[tuple[Tensor, Tensor]] | None = [] if deferred else None

    def write(self, slots: Tensor, mask: Tensor, values: Tensor, size: int) -> None:
        """Put `values` [B, n, width] at `slots` [B, n], all below `size`, where `mask` is true."""
        index = _expanded((slots + 1) * mask, values.shape[2:])
        if self._entries is not None:
            self._entries.append((index, values))
            return
        if size >= self._table.shape[1]:
            self._table = self._padded(max(size, 2 * self._table.shape[1]))
        self._table.scatter_(1, index, values)

    def read(self, size: int) -> Tensor:
        table = self._padded(size)
        if self._entries:
            index, values = (torch.cat(parts, 1) for parts in zip(*self._entries, strict=True))
            table = table.scatter(1, index, values)
        return table[:, 1:]

    def _padded(self, size: int) -> Tensor:
        return torch.nn.functional.pad(self._table, (0, 0, 0, size + 1 - self._table.shape[1]))

"""A captured table inside a kernel. It stays in its buffer, so no code depends on its length."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep.compiler.ir._builder import Buffer, masked_index
from backsweep.compiler.ir._symbolic_tensor import slots_of


class KernelTable(NamedTuple):
    """A `Table` whose reads autograd can follow.

    Attributes:
        rows: returns those that add to `gradient`, or None while no backward pass should.
        anchor: a tensor that needs a gradient, so that autograd comes to the reads.
        shift: is added to each entry that is read.
    """

    values: Buffer
    gradient: Buffer | None = None
    rows: Callable[[], Tensor | None] = lambda: None
    anchor: Tensor | None = None
    shift: Tensor | None = None

    def read(self, index: Tensor) -> Tensor:
        is_trained = self.gradient is not None and self.anchor is not None
        entries = _Read.apply(self, index, self.anchor) if is_trained else self._load(index)
        return entries if self.shift is None else entries + self.shift

    def search(self, values: Tensor, right: bool) -> Tensor:
        return self.values.search(values, right)

    def _load(self, index: Tensor) -> Tensor:
        # A batch of directions has one index.
        slots, places = slots_of(index).tolist(), index.reshape(-1, 1)  # type: ignore[arg-type]
        loaded = {x: self.values.load(places[slots.index(x)]) for x in dict.fromkeys(slots)}
        return torch.cat([loaded[each] for each in slots]).view(*index.shape, -1).clone()


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: KernelTable, index: Tensor, _: Tensor) -> Tensor:
        ctx.table, ctx.index = table, index
        return table._load(index)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        if (rows := ctx.table.rows()) is not None:
            for index, entry in zip(ctx.index.flatten(), cotangent.flatten(0, 1), strict=True):
                ctx.table.gradient.store(entry, masked_index(rows, index), add=True)
        return None, None, None

"""A uniform sample of all the rows seen. Vitter, "Random sampling with a reservoir", 1985."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep.continual._evaluation import check_not_empty
from backsweep.nn._nested import map_tensors, tensors_of


class Reservoir:
    """Each of `rows` is a batch of one sample, on the CPU.

    Args:
        batch_dims: the axis of the samples in each item of a batch; zero for any further items.
    """

    def __init__(self, capacity: int, batch_dims: Sequence[int]) -> None:
        self.capacity, self.batch_dims = capacity, batch_dims
        self.rows: list[Any] = []
        self.seen = 0
        self.generator = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")))

    def add(self, loader: Iterable[Any]) -> None:
        """Offer every sample of `loader`. If it raises, nothing has changed."""
        rows, seen, generator = list(self.rows), self.seen, self.generator.clone_state()
        for batch in loader:
            size = self.size_of(batch)
            chances = torch.rand(size, generator=generator, dtype=torch.float64, device="cpu")
            for row, chance in enumerate(chances.tolist()):
                seen += 1
                if len(rows) < self.capacity:
                    rows.append(self._row(batch, row))
                elif (slot := int(chance * seen)) < self.capacity:
                    rows[slot] = self._row(batch, row)
        check_not_empty(seen - self.seen)
        self.rows, self.seen, self.generator = rows, seen, generator

    def sample(self, count: int) -> list[Any]:
        """Return up to `count` different rows, as one batch for each shape among them."""
        order = torch.randperm(len(self.rows), generator=self.generator, device="cpu")
        alike = defaultdict(list)
        for index in order[:count].tolist():
            row = self.rows[index]
            alike[tuple((t.shape, t.dtype) for t in tensors_of(row))].append(row)
        return [
            self._map(lambda dim, *rows: torch.cat(rows, dim), *rows) for rows in alike.values()
        ]

    def size_of(self, batch: Any) -> int:
        _check_plain(batch)
        sizes: list[int | None] = []
        self._map(lambda dim, t: sizes.append(t.shape[dim] if t.ndim > dim else None), batch)
        if len(set(sizes)) != 1 or sizes[0] is None:
            raise ValueError(
                f"The tensors of a batch have sizes {sizes} on their batch axes, but must agree. "
                "Pass batch_dims= with the axis of each item, such as (1, 0) for time-first inputs."
            )
        return sizes[0]

    def _row(self, batch: Any, row: int) -> Any:
        with torch.inference_mode(False):  # A view would keep the whole batch alive.
            return self._map(
                lambda dim, t: t.detach().narrow(dim, row, 1).to("cpu", copy=True), batch
            )

    def _map(self, function: Any, *batches: Any) -> Any:
        first, dims = batches[0], iter(self.batch_dims)
        keys = list(first) if isinstance(first, dict) else range(len(first))

        def item(key: Any, dim: int) -> Any:
            return map_tensors(lambda *t: function(dim, *t), *(batch[key] for batch in batches))

        items = [item(key, next(dims, 0)) for key in keys]
        return dict(zip(keys, items, strict=True)) if isinstance(first, dict) else tuple(items)


def _check_plain(batch: Any, is_item: bool = False) -> None:
    if type(batch) in (tuple, list, dict):
        for item in batch.values() if isinstance(batch, dict) else batch:
            _check_plain(item, True)
    elif not (is_item and isinstance(batch, Tensor)):
        raise TypeError(
            f"A batch to remember is or holds a {type(batch).__name__}, but must be tensors in "
            "tuples, lists or dicts. For packed sequences, give padded inputs and their lengths."
        )

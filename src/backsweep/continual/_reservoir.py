"""A uniform sample of all the rows seen. Vitter, "Random sampling with a reservoir", 1985."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep.continual._arguments import check_not_empty


class Reservoir:
    """Each of `rows` is the number of its task, and a batch of one sample on the CPU.

    A batch's *columns* have an entry for each sample: they are tensors, or lists of strings. The
    rest of it is the same for all its samples.

    Args:
        batch_dims: the axis of the samples in each item of a batch; zero for any further items.
    """

    def __init__(self, capacity: int, batch_dims: Sequence[int]) -> None:
        self.capacity, self.batch_dims = capacity, batch_dims
        self.rows: list[tuple[int, Any]] = []
        self.seen = self.tasks = 0
        self.generator = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")))

    def add(self, loader: Iterable[Any]) -> None:
        """Offer every sample of a task. If it raises, nothing has changed."""
        rows, seen, generator = list(self.rows), self.seen, self.generator.clone_state()
        for batch in loader:
            size = self.size_of(batch)
            chances = torch.rand(size, generator=generator, dtype=torch.float64, device="cpu")
            for row, chance in enumerate(chances.tolist()):
                seen += 1
                if len(rows) < self.capacity:
                    rows.append((self.tasks, self._row(batch, row)))
                elif (slot := int(chance * seen)) < self.capacity:
                    rows[slot] = self.tasks, self._row(batch, row)
        check_not_empty(seen - self.seen)
        self.rows, self.seen, self.generator, self.tasks = rows, seen, generator, self.tasks + 1

    def sample(self, count: int) -> list[tuple[int, Any]]:
        """Return up to `count` different rows, as a task and a batch for each task and form."""
        order = torch.randperm(len(self.rows), generator=self.generator, device="cpu")
        alike = defaultdict(list)
        for index in order[:count].tolist():
            task, row = self.rows[index]
            alike[task, repr(self._map(_shape_and_dtype, row))].append(row)
        return [(task, self._map(_joined, *rows)) for (task, _), rows in alike.items()]

    def size_of(self, batch: Any) -> int:
        sizes: list[int | None] = []

        def measure(dim: int, column: Any) -> None:
            shape = column.shape[dim:] if isinstance(column, Tensor) else [len(column)]
            sizes.append(shape[0] if shape else None)

        self._map(measure, batch)
        if len(set(sizes)) != 1 or sizes[0] is None:
            raise ValueError(
                f"The tensors of a batch have sizes {sizes} on their batch axes, but must agree. "
                "Pass batch_dims= with the axis of each item, such as (1, 0) for time-first inputs."
            )
        return sizes[0]

    def _row(self, batch: Any, row: int) -> Any:
        def one(dim: int, column: Any) -> Any:
            if not isinstance(column, Tensor):
                return [str(column[row])]
            return column.detach().narrow(dim, row, 1).to("cpu", copy=True)

        return self._map(one, batch)

    def _map(self, function: Callable[..., Any], *batches: Any) -> Any:
        return _map_columns(function, batches, self.batch_dims, 0)


def _map_columns(
    function: Callable[..., Any], batches: Sequence[Any], dims: Sequence[int], dim: int
) -> Any:
    """Call `function(dim, *columns)`, and nest the results in plain dicts and tuples.

    `tree_map` would keep the user's containers, which a checkpoint cannot hold.
    """
    first = batches[0]
    is_sequence = type(first) in (tuple, list)
    if isinstance(first, Tensor) or (is_sequence and all(isinstance(s, str) for s in first)):
        return function(dim, *batches)
    if is_sequence or isinstance(first, Mapping):
        keys, axes = range(len(first)) if is_sequence else list(first), iter(dims)
        items = [_map_columns(function, [b[k] for b in batches], (), next(axes, dim)) for k in keys]
        return tuple(items) if is_sequence else dict(zip(keys, items, strict=True))
    if type(first) not in (type(None), bool, int, float, str):
        raise TypeError(
            f"A batch to remember holds a {type(first).__name__}, but must be tensors in tuples, "
            "lists or dicts. For packed sequences, give padded inputs and their lengths."
        )
    return first


def _shape_and_dtype(_: int, column: Any) -> Any:
    return (column.shape, column.dtype) if isinstance(column, Tensor) else None


def _joined(dim: int, *rows: Any) -> Any:
    return torch.cat(rows, dim) if isinstance(rows[0], Tensor) else [row[0] for row in rows]

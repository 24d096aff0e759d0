"""A uniform sample of all the rows seen. Vitter, "Random sampling with a reservoir", 1985."""

import bisect
import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from backsweep._torch import tree_map

# The number of a task, a batch of one sample on the CPU, and for DER++ that sample's outputs.
# It is a plain tuple, so that a checkpoint can hold it.
Row: TypeAlias = tuple[Any, ...]


class Reservoir:
    """The samples that a method remembers, as `rows`.

    A batch's *columns* have an entry for each sample: they are tensors, or lists of strings or
    numbers. The rest of it is the same for all its samples.

    Args:
        batch_dims: the axis of the samples in each item of a batch; zero for any further items.
    """

    def __init__(self, capacity: int, batch_dims: Sequence[int]) -> None:
        self.capacity, self.batch_dims = capacity, batch_dims
        self.rows: list[Row] = []
        self.seen = self.tasks = 0
        self.generator = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")))

    def add(self, loader: Iterable[Any]) -> None:
        """Offer every sample of a task. If it raises or there are none, nothing has changed."""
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
        if seen > self.seen:
            self.rows, self.seen, self.generator = rows, seen, generator
            self.tasks += 1

    def empty_copy(self) -> Self:
        """Return a reservoir for one shard of the next task, to `merge` afterwards."""
        shard = copy.copy(self)
        shard.rows, shard.seen = [], 0
        return shard

    def merge(self, shards: Sequence[Self], balanced: bool) -> None:
        """Take in a task's shards. Equal arguments give equal results, on any rank.

        Args:
            balanced: give each task an equal share, or all of its rows if they are fewer.
        """
        self.generator = shards[0].generator
        if balanced:
            tasks = [*self.by_task(self.rows).values(), self._uniform(shards)]
            tasks.sort(key=len)  # What a small task leaves over goes to the larger ones.
            rows: list[Row] = []
            for done, task in enumerate(tasks):
                rows += self.sample(task, (self.capacity - len(rows)) // (len(tasks) - done))
        else:
            rows = self._uniform([self, *shards])
        self.rows, self.seen = rows, self.seen + sum(shard.seen for shard in shards)
        self.tasks += 1

    def sample(self, rows: Sequence[Row], count: int | None = None, skip: int = 0) -> list[Row]:
        """Shuffle `rows`, and return up to `count`, after `skip` and round to the start again."""
        order = torch.randperm(len(rows), generator=self.generator, device="cpu")
        return [rows[index] for index in order.roll(-skip)[:count].tolist()]

    @staticmethod
    def by_task(rows: Iterable[Row]) -> dict[int, list[Row]]:
        tasks = defaultdict(list)
        for row in rows:
            tasks[row[0]].append(row)
        return dict(sorted(tasks.items()))

    def batches(
        self, rows: Iterable[Row], kind: Callable[[int], Hashable] = int
    ) -> list[tuple[list[Row], Any]]:
        """Return groups of rows that have one form and one `kind` of task, and each as a batch."""
        alike = defaultdict(list)
        for row in rows:
            alike[kind(row[0]), repr(self._map(_shape_and_dtype, row[1]))].append(row)
        return [(g, self._map(_joined, *(row[1] for row in g))) for g in alike.values()]

    def rolled(self, batch: Any) -> Any:
        """Return `batch` split into rows and joined again, with the last sample first."""
        size = self.size_of(batch)
        return self._map(_joined, *(self._row(batch, (row - 1) % size) for row in range(size)))

    def size_of(self, batch: Any) -> int:
        sizes: list[int | None] = []

        def measure(dim: int, column: Any) -> None:
            shape = column.shape[dim:] if isinstance(column, Tensor) else [len(column)]
            sizes.append(shape[0] if shape else None)

        self._map(measure, _with_lists(batch))
        if len(set(sizes)) != 1 or sizes[0] is None:
            raise ValueError(
                f"The tensors of a batch have sizes {sizes} on their batch axes, but must agree. "
                "Pass batch_dims= with the axis of each item, such as (1, 0) if time comes first. "
                "Pad a list of sequences into one tensor, and leave what samples share to forward=."
            )
        return sizes[0]

    def _uniform(self, parts: Sequence[Self]) -> list[Row]:
        """Return a uniform sample of all that `parts` have seen, drawn without replacement."""
        left, pools = [part.seen for part in parts], [self.sample(part.rows) for part in parts]
        count = min(self.capacity, sum(left))
        chances = torch.rand(count, generator=self.generator, dtype=torch.float64, device="cpu")
        rows = []
        for chance in chances.tolist():
            ends = list(itertools.accumulate(left))
            source = bisect.bisect(ends, int(chance * ends[-1]))
            left[source] -= 1
            rows.append(pools[source].pop())
        return rows

    def _row(self, batch: Any, row: int) -> Any:
        def one(dim: int, column: Any) -> Any:
            if not isinstance(column, Tensor):
                value = column[row]
                return [str(value) if isinstance(value, str) else value]
            return column.detach().narrow(dim, row, 1).to("cpu", copy=True)

        return self._map(one, _with_lists(batch))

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
    is_text = is_sequence and all(isinstance(each, str) for each in first)
    if isinstance(first, Tensor) or is_text or (type(first) is list and _are_numbers(first)):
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


def _are_numbers(value: object) -> bool:
    return isinstance(value, tuple | list) and all(type(x) in (bool, int, float) for x in value)


def _with_lists(batch: Any) -> Any:
    """Make a tuple of numbers a column. In a stored row it is a constant, as it is in format 1."""
    return tree_map(lambda x: list(x) if _are_numbers(x) else x, batch, is_leaf=_are_numbers)


def _shape_and_dtype(_: int, column: Any) -> Any:
    return (column.shape, column.dtype) if isinstance(column, Tensor) else None


def _joined(dim: int, *rows: Any) -> Any:
    return torch.cat(rows, dim) if isinstance(rows[0], Tensor) else [row[0] for row in rows]

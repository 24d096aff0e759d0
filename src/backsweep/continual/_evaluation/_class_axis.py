"""Which axis of an output has the classes: the one after the batch, as in torch, or the last.

A batch shows it by the shape of its labels or its mask, or by the axis on which its probabilities
sum to one. Batches that fit both readings wait for one that does not.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, TypeVar

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from backsweep.continual._evaluation._batches import copied, leaves_of, values_of
from backsweep.continual._evaluation._prediction import read_mask, sums_to_one, without

T = TypeVar("T")

MOST_WAITING, MOST_WAITING_BYTES = 1000, 2**30


class _Postponed(Exception):
    pass


class ClassAxis:
    """Finds the class axis for one pass over a loader.

    Attributes:
        dim: the axis, once it is given or a batch has shown it.
    """

    def __init__(self, class_dim: int | None, batch_dim: int) -> None:
        self.dim, self._batch_dim = class_dim, batch_dim
        self._waiting: list[Any] = []
        self._tied_shape: list[int] = []  # of the first output that fitted both axes

    def map(self, read: Callable[[Any], T], loader: Iterable[Any]) -> Iterator[T]:
        """Yield `read(batch)` for each batch, in order. `read` calls `find` before it acts."""
        size = 0
        for batch in loader:
            backup = copied(batch) if self.dim is None else None
            try:
                yield read(batch)
            except _Postponed:
                self._waiting.append(backup)
                size += sum(values_of(x).numel() * values_of(x).itemsize for x in leaves_of(backup))
            if self.dim is not None:
                waiting, self._waiting = self._waiting, []
                yield from map(read, waiting)
            elif len(self._waiting) >= MOST_WAITING or size > MOST_WAITING_BYTES:
                self._refuse(f"none of the first {len(self._waiting)} batches")
        if self._waiting:
            self._refuse("no batch")

    def find(self, output: Any, target: Any, mask: Any, matters: bool = True) -> int:
        """Return the class axis. If none fits it is the last, whose checks then say why not.

        Args:
            matters: whether the result for this batch depends on the axis.
        """
        if self.dim is not None:
            return self.dim
        batch_dim = self._batch_dim
        if isinstance(output, PackedSequence):
            output, target, batch_dim = output.data, getattr(target, "data", None), 0
        if not isinstance(output, Tensor):
            return -1
        axes = fitting = candidates(output.ndim, batch_dim)
        if len(axes) > 1:
            fitting = [axis for axis in axes if _fits(axis, output, target, mask)]
            if len(fitting) > 1:
                self._tied_shape = self._tied_shape or list(output.shape)
                if self._tied_shape[axes[0]] != output.shape[axes[0]]:  # It is a length.
                    fitting = [-1] if self._tied_shape[-1] == output.shape[-1] else fitting
        if len(fitting) == 1 and axes != [-1]:
            self.dim = fitting[0]
        if fitting and (self._waiting or (matters and len(fitting) > 1)):
            raise _Postponed
        return fitting[0] if fitting else -1

    def _refuse(self, where: str) -> NoReturn:
        first = candidates(len(self._tied_shape), self._batch_dim)[0]
        raise ValueError(
            f"The output has shape {self._tied_shape}, and {where} has a target that shows which "
            f"axis holds the classes. Pass class_dim=-1 for the last, or class_dim={first} for "
            "the layout of torch's losses."
        )


def candidates(ndim: int, batch_dim: int) -> list[int]:
    if batch_dim == ndim - 1 > 1:
        return [1]
    return [batch_dim + 1, -1] if ndim > batch_dim + 2 else [-1]


def _fits(axis: int, output: Tensor, target: Any, mask: Any) -> bool:
    positions = without(output.shape, axis)
    if isinstance(target, Tensor) and target.shape != output.shape:
        return target.shape == positions
    try:
        live = read_mask(mask, positions, output.device)
    except ValueError:
        return False
    if isinstance(target, Tensor):
        return bool(sums_to_one(target.to(output.device), axis)[live].all())
    return True

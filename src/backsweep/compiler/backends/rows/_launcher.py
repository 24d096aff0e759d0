"""Running a kernel: its context of descriptors, and its gradients."""

import abc
import math
from array import array
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from backsweep.compiler._spec import Binding, KernelSpec, Key
from backsweep.compiler.backends.rows._frame import Descriptor, Header
from backsweep.compiler.backends.rows._products import padded_shape

_HEADER, _WORDS = len(Header._fields) + 1, len(Descriptor._fields)


def context_words(spec: KernelSpec) -> int:
    return _HEADER + sum(map(_words_of, spec.bindings()))


def _words_of(binding: Binding) -> int:
    return _WORDS * (3 if "matrix" in binding.role else 1)


class RowLauncher(abc.ABC):
    """A small solve is mostly the cost of its launches, so all that can be is done beforehand.

    Args:
        frame_bytes: of one task.
        padding: the multiple to which the kernel pads a weight's gradient.
    """

    def __init__(
        self, spec: KernelSpec, constants: Container[Key], frame_bytes: int, padding: int
    ) -> None:
        self._device, self._frame_bytes, self._padding = spec.device, frame_bytes, padding
        self._batch, self._words = spec.batch, [0] * _HEADER
        self._constants = [each for key, each in spec.tensors.items() if key in constants]
        # Each with the place of its descriptor.
        self._values, self._matrices, self._gradients = (
            list[tuple[int, Binding]]() for _ in range(3)
        )
        for each in spec.bindings():
            place = len(self._words)
            self._words += [0] * _words_of(each)
            if each.role == "value" and each.key in constants:
                self._words[place:] = _described(spec.tensors[each.key], each.rank, each.index_axis)
            elif each.role == "value":
                self._values.append((place, each))
            elif each.role == "gradient":
                self._gradients.append((place, each))
            else:
                self._matrices.append((place, each))
                self._gradients += [(place + 2 * _WORDS, each)] * (each.role == "trained matrix")

    @abc.abstractmethod
    def tasks(self, rows: int, task_bytes: int) -> int:
        """Return how many share the rows, if each needs so much memory of its own."""

    @abc.abstractmethod
    def run(self, context: "array[int]", tasks: int) -> None: ...

    def __call__(self, tensors: Mapping[Any, Tensor], groups: int | None) -> dict[Key, Tensor]:
        rows, words = self._batch * (groups or 1), self._words.copy()
        sums = _Sums(self._gradients, tensors, groups, self._padding) if self._gradients else None
        tasks = self.tasks(rows, self._frame_bytes + (sums.task_bytes if sums else 0))
        alive = [torch.empty(tasks * self._frame_bytes, dtype=torch.uint8, device=self._device)]
        words[:_HEADER] = alive[0].data_ptr(), rows, tasks, 0, 0, tasks, self._batch
        for place, (key, _, _, _, rank, index_axis, is_weight) in self._values:
            tensor = tensors[key]
            if is_weight:
                tensor = tensor.flatten(-2)
                alive.append(tensor := tensor if rank == 3 else tensor.unsqueeze(-2))
            words[place : place + _WORDS] = _described(tensor, 2 if is_weight else rank, index_axis)
        for place, each in self._matrices:
            weight = tensors[each.key] if each.rank == 2 else tensors[each.key][0]
            is_transposed = weight.stride() == (1, each.shape[0])
            alive += weight if is_transposed else weight.T.contiguous(), weight.contiguous()
            words[place], words[place + _WORDS] = alive[-2].data_ptr(), alive[-1].data_ptr()
        if sums is not None:
            sums.allocate(words, tasks, self._device)
        self.run(array("q", words), tasks)
        return {} if sums is None else sums.read()


def _described(tensor: Tensor, rank: int, index_axis: int | None) -> tuple[int, ...]:
    """Return a `Descriptor`."""
    shape, strides = tensor.shape, tensor.stride()
    first = len(strides) - rank
    by_group, row = strides[0] if first and shape[0] > 1 else 0, first + (index_axis == 0)
    by_row = strides[row] if shape[row] > 1 else 0
    if index_axis is None:
        return tensor.data_ptr(), 0, by_group, by_row, 0, 1, strides[-1]
    axis = first + index_axis
    return tensor.data_ptr(), 0, by_group, by_row, strides[axis], shape[axis], strides[-1]


class _Sums:
    """A launch's gradients, in float64. Where rows share one, each task has a sum of its own."""

    def __init__(
        self,
        gradients: list[tuple[int, Binding]],
        tensors: Mapping[Any, Tensor],
        groups: int | None,
        lanes: int,
    ) -> None:
        self._groups, self._lanes, self._parts = groups, lanes, list[Any]()
        sizes = [0, 0]  # of what is shared, and of the rest
        for place, each in gradients:
            like = tensors[each.key]
            rows = like.shape[-each.rank] if each.rank > len(each.shape) else 1
            width = math.prod(each.shape if each.index_axis is None else like.shape[-2:])
            if each.role == "trained matrix":
                width = math.prod(padded_shape(each.shape[0], each.shape[1], lanes))
            self._parts.append((place, each, like, rows, width, sizes[rows > 1]))
            sizes[rows > 1] += (groups or 1) * rows * width
        self._sizes, self.task_bytes = sizes, 8 * sizes[0]

    def allocate(self, words: list[int], tasks: int, device: torch.device) -> None:
        """Make the sums, and describe them in `words`."""
        self._totals = [
            torch.zeros(count, size, dtype=torch.float64, device=device) if size else None
            for count, size in zip((tasks, 1), self._sizes, strict=True)
        ]
        for place, each, _, rows, width, start in self._parts:
            total: Any = self._totals[rows > 1]
            by_task, by_row = (0, width) if rows > 1 else (total.shape[1], 0)
            address = total.data_ptr() + 8 * start
            index = (0, 1) if each.index_axis is None else (each.shape[0], width // each.shape[0])
            words[place : place + _WORDS] = address, by_task, rows * width, by_row, *index, 1

    def read(self) -> dict[Key, Tensor]:
        """Each has its tensor's dtype and layout."""
        found, totals = {}, [x if x is None or x.shape[0] == 1 else x.sum(0) for x in self._totals]
        for _, each, like, rows, width, start in self._parts:
            shape, total = like.shape[-each.rank :], totals[rows > 1]
            strides = (width, each.shape[-1], 1)[-each.rank :]
            if not each.is_weight and each.index_axis is None:
                strides = width, 1
            if each.role == "trained matrix":
                padded = padded_shape(shape[0], shape[1], self._lanes)[1]
                strides = (padded, 1) if shape[0] < shape[1] else (1, padded)
            if self._groups is not None:
                shape, strides = (self._groups, *shape), (rows * width, *strides)
            sums = total.as_strided(shape, strides, start)
            if each.role == "trained matrix":
                sums = torch.empty_like(like).copy_(sums)
            elif each.is_weight and like.stride(-1) != 1:
                sums = sums.mT.to(each.dtype, copy=True, memory_format=torch.contiguous_format).mT
            found[each.key] = sums if sums.dtype == each.dtype else sums.to(each.dtype)
        return found

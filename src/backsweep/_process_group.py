"""The collectives of a call that all the ranks of `torch.distributed` make together."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

T = TypeVar("T")


class ProcessGroup:
    """`group`, or this process alone, with no communication, if it is not `distributed`."""

    def __init__(self, distributed: bool, group: "dist.ProcessGroup | None") -> None:
        self.group, self.rank, self.size = group, 0, 1
        if distributed and dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise ValueError("This process is not in group. Make the call on its members only.")

    def gather_results(self, work: Callable[[], T]) -> list[T]:
        """Return what `work` returns on each rank. If it raises on any, it raises on all."""
        if self.size == 1:
            return [work()]
        try:
            outcome = work(), None
        except Exception as error:
            self._all_gather_object((None, f"{type(error).__name__}: {error}"))
            raise
        results, errors = zip(*self._all_gather_object(outcome), strict=True)
        for rank, message in enumerate(errors):
            if message is not None:
                raise RuntimeError(
                    f"Rank {rank} could not complete this call, so none did. {message}"
                )
        return list(results)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replace `tensor`, which is contiguous, with its sum over the ranks."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def all_gather(self, tensor: Tensor, lengths: Sequence[int]) -> Tensor:
        """Join the ranks' tensors along their first axis, given their `lengths` on it."""
        padded = tensor.new_zeros(max(lengths), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        pieces = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(pieces, padded, group=self.group)
        return torch.cat([piece[:length] for piece, length in zip(pieces, lengths, strict=True)])

    def _all_gather_object(self, value: object) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

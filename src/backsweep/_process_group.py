"""The collectives of a call that all the ranks of `torch.distributed` make together."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

T = TypeVar("T")


class ProcessGroup:
    """`group`, or this process alone, with no communication, if it is not `distributed`.

    Work that may fail on some ranks only goes in `with ranks:`, and `gather` must come right after.
    An error in the block is then raised on all the ranks, and none is left waiting.
    """

    def __init__(self, distributed: bool, group: "dist.ProcessGroup | None") -> None:
        self.group, self.rank, self.size = group, 0, 1
        if distributed and dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise ValueError("This process is not in group. Make the call on its members only.")

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.size > 1 and isinstance(error, Exception):  # This meets the others' `gather`.
            self._exchange(None, f"{type(error).__name__}: {error}")

    def gather(self, value: T) -> list[T]:
        """Return each rank's `value`, or raise if any failed in the `with` block before."""
        if self.size == 1:
            return [value]
        values, errors = zip(*self._exchange(value, None), strict=True)
        for rank, message in enumerate(errors):
            if message is not None:
                raise RuntimeError(
                    f"Rank {rank} could not complete this call, so none did. {message}"
                )
        return list(values)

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

    def _exchange(self, value: object, error: str | None) -> list[Any]:
        outcomes = [None] * self.size
        dist.all_gather_object(outcomes, (value, error), group=self.group)
        return outcomes

"""Resets to a state other than zeros, as one packed batch with a row for each episode.

An episode is a row's steps from one reset to the next. It depends on no other, so one sweep serves
them all. The layout depends on the masks' values, so the host must be able to read those.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backsweep import _torch
from backsweep._devices import is_capturing
from backsweep.kernels import Schedule, send
from backsweep.nn._inputs._tokens import TokenInput
from backsweep.recurrence import check_batch_sizes


def are_readable(masks: Sequence[Tensor], device: torch.device) -> bool:
    """Whether `masks` are the same for each slice of a `vmap`, and no program is being recorded."""
    if _torch.is_recorded() or device.type == "meta" or is_capturing(device):
        return False
    pairs = ((mask, _torch.untransformed(mask)) for mask in masks)
    return all(_torch.is_plain(data) and data.shape == mask.shape for mask, data in pairs)


def _values(tensor: Tensor) -> NDArray[Any]:
    with _torch.outside_func_transforms():
        return _torch.untransformed(tensor).cpu().numpy()


class Episodes:
    """The way from a batch with a `restart` to its episodes, and back."""

    def __init__(self, batch: TokenInput, flags: NDArray[np.bool_]) -> None:
        self._batch = batch
        lengths, step_starts = _extent(batch)
        # These have an entry for each live token, row after row.
        row = np.repeat(np.arange(batch.batch), lengths)
        ends, count = lengths.cumsum(), np.arange(len(row))
        step = count - (ends - lengths)[row]
        token = step_starts[step] + row
        begins = flags[token] | (step == 0)
        episode, firsts = begins.cumsum() - 1, begins.nonzero()[0]
        age = count - firsts[episode]

        order = np.argsort(-np.bincount(episode), kind="stable")  # longest first, as packing is
        rank, sizes = np.argsort(order), np.bincount(age)
        tokens = np.empty_like(token)
        tokens[(sizes.cumsum() - sizes)[age] + rank[episode]] = token
        sources = (row[firsts] + batch.batch * flags[token[firsts]])[order]
        lasts = len(order) + np.arange(batch.batch)  # A row without steps keeps its state.
        lasts[lengths > 0] = rank[episode[ends[lengths > 0] - 1]]
        parts = tokens, sources, lasts
        indices = send(np.concatenate(parts), batch.tokens.device)
        self._tokens, self._sources, self._lasts = indices.split_with_sizes(list(map(len, parts)))
        with _torch.outside_func_transforms():
            schedule = Schedule(None, None, torch.from_numpy(sizes))
        x = batch.tokens.index_select(0, self._tokens)
        self.layout = TokenInput(x, schedule, len(sizes), len(order))

    @classmethod
    def of(cls, batch: TokenInput) -> "Episodes | None":
        """Return None if no row restarts, or no row has a step."""
        assert batch.restart is not None
        flags = _values(batch.restart.flags)
        return cls(batch, flags) if flags.any() and _extent(batch)[0].any() else None

    def initial(self, state: Sequence[Tensor]) -> list[Tensor]:
        """Return the state that each episode starts from, given the one that the rows carry."""
        assert self._batch.restart is not None
        pairs = zip(state, self._batch.sort_rows(self._batch.restart.state), strict=True)
        return [torch.cat(pair, 1).index_select(1, self._sources) for pair in pairs]

    def results(self, results: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
        """Return the output and the final state of the rows, given those of the episodes."""
        y, *finals = results
        output = y.new_zeros(len(self._batch.tokens), y.shape[1]).index_copy(0, self._tokens, y)
        return [
            output,
            *(
                torch.cat([final, first.to(final.dtype)], 1).index_select(1, self._lasts)
                for final, first in zip(finals, state, strict=True)
            ),
        ]


def _extent(batch: TokenInput) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the steps of each row, and the first token of each step."""
    if batch.schedule.batch_sizes is not None:
        check_batch_sizes(batch.schedule.batch_sizes, batch.batch, len(batch.tokens))
        sizes = _values(batch.schedule.batch_sizes)
        return np.searchsorted(-sizes, -np.arange(batch.batch)), sizes.cumsum() - sizes
    lengths = np.full(batch.batch, batch.steps) if batch.lengths is None else _values(batch.lengths)
    return lengths, batch.batch * np.arange(batch.steps)

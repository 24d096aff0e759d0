"""Checkpoints of a compiled solve, kept as in `_adjoints/_checkpoints.py`.

The forward kernel pauses after a number of tries, and can go on from the state that it paused in.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._compiled._launch import Forward, Launches, capacities, forward, nothing
from backsweep.ode._compiled.bodies._forward import paused_width
from backsweep.ode._compiled.bodies._problem import KernelSettings

_SHORTEST_SEGMENT = 64  # tries, which share the cost of a launch

_Named = dict[str, Tensor]


class _Checkpoint(NamedTuple):
    tries: int
    state: Tensor


class Checkpointed:
    """A solve without groups, with at most `limit` checkpoints at each level."""

    def __init__(self, launches: Launches, settings: KernelSettings, limit: int) -> None:
        self._launches, self._kernel = launches, forward(settings._replace(pauses=True))
        self._limit, self._length = max(limit, 2), max(limit, _SHORTEST_SEGMENT)
        self._kept = [
            _Checkpoint(0, nothing(launches.form.device, torch.float64, 1, paused_width(settings)))
        ]

    def run(self) -> tuple[_Named, Forward]:
        """There is a tape only if the solve was a single segment."""
        launches = self._launches
        needed, events = capacities(launches)
        while True:
            results = launches.new_results(launches["saves"].shape[-1], events)
            tape = launches.new_tape(self._length + 1)
            self._kept, run = self._thinned(self._kept[0], None, results, tape)
            needed[1] = run.most.events
            if run.most.events <= events:
                return results, run if len(self._kept) == 2 else run._replace(tape={})
            events = run.most.events

    def segments(self, kept: list[_Checkpoint] | None = None) -> Iterator[tuple[_Named, bool]]:
        """Yield each one's tape, the last first, and whether it is the start of the solve."""
        kept, results = kept or self._kept, self._launches.new_results(0, 0)
        for start, end in zip(kept[-2::-1], kept[:0:-1], strict=True):
            is_short = end.tries - start.tries <= self._length
            tape = self._launches.new_tape((self._length + 1) * is_short)
            inner, run = self._thinned(start, end.tries, results, tape)
            if is_short:
                yield run.tape, not start.tries
            else:
                yield from self.segments(inner)

    def sample(self) -> _Named:
        """Return a tape of the first step after each checkpoint."""
        parts, results = [], self._launches.new_results(0, 0)
        for start in self._kept[:-1]:
            tape = {name: each.zero_() for name, each in self._launches.new_tape(1).items()}
            taped = self._thinned(start, start.tries + 8, results, tape)[1].tape["taped"]
            parts.append([*tape.values(), taped[None] > 0])
        *tables, is_used = (torch.cat(each) for each in zip(*parts, strict=True))
        return {**dict(zip(tape, tables, strict=True)), "taped": is_used.sum(0)}

    def _thinned(
        self, first: _Checkpoint, stop: int | None, results: _Named, tape: _Named
    ) -> tuple[list[_Checkpoint], Forward]:
        """Solve on from `first`, up to try number `stop`. Return checkpoints, and then the end."""
        kept, last, stride = [first], first, self._length
        while True:
            tries = last.tries + stride - (last.tries - first.tries) % stride
            tries = min(tries, stop or tries)
            paused = self._launches.rows(torch.float64, last.state.shape[1])
            budget = torch.full((1,), tries - last.tries, device=paused.device)
            buffers = {"resume": last.state, "paused": paused, "budget": budget}
            self._launches(self._kernel, results | tape | buffers)
            last, run = _Checkpoint(tries, paused), Forward.of(results, tape)
            if tries == stop or not run.most.is_active or run.most.has_thrown:
                return [*kept, last], run
            kept.append(last)
            if len(kept) > self._limit:
                kept, stride = kept[::2], 2 * stride

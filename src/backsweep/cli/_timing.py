"""Timing that is fair to each of several peers on a busy machine."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch


def time_in_turns(
    jobs: Sequence[Callable[[], object]], device: torch.device, rounds: int, turn: float
) -> list[list[float]]:
    """Return each job's median seconds a call in each round, after a round to warm up.

    In a round every job runs for `turn` seconds, so that a slow spell falls on all of them.
    """
    times = [[_median_call(job, device, turn) for job in jobs] for _ in range(1 + rounds)]
    return [list(of_job) for of_job in zip(*times[1:], strict=True)]


def _median_call(job: Callable[[], object], device: torch.device, turn: float) -> float:
    calls: list[float] = []
    while sum(calls) < turn:
        start = time.perf_counter()
        job()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        calls.append(time.perf_counter() - start)
    return statistics.median(calls)

"""Which gradient modes work in `torch.nn` and here, and how long each takes."""

import copy
import statistics
import time
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from backsweep import backend, revert
from backsweep.cli._modes import Job, Mode

_TOLERANCE = 1e-3  # of the largest value


def compare(mode: Mode, layer: nn.Module, x: Tensor) -> list[float | str]:
    """Return the seconds that `mode` takes on the `torch.nn` twin of `layer`, and on `layer`.

    One that does not match the float64 reference has how it failed in place of a time.
    """
    with warnings.catch_warnings(action="ignore"):  # torch.nn warns of its slow paths
        with backend("reference"):
            expected = mode(copy.deepcopy(layer).cpu().double(), x.cpu().double())()
        jobs = [mode(twin, x) for twin in (revert(copy.deepcopy(layer)), copy.deepcopy(layer))]
        # cuDNN's TF32 keeps three digits, and a trained layer's second derivative loses one more.
        with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False):
            failures = [_failure(job, expected) for job in jobs]
        working = [job for job, failure in zip(jobs, failures, strict=True) if not failure]
        times = map(statistics.median, time_in_turns(working, x.device, rounds=5, turn=0.03))
    return [failure or next(times) for failure in failures]


def _failure(job: Job, expected: Tensor) -> str | None:
    try:
        result = job().cpu()
    except RuntimeError:
        return "raises"
    close = torch.allclose(result.double(), expected, 0, _TOLERANCE * expected.abs().max().item())
    return None if close else "wrong values"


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

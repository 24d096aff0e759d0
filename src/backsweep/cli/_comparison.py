"""Which gradient modes work in `torch.nn` and here, and how long each takes."""

import contextlib
import copy
import statistics
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from backsweep import backend, revert
from backsweep.cli._modes import Job
from backsweep.cli._timing import time_in_turns

_TOLERANCE = 1e-3  # of the largest value


class Comparison(NamedTuple):
    """For each library, seconds a call, or how it failed."""

    theirs: float | str
    ours: float | str


def compare(mode: Callable[[nn.Module, Tensor], Job], layer: nn.Module, x: Tensor) -> Comparison:
    """Time `mode` on `layer` and on its `torch.nn` twin, if they match the float64 reference."""
    with warnings.catch_warnings(action="ignore"):  # torch.nn warns of its slow paths
        with backend("reference"):
            expected = mode(copy.deepcopy(layer).cpu().double(), x.cpu().double())()
        jobs = [mode(twin, x) for twin in (revert(copy.deepcopy(layer)), copy.deepcopy(layer))]
        with _without_tf32():
            failures = [_failure(job, expected) for job in jobs]
        working = [job for job, failure in zip(jobs, failures, strict=True) if not failure]
        times = map(statistics.median, time_in_turns(working, x.device, rounds=5, turn=0.03))
    return Comparison(*(failure or next(times) for failure in failures))


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """cuDNN's TF32 keeps three digits, and a trained layer's second derivative loses one more."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def _failure(job: Job, expected: Tensor) -> str | None:
    try:
        result = job().cpu()
    except RuntimeError:
        return "raises"
    close = torch.allclose(result.double(), expected, 0, _TOLERANCE * expected.abs().max().item())
    return None if close else "wrong values"

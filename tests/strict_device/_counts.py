"""What a GPU would pay for: kernel launches, and waits of the host for the device."""

import contextlib
import ctypes
import dataclasses
import sys
import traceback
from collections import Counter
from pathlib import Path

import torch

import backsweep
from tests.strict_device._build import load

_OURS = Path(backsweep.__file__).parent
_PLUMBING = str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent / "_")


@dataclasses.dataclass
class Counts:
    launches: int = 0
    waits: Counter = dataclasses.field(default_factory=Counter)  # by "file:line (cause)"


_open = []


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _note_wait(cause):
    for counts in _open:
        counts.waits[f"{_source_line()} ({cause.decode()})"] += 1


def _source_line():
    """Return the innermost line that is running in backsweep, or else outside torch."""
    stack = [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(sys._getframe())]
    for file, line in stack:
        if file.startswith(f"{_OURS}/"):
            return f"{Path(file).relative_to(_OURS)}:{line}"
    others = (f"{Path(file).name}:{line}" for file, line in stack if not file.startswith(_PLUMBING))
    return next(others, "the autograd thread")


@contextlib.contextmanager
def counted():
    """Yield the `Counts` of the block, on all threads. They are complete when it ends."""
    counts, before = Counts(), load().strict_launches()
    _open.append(counts)
    load().strict_on_wait(_note_wait)
    try:
        yield counts
    finally:
        counts.launches = load().strict_launches() - before
        _open.pop()
        if not _open:
            load().strict_on_wait(None)


@contextlib.contextmanager
def one_launch():
    """Count all that this thread does in the block as one kernel."""
    load().strict_enter_kernel()
    try:
        yield
    finally:
        load().strict_leave_kernel()

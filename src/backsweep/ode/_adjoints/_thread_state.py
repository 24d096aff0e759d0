"""Calling the user's functions again, in the backward pass, as they were called in the solve.

That pass comes later, and on a GPU it runs in autograd's own thread.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from backsweep._tape_context import is_recording
from backsweep.kernels import backend, requested_backend

_P = ParamSpec("_P")
_T = TypeVar("_T")


def same_autocast(device: torch.device) -> Callable[[], torch.autocast]:
    """Return a maker of today's autocast mode, without the cache, which hides weights from us."""
    kind = device.type
    dtype, is_enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    return functools.partial(torch.autocast, kind, dtype, is_enabled, cache_enabled=False)


def in_present_state(device: torch.device, function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Return `function`, with this thread's autocast mode, back end and context variables."""
    precision, name = same_autocast(device), requested_backend()
    # A tape's variables must not outlive its block.
    context = None if is_recording.get() else contextvars.copy_context()

    def run(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with precision(), backend(name):
            if context is None:
                return function(*args, **kwargs)
            return context.copy().run(function, *args, **kwargs)

    return run

"""Whether a tape will read the graph that is being built, and which calls it is shown."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function

from backsweep._torch_private.nodes import innermost_mode, without_innermost_mode

_P = ParamSpec("_P")
_T = TypeVar("_T")

is_recording = contextvars.ContextVar("is_recording", default=False)


@contextlib.contextmanager
def recording() -> Iterator[None]:
    token = is_recording.set(True)
    try:
        yield
    finally:
        is_recording.reset(token)


class Observer(TorchFunctionMode):
    """A tape's mode. It is kept out of our layers and solvers, which make many small calls."""

    def is_constant(self, value: object) -> bool:
        """Whether the tensors in `value` hold no data."""
        raise NotImplementedError


_paused = contextvars.ContextVar[Observer | None]("paused_observer", default=None)


def as_one_call(function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call `function`, which an `Observer` then sees in place of all that it calls."""
    if torch.compiler.is_compiling() or not (
        is_recording.get() and isinstance(innermost_mode(), Observer)
    ):
        return function(*args, **kwargs)
    return handle_torch_function(function, (), *args, **kwargs)


@contextlib.contextmanager
def unobserved(state: object) -> Iterator[None]:
    """Hide a solve from an `Observer`, to which all that it makes from `state` is data anyway."""
    mode = innermost_mode() if is_recording.get() else None
    if not isinstance(mode, Observer) or mode.is_constant(state):
        yield
        return
    token = _paused.set(mode)
    try:
        with without_innermost_mode():
            yield
    finally:
        _paused.reset(token)


def observed(function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call the user's `function` from an `unobserved` block. Our own modes must not see another."""
    if (mode := _paused.get()) is None or innermost_mode() is not None:
        return function(*args, **kwargs)
    with mode:
        return function(*args, **kwargs)

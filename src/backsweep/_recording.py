"""Whether a tape will read the graph that is being built."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function

from backsweep._torch_private.nodes import innermost_mode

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
    """A mode that needs only the arguments and the results of our layers."""


def as_one_call(function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call `function`, which an `Observer` then sees in place of all that it calls."""
    if torch.compiler.is_compiling() or not (
        is_recording.get() and isinstance(innermost_mode(), Observer)
    ):
        return function(*args, **kwargs)
    return handle_torch_function(function, (), *args, **kwargs)  # type: ignore[no-any-return]

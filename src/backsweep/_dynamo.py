"""Keeping `torch.compile` out of the code that reads autograd's graph."""

import contextlib
import functools
import importlib.util
import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_T = TypeVar("_T")
_COMPILER = "torch._dynamo"


def _may_be_compiled() -> bool:
    """Whether anything has been compiled. The compiler takes seconds to import."""
    return _COMPILER in sys.modules or _has_moved()


@functools.cache
def _has_moved() -> bool:
    return importlib.util.find_spec(_COMPILER) is None


class _EagerStance:
    """The stance is global, so only the last thread to leave restores what the first one found."""

    lock, users, restore = threading.Lock(), 0, contextlib.ExitStack()

    def __init__(self) -> None:
        with self.lock:
            stance = torch.compiler.set_stance("force_eager")
            if not _EagerStance.users:
                self.restore.enter_context(stance)
            _EagerStance.users += 1

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        with self.lock:
            _EagerStance.users -= 1
            if not _EagerStance.users:
                self.restore.close()


def force_eager() -> contextlib.AbstractContextManager[object]:
    """Have compiled functions run eagerly."""
    if not _may_be_compiled():
        return contextlib.nullcontext()
    if not torch.compiler.is_compiling():
        with contextlib.suppress(RuntimeError):  # raised between two graphs of a compiled function
            return _EagerStance()
    raise RuntimeError(
        "bs.record cannot run inside a compiled function, whose graph it cannot read. "
        "Decorate the function that records with torch.compiler.disable."
    )


def dynamo_disabled(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """`torch.compiler.disable`, put off until the compiler is in use."""
    disabled: Callable[_P, _T] | None = None

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        nonlocal disabled
        if not _may_be_compiled():
            return function(*args, **kwargs)
        if disabled is None:
            disabled = torch.compiler.disable(function)
        return disabled(*args, **kwargs)

    return run

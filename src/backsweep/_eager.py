"""Keeping `torch.compile` out of the code that reads autograd's graph."""

import contextlib
import functools
import importlib.util
import sys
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


def uncompiled() -> contextlib.AbstractContextManager[object]:
    """Have compiled functions run eagerly."""
    if not _may_be_compiled():
        return contextlib.nullcontext()
    if not torch.compiler.is_compiling():
        with contextlib.suppress(RuntimeError):  # raised between two graphs of a compiled function
            return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
    raise RuntimeError(
        "bs.record cannot run inside a compiled function, whose graph it cannot read. "
        "Decorate the function that records with torch.compiler.disable."
    )


def eagerly(function: Callable[_P, _T]) -> Callable[_P, _T]:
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

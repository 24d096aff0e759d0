"""Checks each private PyTorch API once, when it is first used.

An API is known by its dotted path, and passes if that exists. One that could change silently, or
that only instances have, has a `probe` of its behaviour instead.
"""

import functools
import pkgutil
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from backsweep._warnings import SlowPathWarning

_PROBES: dict[str, Callable[[], bool]] = {}


class UnsupportedTorchError(Exception):
    """Not a RuntimeError, which callers would take for a fault of the user's function."""


def require(api: str) -> None:
    """Raise unless `api` works."""
    if is_dynamo_compiling():
        from backsweep._torch._dynamo import constant_fault

        message = constant_fault(api)
    else:
        message = fault(api)
    if message:
        raise UnsupportedTorchError(message)


def has(*apis: str) -> bool:
    """Whether `apis` work. If not, this warns once, and the caller takes a slower path."""
    if is_dynamo_compiling():
        from backsweep._torch._dynamo import constant_has

        return constant_has(*apis)  # type: ignore[no-any-return]
    return check_shortcut(*apis)


def attribute(owner: object, name: str) -> Any:
    """Return a private attribute that only some instances have, so that no probe can see it."""
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise UnsupportedTorchError(_message(f"{type(owner).__name__}.{name}")) from error


def probe(api: str) -> Callable[[Callable[[], bool]], Callable[[], bool]]:
    """Register the test of `api`. It must draw no random numbers and change no global state."""
    return lambda test: _PROBES.setdefault(api, test)


@functools.cache
def fault(api: str) -> str:
    """Return the error message for `api`, which is empty if it works."""
    if api not in _PROBES:
        return "" if _passes(lambda: pkgutil.resolve_name(api) is not None) else _message(api)
    # A new thread has none of the caller's modes, transforms, hooks and backward pass.
    passed: list[bool] = []
    thread = threading.Thread(target=lambda: passed.append(_passes(_PROBES[api])))
    thread.start()
    thread.join()
    return "" if any(passed) else _message(api)


@functools.cache
def check_shortcut(*apis: str) -> bool:
    broken = [api for api in apis if fault(api)]
    if broken:
        message = _message(broken[0], "so backsweep takes a slower path")
        warnings.warn(message, SlowPathWarning, stacklevel=3)
    return not broken


def _passes(test: Callable[[], bool]) -> bool:
    try:
        return test()
    except Exception:
        return False


def _message(api: str, outcome: str = "and this call needs it") -> str:
    return (
        f"The private API {api} is missing or has changed in torch {torch.__version__}, {outcome}. "
        'Upgrade backsweep, or install a torch that it was tested with: "torch>=2.11,<2.17".'
    )

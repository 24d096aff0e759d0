"""Where graphs are translated, derived and lowered: away from the caller's modes."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")


def outside_modes(function: Callable[..., _T], *arguments: Any) -> _T:
    """Call on a new thread, which has none of the caller's modes, hooks and default device."""
    thread = ThreadPoolExecutor(1)
    try:
        return thread.submit(function, *arguments).result()
    finally:
        thread.shutdown(wait=False)  # Ctrl-C must not wait for it.

"""Values that the host needs from a GPU, gathered so that it waits once for many.

Small arrays are handled in NumPy on the host, where an operation costs less than a launch.
"""

import contextvars
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array: TypeAlias = NDArray[Any]

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Readback:
    """Tensors that are on their way to the host. They must not change until `wait`."""

    def __init__(self) -> None:
        self._requests: list[tuple[Callable[..., object], Sequence[Tensor]]] = []

    def request(self, receive: Callable[..., object], *tensors: Tensor) -> None:
        """Call `receive` with `tensors` as arrays: at the next `wait`, or now if they are here."""
        if all(tensor.is_cpu for tensor in tensors):
            receive(*map(_as_array, tensors))
        else:
            self._requests.append((receive, tensors))

    def wait(self) -> None:
        """Serve all the requests, in order, with one transfer from each device."""
        requests, self._requests = self._requests, []
        for receive, arrays in _fetched(requests):
            receive(*arrays)


def _fetched(requests: Sequence[tuple[_T, Sequence[Tensor]]]) -> list[tuple[_T, list[Array]]]:
    arrays = iter(fetch(*(tensor for _, tensors in requests for tensor in tensors)))
    return [(key, [next(arrays) for _ in tensors]) for key, tensors in requests]


def fetch(*tensors: Tensor) -> list[Array]:
    """Return `tensors` as arrays, with one transfer from each device."""
    copies, places = [tensor.detach() for tensor in tensors], defaultdict(list)
    # The widest come first, so that each is aligned.
    for place in sorted(range(len(tensors)), key=lambda place: -tensors[place].itemsize):
        if not tensors[place].is_cpu:
            places[tensors[place].device].append(place)
    for group in places.values():
        parts = [_as_bytes(copies[place]) for place in group]
        joined = (torch.cat(parts) if len(parts) > 1 else parts[0]).cpu()
        for place, part in zip(group, joined.split([len(p) for p in parts]), strict=True):
            copies[place] = part.view(tensors[place].dtype).view(tensors[place].shape)
    return [_as_array(copy) for copy in copies]


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def _as_array(tensor: Tensor) -> Array:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


# The tests that a `speculative` function has taken to be false, and their tensors.
_assumed = contextvars.ContextVar[list[Any] | None]("assumed", default=None)


def unlikely(test: Callable[..., object], *tensors: Tensor) -> bool:
    """Return `test` of `tensors` as arrays. They must not change afterwards.

    In a `speculative` function, the answer for a GPU's tensors is False, and is verified later.
    """
    if (assumed := _assumed.get()) is None or tensors[0].is_cpu:
        return _evaluate(test, fetch(*tensors))
    assumed.append((test, tensors))
    return False


def _evaluate(test: Callable[..., object], arrays: Sequence[Array]) -> bool:
    with np.errstate(all="ignore"):
        return bool(test(*arrays))


def speculative(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Have `function` wait once for all its `unlikely` tests, and run again if any was true."""

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        token = _assumed.set(assumed := list[Any]())
        try:
            result = function(*args, **kwargs)
        finally:
            _assumed.reset(token)
        if not (assumed and any(itertools.starmap(_evaluate, _fetched(assumed)))):
            return result
        del result, assumed
        return function(*args, **kwargs)

    return run

"""Note each use of batch statistics in a forward pass.

A batch norm that is frozen, or runs without gradients, leaves nothing in the graph. Module hooks
would miss functional calls, and a `TorchFunctionMode` slows every operation and turns off the fast
paths of `torch.nn`. So while any tape records, the functions that all of those call are wrapped.
"""

import contextlib
import contextvars
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from backsweep import _torch_private
from backsweep._torch_private.nodes import building_graphs, views_parameter

_ARGUMENTS = {
    "batch_norm": ("input", "weight", "bias", "running_mean", "running_var", "training"),
    "native_batch_norm": ("input", "weight", "bias", "running_mean", "running_var", "training"),
    "batch_norm_stats": ("input",),  # a SyncBatchNorm's
}
_MARK = "backsweep.batch_norm"


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One use of batch statistics."""

    shape: tuple[int, ...]  # of the input: [N, C, ...]
    layer: int | None  # the same for the calls of one layer, if it has weights or buffers
    copies: int  # that `vmap` makes of the call


def call_of(node: Node) -> Call | None:
    """Return the call that made `node`, if one did."""
    return node.metadata.get(_MARK)  # type: ignore[attr-defined, no-any-return]


def may_be_within_samples(calls: Sequence[Call], count: int) -> bool:
    """Whether the shapes of one layer's calls give each of `count` samples its own statistics."""
    total, rows = sum(call.copies for call in calls), [call.shape[0] for call in calls]
    if total % count == 0 and max(rows) == 1:
        return True
    if total == count and max(rows) != count and math.gcd(*rows) % count:
        return True  # a call for each sample, whose rows are its own tokens
    return (
        max(rows) == 1
        and all(  # The samples are folded into the channels.
            call.layer is None and call.shape[1] % count == 0 and math.prod(call.shape[2:]) != count
            for call in calls
        )
    )


_lists = contextvars.ContextVar[tuple[list[Call], ...]]("batch_norm_calls", default=())


class _Wrapping:
    lock, users = threading.Lock(), 0
    originals: tuple[Callable[..., Any], ...] = ()


@contextlib.contextmanager
def noting(calls: list[Call]) -> Iterator[None]:
    """Add this thread's uses of batch statistics to `calls`."""
    with _Wrapping.lock:
        if not _Wrapping.users:
            _Wrapping.originals = tuple(getattr(torch, name) for name in _ARGUMENTS)
            for name, function in zip(_ARGUMENTS, _Wrapping.originals, strict=True):
                setattr(torch, name, _wrapped(name, function))
        _Wrapping.users += 1
    token = _lists.set((*_lists.get(), calls))
    try:
        yield
    finally:
        _lists.reset(token)
        with _Wrapping.lock:
            _Wrapping.users -= 1
            if not _Wrapping.users:
                for name, function in zip(_ARGUMENTS, _Wrapping.originals, strict=True):
                    setattr(torch, name, function)


@functools.lru_cache(len(_ARGUMENTS))
def _wrapped(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        given = dict(zip(_ARGUMENTS[name], args, strict=False)) | kwargs
        if not torch.compiler.is_compiling() and given.get("training", True) and _lists.get():
            _note(given, result if isinstance(result, Tensor) else result[0])
        return result

    return wrapper


def _note(given: dict[str, Any], output: Tensor) -> None:
    x = given["input"]
    # A checkpoint repeats its calls, and a weight's statistics are not the samples'.
    if _torch_private.in_backward() or views_parameter(x) or not x.numel():
        return
    weight = given.get("weight")
    own = given.get("running_mean"), weight if isinstance(weight, nn.Parameter) else None
    layer = next((id(tensor) for tensor in own if tensor is not None), None)
    call = Call(tuple(x.shape), layer, _torch_private.untransformed(x).numel() // x.numel())
    if output.grad_fn is not None:
        output.grad_fn.metadata[_MARK] = call  # type: ignore[index]
    for calls in _lists.get():
        calls.append(call)


@functools.cache
def check_calls_are_noted() -> None:
    """Raise unless this version of torch takes batch norm through the wrapped functions."""
    calls: list[Call] = []

    def probe() -> None:
        with building_graphs(), noting(calls):
            nn.BatchNorm1d(1, affine=False, track_running_stats=False).forward(torch.ones(2, 1))

    contextvars.Context().run(probe)  # out of the sight of any tape
    if not calls:
        raise RuntimeError(
            f"backsweep cannot see batch norm in torch {torch.__version__}, and so cannot tell "
            "whether samples are coupled. Upgrade backsweep, or install an earlier torch."
        )

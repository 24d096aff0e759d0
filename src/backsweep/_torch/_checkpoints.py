"""The non-reentrant checkpoint around the running call, and its recomputation."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.utils.checkpoint import checkpoint

from backsweep._torch._checks import fault, probe, require
from backsweep._torch._context import TOP_HOOKS, has_saved_tensor_hooks
from backsweep._torch._engine import in_backward

_FRAME = "torch.utils.checkpoint._CheckpointFrame"


class Checkpoint(Protocol):
    """One call of `checkpoint`. Its function may be replaced until the backward pass."""

    recompute_fn: Callable[..., None]


def running_checkpoint() -> Checkpoint | None:
    """Return the innermost checkpoint whose forward pass is running; None if torch hides it.

    Then a recomputation that differs from the forward pass raises torch's `CheckpointError`.
    """
    return None if fault(_FRAME) else _frame()


def _frame() -> Any:
    if not _has_checkpoint_hooks():
        return None
    pack: Any = inspect.unwrap(torch._C._autograd._top_saved_tensors_default_hooks(True)[0])
    names = pack.__code__.co_freevars
    return pack.__closure__[names.index("frame")].cell_contents if "frame" in names else None


@probe(_FRAME)
def _recomputes_by_its_attribute() -> bool:
    # Not a real checkpoint, which would import the compiler.
    module = torch.utils.checkpoint
    frame = module._CheckpointFrame(None, True, None, None)
    with module._checkpoint_hook(frame):
        found, unpack = _frame(), torch._C._autograd._top_saved_tensors_default_hooks(True)[1]
    is_read = "recompute_fn" in vars(frame) and "recompute_fn" in unpack.__code__.co_names
    return is_read and found is frame and _frame() is None


def is_checkpointing() -> bool:
    """Whether this is a run that a checkpoint will repeat, or the repeat itself."""
    if torch.compiler.is_compiling():
        return False
    if not has_saved_tensor_hooks():
        return in_backward()
    require(TOP_HOOKS)
    if _has_checkpoint_hooks():
        return True
    require("torch.utils.checkpoint._checkpoint_hook")
    return False


def _has_checkpoint_hooks() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__module__


@probe("torch.utils.checkpoint._checkpoint_hook")
def _recognises_a_checkpoint() -> bool:
    return bool(checkpoint(_has_checkpoint_hooks, use_reentrant=False, preserve_rng_state=False))

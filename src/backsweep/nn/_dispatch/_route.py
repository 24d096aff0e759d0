"""A layer's route, kept the same when a checkpoint runs the layer again.

The vendor's layers save other tensors than our sweeps do, so both runs must take one route. The
second is part of the backward pass, which may be outside the `backend` block or on another thread.
"""

import weakref

import torch
from torch import nn

from backsweep import _torch
from backsweep._tape_context import is_recording
from backsweep.kernels import BackendChoice, choose_backend

_checkpointed: weakref.WeakKeyDictionary[nn.Module, BackendChoice] = weakref.WeakKeyDictionary()


def route_of(layer: nn.Module, device: torch.device, dtype: torch.dtype) -> BackendChoice:
    route = choose_backend(device, dtype)
    if torch.compiler.is_compiling() or not _torch.has_saved_tensor_hooks():
        return route
    if is_recording.get():  # `record` restores its own state for a recomputation.
        return route
    if _torch.in_backward():
        return _checkpointed.get(layer, route)
    _checkpointed[layer] = route
    return route

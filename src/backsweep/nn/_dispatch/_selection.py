"""Choosing between our sweeps and the vendor's layers, and running a stack on that route."""

import weakref

import torch
from torch import Tensor, nn

from backsweep import _torch
from backsweep._tape_context import is_recording
from backsweep.kernels import BackendChoice, choose_backend
from backsweep.nn._dispatch._stack import Stack, cast, result_dtype
from backsweep.nn._dispatch._sweeps import sweep_layers, sweep_with_checkpoints
from backsweep.nn._dispatch._vendor import vendor_layers
from backsweep.nn._inputs._episodes import Episodes
from backsweep.nn._inputs._tokens import TokenInput
from backsweep.recurrence import SweepConfig, is_ordinary, without_autocast

_checkpointed: weakref.WeakKeyDictionary[nn.Module, BackendChoice] = weakref.WeakKeyDictionary()


def run_stack(owner: nn.Module, layout: TokenInput, stack: Stack) -> list[Tensor]:
    """Return the output [N, directions * P], then the final `h`, and `c` for an LSTM."""
    if layout.restart is not None and (episodes := Episodes.of(layout)):
        restarted = stack._replace(initial=episodes.initial(stack.initial))
        return episodes.results(run_stack(owner, episodes.layout, restarted), stack.initial)
    x, dtype = layout.tokens, result_dtype(layout.tokens)
    choice = _backend_of(owner, x.device, dtype)
    config = SweepConfig(stack.mode, choice.backend, dtype, layout.batch, reverse=False)
    every = stack.checkpoint if stack.checkpoint and _saves_memory(layout, stack) else None
    vendor = vendor_layers(config, layout, stack) if choice.vendor and not every else None
    with without_autocast(x.device):
        if every:
            results = sweep_with_checkpoints(config, layout.schedule, x, stack, every)
        elif vendor is None:
            results = sweep_layers(config, layout.schedule, x, stack)
        else:  # cuDNN overlaps the layers that it is given together.
            results = stack.by_layer(vendor, x) if stack.dropout else vendor(x, stack)
        return [cast(result, dtype) for result in results]


def _saves_memory(layout: TokenInput, stack: Stack) -> bool:
    """Whether checkpoints serve this call. A tape and a tangent read every step's values."""
    if torch.compiler.is_compiling() or is_recording.get() or not torch.is_grad_enabled():
        return False
    floats = layout.tokens, *stack.initial, *stack.flat_weights()
    return (
        layout.steps > (stack.checkpoint or 0)
        and len(layout.tokens) > 0
        and any(tensor.requires_grad for tensor in floats)
        and is_ordinary([*floats, *layout.schedule])
    )


def _backend_of(layer: nn.Module, device: torch.device, dtype: torch.dtype) -> BackendChoice:
    """Give both runs of a checkpoint one route, since the routes save different tensors.

    The second is part of the backward pass: maybe outside the `backend` block, or its thread.
    """
    choice = choose_backend(device, dtype)
    if torch.compiler.is_compiling() or not _torch.has_saved_tensor_hooks() or is_recording.get():
        return choice  # `record` restores its own state for a recomputation.
    if _torch.in_backward():
        return _checkpointed.get(layer, choice)
    _checkpointed[layer] = choice
    return choice

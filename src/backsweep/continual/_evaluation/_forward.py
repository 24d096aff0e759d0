"""Running a model in eval mode on a loader's batches, and leaving no trace on it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from backsweep import _torch
from backsweep.continual._arguments import Forward
from backsweep.nn._inputs._checks import check_module
from backsweep.nn._layers import is_torch_layer
from backsweep.nn._streams import reset, temporary_reset


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside DDP, whose forward pass would wait for the other ranks."""
    check_module(model)
    model = _torch.before_compiling(model)
    is_wrapper = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return unwrapped(model.module) if is_wrapper else model  # type: ignore[arg-type]


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters, by the names that they have without DDP or `torch.compile`."""
    return {_torch.uncompiled_name(n): p for n, p in unwrapped(model).named_parameters()}


@contextlib.contextmanager
def isolated_eval(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode with grad on, then restore its modes, buffers and state."""
    modes = {module: module.training for module in model.modules()}
    buffers = [(m, *named) for m in modes for named in m.named_buffers("", False, False)]
    had_cudnn = torch.backends.cudnn.enabled
    with torch.inference_mode(False), torch.enable_grad(), temporary_reset(model):
        try:
            # Copies take the buffers' places: writing values back would spoil a pending graph.
            copy_of = functools.cache(Tensor.clone)
            for module, name, buffer in buffers:
                setattr(module, name, copy_of(buffer))
            model.eval()
            if any(map(is_torch_layer, modes)):
                torch.backends.cudnn.enabled = False  # It has no backward pass in eval mode.
            yield
        finally:
            torch.backends.cudnn.enabled = had_cudnn
            for module, training in modes.items():  # Parents come first.
                if module.training != training:
                    module.train(training)
            for module, name, buffer in buffers:
                setattr(module, name, buffer)


def predict(model: nn.Module, batch: Any, forward: Forward | None) -> tuple[Any, Any, Any]:
    """Return the output, target and mask of a batch, whose sequences start from a reset."""
    reset(model)
    if forward is not None:
        result = forward(model, batch)
        if not (isinstance(result, tuple | list) and len(result) in (2, 3)):
            raise TypeError("forward must return (output, target) or (output, target, mask).")
        return result[0], result[1], result[2] if len(result) == 3 else None
    if isinstance(batch, Tensor | PackedSequence):
        batch = (batch,)
    if not (isinstance(batch, tuple | list) and batch):
        raise TypeError(
            f"loader gave a {type(batch).__name__}, not (inputs, target, ...). Pass forward=, a "
            "function from (model, batch) to (output, target)."
        )
    inputs, target = batch[0], batch[1] if len(batch) > 1 else None
    device = next((parameter.device for parameter in model.parameters()), None)
    is_movable = isinstance(inputs, Tensor | PackedSequence)
    try:
        output = model(inputs.to(device) if is_movable else inputs)
    except TypeError as error:
        error.add_note(
            "The model was called as model(batch[0]). For any other call, pass forward=, a "
            "function from (model, batch) to (output, target)."
        )
        raise
    if isinstance(target, Tensor) and isinstance(output, Tensor):
        target = target.to(output.device)
    return output, target, None

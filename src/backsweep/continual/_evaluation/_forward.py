"""Running a model on a loader's batches, and leaving no trace on it."""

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

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside DDP, whose forward pass would wait for the other ranks."""
    check_module(model)
    model = _torch.before_compiling(model)
    is_wrapper = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return unwrapped(model.module) if is_wrapper else model  # type: ignore[arg-type]


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters, by the names that they have without DDP or `torch.compile`."""
    return {_torch.uncompiled_name(n): p for n, p in unwrapped(model).named_parameters()}


def check_not_sharded(model: nn.Module, method: str) -> None:
    if any(hasattr(module, "reshard") for module in model.modules()):
        raise TypeError(
            f"{method} cannot run a model whose parameters fully_shard has sharded. Use "
            "DistributedDataParallel."
        )


def zero_loss(model: nn.Module) -> Tensor:
    like = next(model.parameters(), torch.zeros(()))
    return torch.zeros((), dtype=like.dtype.to_real(), device=like.device)


@contextlib.contextmanager
def _isolated(model: nn.Module) -> Iterator[None]:
    """Reset `model`, then restore its modes, buffers and state."""
    modes = {module: module.training for module in model.modules()}
    buffers = [(m, *named) for m in modes for named in m.named_buffers("", False, False)]
    with temporary_reset(model):
        try:
            # Copies take the buffers' places: writing values back would spoil a pending graph.
            copy_of = functools.cache(Tensor.clone)
            for module, name, buffer in buffers:
                setattr(module, name, copy_of(buffer))
            yield
        finally:
            for module, training in modes.items():  # Parents come first.
                if module.training != training:
                    module.train(training)
            for module, name, buffer in buffers:
                setattr(module, name, buffer)


@contextlib.contextmanager
def isolated_eval(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode with grad on, then restore its modes, buffers and state."""
    had_cudnn = torch.backends.cudnn.enabled
    with torch.inference_mode(False), torch.enable_grad(), _isolated(model):
        try:
            model.eval()
            if any(map(is_torch_layer, model.modules())):
                torch.backends.cudnn.enabled = False  # It has no backward pass in eval mode.
            yield
        finally:
            torch.backends.cudnn.enabled = had_cudnn


@contextlib.contextmanager
def isolated_training(model: nn.Module) -> Iterator[None]:
    """Run `model` for a later backward pass, then restore its buffers and state.

    Its modes stay, except that batch norm reads its running statistics: a few old samples have no
    useful ones of their own. Inside a checkpoint that would differ from the recomputation.
    """
    had_grad = torch.is_grad_enabled()

    def choose_mode(norm: nn.Module, _: object) -> None:
        norm.training = _torch.is_checkpointing() or torch.is_grad_enabled() != had_grad

    with _isolated(model), contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, _BATCH_NORMS) and module.training:
                hooks.enter_context(module.eval().register_forward_pre_hook(choose_mode))
        yield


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
            f"A batch is a {type(batch).__name__}, not (inputs, target, ...). Pass forward=, a "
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

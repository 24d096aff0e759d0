"""Checks that a layer's arguments share. The kernels check no bounds, so these come first."""

import contextlib
import warnings
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from backsweep._torch import is_exported
from backsweep.recurrence import autocast_dtype

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def refuse_scripting() -> NoReturn:
    raise RuntimeError(
        "backsweep's layers do not support torch.jit.script or torch.fx.symbolic_trace. Use "
        "torch.export, or pass bs.revert(model), which has the same weights in torch.nn's layers."
    )


def checking_shapes() -> contextlib.AbstractContextManager[object]:
    """Stop `torch.jit.trace` from warning of comparisons that only check the arguments."""
    if not torch.jit.is_tracing():  # type: ignore[attr-defined]
        return contextlib.nullcontext()
    return warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning)  # type: ignore[attr-defined]


def is_traced() -> bool:
    return torch.compiler.is_compiling() or is_exported()


def is_dynamic(size: int) -> bool:
    # Strict export shows every size as an int. This module is slow to import.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(size)


def check_not_packed(input: object) -> None:
    if isinstance(input, PackedSequence):
        raise RuntimeError(
            "A PackedSequence cannot be exported or traced, as its layout would be fixed in the "
            "program. Pass the padded input, with lengths= as a tensor."
        )


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but it is a {type(model).__name__}.")


def check_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but it is of type {type(value).__name__}.")
    if value.is_nested or value.layout != torch.strided:
        raise ValueError(
            f"{name} must be a dense tensor. Call .to_dense() on a sparse one; "
            "pad a nested one and pass lengths=."
        )
    return value


def check_like_weight(name: str, tensor: Tensor, weight: Tensor) -> None:
    """Check that `tensor` can meet `weight`, the layer's first."""
    if tensor.device != weight.device:
        raise ValueError(
            "Input and parameter tensors are not at the same device: "  # as torch begins
            f"{name} is on {tensor.device}, but the layer is on {weight.device}. "
            f"Call .to('{weight.device}') on it, or .to('{tensor.device}') on the layer."
        )
    if hasattr(weight, "placements") and not hasattr(tensor, "placements"):
        raise TypeError(
            "The layer's weights are still sharded, so this call has bypassed the module that "
            "fully_shard wraps. Call that module, or for a method such as Stateful.step, first "
            "call torch.distributed.fsdp.register_fsdp_forward_method(module, 'step')."
        )
    if tensor.dtype == weight.dtype:
        return
    # Autocast mixes every float but float64.
    castable = all(t.dtype in DTYPES and t.dtype != torch.float64 for t in (tensor, weight))
    if not (castable and autocast_dtype(weight.device)):
        other_way = f", or .to({tensor.dtype}) on the layer" if tensor.dtype in DTYPES else ""
        raise ValueError(
            f"{name} has dtype {tensor.dtype}, but the layer has dtype {weight.dtype}. "
            f"Call .to({weight.dtype}) on it{other_way}."
        )

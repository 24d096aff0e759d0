"""Checks that a layer's arguments share. The kernels check no bounds, so these come first."""

from typing import NoReturn

import torch
from torch import Tensor
from torch.fx import Proxy

from backsweep._torch_private import is_exporting
from backsweep.recurrence import autocast_dtype

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def refuse_export() -> NoReturn:
    raise RuntimeError(
        "backsweep's layers do not support torch.export, torch.fx or TorchScript. "
        "Pass bs.revert(model), which has the same weights in torch.nn's layers."
    )


def check_not_exporting(input: object) -> None:
    """Refuse the tracers that would keep the kernel and drop its derivative rules."""
    if is_exporting() or torch.jit.is_tracing() or isinstance(input, Proxy):  # type: ignore[attr-defined]
        refuse_export()


def check_nonlinearity(nonlinearity: str) -> None:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', but it is {nonlinearity!r}.")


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
            f"{name} is on {tensor.device}, but the layer is on {weight.device}. "
            f"Call .to('{weight.device}') on it, or .to('{tensor.device}') on the layer."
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

"""Checks of arguments, and their errors. The kernels check no bounds, so these come first."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from backsweep._torch import is_exported
from backsweep.recurrence import autocast_dtype

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def refuse_scripting() -> NoReturn:
    raise RuntimeError(
        "backsweep's layers do not support torch.jit.script or torch.fx.symbolic_trace. Use "
        "torch.export, or pass bs.revert(model), which has the same weights in torch.nn's layers."
    )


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


class ArgumentError(ValueError, RuntimeError):
    """An argument has the wrong shape, dtype, device or values."""


class ArgumentTypeError(TypeError, RuntimeError):
    """An argument is the wrong kind of object."""


class _ChecksOnly(TorchFunctionMode):
    """Stops torch's layers short of their kernels, which trust what they are given."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
            raise StopIteration
        return function(*args, **kwargs or {})


def as_torch_error(error: ValueError | TypeError, module: nn.Module, *args: object) -> Exception:
    """Return `error` as a `RuntimeError` too, with what torch's own `forward` objects to."""
    kind = ArgumentTypeError if isinstance(error, TypeError) else ArgumentError
    if is_traced():
        return kind(*error.args)
    classes = nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell
    torch_class: Any = next(cls for cls in classes if isinstance(module, cls))
    try:
        with torch.no_grad(), _ChecksOnly():
            torch_class.forward(module, *args)
    except (ValueError, RuntimeError) as theirs:
        return kind(f"{error}\nIn torch.nn's words: {theirs}")
    except Exception:  # It has no check for this.
        pass
    return kind(*error.args)

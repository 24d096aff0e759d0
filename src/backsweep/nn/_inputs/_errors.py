"""Errors of a bad call that code written for `torch.nn` catches and recognises."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from backsweep.nn._inputs._checks import is_traced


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

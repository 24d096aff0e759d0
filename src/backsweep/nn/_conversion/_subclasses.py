"""Users' subclasses of torch's layers and cells: which can be converted, and what they become."""

import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, Generic

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from backsweep._torch import STEPS_OF_FORWARD, are_flat_weights_of
from backsweep.nn._cells import GRUCell, LSTMCell, RNNCell
from backsweep.nn._layers import GRU, LSTM, RNN, LayerBase

_OURS = RNN, LSTM, GRU, RNNCell, LSTMCell, GRUCell
FROM_TORCH: dict[type, type] = {getattr(nn, ours.__name__): ours for ours in _OURS}
_ORIGINAL = "_converted_from"
_subclasses: dict[type, type] = {}  # by the class that was converted


def why_unconvertible(own: type) -> str | None:
    """Return why converting `own` would change what it computes, or would change nothing."""
    base = nearest_base(own, FROM_TORCH)
    added = dict(added_members(own, base))
    if bypassed := STEPS_OF_FORWARD.intersection(added):
        names = ", ".join(sorted(bypassed))
        return f"{own.__name__} has its own {names}, which would not be called"
    if _would_notice_a_subclass(own, base):
        return (
            f"{own.__name__} uses its own class or has an __init_subclass__, and so would notice "
            f"the change. Derive it from backsweep.nn.{base.__name__} instead"
        )
    if "forward" in added and not (_calls_super(own, base) or _calls_torch(own, base)):
        return (
            f"the forward of {own.__name__} does not call super().forward, so converting it would "
            f"change nothing. If it runs torch's {base.__name__}, call it in that way"
        )
    return None


def original_of(cls: type) -> type | None:
    """Undo `converted_subclass`."""
    return vars(cls).get(_ORIGINAL)


def plain_class(cls: type) -> type:
    """Return our own class for a converted subclass that adds only a constructor, or else `cls`."""
    if (own := original_of(cls)) is None or any(
        added_members(own, base := nearest_base(own, FROM_TORCH))
    ):
        return cls
    return FROM_TORCH[base]


def nearest_base(own: type, bases: dict[type, type]) -> Any:
    return next((cls for cls in own.__mro__ if cls in bases), None)


def added_members(own: type, base: type) -> Iterator[tuple[str, Any]]:
    """Yield what `own` adds to `base`, apart from constructors and Python's own records."""
    for cls in own.__mro__:
        for name, value in {} if cls in base.__mro__ else vars(cls).items():
            if name != "__init__" and (callable(value) or not name.startswith("__")):
                yield name, value


def _names(own: type, base: type) -> list[list[str]]:
    """Return the variables and attributes that each function of `own` mentions, in order."""
    functions = (inspect.unwrap(m) for _, m in added_members(own, base) if inspect.isfunction(m))
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    for code in codes:  # The list grows by the nested ones.
        codes.extend(each for each in code.co_consts if isinstance(each, CodeType))
    mentions = ([step.argval for step in dis.get_instructions(code)] for code in codes)
    return [[name for name in names if isinstance(name, str)] for names in mentions]


def _calls_super(own: type, base: type) -> bool:
    return any("super" in names and "forward" in names for names in _names(own, base))


def _calls_torch(own: type, base: type) -> bool:
    """Whether a layer may reach torch's kernel by another way than `super()`."""
    return issubclass(base, nn.RNNBase) and any(
        "_flat_weights" in names or "forward" in names for names in _names(own, base)
    )


def _would_notice_a_subclass(own: type, base: type) -> bool:
    text = " ; ".join(map(" ".join, _names(own, base)))
    asks = re.search(r"\b(type self|self __class__)\b(?! __(qual)?name__)", text)
    registers = (c for c in own.__mro__ if c not in (*base.__mro__, Generic))
    return bool(asks) or any("__init_subclass__" in vars(cls) for cls in registers)


class _Redirection(TorchFunctionMode):
    """Runs our sweeps for a call of `torch.gru` or its kin that is just what `layer` computes.

    It serves a subclass that reaches torch's kernel without `super()`, as by `nn.GRU.forward`.
    """

    def __init__(self, layer: LayerBase) -> None:
        super().__init__()
        self.layer = layer

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        layer, both, given = self.layer, self.layer.bidirectional, None
        if function is getattr(torch, layer.mode.lower()) and len(args) == 9:
            options = layer.bias, layer.num_layers, layer.dropout, layer.training, both
            if are_flat_weights_of(layer, args[2]) and args[3:] == (*options, layer.batch_first):
                given = args[0], args[1]
            elif are_flat_weights_of(layer, args[3]) and args[4:] == options:
                given = PackedSequence(*args[:2]), args[2]
        if given is None:
            return function(*args, **kwargs or {})
        output, final = layer._forward_in_sweeps(*given, None, None)
        return output.data if isinstance(output, PackedSequence) else output, *final


def converted_subclass(own: type) -> type:
    """Return `own` with our layer between it and torch's, where `super()` finds it."""

    def reduce(module: nn.Module, _protocol: int) -> tuple[Any, ...]:  # This class has no address.
        return _blank_converted, (own,), module.__getstate__()

    @functools.wraps(own.forward)  # type: ignore[attr-defined]
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        with _Redirection(layer):
            return own.forward(layer, *args, **kwargs)  # type: ignore[attr-defined]

    if own not in _subclasses:
        base = nearest_base(own, FROM_TORCH)
        namespace = {_ORIGINAL: own, "__reduce_ex__": reduce, "__module__": own.__module__}
        if "forward" in dict(added_members(own, base)) and not _calls_super(own, base):
            namespace["forward"] = forward
        _subclasses[own] = type(own.__name__, (own, FROM_TORCH[base]), namespace)
    return _subclasses[own]


def _blank_converted(own: type) -> object:
    """Pickles call this, under its name in `backsweep.nn`."""
    return object.__new__(converted_subclass(own))

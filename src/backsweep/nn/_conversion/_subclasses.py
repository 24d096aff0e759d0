"""Users' subclasses of torch's layers and cells: which can be converted, and what they become."""

import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, Generic

from torch import nn

from backsweep._torch import STEPS_OF_FORWARD
from backsweep.nn._cells import GRUCell, LSTMCell, RNNCell
from backsweep.nn._conversion._redirection import Redirection
from backsweep.nn._layers import GRU, LSTM, RNN

FROM_TORCH: dict[type, type] = {
    nn.RNN: RNN,
    nn.LSTM: LSTM,
    nn.GRU: GRU,
    nn.RNNCell: RNNCell,
    nn.LSTMCell: LSTMCell,
    nn.GRUCell: GRUCell,
}
_ORIGINAL = "_converted_from"
_subclasses: dict[type, type] = {}  # by the class that was converted


def why_unconvertible(own: type) -> str | None:
    """Return why converting `own` would change what it computes, or would change nothing."""
    base = nearest_base(own, FROM_TORCH)
    added = dict(added_members(own, base))
    if bypassed := STEPS_OF_FORWARD.intersection(added):
        return (
            f"{own.__name__} has its own {', '.join(sorted(bypassed))}, which would not be called"
        )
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


def converted_subclass(own: type) -> type:
    """Return `own` with our layer between it and torch's, where `super()` finds it."""

    def reduce(module: nn.Module, _protocol: int) -> tuple[Any, ...]:  # This class has no address.
        return _blank_converted, (own,), module.__getstate__()

    @functools.wraps(own.forward)  # type: ignore[attr-defined]
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        with Redirection(layer):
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

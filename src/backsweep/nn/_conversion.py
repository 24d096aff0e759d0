"""Changing the class of `torch.nn`'s layers to ours, and back."""

import dis
import functools
import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, Generic, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from backsweep._torch_private.rnn import STEPS_OF_FORWARD, change_class
from backsweep.nn._cells import GRUCell, LSTMCell, RNNCell
from backsweep.nn._checks import DTYPES
from backsweep.nn._layers import GRU, LSTM, RNN
from backsweep.nn._redirection import Redirection

_Model = TypeVar("_Model", bound=nn.Module)

_OURS: dict[type, type] = {
    nn.RNN: RNN,
    nn.LSTM: LSTM,
    nn.GRU: GRU,
    nn.RNNCell: RNNCell,
    nn.LSTMCell: LSTMCell,
    nn.GRUCell: GRUCell,
}
_TORCH = {ours: theirs for theirs, ours in _OURS.items()}
_ORIGINAL = "_converted_from"
_subclasses: dict[type, type] = {}  # by the class that was converted


def convert(model: _Model) -> _Model:
    """Make every `torch.nn` RNN, LSTM and GRU inside `model`, and their cells, backsweep's.

    ```python
    model = bs.convert(model)
    ```

    Only their class changes, to a subclass of the one that they had. Parameters, hooks and
    references to the modules stay as they were. A subclass whose `forward` does not call
    its parent's is left alone, with a warning.

    Returns:
        `model`.
    """
    return _change_classes(model, _converted)


def revert(model: _Model) -> _Model:
    """Undo `convert`: make every backsweep layer and cell inside `model` torch's.

    Those take no `lengths=` or `reset=`, and do not broadcast `hx`.

    Returns:
        `model`.
    """
    return _change_classes(model, _reverted)


def _change_classes(model: _Model, choose: Callable[[nn.Module, type], type | str]) -> _Model:
    """`choose` gives a module's new class, or the reason why it must keep its own."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Pass a torch.nn.Module, not an object of type {type(model).__name__}.")
    changes = []  # Decided first, so that a warning raised as an error leaves the model as it was.
    for path, module in model.named_modules():
        own: type = parametrize.type_before_parametrizations(module)
        target = choose(module, own)
        if target is not own and "forward" in vars(module):
            target = "a forward was assigned to it, which would go on running. Do that afterwards"
        if isinstance(target, str):
            warnings.warn(f"{path or 'The model'} was left as it is: {target}.", stacklevel=3)
        elif target is not own:
            if own is not type(module):  # a class to itself, with a property for each tensor
                target = type(f"Parametrized{target.__name__}", (target,), dict(vars(type(module))))
            changes.append((module, target))
    for module, target in changes:
        change_class(module, target)
    return model


def _converted(module: nn.Module, own: type) -> type | str:
    base = _nearest(own, _OURS)
    if base is None or issubclass(own, _OURS[base]):
        return own
    if others := {p.dtype for p in module.parameters(recurse=False)}.difference(DTYPES):
        return f"backsweep has no {base.__name__} of dtype {others.pop()}"
    members = dict(_members(own, base))
    if bypassed := STEPS_OF_FORWARD.intersection(members):
        return (
            f"{own.__name__} has its own {', '.join(sorted(bypassed))}, which would not be called"
        )
    if _would_notice_a_subclass(own, base):
        return (
            f"{own.__name__} uses its own class or has an __init_subclass__, and so would notice "
            f"the change. Derive it from backsweep.nn.{base.__name__} instead"
        )
    if "forward" in members and not (_calls_super(own, base) or _calls_torch(own, base)):
        return (
            f"the forward of {own.__name__} does not call super().forward, so converting it would "
            f"change nothing. If it runs torch's {base.__name__}, call it in that way"
        )
    return _OURS[base] if own is base else _converted_subclass(own)


def _reverted(module: nn.Module, own: type) -> type | str:
    if _ORIGINAL in vars(own):
        return vars(own)[_ORIGINAL]  # type: ignore[no-any-return]
    if (base := _nearest(own, _TORCH)) is None:
        return own
    if added := sorted({name for name, _ in _members(own, base)}):
        return (
            f"{own.__name__} has its own {', '.join(added)}, which would be lost. "
            f"Derive it from torch.nn.{base.__name__}, and convert it"
        )
    return _TORCH[base]


def _nearest(own: type, bases: dict[type, type]) -> Any:
    return next((cls for cls in own.__mro__ if cls in bases), None)


def _members(own: type, base: type) -> Iterator[tuple[str, Any]]:
    """Yield what `own` adds to `base`, apart from constructors and Python's own records."""
    for cls in own.__mro__:
        for name, value in {} if cls in base.__mro__ else vars(cls).items():
            if name != "__init__" and (callable(value) or not name.startswith("__")):
                yield name, value


def _names(own: type, base: type) -> list[list[str]]:
    """Return the variables and attributes that each function of `own` mentions, in order."""
    functions = (inspect.unwrap(m) for _, m in _members(own, base) if inspect.isfunction(m))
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


def _converted_subclass(own: type) -> type:
    """Return `own` with our layer between it and torch's, where `super()` finds it."""

    def reduce(module: nn.Module, _protocol: int) -> tuple[Any, ...]:  # This class has no address.
        return _blank_converted, (own,), module.__getstate__()

    @functools.wraps(own.forward)  # type: ignore[attr-defined]
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        with Redirection(layer):
            return own.forward(layer, *args, **kwargs)  # type: ignore[attr-defined]

    if own not in _subclasses:
        base = _nearest(own, _OURS)
        members = {_ORIGINAL: own, "__reduce_ex__": reduce, "__module__": own.__module__}
        if "forward" in dict(_members(own, base)) and not _calls_super(own, base):
            members["forward"] = forward
        _subclasses[own] = type(own.__name__, (own, _OURS[base]), members)
    return _subclasses[own]


def _blank_converted(own: type) -> object:
    """Pickles call this, under its name in `backsweep.nn`."""
    return object.__new__(_converted_subclass(own))

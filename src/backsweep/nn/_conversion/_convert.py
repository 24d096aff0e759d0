"""Changing the class of `torch.nn`'s layers to ours, and back."""

import warnings
from collections.abc import Callable
from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

from backsweep._torch import change_class
from backsweep.nn._conversion import _subclasses
from backsweep.nn._conversion._subclasses import FROM_TORCH, added_members, nearest_base
from backsweep.nn._inputs._checks import DTYPES, check_module

Model = TypeVar("Model", bound=nn.Module)

_TO_TORCH = {ours: theirs for theirs, ours in FROM_TORCH.items()}


def convert(model: Model) -> Model:
    """Make every `torch.nn` RNN, LSTM and GRU inside `model`, and their cells, backsweep's.

    Only their class changes, in place, to a subclass of the one that they had. Parameters, hooks
    and references to the modules stay as they were. Returns `model`.

    Example:
        >>> type(bs.convert(nn.Sequential(nn.LSTM(3, 8)))[0])
        <class 'backsweep.nn.LSTM'>

    Args:
        model: any module. A subclass whose `forward` does not call its parent's is left alone,
            with a warning.
    """
    return _change_classes(model, _converted)


def revert(model: Model) -> Model:
    """Undo `convert`: make every backsweep layer and cell inside `model` torch's.

    Those can be scripted and quantised, but take no `lengths=` or `reset=`, and do not broadcast
    `hx`. Returns `model`.

    Example:
        >>> type(bs.revert(bs.nn.GRU(3, 8))) is nn.GRU
        True

    Args:
        model: any module. A subclass of ours with methods of its own is left alone, with a warning.
    """
    return _change_classes(model, _reverted)


def _change_classes(model: Model, choose: Callable[[nn.Module, type], type | str]) -> Model:
    """`choose` gives a module's new class, or the reason why it must keep its own."""
    check_module(model)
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
    base = nearest_base(own, FROM_TORCH)
    if base is None or issubclass(own, FROM_TORCH[base]):
        return own
    if others := {p.dtype for p in module.parameters(recurse=False)}.difference(DTYPES):
        return f"backsweep has no {base.__name__} of dtype {others.pop()}"
    if own is base:
        return FROM_TORCH[base]
    return _subclasses.why_unconvertible(own) or _subclasses.converted_subclass(own)


def _reverted(module: nn.Module, own: type) -> type | str:
    if original := _subclasses.original_of(own):
        return original
    if (base := nearest_base(own, _TO_TORCH)) is None:
        return own
    if added := sorted({name for name, _ in added_members(own, base)}):
        return (
            f"{own.__name__} has its own {', '.join(added)}, which would be lost. "
            f"Derive it from torch.nn.{base.__name__}, and convert it"
        )
    return _TO_TORCH[base]

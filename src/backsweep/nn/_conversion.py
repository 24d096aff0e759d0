"""Swapping the layers of `torch.nn` for ours, and back."""

import warnings
from collections.abc import Mapping
from typing import TypeAlias, TypeVar, cast

from torch import nn
from torch.nn.utils import parametrize

from backsweep._torch_private.rnn import transplant
from backsweep.nn._cells import GRUCell, LSTMCell, RNNCell
from backsweep.nn._layers import GRU, LSTM, RNN

_Model = TypeVar("_Model", bound=nn.Module)
_Counterparts: TypeAlias = Mapping[type[nn.Module], type[nn.Module]]

_OURS: _Counterparts = {
    nn.RNN: RNN,
    nn.LSTM: LSTM,
    nn.GRU: GRU,
    nn.RNNCell: RNNCell,
    nn.LSTMCell: LSTMCell,
    nn.GRUCell: GRUCell,
}
_TORCH: _Counterparts = {ours: theirs for theirs, ours in _OURS.items()}


def convert(model: _Model) -> _Model:
    """Replace every `torch.nn` RNN, LSTM and GRU inside `model`, and their cells, in place.

    ```python
    model = bs.convert(model)
    ```

    The new layers hold the same `Parameter` objects, so an existing optimiser goes on working, and
    they keep the mode, hooks, sharing and parametrisations of the old. A subclass that defines
    `forward`, or anything else but a constructor, is left alone with a warning.

    Returns:
        `model`, or the new layer if `model` is itself one of those.
    """
    return cast(_Model, _swap_all(model, _OURS))


def revert(model: _Model) -> _Model:
    """Undo `convert`: replace every backsweep layer and cell inside `model` with torch's.

    Those take no `lengths=` or `reset=`, and do not broadcast `hx`.

    Returns:
        `model`, or the new layer if `model` is itself a backsweep layer.
    """
    return cast(_Model, _swap_all(model, _TORCH))


def _swap_all(model: nn.Module, counterparts: _Counterparts) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Pass a torch.nn.Module, not an object of type {type(model).__name__}.")
    # Decided first, so that a warning raised as an error leaves the model as it was.
    classes = {}
    for path, module in model.named_modules():
        if (cls := _new_class(path or "The model", module, counterparts)) is not None:
            classes[id(module)] = cls
    places = list(model.named_modules(remove_duplicate=False))
    swapped: dict[int, nn.Module] = {}
    for path, module in places:
        if id(module) in classes:
            if id(module) not in swapped:
                swapped[id(module)] = transplant(module, classes[id(module)])
            if path:
                parent, _, name = path.rpartition(".")
                model.get_submodule(parent).register_module(name, swapped[id(module)])
    return swapped.get(id(model), model)


def _new_class(name: str, module: nn.Module, counterparts: _Counterparts) -> type[nn.Module] | None:
    own: type = parametrize.type_before_parametrizations(module)
    base = next((cls for cls in own.__mro__ if cls in counterparts), None)
    if base is None:
        return None
    added = {member for cls in own.__mro__ if cls not in base.__mro__ for member in _members(cls)}
    if added := added | {"forward"}.intersection(vars(module)):
        warnings.warn(
            f"{name} was left as it is: {own.__name__} has its own {', '.join(sorted(added))}, "
            f"which would be lost. Derive it from {_public_name(counterparts[base])} instead.",
            stacklevel=4,
        )
        return None
    target = counterparts[base]
    if own is type(module):
        return target
    # A parametrised module has a class to itself, with a property for each parametrised tensor.
    return type(f"Parametrized{target.__name__}", (target,), dict(vars(type(module))))


def _members(cls: type) -> list[str]:
    """Return what `cls` defines, apart from its constructor and Python's own records."""
    return [
        name
        for name, value in vars(cls).items()
        if name != "__init__" and (callable(value) or not name.startswith("__"))
    ]


def _public_name(cls: type) -> str:
    return f"{'torch' if cls in _OURS else 'backsweep'}.nn.{cls.__name__}"

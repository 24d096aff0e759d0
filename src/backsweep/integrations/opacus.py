"""Private training of backsweep's layers with Opacus.

A backsweep module whose per-sample gradients Opacus could not take raises when it is called. Once
this module is imported, `make_private` refuses it already.
"""

from collections.abc import Iterator
from typing import NoReturn, TypeVar

from torch import nn

from backsweep.integrations import _spread as layers
from backsweep.integrations._optional import import_optional
from backsweep.integrations._recurrence import COMPLEX, PrivateRecurrence, why_unfollowable
from backsweep.integrations._row_order import find_opacus
from backsweep.nn import GRU, LSTM, RNN, GRUCell, LSTMCell, Recurrence, RNNCell, Stateful
from backsweep.nn._conversion._subclasses import plain_class
from backsweep.nn._inputs._checks import check_module
from backsweep.nn._layers import LayerBase
from backsweep.nn._opacus import UNPREPARED, USE_THE_TAPE, cannot_follow

__all__ = ["prepare", "restore"]

_Model = TypeVar("_Model", bound=nn.Module)

_LAYERS = {RNN: layers.PrivateRNN, GRU: layers.PrivateGRU, LSTM: layers.PrivateLSTM}
_PREPARED: dict[type, type] = {**_LAYERS, Recurrence: PrivateRecurrence}
_CELLS = RNNCell, GRUCell, LSTMCell


def prepare(model: _Model) -> _Model:
    """Let Opacus take per-sample gradients of every RNN, LSTM, GRU and Recurrence in `model`.

    Call it before `make_private`. The layers change in place, and keep their parameters, hooks and
    `state_dict`.

    Example:
        >>> from opacus import GradSampleModule
        >>> layer = prepare(bs.nn.GRU(3, 4, batch_first=True))
        >>> GradSampleModule(layer)(torch.randn(5, 7, 3))[0].sum().backward()
        >>> layer.weight_hh_l0.grad_sample.shape
        torch.Size([5, 12, 4])

    Args:
        model: the whole model, even if its recurrent layers are frozen. It is returned.

    Raises:
        ValueError: if Opacus would get a module's gradients wrong. Nothing has changed then.
    """
    check_module(model)
    for path, module in _outside_cells(model):
        if obstacle := _obstacle(module):
            raise ValueError(f"{path or 'The model'} cannot be trained by Opacus. {obstacle}")
        if hasattr(module, "autograd_grad_sample_hooks") and any(
            plain_class(type(inner)) in _PREPARED for inner in module.modules()
        ):
            raise ValueError("Opacus has hooked the model already. Call prepare(model) before it.")
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.is_complex():
            raise ValueError(f"{name} cannot be trained by Opacus. {COMPLEX}")
    for _, module in _outside_cells(model):
        for inner in module.modules() if isinstance(module, Recurrence) else ():
            if isinstance(inner, (*_CELLS, LayerBase, Stateful)):
                vars(inner)["_in_prepared_cell"] = True
        if prepared := _PREPARED.get(plain_class(type(module))):
            vars(module).update(_proxy=layers.ParameterProxy(), _unprepared=type(module))
            module.__class__ = prepared
        elif isinstance(module, Stateful):  # Its own layer may be frozen.
            vars(module)["_prepared_model"] = model
    if "_finds_opacus" not in vars(model):
        vars(model)["_finds_opacus"] = model.register_forward_pre_hook(find_opacus)
    return model


def restore(model: _Model) -> _Model:
    """Undo `prepare`, as `bs.revert` and a pickle of the whole model need.

    Example:
        >>> type(restore(prepare(bs.nn.GRU(3, 4))))
        <class 'backsweep.nn.GRU'>

    Args:
        model: what Opacus's `to_standard_module()` returns. It changes in place, and is returned.

    Raises:
        ValueError: if Opacus still hooks it.
    """
    check_module(model)
    if any(hasattr(module, "autograd_grad_sample_hooks") for module in model.modules()):
        raise ValueError("Opacus still hooks the model. Pass model.to_standard_module().")
    for module in model.modules():
        if isinstance(module, layers.ProxyOwner):
            module.__class__ = vars(module).pop("_unprepared")
            del vars(module)["_proxy"]
        vars(module).pop("_prepared_model", None)
        vars(module).pop("_in_prepared_cell", None)
        if hook := vars(module).pop("_finds_opacus", None):
            hook.remove()
    return model


def _outside_cells(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, less what is inside a `Recurrence`, which answers for all of that."""
    yield path, module
    for name, child in () if isinstance(module, Recurrence) else module.named_children():
        yield from _outside_cells(child, f"{path}.{name}" if path else name)


def _obstacle(module: nn.Module) -> str | None:
    """Return why Opacus might get wrong gradients for `module` even after `prepare`."""
    name = type(module).__name__
    if not any(p.requires_grad for p in module.parameters()):
        return None
    if isinstance(module, _CELLS):
        return cannot_follow(module)
    if isinstance(module, LayerBase | Recurrence):
        if plain_class(type(module)) in _PREPARED or type(module) in _PREPARED.values():
            return why_unfollowable(module) if isinstance(module, Recurrence) else None
        return (
            f"{name} is a subclass, or has a parametrisation. Use the plain layer, {USE_THE_TAPE}"
        )
    own = [name for name, p in module.named_parameters(recurse=False) if p.requires_grad]
    if own and any(isinstance(m, (*_CELLS, LayerBase, Recurrence)) for m in module.modules()):
        return (
            f"{name} has a parameter of its own, {own[0]}, so Opacus would run it again as a "
            "whole, with its first argument only and without its state. Move the parameter to a "
            f"submodule, such as an nn.Embedding for an initial state, {USE_THE_TAPE}"
        )
    return None


def _errors(module: nn.Module) -> list[Exception]:
    if isinstance(module, layers.PreparedLayer):
        reason = f"This Opacus hooks modules in an unknown way. Install opacus 1.6, {USE_THE_TAPE}"
    else:
        reason = _obstacle(module) or UNPREPARED
    return [ValueError(f"backsweep's {type(module).__name__} has no per-sample rule. {reason}")]


def _validate(module: nn.Module) -> list[Exception]:
    return [] if "_in_prepared_cell" in vars(module) else _errors(module)


def _refuse(module: nn.Module, *_: object) -> NoReturn:
    raise _errors(module)[0]


def _register() -> None:
    (samplers,), (validators,) = map(import_optional, ("opacus.grad_sample", "opacus.validators"))
    unprepared = [*_LAYERS, *_CELLS, Stateful]
    samplers.register_grad_sampler(layers.ParameterProxy)(layers.grad_sampler)
    # A GradSampleModule that is built by hand runs no validator.
    samplers.register_grad_sampler([*unprepared, *_LAYERS.values()])(_refuse)
    validators.register_module_validator(unprepared)(_validate)


_register()

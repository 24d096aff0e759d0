"""`torch.nn.RNNBase` without its cached list of weights, and cuDNN's layout of them."""

import functools
import weakref
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor, nn
from torch.nn.utils import parametrize

from backsweep._torch._checks import has

# What torch's `forward` calls on the layer. Ours would bypass a subclass's own.
STEPS_OF_FORWARD = {
    "check_forward_args",
    "check_hidden_size",
    "check_input",
    "permute_hidden",
    "_flat_weights",
    "_init_flat_weights",
    "_update_flat_weights",
}

_ASSIGNED = "_assigned_flat_weights"


class Unflattened(nn.RNNBase):
    """Reads its weights by name at each call, where `RNNBase` caches a list of them.

    That cache outlives `functional_call`, and its refresh reads addresses that transforms lack.
    """

    def flatten_parameters(self) -> None:
        """Do nothing: there is no flat weight buffer to keep in step."""

    @property
    def _flat_weights(self) -> list[Any]:
        return _WritesThrough(self, weights_in_use(self))

    @_flat_weights.setter
    def _flat_weights(self, weights: Iterable[Any]) -> None:
        # As in torch, they stand in for the named weights until one of those is replaced.
        named, given = _named_weights(self), list(weights)
        self._init_flat_weights()
        if not _are_same(named, given):
            vars(self)[_ASSIGNED] = named, given

    def _init_flat_weights(self) -> None:
        vars(self).pop(_ASSIGNED, None)

    def _update_flat_weights(self) -> None:
        pass

    def __setattr__(self, name: str, value: Any) -> None:
        super(nn.RNNBase, self).__setattr__(name, value)

    def __getstate__(self) -> Any:
        return super(nn.RNNBase, self).__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super(nn.RNNBase, self).__setstate__(state)

    def _replicate_for_data_parallel(self) -> Any:
        return super(nn.RNNBase, self)._replicate_for_data_parallel()


class _WritesThrough(list[Any]):
    """Serves `layer._flat_weights[i] = weight`."""

    def __init__(self, layer: Unflattened, weights: list[Any]) -> None:
        super().__init__(weights)
        self._layer = layer

    def __setitem__(self, index: Any, weight: Any) -> None:
        super().__setitem__(index, weight)
        self._layer._flat_weights = self


def _named_weights(layer: nn.RNNBase) -> list[Any]:
    return [getattr(layer, name, None) for name in layer._flat_weights_names]


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return all(one is other for one, other in zip(first, second, strict=True))


def are_flat_weights_of(layer: nn.RNNBase, weights: object) -> bool:
    return isinstance(weights, _WritesThrough) and weights._layer is layer


def has_assigned_weights(layer: nn.RNNBase) -> bool:
    return _ASSIGNED in layer.__dict__


def weights_in_use(layer: nn.RNNBase) -> list[Any]:
    """Return what torch's `forward` would use, reading each weight once."""
    named = _named_weights(layer)
    if has_assigned_weights(layer):
        replaced, given = getattr(layer, _ASSIGNED)
        return given if _are_same(named, replaced) else named
    return named


def change_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """Make `module` a `cls`, where one of the two may be `Unflattened`."""
    if not isinstance(module, nn.RNNBase):
        module.__class__ = cls
        return
    weights = None
    if not parametrize.is_parametrized(module):  # Reading those may draw random numbers.
        module._update_flat_weights()
        weights = list(module._flat_weights)
    for name in "_flat_weights", "_flat_weight_refs", _ASSIGNED:
        vars(module).pop(name, None)
    module.__class__ = cls  # type: ignore[assignment]
    module._init_flat_weights()
    # Torch would never notice the return of a weight that weight drop has removed for now.
    refs = vars(module).get("_flat_weight_refs", [])
    refs[:] = [ref or weakref.ref(torch.empty(0)) for ref in refs]
    if weights is not None:
        module._flat_weights = weights


def unrelated_view(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return a view that autograd takes for a new tensor, so that it has `detach_`.

    Nothing may have saved `tensor`, since a change to the result would go unnoticed.
    """
    view = getattr(torch.ops.aten, "_unsafe_view", None)
    return tensor.reshape(shape).clone() if view is None else view.default(tensor, shape)


_CUDNN_APIS = (
    "torch._cudnn_rnn_flatten_weight",
    "torch.backends.cudnn.rnn.get_cudnn_mode",
    "torch.ops.aten._unsafe_view",
)


def flatten_for_cudnn(
    weights: list[Tensor], mode: str, layers: int, directions: int
) -> list[Tensor]:
    """Return differentiable copies of a stack's weights, in one buffer laid out for cuDNN."""
    if not has(*_CUDNN_APIS):  # PyTorch then lays them out itself, at every call.
        return [weight.clone(memory_format=torch.contiguous_format) for weight in weights]
    from torch.backends.cudnn.rnn import get_cudnn_mode

    # Flattening moves the tensors that it is given, so it gets aliases that autograd does not
    # know as views. An alias of an inference tensor could not be moved.
    sources = (w.clone() if w.is_inference() else w for w in weights)
    aliases = [torch.ops.aten._unsafe_view.default(w.contiguous(), w.shape) for w in sources]
    count = len(weights) // (layers * directions)
    (width, inputs), outputs = weights[0].shape, weights[1].shape[1]
    sizes = (width // 4, outputs) if count % 2 else (outputs, 0)  # hidden and projection
    with torch.no_grad():
        torch._cudnn_rnn_flatten_weight(
            aliases, count, inputs, get_cudnn_mode(mode), *sizes, layers, False, directions == 2
        )
    return aliases


def _admit_to_dynamo(builder: ModuleType) -> None:
    """Dynamo refuses every RNN, unless a flag is set that makes torch's own crash."""
    wrap_module = getattr(getattr(builder, "VariableBuilder", None), "wrap_module", None)
    if wrap_module is None or not hasattr(getattr(builder, "config", None), "allow_rnn"):
        return  # At worst the layers then break the graph, and run eagerly.

    @functools.wraps(wrap_module)
    def wrap(self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(value, Unflattened):
            return wrap_module(self, value, *args, **kwargs)
        with builder.config.patch(allow_rnn=True):
            return wrap_module(self, value, *args, **kwargs)

    builder.VariableBuilder.wrap_module = wrap


# Put off, since Dynamo takes seconds to import.
wrapt.register_post_import_hook(_admit_to_dynamo, "torch._dynamo.variables.builder")

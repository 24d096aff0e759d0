"""Whether a model's parameters are still those with which a forward pass was recorded."""

import weakref
from typing import NamedTuple

from torch import Tensor, nn

from backsweep import _torch


class _Stamp(NamedTuple):
    memory: weakref.ref[object]  # An assignment to `.data` replaces it, and counts no version.
    version: int
    requires_grad: bool


class ParameterSnapshot:
    """Notes what autograd knows of each parameter's values, and copies none of them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._stamps = {name: _stamp_of(p) for name, p in model.named_parameters()}

    def first_change(self) -> str | None:
        """Describe the first parameter that has changed since, if any has."""
        renormalised = {  # Each forward pass writes to these.
            id(module.weight)
            for module in self._model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        }
        for name, parameter in self._model.named_parameters():
            if (now := _stamp_of(parameter)) is None:
                continue
            if (then := self._stamps.get(name)) is None:
                return f"{name} was added or initialised"
            if then.memory() is not now.memory():
                return f"{name} was replaced, moved or cast"
            if then.version != now.version and id(parameter) not in renormalised:
                return f"{name} was changed in place"
            if now.requires_grad and not then.requires_grad:
                return f"{name} was unfrozen"
        return None


def _stamp_of(parameter: Tensor) -> _Stamp | None:
    try:
        memory = parameter.untyped_storage()
    except (RuntimeError, ValueError):  # It is sparse, or not yet initialised.
        return None
    version = 0 if parameter.is_inference() else _torch.version(parameter)
    return _Stamp(weakref.ref(memory), version, parameter.requires_grad)

"""Whether a model's parameters are still those with which a forward pass was recorded."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from backsweep import _torch


class _Stamp(NamedTuple):
    memory: weakref.ref[object]  # An assignment to `.data` replaces it, and counts no version.
    version: int
    requires_grad: bool


class ParameterSnapshot:
    """Notes what autograd knows of each parameter, and its norm, but copies none of its values."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._stamps = {name: _stamp_of(p) for name, p in model.named_parameters()}
        self._norms = self._measure()  # A fused optimiser or a write to `.data` counts no version.

    def first_change(self) -> str | None:
        """Describe the first parameter that has changed since, if any has."""
        renormalised = self._renormalised()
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
        norms = self._measure()
        if not (names := [name for name in norms if name in self._norms]):
            return None
        device = norms[names[0]].device
        before, after = (
            torch.stack([t[n].to(device) for n in names]) for t in (self._norms, norms)
        )
        is_same = torch.isclose(before, after, 0, 0, equal_nan=True).tolist()
        return None if all(is_same) else f"{names[is_same.index(False)]} was changed in place"

    def _renormalised(self) -> set[int]:
        """Return the ids of the parameters that each forward pass writes to."""
        return {
            id(module.weight)
            for module in self._model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        }

    def _measure(self) -> dict[str, Tensor]:
        skipped = self._renormalised()
        trained = {
            name: parameter
            for name, parameter in self._model.named_parameters()
            if parameter.requires_grad and self._stamps.get(name) and id(parameter) not in skipped
        }
        return dict(zip(trained, _torch.norms(list(trained.values())), strict=True))


def _stamp_of(parameter: Tensor) -> _Stamp | None:
    try:
        memory = parameter.untyped_storage()
    except (RuntimeError, ValueError):  # It is sparse, or not yet initialised.
        return None
    version = 0 if parameter.is_inference() else _torch.version(parameter)
    return _Stamp(weakref.ref(memory), version, parameter.requires_grad)

"""What it takes to stand in for `torch.nn.RNNBase`."""

import copy
import weakref
from typing import Any

from torch import nn

_FLAT_WEIGHT_CACHES = ("_flat_weights", "_flat_weight_refs")


def transplant(source: nn.Module, cls: type[nn.Module]) -> nn.Module:
    """Return a `cls` holding the attributes, parameters, children and hooks of `source`."""
    state = nn.Module.__getstate__(source)
    for name in _FLAT_WEIGHT_CACHES:
        state.pop(name, None)
    target = cls.__new__(cls)
    vars(target).update(state)

    # Hook handles point at these containers, so the originals go to the module that lives on.
    for name in vars(nn.Module()):
        vars(source)[name] = copy.copy(state[name])

    # These hooks are passed their module through a weak reference of their own.
    hooks: dict[int, Any] = target._load_state_dict_pre_hooks
    for key, hook in hooks.items():
        if getattr(hook, "with_module", False):
            hooks[key] = copy.copy(hook)
            hooks[key].module = weakref.ref(target)

    if isinstance(target, nn.RNNBase):
        target._init_flat_weights()
    return target

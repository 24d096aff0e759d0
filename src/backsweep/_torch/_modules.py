"""The insides of `nn.Module`."""

import operator
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.modules import module as modules

from backsweep._torch._checks import attribute, has, probe


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` may run a hook."""
    return not has("Module._*_hooks") or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
    )


@probe("Module._*_hooks")
def _holds_hooks() -> bool:
    module, kinds = nn.Module(), ("forward", "forward_pre", "backward", "backward_pre")
    for kind in kinds:
        getattr(module, f"register_{kind.replace('backward', 'full_backward')}_hook")(print)
    return all(
        getattr(module, f"_{kind}_hooks") and hasattr(modules, f"_global_{kind}_hooks")
        for kind in kinds
    )


# A check would cost these two more than they save, and they cannot fail silently.
def own_parameters(module: nn.Module) -> Mapping[str, Any]:
    """Return the parameters by name, ten times faster than attributes give them."""
    try:
        return module._parameters
    except AttributeError:
        return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def own_modules(module: nn.Module) -> Mapping[str, Any]:
    try:
        return module._modules
    except AttributeError:
        return dict(module.named_children())


def before_compiling(model: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` was given, if `model` is what it returned."""
    if type(model).__name__ == "OptimizedModule":
        return attribute(model, "_orig_mod")  # type: ignore[no-any-return]
    return dict(model.named_children()).get("_orig_mod", model)


def uncompiled_name(name: str) -> str:
    """Return the name that a parameter had before any of its modules was compiled."""
    return name.replace("_orig_mod.", "")


# Each takes `vars(module)`, and raises KeyError if torch has moved a table.
member_tables = operator.itemgetter("_parameters", "_buffers", "_modules")
forward_hook_tables = operator.itemgetter("_forward_pre_hooks", "_forward_hooks")


def global_forward_hook_tables() -> tuple[dict[int, Any], ...]:
    """Return the hooks that every module runs, or raise KeyError."""
    names = vars(modules)
    return names["_global_forward_pre_hooks"], names["_global_forward_hooks"]

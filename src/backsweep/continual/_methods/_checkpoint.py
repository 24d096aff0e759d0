"""The format of `state_dict`, which holds only what `torch.load(weights_only=True)` reads.

It is a dict with "format", "method" (the class's name), "shapes" (of the model's parameters, by
name), and the method's own entries. Format 2 added "options" to those of EWC, MAS and A-GEM, and to
A-GEM's also "class_dims", the class axis of each task.
SI's has "left_out", a count, if steps of its task were left out. GEM, Replay and LwF begin there.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from backsweep.continual._evaluation._forward import named_parameters

FORMAT = 2
_FUNCTION = "<function>"  # stands for what only the program can give again
_GENERATOR = "<generator>"
_KEPT_IF_NONE = "forward", "batch_dim", "class_dim", "generator"  # A later task may need them.


def header(method: str, model: nn.Module) -> dict[str, Any]:
    shapes = {name: list(parameter.shape) for name, parameter in named_parameters(model).items()}
    return {"format": FORMAT, "method": method, "shapes": shapes}


def read(state: Any, method: str, model: nn.Module, entries: Iterable[str]) -> Mapping[str, Any]:
    """Return `state` in today's format, having checked that it is whole and fits `model`."""
    if not (isinstance(state, Mapping) and "format" in state and "method" in state):
        raise ValueError(
            f"This is not a checkpoint of {method}. Pass what its state_dict() returned; the "
            "model's weights are saved and loaded apart from it."
        )
    if state["format"] not in range(1, FORMAT + 1):
        raise ValueError(
            f"The checkpoint has format {state['format']!r}, but this release reads formats 1 "
            f"to {FORMAT}. Upgrade backsweep."
        )
    if state["method"] != method:
        raise ValueError(f"The checkpoint is of {state['method']}. Load it there, not in {method}.")
    if state["format"] == 1:
        state = _from_format_1(state)
    if missing := [entry for entry in ("shapes", *entries) if entry not in state]:
        raise ValueError(f"The checkpoint lacks {missing[0]!r}. Pass all that state_dict() gave.")
    shapes = header(method, model)["shapes"]
    has_additions = bool(shapes.keys() - state["shapes"].keys())
    for name, saved in state["shapes"].items():
        shape = shapes.get(name)
        # A head may have gained rows, or heads may have been added. Both at once is what a deeper
        # model looks like.
        has_grown = shape is not None and shape[1:] == saved[1:] and shape[:1] > saved[:1]
        if shape != saved and (has_additions or not has_grown):
            found = "no such parameter" if shape is None else f"shape {shape}"
            raise ValueError(
                f"The checkpoint is from another model: it has {name} of shape {list(saved)}, but "
                f"this one has {found}. Build the model as it was saved, load, and then change it."
            )
    return dict(state)


def _from_format_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """It has no options, so the constructor's stand. Its remembered samples have classes last."""
    return {**state, "format": 2, "options": {}, "class_dims": [-1] * state.get("tasks", 0)}


def saved_options(options: Mapping[str, Any]) -> dict[str, Any]:
    def saved(value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return {"device": value.device.type, "state": value.get_state()}
        if callable(value):
            return _FUNCTION
        return None if value is None else str(value) if isinstance(value, str) else int(value)

    return {name: saved(value) for name, value in options.items()}


def restored_options(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return `own` with the saved options in their place. Functions are taken from `own`."""
    options = dict(own)
    for name, value in saved.items():
        if name == "generator" and value is not None:
            options[name] = _generator(value) or own.get(name) or _GENERATOR
        elif value == _FUNCTION:
            options[name] = own[name] if callable(own.get(name)) else value
        elif not (value is None and name in _KEPT_IF_NONE):
            options[name] = value
    return options


def missing_options(options: Mapping[str, Any]) -> list[str]:
    marks = _FUNCTION, _GENERATOR
    return [name for name, value in options.items() if isinstance(value, str) and value in marks]


def check_none_missing(options: Mapping[str, Any]) -> None:
    for name in missing_options(options):
        raise ValueError(
            f"The checkpoint was made with a {name}= that it cannot bring back here. Pass the same "
            f"{name}= to the constructor, and then load it."
        )


def _generator(saved: Mapping[str, Any] | str) -> torch.Generator | None:
    """Return None if this machine lacks its kind of device, or one that loaded it before did."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if isinstance(saved, str) or saved["device"] not in ("cpu", accelerator and accelerator.type):
        return None
    return torch.Generator(saved["device"]).set_state(saved["state"].cpu())

"""A method's options in a checkpoint, which holds no code."""

from collections.abc import Mapping
from typing import Any

import torch

_FUNCTION = "<function>"  # stands for what only the program can give again
_GENERATOR = "<generator>"
_KEPT_IF_NONE = "forward", "batch_dim", "class_dim", "generator"  # A later task may need them.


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

"""Autocast, on devices that have it and on those that do not."""

import contextlib

import torch

_CPU, _NOTHING = torch.device("cpu"), contextlib.nullcontext()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype that autocast asks for on `device`, or None if it is off."""
    kind = "cpu" if device == _CPU else device.type  # which formats a string, slowly
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if autocast_dtype(device) is None:
        return _NOTHING
    return torch.autocast(device.type, enabled=False)

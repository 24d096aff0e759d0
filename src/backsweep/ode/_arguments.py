"""Reading the numbers that users pass."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

# A number, or numbers in a tensor, an array or nested lists. Tensors keep their graphs.
ArrayLike: TypeAlias = float | Tensor | np.ndarray | Sequence[float | Tensor | Sequence[float]]

_EXACT = {float: torch.float64, complex: torch.complex128}


def positive(value: Any, name: str) -> float:
    """Return a setting, which has no gradient, as a float."""
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(f"{name} is a setting, and gets no gradient. Pass {name}.detach().")
    is_number = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)
    if not (is_number and value > 0):
        raise ValueError(f"{name} must be a positive number, but is {value!r}.")
    return float(value)


def count(value: Any, name: str, least: int, most: int) -> int:
    if not (isinstance(value, numbers.Real) and least <= float(value) <= most and value % 1 == 0):
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(float(value))


def common_device(values: Iterable[Any]) -> torch.device:
    """Return the device of an operation on `values`, some of which may be scalars on the CPU."""
    tensors = (each for each in values if isinstance(each, Tensor))
    return min(tensors, key=lambda each: each.is_cpu).device


def as_tensor(value: Any, name: str) -> Tensor:
    """Like `torch.as_tensor`, but floats keep their precision and a list's tensors their graphs."""
    try:
        if isinstance(value, list | tuple | range):
            if all(isinstance(each, int) for each in value):
                return torch.tensor(value)
            if all(isinstance(each, float | int) for each in value):
                return torch.tensor(value, dtype=torch.float64)
            parts = [as_tensor(each, name) for each in value]
            device = common_device(parts)
            return torch.stack(torch.broadcast_tensors(*(part.to(device) for part in parts)))
        if isinstance(value, np.ndarray):  # Torch takes none that is reversed or read-only.
            value = value.copy()
        return torch.as_tensor(value, dtype=_EXACT.get(type(value)))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name} must be a number, a tensor, or a list of them with one shape. Fill the unused "
            f"slots of uneven lists with NaN. ({error})"
        ) from None

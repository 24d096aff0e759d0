"""The types and the checks of what a user passes."""

import math
import numbers
from collections.abc import Callable, Iterable
from typing import TypeAlias

from torch import Tensor

# These take the user's own types, so their parameters are left open.
Forward: TypeAlias = Callable[..., tuple[object, ...]]  # (model, batch) -> (output, target[, mask])
LossFunction: TypeAlias = Callable[..., Tensor]  # (output, target) -> a loss for each sample


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not (isinstance(value, numbers.Integral) and int(value) >= least):
        raise ValueError(f"{name} must be an integer, {least} or above, but it is {value!r}.")


def check_number(name: str, value: object, most: float = math.inf) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= most and value != math.inf):
        bounds = "zero or above" if most == math.inf else f"from 0 to {most}"
        raise ValueError(f"{name} must be a finite number, {bounds}, but it is {value!r}.")
    return float(value)


def check_class_dim(class_dim: object) -> None:
    if isinstance(class_dim, bool) or not isinstance(class_dim, numbers.Integral | None):
        raise ValueError(f"class_dim must be an integer or None, but it is {class_dim!r}.")


def check_loader(loader: Iterable[object]) -> None:
    items = loader if isinstance(loader, tuple | list) else ()
    is_batch = len({(item.ndim, item.dtype) for item in items if isinstance(item, Tensor)}) > 1
    iterates = isinstance(loader, Iterable) and not isinstance(loader, Tensor | str)
    if is_batch or not iterates:
        raise TypeError(
            f"loader is a {type(loader).__name__}, but must yield batches. Pass a DataLoader, or "
            "[(inputs, target)] for one batch."
        )


def check_not_empty(samples: int) -> None:
    if not samples:
        raise ValueError(
            "loader is empty: it gave no samples. An iterator may have been used up, or "
            "drop_last=True may have dropped the only batch."
        )

"""`reset`, `detach` and `keep`, for every `Stateful` inside a model."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from backsweep.nn._inputs._checks import check_module
from backsweep.nn._inputs._nested import map_tensors
from backsweep.nn._inputs._transfer import to_host
from backsweep.nn._state._stateful import Stateful

Rows: TypeAlias = Tensor | Sequence[int] | Sequence[bool] | slice


def reset(model: nn.Module, rows: Rows | int | None = None) -> None:
    """Put every `Stateful` inside `model` back to its initial state.

    Args:
        rows: indices or a mask, to reset those rows only. Without it, any batch size may follow.
    """
    if rows is None:
        for layer in _layers(model):
            layer.state = None
        return
    masks = functools.cache(functools.partial(_read_mask, rows))
    changes = [(layer, layer._with_rows_reset(masks(_batch(layer)))) for layer in _running(model)]
    for layer, carried in changes:
        layer._carried = carried


def detach(model: nn.Module) -> None:
    """Cut the graph at the state of every `Stateful` inside `model`, and keep its values."""
    for layer in _running(model):
        layer._carried.state = map_tensors(Tensor.detach, layer._carried.state)


def keep(model: nn.Module, rows: Rows) -> None:
    """Let only `rows` go on, in every `Stateful` inside `model`. Their graph is kept.

    ```python
    bs.keep(model, range(len(short_batch)))
    ```

    Args:
        rows: a mask, or indices in the order wanted. They may repeat, as in beam search.
    """
    if isinstance(rows, int) or getattr(rows, "ndim", 1) == 0:
        raise TypeError(
            f"rows is the single number {rows}. Pass range({rows}) for that many rows, or "
            f"[{rows}] for that one."
        )
    indices = functools.cache(functools.partial(_read_indices, rows))
    changes = [
        (layer, layer._with_rows_kept(indices(_batch(layer)), _batch(layer)))
        for layer in _running(model)
    ]
    for layer, carried in changes:
        layer._carried = carried


@contextlib.contextmanager
def temporary_reset(model: nn.Module) -> Iterator[None]:
    """Reset `model` for the block, and give it its live state back afterwards."""
    go_back = snapshot_state(model)
    reset(model)
    try:
        yield
    finally:
        go_back()


def snapshot_state(model: nn.Module) -> Callable[[], None]:
    """Return a function that takes `model` back to the live state that it has now."""
    saved = [(layer, copy.copy(layer._carried)) for layer in _layers(model)]

    def go_back() -> None:
        for layer, carried in saved:
            layer._carried = copy.copy(carried)

    return go_back


def _layers(model: nn.Module) -> list[Stateful]:
    check_module(model)
    return [module for module in model.modules() if isinstance(module, Stateful)]


def _running(model: nn.Module) -> list[Stateful]:
    return [layer for layer in _layers(model) if layer._carried.state is not None]


def _batch(layer: Stateful) -> int:
    if layer._carried.batch is None:
        raise ValueError("The state has no tensor with a batch axis. Call bs.reset(model).")
    return layer._carried.batch


def _read_mask(rows: Rows | int, batch: int) -> Tensor:
    """Return booleans [B]. A mask that is on a GPU stays there, so the host does not wait."""
    given = _read_rows(rows, batch)
    if given.dtype == torch.bool:
        return given.clone()  # The layer keeps it, and the caller may write to theirs.
    if len(given) == batch > len(given.unique()) and given.max() <= 1:
        raise ValueError(
            "rows has an integer, 0 or 1, for each row, so it looks like a mask but would be "
            "read as indices. Pass rows.bool(), or each index once."
        )
    return given.new_zeros(batch, dtype=torch.bool).index_fill_(0, given, True)


def _read_indices(rows: Rows, batch: int) -> Tensor:
    given = _read_rows(rows, batch)
    return to_host(given).nonzero().view(-1) if given.dtype == torch.bool else given


def _read_rows(rows: Rows | int, batch: int) -> Tensor:
    """Return booleans [B], or indices from 0 to `batch`."""
    if isinstance(rows, slice):
        rows = range(batch)[rows]
    try:
        home = rows.device if isinstance(rows, Tensor) else "cpu"
        given = torch.as_tensor(rows.copy() if isinstance(rows, np.ndarray) else rows, device=home)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            "rows must be indices or a mask: a tensor, list, range or slice."
        ) from error
    if given.dtype == torch.bool:
        if given.shape != (batch,):
            raise ValueError(
                f"rows is a mask of shape {list(given.shape)}, but the state has a batch of "
                f"{batch}. Pass one boolean for each row."
            )
        return given
    is_integer = given.dtype in (torch.int64, torch.int32, torch.int16) or not given.numel()
    if given.ndim > 1 or not is_integer:
        raise ValueError(
            f"rows has dtype {given.dtype} and shape {list(given.shape)}, but must be one "
            "dimension of indices or booleans. Pass rows.long(), or rows.bool() for a mask."
        )
    indices = to_host(given).reshape(-1).long()
    if len(outside := indices[(indices < -batch) | (indices >= batch)]):
        raise IndexError(f"rows holds {int(outside[0])}, but the state has a batch of {batch}.")
    return torch.where(indices < 0, indices + batch, indices)

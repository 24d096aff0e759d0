"""`reset`, `detach` and `keep`, for every `Stateful` inside a model."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from backsweep.kernels import to_host
from backsweep.nn._inputs._checks import check_module
from backsweep.nn._inputs._nested import map_tensors
from backsweep.nn._state._stateful import CarriedState, Stateful

Rows: TypeAlias = Tensor | Sequence[int] | Sequence[bool] | slice


def reset(model: nn.Module, rows: Rows | int | None = None) -> None:
    """Put every `Stateful` inside `model` back to its initial state.

    Example:
        >>> rnn = bs.nn.Stateful(bs.nn.GRU(3, 8))
        >>> out = rnn(torch.randn(5, 2, 3))
        >>> bs.reset(rnn, [0])
        >>> rnn.state[0].any(1)
        tensor([False,  True])

    Args:
        model: any module.
        rows: indices or a mask [B], to reset only those. Without it, any batch size may follow.
    """
    if rows is None:
        for layer in _layers(model):
            layer.state = None
    else:
        _update_rows(model, Stateful._with_rows_reset, functools.partial(_read_mask, rows))


def detach(model: nn.Module) -> None:
    """Cut the graph at the state of every `Stateful` inside `model`, and keep its values.

    Example:
        >>> rnn = bs.nn.Stateful(bs.nn.GRU(3, 8), detach=False)
        >>> out = rnn(torch.randn(5, 2, 3))
        >>> bs.detach(rnn)
        >>> rnn.state.requires_grad
        False

    Args:
        model: any module.
    """
    for layer in _layers(model):
        layer._carried.state = map_tensors(Tensor.detach, layer._carried.state)


def keep(model: nn.Module, rows: Rows) -> None:
    """Let only `rows` go on, in every `Stateful` inside `model`. Their graph is kept.

    Example:
        >>> rnn = bs.nn.Stateful(bs.nn.GRU(3, 8))
        >>> out = rnn(torch.randn(5, 4, 3))
        >>> bs.keep(rnn, range(2))  # for a short last batch
        >>> rnn.state.shape
        torch.Size([1, 2, 8])

    Args:
        model: any module.
        rows: a mask [B], or indices in the order wanted. They may repeat, as in beam search.
    """
    if isinstance(rows, int) or getattr(rows, "ndim", 1) == 0:
        raise TypeError(
            f"rows is the single number {rows}. Pass range({rows}) for that many rows, or "
            f"[{rows}] for that one."
        )
    _update_rows(model, Stateful._with_rows_kept, functools.partial(_read_indices, rows))


@contextlib.contextmanager
def temporary_reset(model: nn.Module) -> Iterator[None]:
    """Reset `model` for the block, and give it its carried state back afterwards."""
    restore = snapshot_state(model)
    reset(model)
    try:
        yield
    finally:
        restore()


def snapshot_state(model: nn.Module) -> Callable[[], None]:
    """Return a function that takes `model` back to the carried state that it has now."""
    saved = [(layer, copy.copy(layer._carried)) for layer in _layers(model)]

    def restore() -> None:
        for layer, carried in saved:
            layer._carried = copy.copy(carried)

    return restore


def _layers(model: nn.Module) -> list[Stateful]:
    check_module(model)
    return [module for module in model.modules() if isinstance(module, Stateful)]


def _update_rows(
    model: nn.Module, update: Callable[..., CarriedState], read_rows: Callable[[int], Tensor]
) -> None:
    """Update all layers, or none if one raises."""
    layers = [layer for layer in _layers(model) if layer._carried.state is not None]
    if any(layer._carried.batch is None for layer in layers):
        raise ValueError("The state has no tensor with a batch axis. Call bs.reset(model).")
    read_rows = functools.cache(read_rows)
    updated = [update(layer, read_rows(layer._carried.batch)) for layer in layers]
    for layer, carried in zip(layers, updated, strict=True):
        layer._carried = carried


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
        message = "rows must be indices or a mask: a tensor, list, range or slice."
        raise TypeError(message) from error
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

"""The losses that a user passes, and their checks."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from backsweep import _torch
from backsweep._torch import Edges
from backsweep.per_sample._graph import kind_of
from backsweep.per_sample._readback import Array, Readback, fetch

Losses: TypeAlias = Tensor | Sequence[Tensor]

MAX_GRAMIAN = 2**15  # rows; 4 GiB in float32


def read_losses(
    losses: Losses,
    *,
    allow_empty: bool = False,
    allow_scaled: bool = False,
    readback: Readback | None = None,
) -> Tensor:
    """Return `losses` as one tensor, [m].

    Args:
        allow_scaled: accept values that are not finite, if a GradScaler has scaled them.
        readback: puts off the test for such values until it next waits.
    """
    values = losses if isinstance(losses, Tensor) else _stack(losses)
    if values.ndim == 0:
        raise ValueError(
            "losses is a scalar, but must hold one loss for each sample or objective. "
            "Compute it with reduction='none', or pass a list of scalars."
        )
    if values.ndim > 1:
        raise ValueError(
            f"losses has shape {list(values.shape)}, but must have 1 dimension: one loss for each "
            "sample or objective. Take the sum or the mean over the other axes."
        )
    if not len(values):
        if allow_empty:
            return values
        raise ValueError("losses is empty. Pass at least one loss, or skip this batch.")
    if not values.requires_grad:
        raise ValueError(
            "losses does not require grad. Compute it outside torch.no_grad(), from parameters "
            "that require grad, and without .detach() or .item()."
        )
    if values.is_complex():
        raise ValueError(
            f"losses has dtype {values.dtype}, but must be real. Take .abs() or .real."
        )
    if not _torch.is_plain(values.as_subclass(Tensor)):
        raise ValueError("losses comes from inside a torch.func transform. Call this outside it.")
    check = functools.partial(_check_finite, values.grad_fn, allow_scaled)
    if readback is None:
        check(*fetch(values))
    else:
        readback.request(check, values)
    return values


def _check_finite(node: Node | None, allow_scaled: bool, values: Array) -> None:
    rows = np.flatnonzero(~np.isfinite(values))
    if len(rows) and not (allow_scaled and _is_scaled(node)):
        raise ValueError(
            f"losses is not finite in {len(rows)} of {len(values)} rows: losses[{rows[0]}] is "
            f"{values[rows[0]].item()}. Check the input of those rows, or skip this batch."
            + (" With a GradScaler, scale the losses last of all." if allow_scaled else "")
        )


def check_gramian_size(rows: int) -> None:
    if rows > MAX_GRAMIAN:
        raise ValueError(
            f"There are {rows} losses, but a Gramian may have at most {MAX_GRAMIAN} rows. "
            "Use a smaller batch, or average the losses in groups."
        )


def check_cross_gramian_size(rows: int, columns: int) -> None:
    if rows * columns > MAX_GRAMIAN**2:
        raise ValueError(
            f"There are {rows} losses and {columns} other_losses, but a Gramian may have at most "
            f"{MAX_GRAMIAN**2} entries. Use smaller batches, and join the results."
        )


def separate_losses(losses: Tensor) -> Edges | None:
    """Return an edge for each loss, if `losses` is a stack of scalars. Constants have no node."""
    node = losses.grad_fn
    if node is None or kind_of(node) != "Stack" or isinstance(node, BackwardCFunction):
        return None
    return node.next_functions


def _stack(losses: object) -> Tensor:
    if not isinstance(losses, list | tuple):
        raise TypeError(
            f"losses must be a tensor or a list of scalar tensors, but it is a "
            f"{type(losses).__name__}. For a dict, pass list(losses.values())."
        )
    for index, loss in enumerate(losses):
        if not isinstance(loss, Tensor):
            raise TypeError(
                f"losses[{index}] is a {type(loss).__name__}, but must be a tensor. "
                "Pass each loss without .item()."
            )
        if loss.numel() != 1:
            raise ValueError(
                f"losses[{index}] has shape {list(loss.shape)}, but a list must hold scalars. "
                "Take the mean of each, or join them with torch.cat."
            )
    if not losses:
        return torch.empty(0)
    with torch.inference_mode(False), torch.enable_grad():
        scalars = [loss.reshape(()) if loss.ndim else loss for loss in losses]
        return torch.stack([scalar.to(scalars[0].device) for scalar in scalars])


def _is_scaled(node: Node | None) -> bool:
    """Whether `node` is what `GradScaler.scale` makes: a product with a float32 scalar tensor."""
    if node is None:
        return False
    if kind_of(node) == "Stack":
        return all(_is_scaled(child) for child, _ in node.next_functions if child is not None)
    if kind_of(node) != "Mul" or node.next_functions[1][0] is not None:
        return False
    scale = _torch.saved(node, "other")
    is_scalar = isinstance(scale, Tensor) and scale.ndim == 0 and scale.dtype == torch.float32
    return is_scalar and 0 < scale.item() < torch.inf

"""Fingerprints of rows with a pending reset, to find them again in a state that is assigned.

Such a row stands for the learned initial state, or for None. Users clone, slice, stack and store a
state before they assign it, and only its values survive all that. So those are hashed.
"""

import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from backsweep import _torch
from backsweep._dynamo import dynamo_disabled
from backsweep.nn._inputs._nested import map_tensors, tensors_of, where_rows

_MAX_FINGERPRINTS = 2**18  # A learned initial state is a new one after each step of the optimiser.

# For each layer, the hashes of the rows that it has returned as pending, the latest last.
_fingerprints = weakref.WeakKeyDictionary[nn.Module, OrderedDict[int, None]]()


def any_marked() -> bool:
    return len(_fingerprints) > 0


@dynamo_disabled
def mark_pending(layer: nn.Module, state: Any, pending: Tensor, axis: int) -> Any:
    """Return `state` with values that `find_pending` will know in its `pending` rows."""
    with torch.inference_mode(False), torch.enable_grad():
        state = where_rows(pending, map_tensors(_with_negative_zeros, state), state, axis)
    hashes = _fingerprints.setdefault(layer, OrderedDict())
    for row, is_pending in zip(_hash_rows(state, axis), _values(pending).tolist(), strict=False):
        if is_pending:
            hashes[row] = None
            hashes.move_to_end(row)
    while len(hashes) > _MAX_FINGERPRINTS:
        hashes.popitem(last=False)
    return state


@dynamo_disabled
def find_pending(layer: nn.Module, state: Any, start: Any, axis: int) -> Tensor | None:
    """Return booleans [B], or None if no row was marked as pending.

    Args:
        start: one row of the layer's initial state, or None. Another layer may have marked
            that, as an actor does for a learner.
    """
    if not (rows := _hash_rows(state, axis)):
        return None
    start = map_tensors(torch.zeros_like, state) if start is None else start
    current = _hash_rows(map_tensors(_with_negative_zeros, start), axis)[:1]
    shared = [row for row in current if any(row in hashes for hashes in _fingerprints.values())]
    found = [row in shared or row in _fingerprints.get(layer, ()) for row in rows]
    return torch.tensor(found, device="cpu") if any(found) else None


def _with_negative_zeros(tensor: Tensor) -> Tensor:
    """These equal zeros, yet tell a row apart from zeros that a user has typed."""
    return -(0 - tensor) if tensor.is_floating_point() else tensor


def _values(tensor: Tensor) -> Any:
    with _torch.outside_func_transforms():
        data = _torch.untransformed(tensor).detach().cpu()
        return (data.double() if data.is_floating_point() else data).numpy(force=True)


def _hash_rows(state: Any, axis: int) -> list[int]:
    """Return nothing for a state that has no rows, or whose values cannot be read."""
    tensors = tensors_of(state)
    sizes = {each.shape[axis : axis + 1] for each in tensors}
    if len(sizes) != 1 or () in sizes or not all(map(_is_readable, tensors)):
        return []
    parts = [_values(each).swapaxes(0, axis) for each in tensors]
    return [hash(tuple(part.tobytes() for part in row)) for row in zip(*parts, strict=True)]


def _is_readable(tensor: Tensor) -> bool:
    data = _torch.untransformed(tensor)
    return data.shape == tensor.shape and _torch.is_plain(data) and not data.is_meta

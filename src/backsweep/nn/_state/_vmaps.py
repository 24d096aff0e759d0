"""Refusing a carried state that a finished `vmap` left behind.

With `chunk_size`, `vmap` calls its function once for each chunk, at the same level. Each chunk
would take the state of the one before for its own.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.nn._inputs._nested import tensors_of


class EnclosingVmap(NamedTuple):
    """A `vmap` inside which a state was computed."""

    level: int
    witness: Tensor  # Levels are used again, but this wrapper dies with its own transform.
    batches_state: bool


def enclosing_vmaps(state: Any) -> tuple[EnclosingVmap, ...]:
    """Describe the vmaps that are running as `state` is stored."""
    if torch.compiler.is_compiling() or not _torch.in_func_transform():
        return ()
    batched = {level for tensor in tensors_of(state) for level in _batched_levels(tensor)}
    witness = _torch.transform_witness
    return tuple(EnclosingVmap(each, witness(each), each in batched) for each in _vmap_levels())


def refuse_finished(vmaps: tuple[EnclosingVmap, ...]) -> None:
    """Raise if a state from inside `vmaps` cannot be continued here."""
    for level, witness, batches_state in vmaps:
        has_finished = _torch.transform_level(witness) != level
        if has_finished and (batches_state or any(each >= level for each in _vmap_levels())):
            raise RuntimeError(
                "This Stateful holds the state of a vmap that has finished, or of an earlier chunk "
                "of this one, which belongs to other inputs. At the start of the mapped function, "
                "call bs.reset(model) or assign the state. Do so after the vmap as well."
            )


def _vmap_levels() -> list[int]:
    return [level for level, kind in enumerate(_torch.func_transforms(), 1) if kind == "Vmap"]


def _batched_levels(tensor: Tensor) -> Iterator[int]:
    while (inner := torch.func.debug_unwrap(tensor, recurse=False)) is not tensor:
        if inner.ndim > tensor.ndim:
            yield _torch.transform_level(tensor)
        tensor = inner

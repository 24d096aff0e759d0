"""A cell's tensors as a scan holds them: real, flat, and in at least float32."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._devices import default_generator
from backsweep.compiler import DROPOUT, Draw


def as_rows(tensor: Tensor, axes: int) -> Tensor:
    """Flatten all but the first `axes`. The real parts come first, and then the imaginary ones."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj()).movedim(-1, axes)
    elif tensor.is_floating_point() and tensor.itemsize < 4:
        tensor = tensor.float()
    return tensor if tensor.ndim == axes + 1 else tensor.reshape(*tensor.shape[:axes], -1)


def from_rows(rows: Tensor, like: Tensor) -> Tensor:
    """Undo `as_rows`, for a tensor that is `like` [B, ...] at each step."""
    if rows.dtype != like.dtype:
        rows = torch.complex(*rows.chunk(2, -1)) if like.is_complex() else rows.to(like.dtype)
    return rows if like.ndim == 2 else rows.reshape(*rows.shape[:-1], *like.shape[1:])


@contextlib.contextmanager
def drawn(draws: Sequence[Draw], steps: int, device: torch.device) -> Iterator[list[Tensor]]:
    """Yield a cell's random numbers, [T, B, n], drawn as its loop would draw them.

    They are put back if the block raises, for that loop to draw.
    """
    states = {g: g.get_state() for g in (x.generator or default_generator(device) for x in draws)}
    try:
        yield _draw(draws, steps, device) if draws else []
    except Exception:
        for generator, state in states.items():
            generator.set_state(state)
        raise


def _draw(draws: Sequence[Draw], steps: int, device: torch.device) -> list[Tensor]:
    ones = functools.cache(lambda shape, dtype: torch.ones(shape, dtype=dtype, device=device))
    # Under vmap, a random tensor has the axis that its `randomness` asks for.
    make = torch.rand if "Vmap" in _torch.func_transforms() else torch.empty
    tensors = [make(steps, *each.shape, device=device).to(each.dtype) for each in draws]
    for step in range(steps):
        for tensor, (method, arguments, generator, *_) in zip(tensors, draws, strict=True):
            if method == DROPOUT:
                tensor[step] = torch.dropout(
                    ones(tensor.shape[1:], tensor.dtype), arguments[0], True
                )
            else:
                getattr(tensor[step], method)(*arguments, generator=generator)
    return [as_rows(tensor, 2) for tensor in tensors]

"""What the rules of built-in and of traced cells have in common."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.autograd import forward_ad

from backsweep import _torch
from backsweep.recurrence._autocast import without_autocast
from backsweep.recurrence._operators import Tensors

# Segments that are swept again together: at most so many, and so many rows in all. That must leave
# so many spans, or it would undo the saving.
_MAX_GROUPS, _TILE_ROWS, _MIN_SPANS = 8, 24, 16


def fold_into_groups(
    ranks: Sequence[int], sweep: Any, tensors: Tensors, dims: Sequence[int | None], size: int
) -> Any:
    """Run `sweep` once, with the `size` slices along `dims` as groups. They come out first."""
    mapped = [
        tensor if tensor is None or dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, dims, strict=True)
    ]
    groups = {
        position: tensor.shape[dim is not None]
        for position, (tensor, dim, rank) in enumerate(zip(mapped, dims, ranks, strict=True))
        if tensor is not None and tensor.ndim > rank + (dim is not None)
    }
    if not groups:
        return sweep(mapped)

    # An inner vmap has made groups already: every pair of a slice and a group becomes one.
    pairs = size, groups[min(groups)]
    for position, (tensor, dim) in enumerate(zip(mapped, dims, strict=True)):
        if tensor is not None and (position in groups or dim is not None):
            tensor = tensor.unsqueeze(0) if dim is None else tensor
            tensor = tensor if position in groups else tensor.unsqueeze(1)
            mapped[position] = tensor.expand(*pairs, *tensor.shape[2:]).flatten(0, 1)
    return [None if each is None else each.unflatten(0, pairs) for each in sweep(mapped)]


def wanted_gradients(ctx: Any, count: int) -> list[bool]:
    """Return which of `count` operands' gradients will be used. `ctx.present` lists the tensors."""
    # needs_input_grad alone would have a gradient for the input pay for the weights' too.
    wanted = [False] * count
    for position, (node, _) in zip(ctx.present, ctx.next_functions, strict=True):
        wanted[position] = node is not None and _torch.will_execute(node)
    return wanted


@contextlib.contextmanager
def saved_for_rule(ctx: Any, for_jvp: bool = False) -> Iterator[Tensors]:
    """Yield the saved tensors, in the state that a derivative rule needs."""
    tensors = ctx.saved_tensors
    with contextlib.ExitStack() as stack:
        if for_jvp:
            # Without this, forward mode over forward mode silently loses its second-order
            # terms. The level is explicit because compiled graphs leave the default unset.
            stack.enter_context(_torch.forward_ad_enabled())
            tensors = [t if t is None else forward_ad.unpack_dual(t, level=0)[0] for t in tensors]
        # torch.compile traces the backward pass under the autocast state of the forward.
        stack.enter_context(without_autocast(tensors[ctx.present[-1]].device))
        yield tensors


def swept_together(segments: int, batch: int) -> list[tuple[int, int]]:
    """Return the bounds of the checkpointed segments that a backward pass repeats at once.

    From their kept states they are independent, so they fill the kernels' tiles where rows are few.
    """
    most, last = max(min(_MAX_GROUPS, _TILE_ROWS // batch, segments // _MIN_SPANS), 1), segments - 1
    # The first has no kept state, and the first or the last may be short.
    return list(itertools.pairwise(sorted({0, *range(1, last, most), last, segments})))

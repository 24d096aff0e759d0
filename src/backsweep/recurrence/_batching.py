"""Both of PyTorch's vmaps, turned into the kernels' group axis: any number of slices, one sweep."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor

from backsweep import _torch
from backsweep.recurrence._operators import Operator, Tensors

Sweep: TypeAlias = Callable[[Tensors], Tensors]


def fold(
    sweep: Sweep, operator: Operator, tensors: Tensors, dims: Sequence[int | None], size: int
) -> Tensors:
    """Run `sweep` once for all `size` slices along `dims`. The results have that axis first."""
    mapped = [
        tensor if tensor is None or dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, dims, strict=True)
    ]
    extra_axes = [
        0 if tensor is None else tensor.ndim - rank - (dim is not None)
        for tensor, dim, rank in zip(mapped, dims, operator.ranks, strict=True)
    ]
    if not any(extra_axes):
        return sweep(mapped)

    # An inner vmap has made groups already: every pair of a slice and a group becomes one.
    def pairs(tensor: Tensor, has_slices: bool, has_groups: bool) -> Tensor:
        tensor = tensor if has_slices else tensor.unsqueeze(0)
        return tensor if has_groups else tensor.unsqueeze(1)

    stacks = {
        position: pairs(tensor, dim is not None, bool(has_groups))
        for position, (tensor, dim, has_groups) in enumerate(
            zip(mapped, dims, extra_axes, strict=True)
        )
        if tensor is not None and (has_groups or dim is not None)
    }
    groups = stacks[extra_axes.index(1)].shape[1]
    for position, stack in stacks.items():
        mapped[position] = stack.expand(size, groups, *stack.shape[2:]).flatten(0, 1)
    return [
        None if result is None else result.unflatten(0, (size, groups)) for result in sweep(mapped)
    ]


def unbatch_legacy(sweep: Sweep, operator: Operator, tensors: Tensors, level: int = 1) -> Tensors:
    """Run `sweep` on tensors that may be batched by `is_grads_batched` or `vectorize=True`.

    That older vmap knows nothing of `Function.vmap`, and a Function that is applied to its
    wrappers loses its graph, so they are taken off here, a level at a time.
    """
    if not any(t is not None and _torch.is_legacy_batched(t) for t in tensors):
        return sweep(tensors)

    def next_level(merged: Tensors) -> Tensors:
        return unbatch_legacy(sweep, operator, merged, level + 1)

    stacks = [None if t is None else _torch.expose_legacy_axis(t, level) for t in tensors]
    sizes = [0 if stack is None else len(stack) for stack in stacks]
    if not any(sizes):
        return next_level(tensors)
    exposed = [stack if size else t for t, stack, size in zip(tensors, stacks, sizes, strict=True)]
    results = fold(
        next_level, operator, exposed, [0 if size else None for size in sizes], max(sizes)
    )
    return [None if r is None else _torch.hide_legacy_axis(r, level) for r in results]

"""Both of PyTorch's vmaps, turned into the kernels' group axis: any number of slices, one sweep."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor

from backsweep import _torch_private
from backsweep.recurrence._operators import Tensors, count_groups

Sweep: TypeAlias = Callable[[Tensors], Tensors]


def _fold(sweep: Sweep, stacks: Tensors) -> Tensors:
    """Run `sweep` once on tensors [S, G, ...], where either size may be 1 for a shared one."""
    present = [stack for stack in stacks if stack is not None]
    slices, groups = (count_groups(stack.shape[axis] for stack in present) for axis in (0, 1))

    def merge(stack: Tensor) -> Tensor:
        if stack.shape[0] == 1 and stack.shape[1] == 1:
            return stack[0]
        return stack.expand(slices, groups, -1, *stack.shape[3:]).flatten(0, 1)

    results = sweep([None if stack is None else merge(stack) for stack in stacks])
    return [None if result is None else result.unflatten(0, (slices, groups)) for result in results]


def vmap_sweep(
    sweep: Sweep, tensors: Tensors, dims: Sequence[int | None]
) -> tuple[Tensors, Sequence[int | None]]:
    """The rule for `torch.vmap`: return the results and their mapped axes."""
    stacks = [
        None if tensor is None else tensor[None] if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, dims, strict=True)
    ]
    results = tuple(_fold(sweep, stacks))
    return results, tuple(None if result is None else 0 for result in results)


def unbatch_legacy(sweep: Sweep, tensors: Tensors, level: int = 1) -> Tensors:
    """Run `sweep` on tensors that may be batched by `is_grads_batched` or `vectorize=True`.

    That older vmap knows nothing of `Function.vmap`, and a Function that is applied to its
    wrappers loses its graph, so they are taken off here, a level at a time.
    """
    if not any(t is not None and _torch_private.is_legacy_batched(t) for t in tensors):
        return sweep(tensors)
    stacks = [None if t is None else _torch_private.expose_legacy_axis(t, level) for t in tensors]
    results = _fold(lambda merged: unbatch_legacy(sweep, merged, level + 1), stacks)
    return [None if r is None else _torch_private.hide_legacy_axis(r, level) for r in results]

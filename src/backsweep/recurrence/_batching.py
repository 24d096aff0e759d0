"""The batching rule: any number of vmap's slices become the group axis of one sweep."""

from collections.abc import Callable, Sequence

from backsweep.recurrence._operators import Tensors


def fold(
    ranks: Sequence[int],
    sweep: Callable[[Tensors], Tensors],
    tensors: Tensors,
    dims: Sequence[int | None],
    size: int,
) -> Tensors:
    """Run `sweep` once for all `size` slices along `dims`. The results have that axis first.

    Args:
        ranks: of the tensors, without slices or groups.
    """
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
    return [None if result is None else result.unflatten(0, pairs) for result in sweep(mapped)]

"""Where the batch is in a model's inputs. Sizes cannot tell, so its rows are permuted."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep.diagnosis._errors import NotApplicable
from backsweep.diagnosis.harness._fixture import Fixture
from backsweep.diagnosis.harness._overrides import ConstantNoise

_MOST_CANDIDATES = 32


class BatchAxes(NamedTuple):
    size: int
    axes: Sequence[int | None]  # of each leaf of the inputs
    shape_error: str = ""  # what is wrong with the output's shape at another size

    def select(self, fixture: Fixture, rows: Sequence[int]) -> Fixture:
        def chosen(leaf: Any, axis: int | None) -> Any:
            if axis is None or not isinstance(leaf, Tensor):
                return leaf if axis is None else [leaf[row] for row in rows]
            index = torch.tensor(rows, device=leaf.device)
            return leaf.detach().index_select(axis, index).requires_grad_(leaf.requires_grad)

        return fixture.with_leaves(list(map(chosen, fixture.inputs.leaves, self.axes)))


def _candidates(leaves: Sequence[Any]) -> Iterator[BatchAxes]:
    shapes = [each.shape[:2] if isinstance(each, Tensor) else (len(each),) for each in leaves]
    for size in sorted(dict.fromkeys(n for shape in shapes for n in shape if n), key=(1).__eq__):
        options = [[*(axis for axis, n in enumerate(shape) if n == size), None] for shape in shapes]
        for axes in itertools.islice(itertools.product(*options), _MOST_CANDIDATES):
            if any(axis is not None for axis in axes):
                yield BatchAxes(size, axes)


def _outputs(fixture: Fixture, draw: int = 0) -> list[Tensor] | None:
    try:
        return fixture.trial_outputs(draw)
    except Exception:
        return None


def _is_close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    first, second = (each.double().nan_to_num(0, 0, 0).clamp(-1e8, 1e8) for each in (first, second))
    return bool((first - second).norm() <= 1e-3 * first.norm())


def _is_equivariant(
    before: Sequence[Tensor], after: Sequence[Tensor], size: int, rows: list[int]
) -> bool:
    """Whether each output has become those `rows` of itself, or is a summary and is unchanged."""
    return len(before) == len(after) and all(
        _is_close(old, new) or _row_axes(old, new, size, rows)
        for old, new in zip(before, after, strict=True)
    )


def _row_axes(old: Tensor, new: Tensor, size: int, rows: list[int]) -> list[int]:
    """Return the axes on which `new` is `rows` of `old`, which may be flattened into them."""
    index, found = torch.tensor(rows, device=old.device), []
    for axis in (axis for axis, length in enumerate(old.shape) if length and length % size == 0):
        for parts, place in ((size, -1), axis), ((-1, size), axis + 1):
            chosen = old.unflatten(axis, parts).index_select(place, index)
            found += [axis] * _is_close(chosen.flatten(axis, axis + 1), new)
    return found


def _shape_error(outputs: Iterable[tuple[Tensor, Tensor, Tensor]], order: list[int]) -> str:
    """Describe an output that has the batch on an axis, and keeps its size there at another."""
    for old, permuted, new in outputs:
        axes = [] if _is_close(old, permuted) else _row_axes(old, permuted, len(order), order)
        if axes and new.ndim == old.ndim and all(new.shape[a] == old.shape[a] for a in axes):
            return (
                f"A batch of {len(order)} gives an output of shape {list(old.shape)}, and a batch "
                f"of another size gives {list(new.shape)}, with as many rows."
            )
    return ""


def find_batch(fixture: Fixture) -> BatchAxes:
    """The batch is an axis whose order does not matter. One whose rows do not interact is best."""
    with fixture.isolated(), contextlib.ExitStack() as stack:
        with contextlib.suppress(NotImplementedError):
            fixture.subject.module.eval()
        before, coupled, fixed = _outputs(fixture) or [], [], []  # `fixed` take no other size
        if not all(map(_is_close, before, _outputs(fixture, draw=1) or [])):
            stack.enter_context(ConstantNoise())
            before = _outputs(fixture) or []
        for candidate in _candidates(fixture.inputs.leaves):
            if fixture.subject.batch not in (None, candidate.size):
                continue
            order = [*range(1, candidate.size), 0]
            permuted = candidate.select(fixture, order)
            after = _outputs(permuted)
            if after is None or not _is_equivariant(before, after, candidate.size, order):
                continue
            rows = order[:-1] or [0, 0]
            resized = _outputs(candidate.select(fixture, rows))
            if resized is None:
                if not all(map(_is_same, permuted.inputs.leaves, fixture.inputs.leaves)):
                    fixed.append(candidate)
            elif _is_equivariant(before, resized, candidate.size, rows):
                return candidate
            else:
                error = _shape_error(zip(before, after, resized, strict=False), order)
                coupled.append(candidate._replace(shape_error=error))
    if not (coupled or fixed):
        raise NotApplicable("no axis of the inputs can be reordered, as a batch can")
    return (coupled or fixed)[0]


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return torch.equal(first.to_dense(), second.to_dense())
    return bool(first == second)

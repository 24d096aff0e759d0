"""Where the batch is in a model's inputs. Sizes cannot tell, so the model is asked."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep.diagnosis._trial import NotApplicable, Trial

_MOST_GUESSES = 32


class Batch(NamedTuple):
    size: int
    axes: Sequence[int | None]  # of each leaf of the inputs
    is_proven: bool = False

    def select(self, trial: Trial, rows: Sequence[int]) -> Trial:
        def chosen(leaf: Any, axis: int | None) -> Any:
            if axis is None or not isinstance(leaf, Tensor):
                return leaf if axis is None else [leaf[row] for row in rows]
            index = torch.tensor(rows, device=leaf.device)
            return leaf.detach().index_select(axis, index).requires_grad_(leaf.requires_grad)

        return trial.with_leaves(list(map(chosen, trial.inputs.leaves, self.axes)))


def _guesses(leaves: Sequence[Any]) -> Iterator[Batch]:
    shapes = [each.shape[:2] if isinstance(each, Tensor) else (len(each),) for each in leaves]
    for size in sorted(dict.fromkeys(n for shape in shapes for n in shape if n), key=(1).__eq__):
        options = [[*(axis for axis, n in enumerate(shape) if n == size), None] for shape in shapes]
        for axes in itertools.islice(itertools.product(*options), _MOST_GUESSES):
            if any(axis is not None for axis in axes):
                yield Batch(size, axes)


def _outputs(trial: Trial) -> list[Tensor] | None:
    try:
        with trial.aside():
            return [each.detach() for each in trial.outputs()]
    except Exception:
        return None


def _is_close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    first, second = (each.double().nan_to_num(0, 0, 0).clamp(-1e8, 1e8) for each in (first, second))
    return bool((first - second).norm() <= 1e-3 * first.norm())


def _follows(before: Sequence[Tensor], after: Sequence[Tensor], size: int, rows: list[int]) -> bool:
    """Whether each output has become those `rows` of itself, or is a summary and is unchanged."""
    return len(before) == len(after) and all(
        _is_close(old, new) or any(_is_close(each, new) for each in _selections(old, size, rows))
        for old, new in zip(before, after, strict=True)
    )


def _selections(output: Tensor, size: int, rows: list[int]) -> Iterator[Tensor]:
    """Yield `rows` of every axis that could hold the batch, alone or flattened with another."""
    index = torch.tensor(rows, device=output.device)
    for axis, length in enumerate(output.shape):
        if length and length % size == 0:
            for parts, place in ((size, -1), axis), ((-1, size), axis + 1):
                chosen = output.unflatten(axis, parts).index_select(place, index)
                yield chosen.flatten(axis, axis + 1)


def find_batch(trial: Trial) -> Batch:
    """The batch is an axis whose order does not matter. One whose rows do not interact is best."""
    module, found = trial.module, []
    with trial.aside():
        module.eval()
        before = _outputs(trial) or []
        for guess in _guesses(trial.inputs.leaves):
            if trial.subject.batch not in (None, guess.size):
                continue
            rows = [*range(1, guess.size), 0]
            turned = guess.select(trial, rows)
            if (after := _outputs(turned)) is None or not _follows(before, after, guess.size, rows):
                continue
            is_proven = not all(map(_is_same, turned.inputs.leaves, trial.inputs.leaves))
            rows = rows[:-1] or [0, 0]
            resized = _outputs(guess.select(trial, rows))
            is_apart = resized is not None and _follows(before, resized, guess.size, rows)
            if is_apart:
                return guess._replace(is_proven=is_proven)
            if is_proven or resized is not None:
                found.append((resized is not None, guess._replace(is_proven=is_proven)))
    if not found:
        raise NotApplicable("no axis of the inputs acts as a batch")
    return max(found, key=lambda pair: pair[0])[1]


def _is_same(first: Any, second: Any) -> bool:
    return torch.equal(first, second) if isinstance(first, Tensor) else bool(first == second)

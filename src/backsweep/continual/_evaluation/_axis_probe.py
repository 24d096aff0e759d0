"""Perturb one index of a batch's inputs, and measure its leakage along an axis of the output.

The *leakage* is the second largest change among that axis's indices: zero if only one has changed.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from backsweep._devices import fork_rng
from backsweep.continual._evaluation import _batches as batches
from backsweep.continual._evaluation._batches import Leaf, values_of
from backsweep.continual._evaluation._forward import isolated_eval
from backsweep.per_sample.jacobian._real_view import as_real

# An axis of the output, or one of two that were flattened into its rows.
_Place: TypeAlias = int | Literal["outer", "inner"]
FLATTENED: tuple[_Place, ...] = "outer", "inner"


class BatchRunner(nn.Module):
    """`run` gives the output of `model` for a batch. As a module, it takes `functional_call`."""

    def __init__(self, model: nn.Module, run: Callable[[Any], Any]) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, batch: Any) -> Any:
        return self.run(batch)


class LeakageTest:
    """A batch whose output has `shape`, ready to be run again.

    Args:
        inputs: the part of `batch` that may be changed.
        axes: those of the output that may hold the samples.
    """

    def __init__(
        self, runner: BatchRunner, batch: Any, inputs: Any, shape: torch.Size, axes: range
    ) -> None:
        self._runner, self._batch, self.shape = runner, batch, shape
        layouts = [getattr(module, "batch_first", None) for module in runner.model.modules()]
        self.has_time_first_layer = any(layout is False for layout in layouts)
        # Nothing can leak along an axis of size 1, which is as likely to be a channel's.
        self._takes_sequences = any(layout is not None for layout in layouts)
        is_sequence = self.has_time_first_layer or len(shape) == 3
        self.axes = [axis for axis in axes if not axis or shape[axis] > 1 or is_sequence]
        leaves = [leaf for leaf in batches.leaves_of(inputs) if _is_changeable(values_of(leaf))]
        self.inputs = [leaf for leaf in leaves if not _may_be_lengths(leaf)]
        self._others = list(filter(_may_be_lengths, leaves))  # changed only if nothing else shows
        self._before: Tensor | None = None

    def has_axis_of(self, size: int) -> bool:
        return any(size in leading_sizes(leaf) for leaf in (*self.inputs, *self._others))

    def leakage(self, size: int, dims: Sequence[int], places: Sequence[_Place]) -> float | None:
        """Return the least leakage over `places`, or None if no change shows in the output.

        Args:
            size: of the inputs' axis to change.
            dims: which axis to change, where an input has two of that size; each is tried.
        """
        for leaves in self.inputs, self._others:
            leaves, found = [leaf for leaf in leaves if size in leading_sizes(leaf)], []
            is_square = any(leading_sizes(leaf) == (size, size) for leaf in leaves)
            for dim in (dims if is_square else dims[:1]) if leaves else ():
                # From one of these, a change has steps to reach in either direction of time.
                changes = [self._change(leaves, size, dim, index) for index in {0, size // 2}]
                if any(change.any() for change in changes):
                    found += [max(_leakage(c, size, place) for c in changes) for place in places]
                if 0 in found:
                    break
            if found:
                return min(found)
        return None

    def places_of(self, size: int) -> list[_Place]:
        places: list[_Place] = [axis for axis in self.axes if self.shape[axis] == size]
        return places + [*FLATTENED] * (size in self.flattened())

    def flattened(self) -> tuple[int, ...]:
        """Return the sizes of an input's first two axes, if the output has a row for each pair."""
        sequences = (x for x in self.inputs if _is_integer_tensor(x) or values_of(x).ndim > 2)
        pairs = (sizes for sizes in map(leading_sizes, sequences) if len(sizes) == 2)
        pairs = (pair for pair in pairs if self._takes_sequences or 1 not in pair)
        return next((pair for pair in pairs if pair[0] * pair[1] == self.shape[0] > 1), ())

    def _change(self, leaves: Sequence[Leaf], size: int, dim: int, index: int) -> Tensor:
        def changed(leaf: Leaf) -> Leaf:
            is_chosen = any(leaf is each for each in leaves)
            return _changed(leaf, size, dim, index) if is_chosen else leaf

        if self._before is None:
            self._before = self._run(self._batch)
        before, after = self._before, self._run(batches.map_batch(changed, self._batch))
        rounding = 8 * torch.finfo(torch.float32).eps * (before.abs() + before.abs().median())
        return ((after - before).abs() - rounding).clamp(min=0)

    def _run(self, batch: Any) -> Tensor:
        call, generator = self._runner, torch.Generator().manual_seed(0)
        weights = {  # One that starts at zero would hide all that comes before it.
            name: torch.randn(weight.shape, generator=generator, device="cpu").to(weight) / 10
            for name, weight in call.named_parameters()
            if weight.ndim > 1 and not _is_integer_tensor(weight) and not weight.any()
        }
        with (
            isolated_eval(call.model),
            torch.no_grad(),
            fork_rng(parameter.device for parameter in call.parameters()),
            warnings.catch_warnings(action="ignore"),
        ):
            try:
                given = (batches.copied(batch),)
                rows = torch.func.functional_call(call, weights, given) if weights else call(*given)
                result: Tensor = rows.float().nan_to_num(0, 0, 0).reshape(self.shape)
            except Exception as error:
                raise Inconclusive from error
        return result


class Inconclusive(Exception):
    """The model does not take the changed inputs."""


def _leakage(change: Tensor, size: int, place: _Place) -> float:
    """Return the second largest change among the indices of `place`."""
    if not isinstance(place, int):
        is_inner = place == "inner"
        change, place = change.unflatten(0, (-1, size) if is_inner else (size, -1)), int(is_inner)
    largest = change.movedim(place, 0).reshape(change.shape[place], -1).amax(1)
    return float(largest.topk(2).values[1]) if len(largest) > 1 else 0.0


def leading_sizes(leaf: Leaf) -> tuple[int, ...]:
    """Return the sizes of the axes on which an input may have its samples."""
    if isinstance(leaf, PackedSequence):
        return (int(leaf.batch_sizes[0]),)
    return tuple(leaf.shape[:2])


def _is_integer_tensor(leaf: Leaf) -> bool:
    return isinstance(leaf, Tensor) and not leaf.dtype.to_real().is_floating_point


def _may_be_lengths(leaf: Leaf) -> bool:
    """Whether it looks like lengths or a mask, of which a model refuses some values."""
    values = values_of(leaf)
    return _is_integer_tensor(leaf) and (values.ndim == 1 or int(values.max()) <= 1)


def _is_changeable(values: Tensor) -> bool:
    is_plain = values.layout == torch.strided and not values.is_nested
    has_numbers = values.dtype.is_signed or values.dtype == torch.uint8
    return is_plain and has_numbers and values.ndim > 0 and values.numel() > 0


def _changed(leaf: Leaf, size: int, dim: int, index: int) -> Leaf:
    """Give one index other values, from the range that the input has."""
    values = values_of(leaf).detach().clone()
    where: Any
    if isinstance(leaf, PackedSequence):
        sizes = leaf.batch_sizes
        where = (sizes.cumsum(0) - sizes + index)[sizes > index]
    else:
        axis = dim if leading_sizes(leaf) == (size, size) else leading_sizes(leaf).index(size)
        where = (*[slice(None)] * axis, index)
    if (reals := as_real(values)).is_floating_point():
        low, high = map(float, reals.nan_to_num(0, 0, 0).aminmax())
        generator = torch.Generator().manual_seed(0)
        noise = torch.rand(reals[where].shape, generator=generator, device="cpu")
        reals[where] = (low + noise * (high - low or 1)).to(reals)
    else:
        *lower, high = values.unique()[-2:].tolist()  # The lowest is often padding.
        other = lower[0] if lower else abs(high - 1)
        values[where] = torch.where(values[where] == high, other, high).to(values)
    return batches.with_values(leaf, values)

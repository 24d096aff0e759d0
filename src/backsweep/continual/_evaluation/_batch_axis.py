"""Test that the batch axis holds samples, not time steps. Sizes cannot tell, so the model runs.

Changing one sample of the inputs changes one index of the output's batch axis. Changing one step
changes several, if the model mixes steps at all. An axis is refused only if a change leaks along
it and not along another, so models that couple their samples pass.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from backsweep.continual._arguments import Forward
from backsweep.continual._evaluation import _axis_probe
from backsweep.continual._evaluation._axis_probe import Inconclusive, LeakageTest
from backsweep.continual._evaluation._batches import copied
from backsweep.continual._evaluation._forward import predict
from backsweep.continual._evaluation._likelihoods import Likelihood, UserLoss

_LEAKAGE_RATIO = 100  # times more leakage on one axis than on the other


@dataclass
class BatchAxis:
    """Runs batches, and tests the first of them. One with a single row shows less than others.

    Attributes:
        likelihood: a loss function is tested by its losses, and anything else by the output.
        check: `check_output` or `check_inputs`, with its options; None tests nothing.
    """

    model: nn.Module
    forward: Forward | None
    likelihood: Likelihood | UserLoss | None
    check: Callable[[LeakageTest], None] | None
    _tested_rows: int = 0

    def predict(self, batch: Any) -> tuple[Any, Any, Any]:
        """As the function `predict`."""
        if self.check is None or self._tested_rows > 1:
            return predict(self.model, batch, self.forward)
        backup, result = copied(batch), predict(self.model, batch, self.forward)
        rows = self._rows_of(result)
        if not (isinstance(rows, Tensor) and rows.is_floating_point() and rows.ndim):
            self.check = None
        elif rows.numel() and len(rows) > self._tested_rows:
            self._tested_rows = len(rows)
            is_pair = self.forward is None and isinstance(backup, tuple | list)
            has_classes = self.likelihood is not None and self.likelihood.has_classes
            axes = range(1 if has_classes and rows.ndim == 2 else min(rows.ndim, 3))
            inputs = backup[0] if is_pair else backup
            runner = _axis_probe.BatchRunner(self.model, self._run)
            self.check(LeakageTest(runner, backup, inputs, rows.shape, axes))
        return result

    def _run(self, batch: Any) -> Any:
        return self._rows_of(predict(self.model, batch, self.forward))

    def _rows_of(self, result: Sequence[Any]) -> Any:
        loss = self.likelihood
        return loss.function(*result[:2]) if isinstance(loss, UserLoss) else result[0]


def check_output(loader: Iterable[Any], test: LeakageTest) -> None:
    """Raise if axis 0 of the output does not hold the samples."""
    shape = list(test.shape)
    with contextlib.suppress(Inconclusive):
        if (axis := _better_axis(loader, test)) is not None:
            raise ValueError(
                f"The output has shape {shape}, and its samples are on axis {axis}, not axis 0. "
                f"For a time-first output pass batch_dim={axis}. If axis 0 does hold the samples, "
                "check the layers' batch_first, and pass batch_dim=0."
            )
        if sizes := test.flattened():
            leakages = [test.leakage(sizes[dim], [dim], _axis_probe.FLATTENED) for dim in (0, 1)]
            if _exceeds(*leakages) or _exceeds(*reversed(leakages)):
                raise ValueError(
                    f"The output has shape {shape}, with a row for each step of each sample. Have "
                    "forward= keep the batch and time apart, with batch_dim=1 if time comes first. "
                    "To count each row as a sample, pass batch_dim=0."
                )


def check_inputs(test: LeakageTest) -> None:
    """Raise if the inputs hold their samples on axis 1, and not on axis 0."""
    sizes = next((s for s in map(_axis_probe.leading_sizes, test.inputs) if len(s) == 2), None)
    if sizes is None or not all(places := [test.places_of(size) for size in sizes]):
        return
    with contextlib.suppress(Inconclusive):
        first = test.leakage(sizes[0], [0], places[0])
        if first and _exceeds(first, test.leakage(sizes[1], [1], places[1])):
            raise ValueError(
                f"An input's first axes have sizes {list(sizes)}, and its samples are on axis 1, "
                "not axis 0. Pass batch_dims= with the axis of each item of a batch, such as "
                "(1, 1) for time-first inputs with a label for each step."
            )


def _better_axis(loader: Iterable[Any], test: LeakageTest) -> int | None:
    rows = test.shape[0]
    others = [axis for axis in test.axes[1:] if test.has_axis_of(test.shape[axis])]
    hinted = [1] if 1 in others and _looks_time_first(loader, test) else []
    if not others or (rows == 1 and not hinted):
        return None
    along_rows = test.leakage(rows, [0, 1], [0])
    for axis in hinted if along_rows == 0 else others:
        size = test.shape[axis]
        along_axis = test.leakage(size, [1, 0], [axis])
        if along_rows is None:  # The model makes its own steps, as a solve does.
            is_better = _exceeds(test.leakage(size, [1, 0], [0]), along_axis)
        else:
            is_better = _exceeds(along_rows, along_axis) or (axis in hinted and along_axis == 0)
        if is_better:
            return axis
    return None


def _looks_time_first(loader: Iterable[Any], test: LeakageTest) -> bool:
    """Where no change leaks, as with a single step, only the loader and the layers can tell."""
    rows, columns, *rest = test.shape
    if not rest or columns == 1:
        return False
    if isinstance(loader, DataLoader) and loader.batch_size and isinstance(loader.sampler, Sized):
        return rows != columns == min(loader.batch_size, len(loader.sampler))
    return rows == 1 and test.has_time_first_layer


def _exceeds(first: float | None, second: float | None) -> bool:
    return first is not None and second is not None and first > _LEAKAGE_RATIO * second

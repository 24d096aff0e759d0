"""Experience replay, and DER++: train on remembered samples beside the task's own."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from backsweep._dynamo import dynamo_disabled
from backsweep._process_group import ProcessGroup
from backsweep.continual._arguments import Forward, LossFunction, check_number
from backsweep.continual._evaluation._batch_axis import BatchAxis, check_output
from backsweep.continual._evaluation._forward import (
    isolated_eval,
    isolated_training,
    predict,
    unwrapped,
    zero_loss,
)
from backsweep.continual._evaluation._likelihoods import Likelihood, is_masked_out
from backsweep.continual._evaluation._prediction import Prediction, masked_mean, read_prediction
from backsweep.continual._methods._memory import EpisodicMemory
from backsweep.continual._methods._runner import checked_options
from backsweep.continual._reservoir import Reservoir, Row
from backsweep.kernels import send


class Replay(EpisodicMemory):
    """Experience replay: add the loss of some remembered samples to each step's.

    Try it first if samples may be stored. It needs no task labels, so it also serves tasks that
    each bring new classes. With `distill` above zero it is DER++.

    Example:
        >>> model = nn.PReLU(init=1.0)
        >>> replay = bs.continual.Replay(model, likelihood="gaussian")
        >>> replay.consolidate([(torch.tensor([[2.0]]), torch.tensor([[5.0]]))])  # after each task
        >>> replay.penalty().item()  # to add to the next task's loss
        9.0

    Args:
        model: the module to be trained.
        capacity: the most samples to remember. Every sample so far is equally likely to be one.
        batch_size: how many of them each penalty uses, on each rank.
        strength: multiplies their mean loss.
        distill: multiplies the mean squared change of their outputs since they were consolidated.
        likelihood: as for `fisher`. The loss is then `cross_entropy`,
            `binary_cross_entropy_with_logits`, `mse_loss`, or the mean of your function's.
        forward: as for `fisher`. Its batches are on the CPU, and never mix tasks.
        batch_dim: the axis of the samples in the output; by default 0, which `distill` tests.
        class_dim: as for `fisher`. What a task's loader shows is kept for its samples.
        batch_dims: the axis of the samples in each item of a batch, such as `(1, 0)` for
            time-first inputs and their labels. It is 0 for any that are left out. If all are,
            inputs that prove to be time-first are refused.
        distributed: keep one memory of all the ranks' samples. All must then call `consolidate`.
        group: those ranks; by default all.

    References:
        - Chaudhry et al., "On Tiny Episodic Memories in Continual Learning", arXiv, 2019.
        - Buzzega et al., "Dark Experience for General Continual Learning", NeurIPS, 2020.
    """

    _METHOD, _NUMBERS = "Replay", ("strength", "distill")

    def __init__(
        self,
        model: nn.Module,
        capacity: int = 1000,
        batch_size: int = 32,
        strength: float = 1.0,
        distill: float = 0.0,
        *,
        likelihood: str | LossFunction = "categorical",
        forward: Forward | None = None,
        batch_dim: int | None = None,
        class_dim: int | None = None,
        batch_dims: Sequence[int] = (),
        distributed: bool = True,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        options = checked_options(likelihood, forward, batch_dim, class_dim)
        self.strength = check_number("strength", strength)
        self.distill = check_number("distill", distill)
        super().__init__(model, capacity, batch_size, options, batch_dims, distributed, group)

    @dynamo_disabled
    def penalty(self) -> Tensor:
        """Return the loss of `batch_size` remembered samples, to add to the task's.

        Each call draws others. It is zero before the first task is consolidated. The samples start
        from a reset, and leave no trace on the model's buffers or carried state.
        """
        model, likelihood = unwrapped(self.model), self._likelihood
        if not self._memory.rows:
            return zero_loss(model)
        losses, changes = [], []
        with self._recalling(), isolated_training(model):
            for rows, batch in self._batches(self._draw()):
                result, class_dim = predict(model, batch, self._forward), self._class_dim(rows)
                output, target, mask = prediction = likelihood.read(*result, *self._axes(class_dim))
                losses.append((likelihood.loss(output, target), mask))  # type: ignore[arg-type]
                if self.distill:
                    changes.append(_squared_changes(self._outputs(result, prediction), rows))
        total = self.strength * masked_mean(*losses)
        return total + self.distill * masked_mean(*changes) if changes else total

    def _draw(self) -> list[Row]:
        """The ranks shuffle alike, and take one stretch after another."""
        rank, size = ProcessGroup(self._distributed, self._group).rank, self.batch_size
        return self._memory.sample(self._memory.rows, size, skip=rank * size)

    def _batches(self, rows: Iterable[Row]) -> list[tuple[list[Row], Any]]:
        """Tasks share a call of the model, unless a `forward` may have to tell them apart."""
        return self._memory.batches(rows, int if self._forward else self._class_dims.__getitem__)

    def _class_dim(self, rows: Sequence[Row]) -> int:
        return self._class_dims[rows[0][0]]

    def _fill(self, memory: Reservoir, loader: Iterable[object]) -> int:
        class_dim = super()._fill(memory, loader)
        if self.distill:
            memory.rows = self._with_outputs(memory.rows, class_dim)
        return class_dim

    def _with_outputs(self, rows: Sequence[Row], class_dim: int) -> list[Row]:
        """Give each row its outputs, [positions, C], without padding, which a batch may change."""
        model, likelihood = unwrapped(self.model), self._likelihood
        check = functools.partial(check_output, ()) if self._options["batch_dim"] is None else None
        named = likelihood if isinstance(likelihood, Likelihood) else None
        samples, done = BatchAxis(model, self._forward, named, check), []
        size = max(self.batch_size, 2)  # A single row does not show the batch axis.
        chunks = (rows[start : start + size] for start in range(0, len(rows), size))
        with isolated_eval(model):
            for group, batch in itertools.chain(*map(self._memory.batches, chunks)):
                result = samples.predict(batch)
                prediction = likelihood.read(*result, *self._axes(class_dim))
                outputs, _, masks = self._outputs(result, prediction)
                if len(outputs) != len(group):
                    raise ValueError(
                        f"A batch of {len(group)} samples has {len(outputs)} outputs on axis "
                        f"{self._batch_dim}, so distill= cannot tell whose they are. Pass "
                        "batch_dim=, and have forward= keep the batch and time apart."
                    )
                if likelihood.has_classes:
                    outputs = outputs.masked_fill(is_masked_out(outputs), -torch.inf)
                pairs = zip(group, outputs.detach().cpu(), masks.cpu(), strict=True)
                done += [(*row, output[mask]) for row, output, mask in pairs]
        return done

    def _outputs(self, result: tuple[Any, Any, Any], prediction: Prediction) -> Prediction:
        """With a loss function, `prediction` has the losses in place of the outputs."""
        if isinstance(self._likelihood, Likelihood):
            return prediction
        batch_dim, class_dim = self._axes(-1)
        return read_prediction(result[0], None, result[2], batch_dim, False, class_dim)


def _squared_changes(prediction: Prediction, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
    """Return the squares, and where they count: not for classes that a sample did not have."""
    if any(len(row) < 3 for row in rows):
        raise ValueError(
            "distill was zero when some samples were consolidated, so their outputs were not kept. "
            "Set it back to zero, or pass it to the constructor from the start."
        )
    now, stored = prediction.output[prediction.mask], [row[2] for row in rows]
    width, widest = now.shape[1], max(output.shape[1] for output in stored)
    if len(now) != sum(map(len, stored)) or width < widest:
        raise ValueError(
            f"These samples now have {now.numel()} outputs, but had "
            f"{sum(output.numel() for output in stored)}, so distill= cannot compare them."
        )
    padded = [functional.pad(old, (0, width - old.shape[1]), value=-torch.inf) for old in stored]
    before = send(torch.cat(padded), now.device, now.dtype)
    counts = before.isfinite()
    return (now - before).masked_fill(~counts, 0).square(), counts

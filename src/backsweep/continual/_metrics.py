"""How much was learned, kept and carried over."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from backsweep.continual._arguments import Forward, check_class_dim, check_loader, check_not_empty
from backsweep.continual._evaluation._class_axis import ClassAxis
from backsweep.continual._evaluation._forward import isolated_eval, predict, unwrapped
from backsweep.continual._evaluation._likelihoods import Categorical
from backsweep.continual._evaluation._prediction import without

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def accuracy(
    model: nn.Module,
    loader: Iterable[object],
    *,
    forward: Forward | None = None,
    class_dim: int | None = None,
) -> float:
    """Return the share of labels that the model predicts, on this process alone.

    The model is run and left as by `fisher`, and padding does not count.

    Example:
        >>> logits, labels = torch.tensor([[2.0, 0], [0, 1], [1, 0]]), torch.tensor([0, 0, -100])
        >>> bs.continual.accuracy(nn.Identity(), [(logits, labels)])
        0.5

    Args:
        model: gives logits, [B, C, ...] or [B, ..., C], or one logit for each binary label.
        loader: yields `(inputs, target, ...)`, with labels or probabilities.
        forward: a function from `(model, batch)` to `(output, target)`, as for `fisher`.
        class_dim: the axis of the classes in the output, if the targets do not show it.
    """
    check_loader(loader)
    check_class_dim(class_dim)
    model, classes = unwrapped(model), ClassAxis(class_dim, 0)

    def count(batch: Any) -> tuple[int, int]:
        output, labels, mask = predict(model, batch, forward)
        if _is_binary(output, labels, class_dim):
            logit = output.reshape(labels.shape)
            output, labels = torch.stack([torch.zeros_like(logit), logit], -1), labels.long()
            axis = -1
        else:
            axis = classes.find(output, labels, mask, matters=labels is not None)
        output, labels, mask = Categorical().read(output, labels, mask, 0, axis)
        if labels is None:
            raise ValueError("The batch has no target. Have the loader yield (inputs, target).")
        labels = labels.argmax(-1) if labels.is_floating_point() else labels
        is_right = (output.argmax(-1) == labels) & mask & ~output.isnan().any(-1)
        return int(is_right.sum()), int(mask.sum())

    with isolated_eval(model), torch.no_grad():
        counts = list(classes.map(count, loader))
    check_not_empty(total := sum(live for _, live in counts))
    return sum(right for right, _ in counts) / total


def _is_binary(output: object, labels: object, class_dim: int | None) -> bool:
    if not (isinstance(output, Tensor) and isinstance(labels, Tensor)):
        return False
    if output.numel() != labels.numel() or output.ndim < 2:
        return output.numel() == labels.numel() and output.ndim == 1
    if class_dim is None:
        return output.shape[-1] == 1 or labels.shape == without(output.shape, 1)
    return output.shape[class_dim:][:1] == (1,)


class AccuracyMatrix:
    """Entry `R[i, j]` is the accuracy on task j after training on task i. Any score will do.

    Example:
        >>> matrix = bs.continual.AccuracyMatrix([[1.0, 0.25]])
        >>> matrix.append([0.5, 0.75])  # after each task
        >>> matrix.average_accuracy(), matrix.forgetting()
        (0.625, 0.5)

    Args:
        rows: those known already.
        baseline: each task's accuracy before any training, which forward transfer needs.

    References:
        - Lopez-Paz and Ranzato, "Gradient Episodic Memory for Continual Learning", NeurIPS, 2017.
        - Chaudhry et al., "Riemannian Walk for Incremental Learning", ECCV, 2018, for forgetting.
    """

    def __init__(
        self, rows: Iterable[Iterable[float]] = (), baseline: Iterable[float] | None = None
    ) -> None:
        self.baseline = None if baseline is None else [float(score) for score in baseline]
        self._rows: list[list[float]] = []
        for row in rows:
            self.append(row)

    def append(self, accuracies: Iterable[float]) -> None:
        """Add the row for the task just trained.

        Args:
            accuracies: on each task in order. Those still to come may be left out.
        """
        row, trained = [float(score) for score in accuracies], len(self._rows) + 1
        if len(row) < trained or not torch.tensor(row[:trained]).isfinite().all():
            raise ValueError(
                f"After task {trained} a row needs a finite accuracy for each of the first "
                f"{trained} tasks, but it is {row}."
            )
        self._rows.append(row)

    @property
    def values(self) -> Tensor:
        """[tasks trained, tasks] in float64, with NaN for what was left out."""
        width = max(map(len, self._rows), default=0)
        rows = [row + [torch.nan] * (width - len(row)) for row in self._rows]
        return torch.tensor(rows, dtype=torch.float64, device="cpu").view(len(rows), width)

    def average_accuracy(self) -> float:
        """Return the mean of `R[-1, j]` over the tasks trained."""
        return float(self._square()[-1].mean())

    def forgetting(self) -> float:
        """Return the mean of `max(R[j:-1, j]) - R[-1, j]` over the tasks before the last."""
        square = self._square()
        return _mean([square[j:-1, j].max() - square[-1, j] for j in range(len(square) - 1)])

    def backward_transfer(self) -> float:
        """Return the mean of `R[-1, j] - R[j, j]` over the tasks before the last."""
        square = self._square()
        return _mean((square[-1] - square.diagonal())[:-1])

    def forward_transfer(self) -> float:
        """Return the mean of `R[j - 1, j] - baseline[j]` over the tasks after the first."""
        before = self._square().diagonal(1)
        if len(self.baseline or ()) <= len(before) or before.isnan().any():
            raise ValueError(
                "Forward transfer needs each task's accuracy before any training, as baseline=, "
                "and rows that include the next task."
            )
        return _mean(before - before.new_tensor(self.baseline)[1 : len(before) + 1])

    def plot(self, axes: "Axes | None" = None) -> "Figure":
        """Draw the matrix with matplotlib, and return the figure.

        Args:
            axes: where to draw; by default on a new figure.
        """
        self._square()
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("Plots need matplotlib. Run `pip install matplotlib`.") from error
        values = self.values
        axes = axes or Figure((4, 3.5), layout="constrained").add_subplot()
        known = values[values.isfinite()]
        low, high = min(float(known.min()), 0), max(float(known.max()), 1)
        extent = 0.5, values.shape[1] + 0.5, len(values) + 0.5, 0.5
        image = axes.imshow(values.numpy(), "Blues", vmin=low, vmax=high, extent=extent)
        if values.shape[1] > 10:  # The numbers would not fit.
            axes.figure.colorbar(image, ax=axes)
        else:
            for row, column in values.isfinite().nonzero().tolist():
                score = float(values[row, column])
                colour = "white" if score > 0.4 * low + 0.6 * high else "black"
                axes.text(
                    column + 1, row + 1, f"{score:.2f}", color=colour, ha="center", va="center"
                )
        axes.set(xlabel="tested on task", ylabel="after task")
        axes.locator_params(integer=True, min_n_ticks=1)
        return axes.get_figure(root=True)  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"AccuracyMatrix({self._rows}, baseline={self.baseline})"

    def _square(self) -> Tensor:
        if not self._rows:
            raise ValueError("The matrix is empty. Append a row after each task.")
        return self.values[:, : len(self._rows)]


def _mean(values: Iterable[Any]) -> float:
    """With one task there is nothing to forget or transfer, which counts as zero."""
    numbers = [float(value) for value in values]
    return sum(numbers) / max(len(numbers), 1)

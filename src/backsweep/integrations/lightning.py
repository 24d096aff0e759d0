"""A Lightning callback that starts and ends the sequences of every `Stateful` in a module."""

import contextlib
from collections.abc import Callable
from typing import Literal

from torch import nn

from backsweep.integrations._optional import import_optional
from backsweep.nn import _streams

__all__ = ["ResetState"]

# Lightning is published under two names, and each Trainer takes only its own Callback.
_CALLBACKS = [each.Callback for each in import_optional("lightning.pytorch", "pytorch_lightning")]


class ResetState(*_CALLBACKS):  # type: ignore[misc]
    """Reset and detach the state of every `Stateful` in the module.

    The graph is cut after each training batch. Validation, the sanity check, testing and prediction
    start each loader from a reset, and give back the state that they found.

    Example:
        >>> from lightning import Trainer
        >>> callback = ResetState(every="epoch", keep=lambda batch: range(len(batch)))
        >>> trainer = Trainer(callbacks=[callback], logger=False)

    Args:
        every: `"batch"` if each batch holds new sequences, or `"epoch"` if row i of each batch
            continues row i of the one before.
        keep: with `"epoch"`, a function from a batch to the rows of the previous one that it
            continues, as `bs.keep` takes them. Without it, a change of batch size is an error.
    """

    def __init__(
        self,
        every: Literal["batch", "epoch"] = "batch",
        *,
        keep: Callable[..., _streams.Rows] | None = None,
    ) -> None:
        super().__init__()
        if every not in ("batch", "epoch"):
            raise ValueError(f"every is {every!r}, but must be 'batch' or 'epoch'.")
        if keep is not None and not callable(keep):
            raise TypeError(
                f"keep is a {type(keep).__name__}, but must be a function from a batch to rows, "
                "such as lambda batch: range(len(batch[0]))."
            )
        if keep is not None and every == "batch":
            raise ValueError(
                "keep= has no effect with every='batch', as no row goes on. Pass every='epoch'."
            )
        self._every, self._keep = every, keep
        self._aside = contextlib.ExitStack()
        self._loader = 0
        self._to_start: Callable[[], None] | None = None
        self._to_end: Callable[[], None] | None = None

    def on_train_epoch_start(self, trainer: object, pl_module: nn.Module) -> None:
        _streams.reset(pl_module)

    # A run that resumes inside an epoch does not start one.
    on_train_start = on_train_end = on_train_epoch_start

    def on_train_batch_start(
        self, trainer: object, pl_module: nn.Module, batch: object, batch_idx: int
    ) -> None:
        self._begin_batch(pl_module, batch)
        self._to_start, self._to_end = _streams.snapshot_state(pl_module), None

    def on_after_backward(self, trainer: object, pl_module: nn.Module) -> None:
        # An optimiser such as LBFGS runs the batch again, and must see the same start.
        if pl_module.automatic_optimization and self._to_start is not None:
            self._to_end = _streams.snapshot_state(pl_module)
            self._to_start()

    def on_train_batch_end(
        self, trainer: object, pl_module: nn.Module, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if self._to_end is not None:
            self._to_end()
        self._to_start = self._to_end = None
        _streams.detach(pl_module)

    def on_validation_start(self, trainer: object, pl_module: nn.Module) -> None:
        # Validation may come in the middle of an epoch, whose sequences go on afterwards.
        self._aside.enter_context(_streams.temporary_reset(pl_module))
        self._loader = 0

    def on_validation_batch_start(
        self,
        trainer: object,
        pl_module: nn.Module,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx != self._loader:
            _streams.reset(pl_module)
            self._loader = dataloader_idx
        self._begin_batch(pl_module, batch)

    def on_validation_end(self, trainer: object, pl_module: nn.Module) -> None:
        self._aside.close()

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_end = on_predict_end = on_validation_end

    def on_exception(self, trainer: object, pl_module: nn.Module, exception: BaseException) -> None:
        self._aside.close()

    def _begin_batch(self, module: nn.Module, batch: object) -> None:
        if self._every == "batch":
            _streams.reset(module)
        elif self._keep is not None:
            _streams.keep(module, self._keep(batch))

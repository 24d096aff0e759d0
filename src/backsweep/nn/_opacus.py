"""Refusing what Opacus would get wrong, whether or not our integration is imported."""

import contextvars
import sys

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from backsweep._dynamo import dynamo_disabled

USE_THE_TAPE = "or take the clipped gradients from bs.record(model), which serves any model."
UNPREPARED = (
    "It would not see the gradient of the final state. Call "
    f"backsweep.integrations.opacus.prepare(model) before Opacus wraps the model, {USE_THE_TAPE}"
)
WITHIN_A_WHOLE = (
    "A module around it has a parameter of its own, so Opacus would run that again as a whole, "
    "with its first argument only and without its state. Move the parameter to a submodule, such "
    f"as an nn.Embedding for an initial state, {USE_THE_TAPE}"
)

# Whether the cell of a prepared `Recurrence` is running, which answers for all that is in it.
in_prepared_cell = contextvars.ContextVar("in_prepared_cell", default=False)


def under_opacus(module: nn.Module) -> bool:
    """Whether Opacus takes per-sample gradients of any parameter of `module`."""
    return any(p.requires_grad and hasattr(p, "grad_sample") for p in module.parameters())


def cannot_follow(module: nn.Module) -> str:
    return (
        f"It cannot follow a {type(module).__name__} from step to step. Run it in "
        f"bs.nn.Recurrence(cell), or use bs.nn.RNN, GRU or LSTM, {USE_THE_TAPE}"
    )


def refuse_opacus(module: nn.Module, reason: str | None = None) -> None:
    """Opacus would run `module`, or one around it, again on its first argument alone."""
    if "opacus" not in sys.modules or not (module.training and torch.is_grad_enabled()):
        return
    if under_opacus(module) and not in_prepared_cell.get():
        is_cell = isinstance(module, nn.RNNCellBase)
        reason = reason or (cannot_follow(module) if is_cell else UNPREPARED)
        raise ValueError(
            f"Opacus has no per-sample rule for this {type(module).__name__}. {reason}"
        )


class BatchEndHook:
    """Notes when the batch that a `Stateful` is carrying is over: at a backward pass."""

    def __init__(self) -> None:
        self._is_past = False
        self._hooks: list[RemovableHandle] = []

    @dynamo_disabled
    def watch(self, model: nn.Module) -> None:
        if not model.training:  # A batch for evaluation is never one for training.
            self._is_past = True
        elif not self._hooks:
            trained = (p for p in model.parameters() if p.requires_grad)
            self._hooks = [p.register_post_accumulate_grad_hook(self._note) for p in trained]

    def _note(self, _: object) -> None:
        self._is_past = True
        for hook in self._hooks:
            hook.remove()

    def check(self, model: nn.Module) -> None:
        if self._is_past and model.training and under_opacus(model):
            raise ValueError(
                "A Stateful still holds the state of an earlier batch. Under Opacus, one sample "
                "would then reach another's gradient, which voids the guarantee. "
                "Call bs.reset(model) before each batch."
            )

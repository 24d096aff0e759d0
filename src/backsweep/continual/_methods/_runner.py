"""What the methods that run the model at each step have in common: how they read a batch."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from backsweep.continual import _arguments as arguments
from backsweep.continual._arguments import Forward, LossFunction
from backsweep.continual._evaluation._forward import check_not_sharded, unwrapped
from backsweep.continual._evaluation._likelihoods import Likelihood, UserLoss, read_likelihood
from backsweep.continual._methods import _checkpoint as checkpoint


class ModelRunner:
    """Holds a model, and the options `likelihood`, `forward`, `batch_dim` and `class_dim`."""

    _METHOD: ClassVar[str]
    _default_forward: Forward | None = None  # from an integration, so it is no part of a checkpoint

    def __init__(self, model: nn.Module, options: dict[str, Any]) -> None:
        unwrapped(model)
        self.model, self._options = model, options

    @property
    def _likelihood(self) -> Likelihood | UserLoss:
        return read_likelihood(self._options["likelihood"])

    @property
    def _forward(self) -> Forward | None:
        forward: Forward | None = self._options["forward"]
        return self._default_forward if forward is None else forward

    @property
    def _batch_dim(self) -> int:
        return self._options["batch_dim"] or 0

    def _checked_model(self) -> nn.Module:
        check_not_sharded(model := unwrapped(self.model), self._METHOD)
        return model

    def _header(self) -> dict[str, Any]:
        options = checkpoint.saved_options(self._options)
        return checkpoint.header(self._METHOD, self.model) | {"options": options}

    def _restored_options(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        options = checkpoint.restored_options(saved["options"], self._options)
        checkpoint.check_none_missing(options)
        return checked_options(**options)


def checked_options(
    likelihood: str | LossFunction,
    forward: Forward | None,
    batch_dim: int | None,
    class_dim: int | None = None,
) -> dict[str, Any]:
    read_likelihood(likelihood)
    if batch_dim is not None:
        arguments.check_count("batch_dim", batch_dim, 0)
    arguments.check_class_dim(class_dim)
    return {
        "likelihood": likelihood,
        "forward": forward,
        "batch_dim": None if batch_dim is None else int(batch_dim),
        "class_dim": None if class_dim is None else int(class_dim),
    }

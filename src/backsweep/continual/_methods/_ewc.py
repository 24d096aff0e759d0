"""Penalties whose importance comes from a pass over the task's data.

Online EWC is from Schwarz et al., "Progress & Compress", 2018.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from backsweep.continual._evaluation._likelihoods import LossFunction
from backsweep.continual._importance._fisher import check_options, fisher, mas
from backsweep.continual._methods._checkpoint import read_checkpoint
from backsweep.continual._methods._options import (
    check_none_missing,
    missing_options,
    restored_options,
    saved_options,
)
from backsweep.continual._methods._penalty import Penalty

_NOT_SAVED = "progress", "distributed", "group"


class _ImportancePenalty(Penalty):
    _importance_of: ClassVar[Callable[..., dict[str, Tensor]]]

    def __init__(
        self, model: nn.Module, strength: float, decay: float | None, options: dict[str, Any]
    ) -> None:
        super().__init__(model, strength, decay)
        self._check(options)  # Fail before training.
        self._options = options

    def consolidate(self, loader: Iterable[Any], **options: Any) -> None:
        """Anchor the model as it is now, for the task in `loader`.

        `options` replace the constructor's for this call. If it raises, nothing has changed.
        """
        list(self._consolidated())  # Fail before the pass.
        check_none_missing(options := self._options | options)
        task = type(self)._importance_of(self.model, loader, **options)
        named = self.model.named_parameters()
        self._add_task({id(p): task[name] for name, p in named if p.requires_grad})

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of what has been learned, with `strength`, `decay` and the options."""
        call = inspect.signature(type(self)._importance_of).bind_partial(**self._options)
        call.apply_defaults()
        options = {name: value for name, value in call.arguments.items() if name not in _NOT_SAVED}
        return super().state_dict() | {"options": saved_options(options)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. If it raises, nothing has changed.

        Its options replace the constructor's, except for functions, which it cannot hold.
        """
        state = read_checkpoint(state, self._METHOD, self.model, ["options"])
        options = restored_options(state["options"], self._options)
        missing = missing_options(options)  # `penalty` needs none of them.
        self._check({name: value for name, value in options.items() if name not in missing})
        super().load_state_dict(state)
        self._options = options

    def _check(self, options: Mapping[str, Any]) -> None:
        inspect.signature(type(self)._importance_of).bind(self.model, (), **options)
        check_options(**options)


class EWC(_ImportancePenalty):
    """Elastic weight consolidation: a penalty whose importance is the Fisher.

    ```python
    ewc = bs.continual.EWC(model, strength=100.0)
    ewc.consolidate(loader)  # after each task
    loss = task_loss + ewc.penalty()
    ```

    Args:
        decay: with None, each task keeps its own anchor. A number from 0 to 1 makes it online EWC:
            the earlier importance is multiplied by it, and the anchor is the latest.
        kind: as for `fisher`, like `likelihood` and the other options.
    """

    _METHOD, _importance_of = "EWC", fisher

    def __init__(
        self,
        model: nn.Module,
        strength: float = 100.0,
        decay: float | None = None,
        kind: str = "auto",
        likelihood: str | LossFunction = "categorical",
        **options: Any,
    ) -> None:
        super().__init__(model, strength, decay, {"kind": kind, "likelihood": likelihood} | options)


class MAS(_ImportancePenalty):
    """Memory aware synapses: a penalty whose importance is that of `mas`, and needs no labels.

    Args:
        decay: as for `EWC`. By default importance adds up, and the anchor is the latest.
        options: as for `mas`.
    """

    _METHOD, _importance_of = "MAS", mas

    def __init__(
        self, model: nn.Module, strength: float = 1.0, decay: float | None = 1.0, **options: Any
    ) -> None:
        super().__init__(model, strength, decay, options)

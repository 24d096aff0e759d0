"""Penalties whose importance comes from a pass over the task's data."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypedDict, Unpack

import torch
from torch import Tensor, nn

from backsweep.continual._arguments import Forward, LossFunction
from backsweep.continual._importance._fisher import check_options, fisher, mas
from backsweep.continual._methods import _checkpoint as checkpoint
from backsweep.continual._methods._penalty import Penalty

_NOT_SAVED = "progress", "distributed", "group"


class MASOptions(TypedDict, total=False):
    forward: Forward | None
    batch_dim: int | None
    class_dim: int | None
    max_samples: int | None
    progress: bool | None
    distributed: bool
    group: "torch.distributed.ProcessGroup | None"


class EWCOptions(MASOptions, total=False):
    generator: torch.Generator | None


class FisherOptions(EWCOptions, total=False):
    kind: str
    likelihood: str | LossFunction


class _ImportancePenalty(Penalty):
    _importance_of: ClassVar[Callable[..., dict[str, Tensor]]]

    def __init__(
        self, model: nn.Module, strength: float, decay: float | None, options: Mapping[str, Any]
    ) -> None:
        super().__init__(model, strength, decay)
        self._check(options)  # Fail before training.
        self._options = dict(options)

    def consolidate(self, loader: Iterable[object], **options: Unpack[FisherOptions]) -> None:
        """End a task: add its importance, and anchor the model. If it raises, nothing has changed.

        Args:
            loader: the task's batches.
            **options: replace the constructor's for this call.
        """
        list(self._consolidated())  # Fail before the pass.
        checkpoint.check_none_missing(merged := {**self._options, **options})
        task = type(self)._importance_of(self.model, loader, **merged)
        named = self.model.named_parameters()
        self._add_task({id(p): task[name] for name, p in named if p.requires_grad})

    def state_dict(self) -> dict[str, object]:
        call = inspect.signature(type(self)._importance_of).bind_partial(**self._options)
        call.apply_defaults()
        options = {name: value for name, value in call.arguments.items() if name not in _NOT_SAVED}
        return super().state_dict() | {"options": checkpoint.saved_options(options)}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        saved = checkpoint.read(state, self._METHOD, self.model, ["options"])
        options = checkpoint.restored_options(saved["options"], self._options)
        missing = checkpoint.missing_options(options)  # `penalty` needs none of them.
        self._check({name: value for name, value in options.items() if name not in missing})
        super().load_state_dict(saved)
        self._options = options

    def _check(self, options: Mapping[str, Any]) -> None:
        inspect.signature(type(self)._importance_of).bind(self.model, (), **options)
        check_options(**options)


class EWC(_ImportancePenalty):
    """Elastic weight consolidation: the penalty `strength / 2 * sum(fisher * (p - anchor) ** 2)`.

    Choose it if the model gives a likelihood, and each task's data can be read once more.

    Example:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> ewc = bs.continual.EWC(model, strength=10.0, likelihood="gaussian")
        >>> ewc.consolidate([torch.tensor([[2.0]])])  # after each task; this Fisher is 4
        >>> model.weight.data += 0.5  # as the next task's training would
        >>> round(ewc.penalty().item(), 3)  # to add to its loss
        5.0

    Args:
        model: the module to be trained.
        strength: multiplies the penalty.
        decay: with None, each task keeps its own anchor. A number from 0 to 1 makes it online EWC:
            the earlier importance is multiplied by it, and the anchor is the latest.
        kind: `"empirical"`, `"sampled"`, `"exact"` or `"auto"`, as for `fisher`.
        likelihood: `"categorical"`, `"bernoulli"`, `"gaussian"` or a loss, as for `fisher`.
        **options: the other keywords of `fisher`.

    References:
        - Kirkpatrick et al., "Overcoming catastrophic forgetting in neural networks", PNAS, 2017.
        - Schwarz et al., "Progress & Compress", ICML, 2018, for online EWC.
    """

    _METHOD, _importance_of = "EWC", fisher

    def __init__(
        self,
        model: nn.Module,
        strength: float = 100.0,
        decay: float | None = None,
        kind: str = "auto",
        likelihood: str | LossFunction = "categorical",
        **options: Unpack[EWCOptions],
    ) -> None:
        super().__init__(model, strength, decay, {"kind": kind, "likelihood": likelihood} | options)


class MAS(_ImportancePenalty):
    """Memory aware synapses: the penalty `strength / 2 * sum(mas * (p - anchor) ** 2)`.

    Choose it if there are no labels, or the output is no likelihood.

    Example:
        >>> method = bs.continual.MAS(nn.PReLU(init=1.0))
        >>> method.consolidate([torch.tensor([[-1.0], [-3.0]])])  # after each task
        >>> method.importance
        {'weight': tensor([10.])}

    Args:
        model: the module to be trained.
        strength: multiplies the penalty.
        decay: as for `EWC`. By default importance adds up, and the anchor is the latest.
        **options: the keywords of `mas`.

    References:
        Aljundi et al., "Memory Aware Synapses: Learning what (not) to forget", ECCV, 2018.
    """

    _METHOD, _importance_of = "MAS", mas

    def __init__(
        self,
        model: nn.Module,
        strength: float = 1.0,
        decay: float | None = 1.0,
        **options: Unpack[MASOptions],
    ) -> None:
        super().__init__(model, strength, decay, options)

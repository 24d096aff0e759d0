"""An Avalanche plugin for backsweep's EWC, MAS and SI."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from backsweep import _torch
from backsweep.continual import EWC, MAS, SI
from backsweep.continual._evaluation._forward import unwrapped

if TYPE_CHECKING:
    from avalanche.training.templates import SupervisedTemplate

__all__ = ["PenaltyPlugin"]


class PenaltyPlugin:
    """Add a method's penalty to the loss, and consolidate it after each experience.

    Example:
        >>> from avalanche.training import Naive
        >>> model = nn.Linear(3, 2)
        >>> ewc, adam = bs.continual.EWC(model), torch.optim.Adam(model.parameters())
        >>> strategy = Naive(model=model, optimizer=adam, plugins=[PenaltyPlugin(ewc)])

    Args:
        method: an `EWC`, `MAS` or `SI` of the strategy's model, with any of its own options.
    """

    def __init__(self, method: EWC | MAS | SI) -> None:
        if not isinstance(method, EWC | MAS | SI):
            raise TypeError(
                f"method is a {type(method).__name__}, but must be an EWC, MAS or SI from "
                "bs.continual, such as bs.continual.EWC(model)."
            )
        self.method = method

    def before_backward(self, strategy: "SupervisedTemplate", **kwargs: object) -> None:
        method = self.method
        if unwrapped(method.model) is not unwrapped(strategy.model):
            raise ValueError(
                f"The {type(method).__name__} holds another model than the strategy trains, so its "
                "penalty would have no effect. Give both the same model."
            )
        penalty = method.penalty()
        if isinstance(method, SI):
            # Other plugins clip or project `.grad` in `after_backward`, perhaps before our turn.
            penalty.register_hook(lambda _: _torch.after_backward(method.observe))
        strategy.loss = strategy.loss + penalty

    def after_update(self, strategy: "SupervisedTemplate", **kwargs: object) -> None:
        if isinstance(self.method, SI):
            self.method.update()

    def after_training_exp(self, strategy: "SupervisedTemplate", **kwargs: object) -> None:
        if isinstance(self.method, SI):
            self.method.consolidate()
            return
        # Not the strategy's loader, into which replay mixes earlier experiences.
        dataset = strategy.experience.dataset
        collate: Any = kwargs.get("collate_fn") or getattr(dataset, "collate_fn", None)
        loader = DataLoader(dataset, batch_size=strategy.train_mb_size, collate_fn=collate)
        self.method.consolidate(loader, forward=self.method._options.get("forward") or _forward)


def _forward(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """Call `model` as a strategy does: with the task labels, if it has a head for each."""
    from avalanche.models import avalanche_forward

    device = next(model.parameters()).device
    inputs, target, tasks = (batch[index].to(device) for index in (0, 1, -1))
    return avalanche_forward(model, inputs, tasks), target

"""An Avalanche plugin for the methods of `bs.continual`."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from backsweep import _torch
from backsweep.continual import AGEM, EWC, GEM, MAS, SI, LwF, Penalty, Replay
from backsweep.continual._evaluation._forward import unwrapped

if TYPE_CHECKING:
    from avalanche.training.templates import SupervisedTemplate

__all__ = ["PenaltyPlugin"]


class PenaltyPlugin:
    """Apply a method at each training step, and consolidate it after each experience.

    A penalty is added to the loss. `GEM` and `AGEM` project the gradient instead.

    Example:
        >>> from avalanche.training import Naive
        >>> model = nn.Linear(3, 2)
        >>> replay, adam = bs.continual.Replay(model), torch.optim.Adam(model.parameters())
        >>> strategy = Naive(model=model, optimizer=adam, plugins=[PenaltyPlugin(replay)])

    Args:
        method: any method of `bs.continual`, of the strategy's model and with its own options.
    """

    def __init__(self, method: Replay | LwF | GEM | AGEM | EWC | MAS | SI) -> None:
        if not isinstance(method, Replay | LwF | GEM | AGEM | EWC | MAS | SI):
            raise TypeError(
                f"method is a {type(method).__name__}, but must be a Replay, LwF, GEM, AGEM, EWC, "
                "MAS or SI from bs.continual, such as bs.continual.Replay(model)."
            )
        self.method = method
        self._earlier_tasks: list[int] = []  # that had a head before this experience
        if _has_task_heads(method.model) and not isinstance(method, Penalty):
            method._default_forward = _forward

    def after_train_dataset_adaptation(
        self, strategy: "SupervisedTemplate", **kwargs: object
    ) -> None:
        # The model adapts to the experience next.
        known = getattr(unwrapped(strategy.model), "known_train_tasks_labels", ())
        self._earlier_tasks = sorted(map(int, known))

    def before_backward(self, strategy: "SupervisedTemplate", **kwargs: object) -> None:
        method = self.method
        if unwrapped(method.model) is not unwrapped(strategy.model):
            raise ValueError(
                f"The {type(method).__name__} holds another model than the strategy trains, so it "
                "would have no effect. Give both the same model."
            )
        if isinstance(method, LwF):
            strategy.loss = strategy.loss + self._distillation(method, strategy.mbatch)
        elif not isinstance(method, GEM | AGEM):
            penalty = method.penalty()
            if isinstance(method, SI):
                # Other plugins clip or project `.grad` in `after_backward`, perhaps before us.
                penalty.register_hook(lambda _: _torch.after_backward(method.observe))
            strategy.loss = strategy.loss + penalty

    def after_backward(self, strategy: "SupervisedTemplate", **kwargs: object) -> None:
        if isinstance(self.method, GEM | AGEM):
            self.method.project()

    def after_update(self, strategy: "SupervisedTemplate", **kwargs: object) -> None:
        if isinstance(self.method, SI):
            self.method.update()

    def after_training_exp(self, strategy: "SupervisedTemplate", **kwargs: object) -> None:
        # Not the strategy's loader, into which replay mixes earlier experiences.
        method, dataset = self.method, strategy.experience.dataset
        collate: Any = kwargs.get("collate_fn") or getattr(dataset, "collate_fn", None)
        loader = DataLoader(dataset, batch_size=strategy.train_mb_size, collate_fn=collate)
        if isinstance(method, EWC | MAS):
            method.consolidate(loader, forward=method._options.get("forward") or _forward)
        else:
            method.consolidate(loader)

    def _distillation(self, lwf: LwF, batch: Any) -> Tensor | int:
        """With a head for each task, each earlier head is distilled on the new inputs."""
        if lwf._forward is not _forward:
            return lwf.penalty(batch)
        return sum(lwf.penalty((*batch[:-1], task)) for task in self._earlier_tasks)


def _has_task_heads(model: nn.Module) -> bool:
    from avalanche.models import MultiTaskModule

    return isinstance(unwrapped(model), MultiTaskModule)


def _forward(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """Call `model` as a strategy does: with the task labels, if it has a head for each."""
    device = next(model.parameters()).device
    inputs, target, tasks = (
        item.to(device) if isinstance(item, Tensor) else item for item in (*batch[:2], batch[-1])
    )
    return model(inputs, tasks) if _has_task_heads(model) else model(inputs), target

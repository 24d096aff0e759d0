"""What an output predicts: its loss, and the cotangents whose squared gradients make up a Fisher.

Tensors here are [..., C]: one position's output, and its target.
"""

import abc
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backsweep.continual._arguments import LossFunction
from backsweep.continual._evaluation._prediction import (
    IGNORED,
    Prediction,
    read_prediction,
    sums_to_one,
)
from backsweep.per_sample._graph import kind_of

_VIEWS = {"View", "UnsafeView", "Squeeze", "Unsqueeze", "Transpose", "Permute", "Select", "Slice"}
_MASKED_OUT = 500  # below the largest logit; Avalanche's heads mask with -1000


class Likelihood(abc.ABC):
    has_classes = False
    link = ""  # the operation that would turn its logits into probabilities

    def read(
        self, output: Any, target: Any, mask: Any, batch_dim: int, class_dim: int | None
    ) -> Prediction:
        self.check_link(output)
        prediction = read_prediction(output, target, mask, batch_dim, self.has_classes, class_dim)
        if prediction.target is not None:
            self.check(prediction.target[prediction.mask], prediction.output.shape[-1])
        return prediction

    def check_link(self, output: Any) -> None:
        node = getattr(output, "grad_fn", None)
        while node is not None and kind_of(node) in _VIEWS:
            node = node.next_functions[0][0]
        if node is not None and self.link and kind_of(node) == self.link:
            raise ValueError(
                f"The output comes from a {self.link.lower()}, but this likelihood needs logits. "
                "Pass forward= to leave that out, or a loss function as likelihood=."
            )

    def empirical_gradient(
        self, output: Any, target: Any, mask: Any, batch_dim: int, class_dim: int | None
    ) -> tuple[Tensor, Tensor]:
        """Return a tensor [B, ...] in the graph, and the gradient there of each sample's loss."""
        output, target, mask = self.read(output, target, mask, batch_dim, class_dim)
        if target is None:
            raise ValueError("The batch has no target. Have the loader yield (inputs, target).")
        return output, self.gradient(output.detach(), target) * mask.unsqueeze(-1)

    def check(self, target: Tensor, classes: int) -> None:
        if len(wrong := target[~((target >= 0) & (target <= 1))]):
            raise ValueError(
                f"The target holds {wrong[0].item()}, which is out of range for a probability. "
                "Give labels from 0 to 1, or check likelihood=."
            )

    @abc.abstractmethod
    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Return torch's usual loss for this likelihood, [...]."""

    @abc.abstractmethod
    def distillation(self, output: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        """Return how far `output` is from `teacher`, [...]: zero if they predict the same."""

    @abc.abstractmethod
    def gradient(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the gradient of the negative log-likelihood of `target`."""

    @abc.abstractmethod
    def sample(self, output: Tensor, uniform: Tensor) -> Tensor:
        """Return a target from the predicted distribution, given float64 noise in [0, 1), [...]."""

    @abc.abstractmethod
    def fisher_factor(self, output: Tensor, index: Tensor) -> Tensor:
        """Return column `index` [...] of an `L` [C, C] for which `L @ L.T` is the Fisher matrix."""


class Categorical(Likelihood):
    has_classes, link = True, "Softmax"

    def check(self, target: Tensor, classes: int) -> None:
        if target.is_floating_point():
            super().check(target, classes)
            if len(wrong := target[~sums_to_one(target, -1)]):
                raise ValueError(
                    f"A target sums to {wrong[0].sum().item():.4g} over its {classes} classes, but "
                    "probabilities sum to 1. Pass class_dim= if the classes are on another axis, "
                    "likelihood='bernoulli' for several labels at once, or a mask from forward= "
                    "for padding."
                )
        elif len(wrong := target[(target < 0) | (target >= classes)]):
            raise ValueError(
                f"The target holds the label {wrong[0].item()}, which is out of range for an "
                f"output with {classes} classes. Labels go from 0; {IGNORED} marks padding."
            )

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        logs = output.log_softmax(-1)
        if target.is_floating_point():
            return -(target * logs.masked_fill(target == 0, 0)).sum(-1)
        return -logs.gather(-1, target.unsqueeze(-1)).squeeze(-1)

    def distillation(self, output: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        absent = is_masked_out(teacher)
        new, old = (
            (logits / temperature).masked_fill(absent, -torch.inf).log_softmax(-1)
            for logits in (output, teacher)
        )
        return temperature**2 * (old.exp() * (old - new).masked_fill(absent, 0)).sum(-1)

    def gradient(self, output: Tensor, target: Tensor) -> Tensor:
        probabilities = output.softmax(-1)
        if target.is_floating_point():
            return probabilities * target.sum(-1, keepdim=True) - target
        # For a confident prediction, p - 1 would cancel and the sum of the others does not.
        others = probabilities.scatter(-1, target.unsqueeze(-1), 0)
        return others.scatter(-1, target.unsqueeze(-1), -others.sum(-1, keepdim=True))

    def sample(self, output: Tensor, uniform: Tensor) -> Tensor:
        levels = output.softmax(-1).cumsum(-1)
        drawn = uniform.to(levels).clamp(max=1 - 2**-24).unsqueeze(-1) * levels[..., -1:]
        return (levels[..., :-1] <= drawn).sum(-1)

    def fisher_factor(self, output: Tensor, index: Tensor) -> Tensor:
        chance = output.softmax(-1).gather(-1, index.unsqueeze(-1))
        return self.gradient(output, index) * chance.sqrt()


class Bernoulli(Likelihood):
    link = "Sigmoid"

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(output, target, reduction="none")[..., 0]

    def distillation(self, output: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        new, old = output / temperature, teacher / temperature
        return temperature**2 * (self.loss(new, old.sigmoid()) - self.loss(old, old.sigmoid()))

    def gradient(self, output: Tensor, target: Tensor) -> Tensor:
        return (1 - target) * output.sigmoid() - target * (-output).sigmoid()

    def sample(self, output: Tensor, uniform: Tensor) -> Tensor:
        return (uniform.logit().to(output).unsqueeze(-1) < output).to(output)

    def fisher_factor(self, output: Tensor, index: Tensor) -> Tensor:
        return ((functional.logsigmoid(output) + functional.logsigmoid(-output)) / 2).exp()


class Gaussian(Likelihood):
    """With unit variance."""

    def check(self, target: Tensor, classes: int) -> None:
        if not target.isfinite().all():
            raise ValueError("The target is not finite. Have forward= return a mask for the gaps.")

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square().squeeze(-1)  # as `mse_loss`, without the half

    def distillation(self, output: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        return self.loss(output, teacher)

    def gradient(self, output: Tensor, target: Tensor) -> Tensor:
        return output - target

    def sample(self, output: Tensor, uniform: Tensor) -> Tensor:
        noise: Tensor = torch.special.ndtri(uniform.clamp(min=2**-54))
        return output + noise.to(output).unsqueeze(-1)

    def fisher_factor(self, output: Tensor, index: Tensor) -> Tensor:
        return torch.ones_like(output)


class UserLoss:
    """The user's loss function in place of a likelihood. It has no distribution to draw from."""

    has_classes = False

    def __init__(self, function: LossFunction) -> None:
        self.function = function

    def read(
        self, output: Any, target: Any, mask: Any, batch_dim: int, class_dim: int | None
    ) -> Prediction:
        """Return the losses, as the output of a prediction."""
        losses = self.function(output, target)
        if not (isinstance(losses, Tensor) and losses.ndim):
            raise ValueError(
                "The likelihood must return a loss for each sample. Use reduction='none'."
            )
        return read_prediction(losses, None, mask, batch_dim if losses.ndim > 1 else 0, False)

    def empirical_gradient(
        self, output: Any, target: Any, mask: Any, batch_dim: int, class_dim: int | None
    ) -> tuple[Tensor, Tensor]:
        losses = self.read(output, target, mask, batch_dim, class_dim).output
        return losses, torch.ones_like(losses)

    def loss(self, losses: Tensor, target: None) -> Tensor:
        return losses.squeeze(-1)


def is_masked_out(logits: Tensor) -> Tensor:
    """Return which classes the model rules out, as a head does with a large negative constant."""
    return logits <= logits.amax(-1, keepdim=True) - _MASKED_OUT


_NAMED = {"categorical": Categorical(), "bernoulli": Bernoulli(), "gaussian": Gaussian()}


def read_likelihood(likelihood: str | LossFunction) -> Likelihood | UserLoss:
    if callable(likelihood):
        return UserLoss(likelihood)
    if not isinstance(likelihood, str) or likelihood not in _NAMED:
        raise ValueError(
            f"likelihood is {likelihood!r}, but must be one of {tuple(_NAMED)}, or a function "
            "from (output, target) to each sample's loss."
        )
    return _NAMED[likelihood]

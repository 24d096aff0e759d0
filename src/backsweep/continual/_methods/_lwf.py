"""Learning without forgetting: distil the model as it was, on the new task's inputs."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from backsweep._dynamo import dynamo_disabled
from backsweep.continual import _arguments as arguments
from backsweep.continual._arguments import Forward, LossFunction
from backsweep.continual._evaluation._batches import copied
from backsweep.continual._evaluation._class_axis import ClassAxis
from backsweep.continual._evaluation._forward import (
    isolated_eval,
    isolated_training,
    named_parameters,
    predict,
    unwrapped,
    zero_loss,
)
from backsweep.continual._evaluation._likelihoods import Likelihood, UserLoss
from backsweep.continual._evaluation._prediction import (
    Prediction,
    masked_mean,
    padded,
    padded_axis,
    read_prediction,
)
from backsweep.continual._methods import _checkpoint as checkpoint
from backsweep.continual._methods import _teacher
from backsweep.continual._methods._penalty import check_finite, leading_block
from backsweep.continual._methods._runner import ModelRunner, checked_options


class LwF(ModelRunner):
    """Learning without forgetting: on new inputs, keep the outputs that the model used to give.

    The *teacher* is the model as it was last consolidated. Choose this if no sample may be stored
    and the tasks' inputs are alike. It keeps a copy of the weights, and runs the model twice more.

    Example:
        >>> model = nn.PReLU(init=1.0)
        >>> lwf = bs.continual.LwF(model, likelihood="gaussian")
        >>> lwf.consolidate()  # after each task
        >>> model.weight.data += 0.5  # as the next task's training would
        >>> lwf.penalty(torch.tensor([[-4.0]])).item()  # to add to that batch's loss
        4.0

    Args:
        model: the module to be trained.
        strength: multiplies the penalty.
        temperature: divides both models' logits, so that unlikely classes count for more.
        likelihood: as for `fisher`. For logits, the penalty is `temperature ** 2` times the mean
            Kullback-Leibler divergence, `KL(teacher || model)`; for `"gaussian"` it is `mse_loss`.
            A function is given the teacher's output as its target.
        forward: as for `fisher`. It runs for the model, and for the teacher.
        batch_dim: the axis of the samples in the output.
        class_dim: as for `fisher`.

    Attributes:
        tasks: how many have been consolidated.

    References:
        - Li and Hoiem, "Learning without Forgetting", ECCV, 2016.
        - Hinton, Vinyals and Dean, "Distilling the Knowledge in a Neural Network", arXiv, 2015.
    """

    _METHOD = "LwF"

    def __init__(
        self,
        model: nn.Module,
        strength: float = 1.0,
        temperature: float = 2.0,
        *,
        likelihood: str | LossFunction = "categorical",
        forward: Forward | None = None,
        batch_dim: int = 0,
        class_dim: int | None = None,
    ) -> None:
        super().__init__(model, checked_options(likelihood, forward, batch_dim, class_dim))
        self.strength, self.temperature = _checked_numbers(strength, temperature)
        self.tasks = 0
        self._teacher: dict[str, Tensor] = {}
        self._attributes: _teacher.Attributes = {}
        self._class_dim: int | None = None  # as a batch has shown it

    def consolidate(self, loader: Iterable[object] | None = None) -> None:
        """End a task: the model becomes the teacher. If it raises, nothing has changed.

        Args:
            loader: the task's batches. They are read only until one shows the class axis.
        """
        model, classes = self._checked_model(), self._classes(None)
        check_finite({"value": named_parameters(model)}, "Go back to an earlier checkpoint.")
        if loader is not None:
            arguments.check_loader(loader)
            with isolated_eval(model):
                batches = classes.map(lambda batch: self._predict(batch, classes), loader)
                arguments.check_not_empty(next(batches, None) is not None)
        self._teacher, self._attributes = _teacher.snapshot(model), _teacher.attributes_of(model)
        self.tasks += 1
        self._class_dim = self._class_dim if classes.dim is None else classes.dim

    @dynamo_disabled
    def penalty(self, batch: object) -> Tensor:
        """Return how far the model's outputs are from the teacher's, to add to the task's loss.

        It is zero before the first task is consolidated. Outputs that the teacher lacks are free.
        Both start from a reset, and leave no trace on the model's buffers or carried state.

        Args:
            batch: `inputs` or `(inputs, target, ...)`, or what `forward` takes. A target serves
                only to show the padding and the class axis.
        """
        model, likelihood = unwrapped(self.model), self._likelihood
        if not self.tasks:
            return zero_loss(model)
        with _teacher.with_attributes(model, self._attributes):
            old = _teacher.teacher_output(self._teacher, model, batch, self._forward)
        classes = self._classes(self._class_dim)
        with isolated_training(model):
            ((new, target, mask, axis),) = classes.map(lambda b: self._predict(b, classes), [batch])
        self._class_dim = classes.dim
        if isinstance(new, PackedSequence):
            (new, target, mask), old = padded(new, target, mask), padded(old, None, None)[0]
            batch_dim, axis = 0, padded_axis(axis)
        else:
            batch_dim = self._batch_dim
        new, mask = _shared_outputs(new, old, mask)
        if isinstance(likelihood, UserLoss):
            self._check_has_old_outputs(~old.isnan().any())
            _check_is_least_at_its_target(likelihood, old)
            losses, _, live = likelihood.read(new, old, mask, batch_dim, axis)
            return self.strength * losses.sum() / live.sum().clamp(min=1)
        student, teacher = (
            read_prediction(output, target, mask, batch_dim, likelihood.has_classes, axis)
            for output in (new, old)
        )
        return self.strength * self._distillation(likelihood, student, teacher.output)

    def state_dict(self) -> dict[str, object]:
        """Return a copy of the teacher, with the constructor's numbers and options."""
        return self._header() | {
            "strength": float(self.strength),
            "temperature": float(self.temperature),
            "tasks": self.tasks,
            "class_dim": self._class_dim,
            "teacher": {name: tensor.clone() for name, tensor in self._teacher.items()},
            "attributes": copy.deepcopy(self._attributes),
        }

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Restore a checkpoint. Its options replace the constructor's, except for functions.

        Args:
            state: what `state_dict` returned. If it does not fit, this raises and changes nothing.
        """
        model = self._checked_model()
        saved = checkpoint.read(state, self._METHOD, model, self.state_dict())
        options = self._restored_options(saved)
        teacher = {name: tensor.clone() for name, tensor in saved["teacher"].items()}
        _teacher.check_fits(teacher, model)
        weights = {name: teacher[name] for name in teacher.keys() & named_parameters(model)}
        check_finite({"value": weights}, "The checkpoint is damaged. Load an earlier one.")
        self.strength, self.temperature = _checked_numbers(saved["strength"], saved["temperature"])
        self._options, self._teacher = options, teacher
        self._attributes = copy.deepcopy(saved["attributes"])
        self.tasks, self._class_dim = saved["tasks"], saved["class_dim"]

    def _classes(self, shown: int | None) -> ClassAxis:
        given = self._options["class_dim"]
        return ClassAxis(shown if given is None else given, self._batch_dim)

    def _predict(self, batch: Any, classes: ClassAxis) -> tuple[Any, Any, Any, int | None]:
        """Return the output, the labels if there are any, the mask and the class axis."""
        likelihood = self._likelihood
        output, target, mask = predict(unwrapped(self.model), copied(batch), self._forward)
        axis = classes.find(output, target, mask) if likelihood.has_classes else classes.dim
        if isinstance(likelihood, Likelihood):
            likelihood.check_link(output)
        values = target.data if isinstance(target, PackedSequence) else target
        is_labels = isinstance(values, Tensor) and not values.is_floating_point()
        labels = target if is_labels and likelihood.has_classes else None
        is_soft = isinstance(output, Tensor) and getattr(target, "shape", None) == output.shape
        if is_soft and likelihood.has_classes:  # They may be a regression's targets.
            likelihood.read(output, target, mask, self._batch_dim, axis)
        read_prediction(output, labels, mask, self._batch_dim, likelihood.has_classes, axis)
        return output, labels, mask, axis

    def _distillation(self, likelihood: Likelihood, student: Prediction, old: Tensor) -> Tensor:
        new, _, live = student
        if _teacher.added_parameters(self._teacher, self.model):
            is_added = old.isnan()
            self._check_has_old_outputs((live & ~is_added.all(-1)).any() | ~live.any())
            live = live & ~is_added.all(-1)
            old = old.masked_fill(is_added, -torch.inf).masked_fill(~live.unsqueeze(-1), 0)
        return masked_mean((likelihood.distillation(new, old, self.temperature), live))

    def _check_has_old_outputs(self, has_any: Tensor) -> None:
        if (added := _teacher.added_parameters(self._teacher, self.model)) and not has_any:
            raise ValueError(
                f"The output depends on parameters that the teacher lacks, such as {added[0]}, so "
                "there is nothing to compare it with. Have forward= return the outputs of the "
                "earlier tasks' heads. A part that all tasks use must be there at consolidate()."
            )


def _checked_numbers(strength: object, temperature: object) -> tuple[float, float]:
    if temperature == 0:
        raise ValueError("temperature must be above zero. At 1 the logits stay as they are.")
    check = arguments.check_number
    return check("strength", strength), check("temperature", temperature)


def _shared_outputs(new: Tensor, old: Tensor, mask: Any) -> tuple[Tensor, Any]:
    """Return the part of the model's output, and of its mask, that the teacher's has too."""
    if new.ndim != old.ndim or leading_block(new, old).shape != old.shape:
        raise ValueError(
            f"The output has shape {list(new.shape)}, but the teacher's has {list(old.shape)}. A "
            "head may only grow. Call consolidate() to make the model as it is now the teacher."
        )
    has_all_axes = isinstance(mask, Tensor) and mask.shape == new.shape
    return leading_block(new, old), leading_block(mask, old) if has_all_axes else mask


def _check_is_least_at_its_target(loss: UserLoss, old: Tensor) -> None:
    """A loss that reads its target as labels would take the teacher's logits for probabilities."""
    slopes = []
    with torch.inference_mode(False), torch.enable_grad():
        target = old.nan_to_num(0, 0, 0)
        ramp = torch.linspace(1, 2, target.numel(), device=old.device).view_as(target)
        for point in target.clone(), target + (ramp * (1 + target.abs())).to(target):
            total = loss.function(point.requires_grad_(), target).sum()
            slopes.append(torch.autograd.grad(total, point)[0].nan_to_num(0).abs().sum())
    if slopes[0] > 0.02 * slopes[1]:
        raise ValueError(
            "LwF calls likelihood(output, teacher_output), which must be least where the two are "
            "equal. This one is not: it may expect labels. Pass likelihood='categorical', "
            "'bernoulli' or 'gaussian', or a distance between two outputs."
        )

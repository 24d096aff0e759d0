"""Synaptic intelligence: importance as a path integral along the training trajectory.

A parameter's share in the fall of the task's loss is the sum, over steps, of minus the task's
gradient times the step that was taken. The penalty's gradient is known, so it can be left out.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from backsweep import _torch
from backsweep.continual._arguments import check_number
from backsweep.continual._evaluation._forward import named_parameters
from backsweep.continual._methods._penalty import Penalty, leading_block, overlaid, snapshot
from backsweep.per_sample.jacobian._real_view import as_real, partwise

_LARGEST_WEIGHT = 64  # that the penalty may have in a loss before it is taken for a loss scale
_PASS_THE_SCALE = (
    "With a GradScaler, pass loss_scale=scaler.get_scale() before scaler.update(); else pass "
    "loss_scale=1."
)
_CHANGED = (
    ".grad has changed since the last backward pass, as clipping and some optimisers make it, so "
    "SI cannot tell the task's gradient. Call si.observe() in each step, once .grad holds that and "
    "the penalty's, and before anything else changes it."
)


class SI(Penalty):
    """Synaptic intelligence: a penalty whose importance is `path / (movement ** 2 + damping)`.

    It is gathered during training, so choose it if a task's data cannot be read again.

    Example:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> si, optimiser = bs.continual.SI(model), torch.optim.SGD(model.parameters(), lr=0.1)
        >>> (model(torch.ones(1)) + si.penalty()).backward()
        >>> optimiser.step()
        >>> si.update()  # after each step
        >>> si.consolidate()  # after each task
        >>> si.importance  # 0.1 / (0.1**2 + 0.1)
        {'weight': tensor([[0.9091]])}

    Args:
        model: the module to be trained.
        strength: multiplies the penalty.
        damping: bounds the importance of a parameter that has hardly moved in a task.
        decay: as for `EWC`. By default importance adds up, and the anchor is the latest.

    Attributes:
        path: by parameter name, the sum over this task's steps of `-gradient * step`.

    References:
        Zenke, Poole and Ganguli, "Continual Learning Through Synaptic Intelligence", ICML, 2017.
    """

    _METHOD = "SI"
    _NUMBERS = *Penalty._NUMBERS, "damping", "_steps"
    _TABLES = *Penalty._TABLES, "path", "_start", "_previous"
    _gradients: dict[str, Tensor] | None  # the task's, once this step has been observed
    _is_unscaled = False  # whether this task's last step is known to have had no loss scale
    _left_out: Tensor | None = None  # the number of steps that looked scaled on a GPU
    _hooks: Sequence[RemovableHandle] = ()  # that see this step's later backward passes

    def __init__(
        self,
        model: nn.Module,
        strength: float = 1.0,
        damping: float = 0.1,
        decay: float | None = 1.0,
    ) -> None:
        super().__init__(model, strength, decay)
        self.damping = check_number("damping", damping)
        self._begin_task()

    def penalty(self) -> Tensor:
        self._track_parameters()
        result = super().penalty()
        if torch.is_grad_enabled():  # Its backward pass tells what `.grad` holds, and when.
            anchored = [p for _, p in self._consolidated() if p.requires_grad]
            result = result if result.requires_grad else result.requires_grad_().clone()
            result.register_hook(functools.partial(self._on_backward, anchored[:1]))
        return result

    @torch.no_grad()
    def observe(self, loss_scale: float | None = None) -> None:
        """Take the task's gradient from `.grad` now. Call it before you clip or project `.grad`.

        Args:
            loss_scale: a `GradScaler`'s scale for this step, once it has been taken out of `.grad`.
        """
        if self._weight is None and self._was_differentiated and self.tasks:
            raise RuntimeError(
                "SI cannot tell the penalty's share of .grad, because it did not get there by an "
                "ordinary backward pass. Call si.penalty().backward() apart from the rest."
            )
        weight, is_scaled = self._weight, self._find_scale(loss_scale)
        parameters = self._track_parameters()
        dense = {name: p.grad.to_dense() for name, p in parameters.items() if p.grad is not None}
        if not dense:
            raise RuntimeError("No parameter has a .grad. Call si.update() before zero_grad().")
        gradients = {name: g.to(self.path[name], copy=True) for name, g in dense.items()}
        factor = -self.strength / (loss_scale or 1)
        for name, _ in self._consolidated():
            if weight is not None and name in gradients:
                anchor = self.anchor[name]
                distance = leading_block(self._previous[name], anchor) - anchor
                pull = as_real(self.importance[name]) * as_real(distance)
                gradient = as_real(leading_block(gradients[name], anchor))
                gradient.addcmul_(pull, weight.to(pull), value=factor)
        if is_scaled is not None:
            before = 0 if self._left_out is None else self._left_out.to(is_scaled.device)
            self._left_out = is_scaled + before
            for gradient in gradients.values():
                gradient.masked_fill_(is_scaled.to(gradient.device), 0)
        self._gradients = gradients

    @torch.no_grad()
    def update(self, loss_scale: float | None = None) -> None:
        """Account for the optimiser's last step. Call it after each, before `zero_grad`.

        Args:
            loss_scale: as for `observe`, unless that was called.
        """
        if self._gradients is None:
            versions = self._grad_versions()  # A GradScaler's unscaling leaves them as they are.
            if versions and self._versions not in (None, versions):
                raise RuntimeError(_CHANGED)
            self.observe(loss_scale)
        assert self._gradients is not None
        for name, parameter in self._track_parameters().items():
            if name in self._gradients:
                step = parameter - self._previous[name]
                self.path[name] -= partwise(_change_in_loss, self._gradients[name], step)
            self._previous[name].copy_(parameter)
        self._steps += 1
        self._begin_step()

    def consolidate(self, loader: Iterable[object] | None = None) -> None:
        """End a task: add its importance, and anchor the model. A negative `path` counts as zero.

        Args:
            loader: is not read. It lets `SI` stand in for `EWC`.
        """
        if not self._steps:
            raise RuntimeError("SI has seen no step. Call si.update() after each optimiser step.")
        left_out, self._left_out = self._left_out, None
        if left_out:
            raise ValueError(
                f"In {int(left_out)} steps the penalty had a weight above {_LARGEST_WEIGHT} in the "
                f"loss, so they were left out of the path. {_PASS_THE_SCALE} To end this task "
                "without those steps, call consolidate() again."
            )
        task = {}
        for name, parameter in self._track_parameters().items():
            movement = parameter.detach() - self._start[name]
            task[id(parameter)] = partwise(self._importance_of, self.path[name], movement)
        self._add_task(task)
        self._begin_task()

    def state_dict(self) -> dict[str, object]:
        state = super().state_dict()
        return state | {"left_out": int(self._left_out)} if self._left_out else state

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        super().load_state_dict(state)
        self._is_unscaled = False
        self._left_out = torch.tensor(state["left_out"]) if "left_out" in state else None
        self._begin_step()

    def _importance_of(self, path: Tensor, movement: Tensor) -> Tensor:
        denominator = movement.square() + self.damping
        return torch.where(denominator == 0, 0, path.clamp(min=0) / denominator)

    def _begin_task(self) -> None:
        self.path: dict[str, Tensor] = {}
        self._start: dict[str, Tensor] = {}
        self._previous: dict[str, Tensor] = {}
        self._steps, self._is_unscaled = 0, False
        self._begin_step()
        self._track_parameters()

    def _begin_step(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = ()
        self._weight: Tensor | None = None  # of the penalty's gradient in `.grad`
        self._was_differentiated = False
        self._versions: list[int] | None = None  # of each `.grad`, as the backward pass left it
        self._gradients = None

    def _on_backward(self, anchored: list[nn.Parameter], weight: Tensor) -> None:
        if not self._was_differentiated:
            self._resynchronise()
        self._was_differentiated = True
        if all(map(_torch.will_accumulate, anchored)) and _torch.is_plain(weight):
            is_new = self._weight is None or all(parameter.grad is None for parameter in anchored)
            self._weight = weight.detach() + (0 if is_new else self._weight)  # type: ignore[operator]
            _torch.after_backward(self._note_versions)

    def _note_versions(self) -> None:
        self._versions = self._grad_versions()
        trained = (parameter for parameter in self.model.parameters() if parameter.requires_grad)
        self._hooks = self._hooks or [
            parameter.register_post_accumulate_grad_hook(self._on_later_backward)
            for parameter in trained
        ]

    def _on_later_backward(self, _: Tensor) -> None:
        if self._versions is not None:
            self._versions = None
            _torch.after_backward(self._note_versions)

    @torch.no_grad()
    def _resynchronise(self) -> None:
        """Weights that were loaded or drawn anew since the last step have not taken one."""
        for name, parameter in self._track_parameters().items():
            self._previous[name].copy_(parameter)
            if not self._steps:
                self._start[name].copy_(parameter)

    def _grad_versions(self) -> list[int]:
        return [_torch.version(p.grad) for p in self.model.parameters() if p.grad is not None]

    def _find_scale(self, loss_scale: float | None) -> Tensor | None:
        """Raise if the penalty's weight looks like a loss scale that was not passed.

        Reading it waits for a GPU. So after a task's first step, whether it does is returned.
        """
        if loss_scale is not None:
            self._is_unscaled = False
        if loss_scale is not None or self._weight is None:
            return None
        is_scaled = self._weight.abs() > _LARGEST_WEIGHT
        if self._is_unscaled and not is_scaled.is_cpu:
            return is_scaled
        if is_scaled:
            weight = float(self._weight)
            raise ValueError(
                f"The penalty had a weight of {weight:g} in the loss. {_PASS_THE_SCALE}"
            )
        self._is_unscaled = True
        return None

    @torch.inference_mode(False)
    def _track_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that this task trains, with room for any that are new or moved."""
        named = named_parameters(self.model).items()
        parameters = {name: p for name, p in named if p.requires_grad or name in self.path}
        for name, parameter in parameters.items():
            path = self.path.get(name)
            if path is not None and path.is_complex() != parameter.is_complex():
                path = None  # It was replaced.
            if path is None or (path.shape, path.device) != (parameter.shape, parameter.device):
                has_grown = path is not None and leading_block(parameter, path).shape == path.shape
                now = snapshot(parameter)
                blanks = torch.zeros_like(now), now, now.clone()
                for table, blank in zip(
                    (self.path, self._start, self._previous), blanks, strict=True
                ):
                    table[name] = overlaid(table[name] if has_grown else None, blank)
        return parameters


def _change_in_loss(gradient: Tensor, step: Tensor) -> Tensor:
    """A step that was skipped for an overflow counts for nothing."""
    return torch.where(step == 0, 0, gradient * step)

"""A quadratic penalty that holds each parameter near an anchor, by its importance.

The penalties of separate tasks add up to one quadratic. Its anchor is the mean of theirs, weighted
by importance, and what remains is a constant. So one term stands for any number of tasks.
"""

import abc
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from backsweep.continual._arguments import check_number
from backsweep.continual._evaluation._forward import named_parameters, unwrapped, zero_loss
from backsweep.continual._methods import _checkpoint as checkpoint
from backsweep.per_sample.jacobian._real_view import as_real, partwise


def snapshot(parameter: Tensor) -> Tensor:
    return parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32), copy=True)


def leading_block(tensor: Tensor, old: Tensor) -> Tensor:
    """Return the part of `tensor` that was there when it had the shape of `old`."""
    return tensor if tensor.shape == old.shape else tensor[tuple(map(slice, old.shape))]


def overlaid(old: Tensor | None, new: Tensor) -> Tensor:
    """Return `new`, with its old part overwritten by `old`."""
    if old is not None:
        leading_block(new, old).copy_(old)
    return new


class Penalty(abc.ABC):
    """The base of `EWC`, `MAS` and `SI`, for annotations: a quadratic pull towards an anchor.

    Example:
        >>> method: bs.continual.Penalty = bs.continual.EWC(nn.Linear(2, 2))
        >>> method.tasks, method.penalty()
        (0, tensor(0.))

    Args:
        model: the module to be trained.
        strength: multiplies the penalty.
        decay: with None, each task keeps its own anchor. With a number from 0 to 1, `consolidate`
            multiplies the earlier importance by it, and the anchor is the latest.

    Attributes:
        importance: by parameter name, summed over the tasks. A complex parameter's is complex, and
            each of its parts weighs that part of the distance.
        anchor: by parameter name, the values that the penalty pulls towards.
        tasks: how many have been consolidated.
    """

    _METHOD: ClassVar[str]
    _NUMBERS: ClassVar[tuple[str, ...]] = "strength", "decay", "tasks"
    _TABLES: ClassVar[tuple[str, ...]] = "importance", "anchor", "_offset"

    def __init__(self, model: nn.Module, strength: float, decay: float | None) -> None:
        unwrapped(model)
        self.model, self.strength = model, check_number("strength", strength)
        self.decay = None if decay is None else check_number("decay", decay, 1)
        self.tasks = 0
        self.importance: dict[str, Tensor] = {}
        self.anchor: dict[str, Tensor] = {}
        self._offset: dict[str, Tensor] = {}

    @abc.abstractmethod
    def consolidate(self, loader: Iterable[object]) -> None:
        """End a task: add its importance, and anchor the model. If it raises, nothing has changed.

        Args:
            loader: the task's batches.
        """

    def penalty(self) -> Tensor:
        """Return `strength / 2 * sum(importance * (p - anchor) ** 2)`, to add to the loss.

        It is zero before the first task is consolidated. Rows and parameters that were added after
        the last one are free.
        """
        terms = []
        for name, parameter in self._consolidated():
            distance = leading_block(parameter, self.anchor[name]) - self.anchor[name]
            terms.append(_quadratic(self.importance[name], distance) + self._offset[name])
        if not terms:
            return zero_loss(self.model)
        return torch.stack([term.to(terms[0].device) for term in terms]).sum() * (self.strength / 2)

    def forget(self, name: str) -> None:
        """Drop a part of the penalty, as when a head is replaced.

        Args:
            name: of a parameter, or of a submodule.
        """
        tables = [getattr(self, table) for table in self._TABLES]
        found = [(t, key) for t in tables for key in t if f"{key}.".startswith(f"{name}.")]
        if not found:
            raise ValueError(f"Nothing is stored for {name!r}. Pass a name from .importance.")
        for table, key in found:
            del table[key]

    def state_dict(self) -> dict[str, object]:
        """Return a copy of the state and the options, for `torch.load(weights_only=True)`."""
        state = checkpoint.header(self._METHOD, self.model)
        state |= {name.lstrip("_"): _plain(getattr(self, name)) for name in self._NUMBERS}
        return state | {name.lstrip("_"): _copied(getattr(self, name)) for name in self._TABLES}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Restore a checkpoint. Its options replace the constructor's, except for functions.

        Args:
            state: what `state_dict` returned.

        Raises:
            ValueError: if it is from another method or model, or damaged. Nothing has changed then.
        """
        names = {name.lstrip("_"): name for name in (*self._NUMBERS, *self._TABLES)}
        saved = checkpoint.read(state, self._METHOD, self.model, names)
        tables = {name: _copied(saved[name.lstrip("_")]) for name in self._TABLES}
        check_finite(tables, "The checkpoint is damaged. Load an earlier one.")
        for name, parameter in named_parameters(self.model).items():
            stored = (tables[kind].get(name) for kind in self._TABLES if kind != "_offset")
            if any(t is not None and t.is_complex() != parameter.is_complex() for t in stored):
                raise ValueError(
                    f"The checkpoint is from another model: {name} is real in one and complex in "
                    "the other. Build the model as it was saved, load, and then change it."
                )
        vars(self).update({name: saved[key] for key, name in names.items()} | tables)

    def _consolidated(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the consolidated parameters, having moved what is stored to their devices."""
        parameters = named_parameters(self.model)
        for name, anchor in self.anchor.items():
            parameter = parameters.get(name)
            if (
                parameter is None
                or parameter.ndim != anchor.ndim
                or any(new < old for new, old in zip(parameter.shape, anchor.shape, strict=True))
            ):
                found = "is gone" if parameter is None else f"has shape {list(parameter.shape)}"
                raise ValueError(
                    f"{name} was consolidated with shape {list(anchor.shape)}, but now {found}. "
                    f"Parameters may only grow. If it was replaced, call .forget({name!r})."
                )
            if anchor.is_complex() != parameter.is_complex():
                raise ValueError(
                    f"{name} was consolidated as {anchor.dtype}, but now is {parameter.dtype}. "
                    f"It must stay real, or complex. If it was replaced, call .forget({name!r})."
                )
            if anchor.device != parameter.device:
                with torch.inference_mode(False):
                    for table in self.importance, self.anchor, self._offset:
                        table[name] = table[name].to(parameter.device)
            yield name, parameter

    @torch.inference_mode(False)
    def _add_task(self, task: Mapping[int, Tensor]) -> None:
        """Add a task, given its importance for the id of each parameter."""
        known, importance, anchor, offset = dict(self._consolidated()), {}, {}, {}
        for name, parameter in named_parameters(self.model).items():
            if not (id(parameter) in task or name in known):
                continue
            now = anchor[name] = snapshot(parameter)
            old = overlaid(self.importance.get(name), torch.zeros_like(now))
            new = task.get(id(parameter), torch.zeros_like(now)).to(now)
            importance[name] = new + old * (1 if self.decay is None else self.decay)
            offset[name] = as_real(now).new_zeros(())
            if self.decay is None and name in known:
                before = overlaid(self.anchor[name], now.clone())
                share = partwise(lambda a, b: (a / b).nan_to_num_(1), new, importance[name])
                anchor[name] = partwise(torch.lerp, before, now, share)
                rest = _quadratic(partwise(torch.mul, old, share), now - before)
                offset[name] = self._offset[name] + rest
        tables = {"importance": importance, "anchor": anchor, "_offset": offset}
        check_finite(tables, "Training has diverged. Go back to an earlier checkpoint.")
        vars(self).update(tables, tasks=self.tasks + 1)


def _quadratic(importance: Tensor, distance: Tensor) -> Tensor:
    return (as_real(importance) * as_real(distance).square()).sum()


def _plain(number: Any) -> float | None:
    """NumPy's numbers do not load with `weights_only=True`."""
    return number if number is None or type(number) is int else float(number)


def _copied(table: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in table.items()}


def check_finite(tables: Mapping[str, Mapping[str, Tensor]], remedy: str) -> None:
    for kind, table in tables.items():
        for name, tensor in table.items():
            if not tensor.isfinite().all():
                raise ValueError(f"The {kind.lstrip('_')} of {name} is not finite. {remedy}")

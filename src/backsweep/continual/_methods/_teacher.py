"""The model as it was: its own code, run on its old parameters, buffers and plain attributes.

A deep copy would not do. Closures in it would go on reading the live model, and a checkpoint could
not hold it.
"""

import contextlib
import copy
import enum
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from backsweep import _torch
from backsweep.continual._arguments import Forward
from backsweep.continual._evaluation import _batches as batches
from backsweep.continual._evaluation._axis_probe import BatchRunner
from backsweep.continual._evaluation._forward import isolated_eval, named_parameters, predict

Attributes: TypeAlias = dict[str, dict[str, Any]]  # by the name of the module, and then their own


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    """Return copies of the parameters, and of the buffers that a `state_dict` has."""
    saved = model.state_dict(keep_vars=True)
    buffers = {_torch.uncompiled_name(n): b for n, b in model.named_buffers() if n in saved}
    with torch.inference_mode(False):
        return {n: t.detach().clone() for n, t in (buffers | named_parameters(model)).items()}


def attributes_of(model: nn.Module) -> Attributes:
    """Return copies of the attributes by which a model may count or mask its classes."""
    found: Attributes = {}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if not name.startswith("_") and name != "training":
                with contextlib.suppress(TypeError), torch.inference_mode(False):
                    plain = _plain_copy(value)
                    found.setdefault(_torch.uncompiled_name(f"{path}."), {})[name] = plain
    return found


@contextlib.contextmanager
def with_attributes(model: nn.Module, attributes: Attributes) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            live, saved = vars(module), attributes.get(_torch.uncompiled_name(f"{path}."), {})
            stack.callback(live.update, now := {name: live[name] for name in saved.keys() & live})
            for name, value in now.items():
                old = copy.copy(saved[name])
                is_moved = isinstance(old, Tensor) and isinstance(value, Tensor)
                live[name] = old.to(value.device) if is_moved else old
        yield


def _plain_copy(value: Any) -> Any:
    """Raise TypeError for all but numbers, text, collections of those, and masks or indices."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, numbers.Integral) and not isinstance(value, enum.Enum):
        return int(value)
    if type(value) in (list, tuple, set):
        return type(value)(map(_plain_copy, value))
    if type(value) is Tensor and not (value.is_floating_point() or value.is_complex()):
        return value.clone()
    raise TypeError


def check_fits(teacher: Mapping[str, Tensor], model: nn.Module) -> None:
    """Raise unless the model has only grown."""
    tensors = _tensors_of(model)
    for name, old in teacher.items():
        new = tensors[name][1] if name in tensors else None
        if new is None or (isinstance(new, nn.Parameter) and not _has_grown(old, new)):
            found = "is gone" if new is None else f"is {new.dtype} of shape {list(new.shape)}"
            raise ValueError(
                f"{name} was consolidated as {old.dtype} of shape {list(old.shape)}, but now "
                f"{found}. Parameters may only grow. Put it back, or call consolidate() to make "
                "the model as it is now the teacher."
            )


def added_parameters(teacher: Mapping[str, Tensor], model: nn.Module) -> list[str]:
    return [name for name in named_parameters(model) if name not in teacher]


def teacher_output(
    teacher: dict[str, Tensor], model: nn.Module, batch: Any, forward: Forward | None
) -> Any:
    """Return the old model's output. It is NaN where it depends on an added parameter."""
    check_fits(teacher, model)
    given = {}
    with isolated_eval(model):
        for name, (path, live) in _tensors_of(model).items():
            is_parameter = isinstance(live, nn.Parameter)
            if name in teacher:
                teacher[name] = teacher[name].to(live.device)  # Once, if the model has moved.
                given[f"model.{path}"] = teacher[name].to(live.dtype, copy=not is_parameter)
            elif is_parameter and (live.is_floating_point() or live.is_complex()):
                given[f"model.{path}"] = torch.full_like(live, torch.nan)
        runner = BatchRunner(model, lambda batch: predict(model, batch, forward)[0])
        output = torch.func.functional_call(runner, given, (batches.map_batch(_constant, batch),))
        if isinstance(output, Tensor | PackedSequence):
            _check_is_independent(batches.values_of(output), model)
        return batches.map_batch(_constant, output)


def _tensors_of(model: nn.Module) -> dict[str, tuple[str, Tensor]]:
    named = *model.named_parameters(), *model.named_buffers()
    return {_torch.uncompiled_name(path): (path, tensor) for path, tensor in named}


def _has_grown(old: Tensor, new: Tensor) -> bool:
    is_alike = old.ndim == new.ndim and old.is_complex() == new.is_complex()
    return is_alike and all(a <= b for a, b in zip(old.shape, new.shape, strict=True))


def _constant(leaf: batches.Leaf) -> batches.Leaf:
    return batches.with_values(leaf, batches.values_of(leaf).detach().clone())


def _check_is_independent(output: Tensor, model: nn.Module) -> None:
    """Code that holds a parameter itself, and not its module, has read the live value."""
    named = {name: p for name, p in named_parameters(model).items() if p.requires_grad}
    if output.requires_grad and named:
        ones = torch.ones_like(output)
        found = torch.autograd.grad(output, list(named.values()), ones, allow_unused=True)
        for name in (name for name, each in zip(named, found, strict=True) if each is not None):
            raise ValueError(
                f"The output reads {name} from a variable or a list, not from its module, so LwF "
                "cannot run the model on the old value. Read it as the module's attribute."
            )

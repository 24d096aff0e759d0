"""What no mode checks: parts of the model, its inputs and its outputs, each with the reason."""

from collections.abc import Iterator

from torch import Tensor, nn

from backsweep import _torch
from backsweep.diagnosis.harness._arguments import is_differentiable
from backsweep.diagnosis.harness._fixture import Fixture, Subject, graph_leaves, set_up


def unchecked_parts(
    model: nn.Module, subject: Subject, training: bool
) -> Iterator[tuple[str, str]]:
    """`model` is as the user gave it, and `subject` is known to run in the mode `training`."""
    for name, module in model.named_modules(prefix=subject.path):
        if _torch.before_compiling(module) is not module:
            yield _torch.uncompiled_name(name), "It ran eagerly, not as it is compiled."
    for name, parameter in subject.harness.named_parameters():
        if not parameter.requires_grad:
            yield name, "It is frozen. Call requires_grad_() to have its gradient checked."
        elif not is_differentiable(parameter):
            yield name, "It is sparse."
        elif _torch.has_gradient_hooks(parameter):
            yield name, "Its gradient was checked without its hooks."
    with set_up(subject, training) as fixture:
        yield from _of_inputs(fixture)
        yield from _of_outputs(fixture)
        yield from _of_other_leaves(fixture)


def _of_inputs(fixture: Fixture) -> Iterator[tuple[str, str]]:
    for name, leaf in zip(fixture.inputs.names, fixture.inputs.leaves, strict=True):
        if is_differentiable(leaf):
            if not leaf.requires_grad:
                yield name, "The model raises if its inputs require grad."
        elif isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex()):
            yield name, "It is sparse."


def _of_outputs(fixture: Fixture) -> Iterator[tuple[str, str]]:
    counted = [fixture.in_loss(each, place) for place, each in enumerate(fixture.trial_outputs())]
    if left := sum(int((~each).sum()) for each in counted):
        total = sum(each.numel() for each in counted)
        yield (
            "the output",
            f"{left} of its {total} numbers are not finite, or as large as a mask's.",
        )


def _of_other_leaves(fixture: Fixture) -> Iterator[tuple[str, str]]:
    """Find what requires grad and outlasts a call, but is neither a parameter nor an input."""
    found = []
    with fixture.isolated():
        for each in fixture, fixture._replace(resets=True):
            try:
                found.append({id(leaf): leaf for leaf in graph_leaves(each.terms())})
            except Exception:  # The modes report it.
                return
        known = {*map(id, fixture.subject.module.parameters()), *map(id, fixture.inputs.leaves)}
        names = {
            id(value): f"{path}.{name}"
            for path, module in fixture.subject.module.named_modules(prefix=fixture.subject.path)
            for name, value in (*vars(module).items(), *module.named_buffers(recurse=False))
        }
    for key, leaf in found[0].items():
        if key in found[1] and key not in known:
            name = names.get(key, f"a tensor of shape {list(leaf.shape)}")
            yield name, "It requires grad, but is not one of the model's parameters or inputs."

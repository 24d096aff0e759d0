"""Which module a failure lies in, what to do about it, and which failures cuDNN would add."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from backsweep import _devices, _torch
from backsweep.diagnosis._errors import NaNOutput, NotFinite, WrongValues
from backsweep.diagnosis._report import Result
from backsweep.diagnosis.harness._arguments import CallInputs
from backsweep.diagnosis.harness._fixture import Subject, set_up
from backsweep.diagnosis.harness._isolation import isolated
from backsweep.diagnosis.modes import _definitions as modes
from backsweep.diagnosis.modes._batch_detection import find_batch
from backsweep.diagnosis.modes._definitions import GradientMode
from backsweep.diagnosis.modes._runner import run_mode
from backsweep.nn._cells import is_torch_cell
from backsweep.nn._conversion import convert
from backsweep.nn._layers import is_torch_layer

_CONVERT = "Call model = bs.convert(model). On a copy, that made this mode pass here."

_BY_MESSAGE = {
    "use_reentrant": "Pass use_reentrant=False to checkpoint.",
    "through the graph a second time": "State from the last call still holds its graph. Detach it "
    "between calls, or keep it in bs.nn.Stateful.",
    "inplace operation": "Replace the in-place operation, or clone its tensor first.",
    "same device": "Make tensors with device=x.device, and register those that last as buffers.",
    "_pack_padded_sequence": "Give one of backsweep's layers the padded input, with lengths=.",
    "setup_context": "Give the custom autograd function a setup_context method and a vmap rule, or "
    "take per-sample gradients with bs.record.",
}
_OF_OPERATIONS = modes.BATCHED.name, modes.DOUBLE.name, modes.FORWARD.name
_BY_MODE = {
    modes.REPEATED.name: "Do not change saved tensors, or the incoming gradient, in backward.",
    modes.BATCHED.name: "Write the backward pass in torch operations that read no values, or run "
    "one backward pass for each objective, as bs.descent does by itself.",
    modes.DOUBLE.name: "Write the backward pass in differentiable torch operations, on tensors "
    "from ctx.save_for_backward and without once_differentiable.",
    modes.FORWARD.name: "Give a custom autograd function a jvp method, or use plain torch "
    "operations.",
    modes.PER_SAMPLE.name: "Take per-sample gradients with bs.record, which does not need vmap.",
    modes.BATCHES.name: "Take the batch size from each call's input, and keep no tensor of that "
    "size between calls. For state that must last, use bs.nn.Stateful with bs.reset or bs.keep.",
    modes.RESET.name: "After a reset, build the state anew and expand it to the input's batch, or "
    "keep it in bs.nn.Stateful.",
    modes.PRECISION.name: "Look for cancellation or overflow, or compute this module in float64.",
    modes.DEVICE.name: "Look for code that differs by device, and try with TF32 turned off.",
}
_ON_CUDNN = {
    modes.EVAL.name: "cuDNN has no backward pass in eval mode.",
    modes.BATCHED.name: "cuDNN's backward pass cannot be batched.",
    modes.DOUBLE.name: "cuDNN's backward pass has no derivative.",
    modes.FORWARD.name: "cuDNN's layers have no forward-mode formula.",
    modes.PER_SAMPLE.name: "cuDNN's layers do not run under vmap.",
}


def explain(subject: Subject, mode: GradientMode, error: Exception) -> Result:
    """Return a failure, with its module, cause and fix."""
    part, error = _locate(subject, mode, error)
    fix, device = _fix_for(subject, part, mode, error), _devices.kind(subject.device)
    return Result(mode.name, device, "failed", _name_of(part), cause_of(error), fix)


def predicted_failures(subject: Subject) -> Iterator[Result]:
    """List what cuDNN's recurrent layers are known to lack, if a gradient passes through one."""
    if not any(map(is_torch_layer, subject.harness.modules())):
        return
    layers = []
    for call in _calls_in(subject, training=False).values():
        given = *call.module.parameters(), *call.inputs.leaves
        if is_torch_layer(call.module) and any(getattr(x, "requires_grad", False) for x in given):
            layers.append(call)
    if not layers:
        return
    with isolated(subject.harness):
        convert(subject.harness)  # It leaves some subclasses alone.
        unconverted = [each for each in layers if is_torch_layer(each.module)]
    for mode in (each for each in modes.MODES if each.name in _ON_CUDNN):
        mode = mode._replace(training=mode.training is None)
        helps = not unconverted and _conversion_helps(subject, mode, subject)
        fix = _CONVERT if helps else _replacement_for((unconverted or layers)[0])
        names = ", ".join(map(_name_of, layers))
        yield Result(mode.name, _devices.CUDA, "predicted", names, _ON_CUDNN[mode.name], fix)


def _calls_in(subject: Subject, training: bool) -> dict[str, Subject]:
    """Return the modules that a forward pass calls, each with the arguments of its first call."""
    calls: dict[str, Subject] = {}

    def note(path: str, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if path not in calls:
            inputs = CallInputs.of(positional, keywords)
            inputs = inputs.map(lambda x: x.detach().clone().requires_grad_(x.requires_grad))
            calls[path] = subject._replace(path=path, inputs=inputs)

    # The calls before an error still count.
    with contextlib.suppress(Exception), isolated(subject.harness):
        for path, module in subject.harness.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(
                    lambda _, *given, path=path: note(path, *given), with_kwargs=True, prepend=True
                )
        with set_up(subject, training):
            pass
    return calls


def _locate(subject: Subject, mode: GradientMode, error: Exception) -> tuple[Subject, Exception]:
    """Return the innermost module that fails alone in the same way, and its own error."""
    with contextlib.suppress(Exception), set_up(subject, False) as fixture:
        subject = subject._replace(batch=find_batch(fixture).size)
    calls = _calls_in(subject, bool(mode.training))
    if isinstance(error, NaNOutput):  # Where it starts, the gradient may still be finite.
        mode = mode._replace(run=modes.refuse_nan_output, is_run_twice=False)

    def descend(parent: Subject, error: Exception) -> tuple[Subject, Exception]:
        inside = [path for path in calls if path.startswith(f"{parent.path}.")]
        for child in (calls[p] for p in inside if not any(p.startswith(f"{q}.") for q in inside)):
            if (own := run_mode(child, mode).error) and type(own) is type(error):
                return descend(child, own)
        return parent, error

    return descend(subject, error)


def _name_of(subject: Subject) -> str:
    return f"{subject.path} ({type(subject.module).__name__})"


def cause_of(error: Exception) -> str:
    if isinstance(error, WrongValues):
        return str(error)
    message = " ".join(str(error).split("\n\n")[0].split())
    ending = "..." if len(message) > 400 else "" if message.endswith((".", "?", "!")) else "."
    return f"{type(error).__name__}: {message[:400]}{ending}"


def _conversion_helps(whole: Subject, mode: GradientMode, part: Subject) -> bool:
    """Whether `bs.convert` replaces a layer in `part`, and `mode` then does not fail."""

    def torch_layers() -> int:
        return sum(is_torch_layer(each) or is_torch_cell(each) for each in part.module.modules())

    with isolated(whole.harness):
        before = torch_layers()
        convert(whole.harness)
        return torch_layers() < before and run_mode(whole, mode).error is None


def _fix_for(whole: Subject, part: Subject, mode: GradientMode, error: Exception) -> str:
    if _conversion_helps(whole, mode, part):
        return _CONVERT
    for pattern, fix in _BY_MESSAGE.items():
        if pattern in str(error):
            return fix
    if is_torch_layer(part.module):
        return _replacement_for(part)
    if isinstance(error, NaNOutput):
        return "Look for a parameter that is NaN, or a log, sqrt or division out of its domain."
    custom = _custom_functions(part, bool(mode.training))
    if mode.name in _OF_OPERATIONS and not custom:
        return (
            "It has no custom autograd function, so one of PyTorch's own lacks this mode or gets "
            "it wrong. Write the module in simpler operations, or do without this mode."
        )
    if mode.name in _BY_MODE:
        return _BY_MODE[mode.name]
    if custom:
        return f"Correct the backward method of {custom}. torch.autograd.gradcheck tests it alone."
    if isinstance(error, NotFinite):
        return (
            "Look for sqrt, log, a norm or a division at zero, also on the side that a torch.where "
            "discards. Clamp or mask its argument, not its result."
        )
    if isinstance(error, WrongValues):
        return (
            "Look in its forward for .detach(), .data, .item(), torch.tensor(x), no_grad or a "
            "gradient hook. If the gradient is meant to be cut or changed there, all is well."
        )
    return "Run this module alone in this mode, under torch.autograd.detect_anomaly()."


def _replacement_for(layer: Subject) -> str:
    kind = layer.module.mode.partition("_")[0]  # type: ignore[operator, union-attr]
    return f"Use bs.nn.{kind} in its place, or derive it from that, and check again."


def _custom_functions(subject: Subject, training: bool) -> str:
    with contextlib.suppress(Exception), set_up(subject, training) as fixture:
        functions = filter(None, map(_torch.function_of, _torch.walk([fixture.terms().grad_fn])))
        theirs = {f.__name__ for f in functions if not f.__module__.startswith("backsweep.")}
        return " or ".join(sorted(theirs))
    return ""

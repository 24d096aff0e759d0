"""The entry point."""

import warnings
from collections.abc import Iterator

import torch
from torch import nn

from backsweep import _devices, _torch
from backsweep._dynamo import dynamo_disabled, force_eager
from backsweep.diagnosis._coverage import unchecked_parts
from backsweep.diagnosis._errors import Unverifiable
from backsweep.diagnosis._localisation import cause_of, explain, predicted_failures
from backsweep.diagnosis._report import Report, Result
from backsweep.diagnosis.harness._arguments import CallInputs
from backsweep.diagnosis.harness._fixture import Harness, Subject, set_up
from backsweep.diagnosis.harness._isolation import forked_rngs
from backsweep.diagnosis.modes import _definitions as modes
from backsweep.diagnosis.modes._runner import run_mode

MOST_PARAMETERS = 200_000_000


@dynamo_disabled
def check(model: nn.Module, /, *inputs: object, **keywords: object) -> Report:
    """Try every gradient mode on `model(*inputs, **keywords)`, on the CPU and on CUDA if present.

    Values are compared with finite differences in float64, so this also finds gradients that are
    silently wrong. The model, its gradients and the random state are left as they were, but no
    other thread may use the model meanwhile.

    Example:
        >>> class Gate(nn.Module):
        ...     def forward(self, x):
        ...         return x * x.detach().sigmoid()  # A part of the gradient is lost.
        >>> report = bs.check(nn.Sequential(nn.Tanh(), Gate()), torch.randn(4, 3))
        >>> report.ok, report.failures[0].module
        (False, 'model.1 (Gate)')

    Args:
        model: any module, with up to 200 million parameters.
        *inputs: a small batch of random or real data, with three samples or more.
        **keywords: the model's other arguments.

    Returns:
        A result for each mode and device, with the cause and the fix of each failure.

    Raises:
        ValueError: if the call itself fails, or returns nothing to differentiate.
    """
    _check_model(model)
    harness, given = Harness(_torch.before_compiling(model)), CallInputs.of(inputs, keywords)
    tensors = (x for x in (*model.parameters(), *given.leaves) if isinstance(x, torch.Tensor))
    device = next((x.device for x in tensors), torch.device("cpu"))
    subject = Subject(harness, "model", given, device)
    with (
        forked_rngs(),
        warnings.catch_warnings(action="ignore"),
        force_eager(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        omitted = unchecked_parts(model, subject, _check_call(subject, model.training))
        results = [Result("every mode", "any", "skipped", *each) for each in omitted]
        cpu = subject._replace(device=torch.device("cpu"))
        if device != cpu.device and _mixes_devices(cpu, model.training):
            cause = f"the model uses tensors that stay on {device}"
            results.append(Result("every mode", "cpu", "not applicable", cause=cause))
        else:
            results += _results(cpu, modes.PRECISION)
        if gpu_device := _devices.current_cuda():
            gpu = subject._replace(device=device if _devices.is_cuda(device) else gpu_device)
            results += _results(gpu, modes.DEVICE)
        else:
            cause = "there is no GPU"
            results.append(Result(modes.DEVICE.name, _devices.CUDA, "not applicable", cause=cause))
            results += predicted_failures(cpu)
    skipped = tuple(each for each in results if each.status == "skipped")
    return Report(tuple(each for each in results if each.status != "skipped"), skipped)


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, but it is a {type(model).__name__}. Wrap a function "
            "in a module's forward."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy parameters. Call it once before you check it.")
    if any(each.is_meta for each in model.parameters()):
        raise ValueError(
            "The model is on the meta device, which has no values. Build it on the CPU."
        )
    if (count := sum(each.numel() for each in model.parameters())) > MOST_PARAMETERS:
        raise ValueError(
            f"The model has {count:,} parameters, and the limit is {MOST_PARAMETERS:,}, since it "
            "is copied in float64. Check a narrower or shallower one of the same kind."
        )


def _check_call(subject: Subject, training: bool) -> bool:
    """Return a mode in which the model runs: `training`, if it does in that."""
    errors = []
    for mode in training, not training:
        try:
            with set_up(subject, mode) as fixture:
                outputs = sum(each.numel() for each in fixture.outputs())
        except Exception as error:
            errors.append(error)
            continue
        if outputs:
            return mode
        raise ValueError(
            "The model returns no floating-point number, so it has no gradient to check. Pass a "
            "batch that is not empty, to a model that returns logits or a loss."
        )
    raise ValueError(
        f"model(*inputs) raised {cause_of(errors[0])} Pass inputs that the model takes, one "
        "argument each."
    ) from errors[0]


def _mixes_devices(subject: Subject, training: bool) -> bool:
    """Whether the call fails since `to` misses a tensor, such as one in a closure."""
    try:
        with set_up(subject, training):
            return False
    except Exception as error:
        return "same device" in str(error)


def _results(subject: Subject, last: modes.GradientMode) -> Iterator[Result]:
    works: dict[str, bool] = {}
    for mode in *modes.MODES, last:
        where = mode.name, _devices.kind(subject.device)
        if mode.training is None:
            mode = mode._replace(training=works[modes.TRAIN.name])
        if mode not in (modes.TRAIN, modes.EVAL) and not any(works.values()):
            yield Result(*where, "not applicable", cause="backward fails already")
            continue
        outcome = run_mode(subject, mode)
        if mode in (modes.TRAIN, modes.EVAL):
            works[mode.name] = outcome.error is None or isinstance(outcome.error, Unverifiable)
        if outcome.error is None:
            yield Result(*where, "passed", cause=outcome.note)
        elif outcome.is_failure:
            yield explain(subject, mode, outcome.error)
        else:
            yield Result(*where, "not applicable", cause=str(outcome.error))
        yield from (Result(*where, "skipped", *each) for each in outcome.skipped)

"""The modes. Each returns, or raises `NotApplicable`, `WrongValues` or the model's own error."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from backsweep._torch import load_forward_mode
from backsweep.diagnosis._errors import NaNOutput, NotApplicable, NotFinite, WrongValues
from backsweep.diagnosis.harness._arguments import is_differentiable
from backsweep.diagnosis.harness._fixture import Trial, dense, prepare, resets_of
from backsweep.diagnosis.modes._batch_detection import find_batch
from backsweep.diagnosis.modes._finite_differences import (
    Claim,
    claims_of,
    compare,
    directions,
    slopes_along,
    verify,
)

_FINE, _COARSE = 32, 3  # groups of parameters, each with a direction of its own
_SAMPLES = 3


def _backward(trial: Trial, groups: int = _FINE) -> None:
    with trial.aside():
        gradients = trial.backward(trial.terms().sum())
    for name, gradient in gradients.items():
        if not (gradient is None or name in trial.data or gradient.isfinite().all()):
            refuse_nan_output(trial)
            raise NotFinite(f"The gradient in {name} is not finite, though the output has no NaN.")
    verify(trial, Trial.terms, claims_of(trial, gradients, groups), "The gradient")
    for name in (name for name in trial.parameters if gradients[name] is None):
        trial.skipped[name] = "The output does not depend on it, for these inputs."


def refuse_nan_output(trial: Trial) -> None:
    if not any(is_differentiable(each) and each.isnan().any() for each in trial.inputs.leaves):
        with trial.aside():
            if any(each.isnan().any() for each in trial.outputs()):
                raise NaNOutput("The output has NaN, and so has the gradient.")


def _repeated(trial: Trial) -> None:
    loss = trial.terms().sum()
    first = trial.backward(loss, keep=True)
    compare(trial.backward(loss), first, "A second backward pass through one graph")
    trial.but(resets=True).step()


def _grad(loss: Tensor, trial: Trial, cotangent: Tensor | None = None, **options: Any) -> Any:
    variables = trial.variables
    found = torch.autograd.grad(
        loss, [*variables.values()], cotangent, allow_unused=True, **options
    )
    return {name: dense(g) for name, g in zip(variables, found, strict=True) if g is not None}


def _batched(trial: Trial) -> None:
    terms = trial.terms()
    rows = torch.randn(3, len(terms), dtype=terms.dtype, device=terms.device)
    each = [_grad(terms, trial, row, retain_graph=True) for row in rows]
    expected = {name: torch.stack([row[name] for row in each]) for name in each[0]}
    mapped = torch.vmap(lambda row: _grad(terms, trial, row, retain_graph=True))(rows)
    compare(mapped, expected, "vmap over autograd.grad")
    compare(_grad(terms, trial, rows, is_grads_batched=True), expected, "is_grads_batched")


def _double(trial: Trial) -> None:
    ways = {name: way for each in directions(trial, 1) for name, way in each.items()}

    def slopes(trial: Trial, create_graph: bool = False) -> Tensor:
        gradients = _grad(trial.terms().sum(), trial, create_graph=create_graph)
        parts = (slopes_along(ways[name], gradient) for name, gradient in gradients.items())
        return torch.cat([torch.zeros(1, device=trial.subject.device), *parts])

    with trial.aside():
        curvatures = trial.backward(slopes(trial, create_graph=True).sum())
    verify(trial, slopes, claims_of(trial, curvatures, _COARSE), "The second derivative")


def _check_functional(trial: Trial) -> None:
    if any(isinstance(each, torch.jit.ScriptModule) for each in trial.module.modules()):
        raise NotApplicable("TorchScript's parameters cannot be swapped")


def _forward(trial: Trial) -> None:
    _check_functional(trial)
    load_forward_mode()

    def claims() -> Iterator[Claim]:
        with trial.aside():
            gradients = trial.backward(trial.terms().sum())
        for direction, _, size in claims_of(trial, gradients, _COARSE):
            with trial.aside(), forward_ad.dual_level():
                variables, names = trial.variables, trial.inputs.names
                duals = {n: forward_ad.make_dual(variables[n], way) for n, way in direction.items()}
                leaves = list(map(duals.pop, names, trial.inputs.leaves))
                tangent = forward_ad.unpack_dual(trial.with_leaves(leaves).terms(duals).sum())[1]
            yield Claim(direction, 0 if tangent is None else float(tangent), size)

    verify(trial, Trial.terms, list(claims()), "The forward derivative")


def _per_sample(trial: Trial) -> None:
    _check_functional(trial)
    if not trial.parameters:
        raise NotApplicable("nothing is trained")
    trial = trial.but(inputs=trial.inputs.map(Tensor.detach))
    batch = find_batch(trial)
    samples, each = [batch.select(trial, [row % batch.size]) for row in range(_SAMPLES)], []
    for sample in samples:
        with trial.aside():
            try:
                loss = sample.terms().sum()
            except Exception:
                raise NotApplicable("the model cannot take a single sample") from None
            each.append(sample.backward(loss))
    mapped = [place for place, axis in enumerate(batch.axes) if axis is not None]
    if any(isinstance(trial.inputs.leaves[place], list) for place in mapped):
        raise NotApplicable("vmap cannot map over a list; pass it as a tensor, or use bs.record")

    def loss_of(parameters: dict[str, Tensor], own: dict[int, Tensor]) -> Tensor:
        leaves = [own.get(place, leaf) for place, leaf in enumerate(trial.inputs.leaves)]
        return trial.with_leaves(leaves).terms(parameters).sum()

    stacked = {place: torch.stack([s.inputs.leaves[place] for s in samples]) for place in mapped}
    parameters = {name: parameter.detach() for name, parameter in trial.parameters.items()}
    found = torch.vmap(torch.func.grad(loss_of), (None, 0), randomness="same")(parameters, stacked)
    # In fewer bits, rounding alone may flip a ReLU or move a solver's steps.
    for row, expected in enumerate(each if trial.measuring else ()):
        compare({name: g[row] for name, g in found.items()}, expected, "vmap(grad)", 2e-2)


def _other_batches(trial: Trial) -> None:
    batch = find_batch(trial)
    if batch.misshapen:
        raise WrongValues(batch.misshapen)
    # Batch norm needs two samples to train.
    sizes = [batch.size - 1] * (batch.size > 2 or (batch.size == 2 and not trial.module.training))
    sizes += batch.size + 2, batch.size
    batches = [batch.select(trial, [row % batch.size for row in range(size)]) for size in sizes]
    fresh = list(map(_shapes, batches))
    for size, resized, expected in zip(sizes, batches, fresh, strict=True):
        is_steady = _shapes(trial := trial.step()) == fresh[-1]  # A cache may grow by design.
        resized = resized.but(resets=True)
        if is_steady and (found := _shapes(resized)) != expected:
            raise WrongValues(
                f"After a batch of {batch.size}, one of {size} gives outputs of shape {found}, but "
                f"on a fresh model {expected}."
            )
        _backward(resized, _COARSE)
        resized.step()


def _shapes(trial: Trial) -> list[list[int]]:
    with trial.aside():
        return [list(each.shape) for each in trial.outputs()]


def _after_reset(trial: Trial) -> None:
    if not resets_of(trial.module):
        raise NotApplicable("no Stateful, and no reset method")
    trial = trial.step()
    _backward(trial, _COARSE)
    trial.step()


def _against_cpu(trial: Trial) -> None:
    """Compare with float64 on the CPU, where the other modes took their differences."""
    with trial.aside():
        outputs = trial.outputs(draw=1)
    if any(each.itemsize < 4 for each in outputs):
        raise NotApplicable("16 bits are too few to compare")
    with trial.aside():
        if not all(
            torch.allclose(a, b, 1e-4, 1e-6, True)
            for a, b in zip(outputs, trial.outputs(), strict=True)
        ):
            raise NotApplicable("the model draws random numbers, in eval mode too")
    with trial.aside():
        found = {"the output": (terms := trial.terms()), **trial.backward(terms.sum())}
    try:
        with prepare(trial.subject._replace(device=torch.device("cpu")), False, True) as exact:
            exact = exact.but(scales=trial.scales)
            expected = {"the output": (terms := exact.terms()), **exact.backward(terms.sum())}
    except Exception:
        raise NotApplicable("the model does not run in float64 on the CPU") from None
    compare(found, expected, "The result in float64 on the CPU", 0.1)


class Mode(NamedTuple):
    name: str
    run: Callable[[Trial], None]
    training: bool | None  # None for whichever has a working backward pass, train mode first
    on_cudnn: str = ""  # what a stock recurrent layer meets there
    is_run_twice: bool = True  # as the model is, for its errors, and in float64, for its values


TRAIN = Mode("backward in train mode", _backward, True)
EVAL = Mode("backward in eval mode", _backward, False, "cuDNN has no backward pass in eval mode.")
BATCHED = Mode("batched backward", _batched, None, "cuDNN's backward pass cannot be batched.")
DOUBLE = Mode("double backward", _double, None, "cuDNN's backward pass has no derivative.")
FORWARD = Mode("forward mode", _forward, None, "cuDNN's layers have no forward-mode formula.")
PER_SAMPLE = Mode(
    "per-sample gradients", _per_sample, False, "cuDNN's layers do not run under vmap."
)
REPEATED = Mode("repeated backward", _repeated, None)
BATCHES = Mode("shorter, then longer batch", _other_batches, None)
RESET = Mode("backward after a reset", _after_reset, None)
PRECISION = Mode("against float64", _against_cpu, False, is_run_twice=False)
DEVICE = PRECISION._replace(name="CUDA against CPU")

MODES = TRAIN, EVAL, REPEATED, BATCHED, DOUBLE, FORWARD, PER_SAMPLE, BATCHES, RESET

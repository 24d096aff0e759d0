"""The modes. Each returns, or raises `NotApplicable`, `WrongValues` or the model's own error."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from backsweep._torch import load_forward_mode
from backsweep.diagnosis._errors import NaNOutput, NotApplicable, NotFinite, WrongValues
from backsweep.diagnosis.harness._arguments import is_differentiable
from backsweep.diagnosis.harness._fixture import Fixture, dense, resets_of, set_up
from backsweep.diagnosis.modes import _finite_differences as differences
from backsweep.diagnosis.modes._batch_detection import find_batch
from backsweep.diagnosis.modes._finite_differences import Derivative, compare, project, verify

_FINE, _COARSE = 32, 3  # groups of parameters, each with a direction of its own
_SAMPLES = 3


def _backward(fixture: Fixture, groups: int = _FINE) -> None:
    with fixture.isolated():
        gradients = fixture.backward(fixture.terms().sum())
    for name, gradient in gradients.items():
        if not (gradient is None or name in fixture.data or gradient.isfinite().all()):
            refuse_nan_output(fixture)
            raise NotFinite(f"The gradient in {name} is not finite, though the output has no NaN.")
    verify(fixture, Fixture.terms, project(fixture, gradients, groups), "The gradient")
    for name in (name for name in fixture.parameters if gradients[name] is None):
        fixture.skipped[name] = "The output does not depend on it, for these inputs."


def refuse_nan_output(fixture: Fixture) -> None:
    has_nan_input = any(is_differentiable(x) and x.isnan().any() for x in fixture.inputs.leaves)
    if not has_nan_input and any(each.isnan().any() for each in fixture.trial_outputs()):
        raise NaNOutput("The output has NaN, and so has the gradient.")


def _repeated(fixture: Fixture) -> None:
    loss = fixture.terms().sum()
    first = fixture.backward(loss, keep=True)
    compare(fixture.backward(loss), first, "A second backward pass through one graph")
    fixture._replace(resets=True).step()


def _grad(loss: Tensor, fixture: Fixture, cotangent: Tensor | None = None, **options: Any) -> Any:
    variables = fixture.variables
    found = torch.autograd.grad(
        loss, [*variables.values()], cotangent, allow_unused=True, **options
    )
    return {name: dense(g) for name, g in zip(variables, found, strict=True) if g is not None}


def _batched(fixture: Fixture) -> None:
    terms = fixture.terms()
    rows = torch.randn(3, len(terms), dtype=terms.dtype, device=terms.device)
    each = [_grad(terms, fixture, row, retain_graph=True) for row in rows]
    expected = {name: torch.stack([row[name] for row in each]) for name in each[0]}
    mapped = torch.vmap(lambda row: _grad(terms, fixture, row, retain_graph=True))(rows)
    compare(mapped, expected, "vmap over autograd.grad")
    compare(_grad(terms, fixture, rows, is_grads_batched=True), expected, "is_grads_batched")


def _double(fixture: Fixture) -> None:
    directions = differences.directions(fixture, 1)
    vectors = {name: vector for each in directions for name, vector in each.items()}

    def slopes(fixture: Fixture, create_graph: bool = False) -> Tensor:
        gradients = _grad(fixture.terms().sum(), fixture, create_graph=create_graph)
        parts = (differences.slopes_along(vectors[name], g) for name, g in gradients.items())
        return torch.cat([torch.zeros(1, device=fixture.subject.device), *parts])

    with fixture.isolated():
        curvatures = fixture.backward(slopes(fixture, create_graph=True).sum())
    verify(fixture, slopes, project(fixture, curvatures, _COARSE), "The second derivative")


def _check_functional(fixture: Fixture) -> None:
    if any(isinstance(each, torch.jit.ScriptModule) for each in fixture.subject.module.modules()):
        raise NotApplicable("TorchScript's parameters cannot be swapped")


def _forward(fixture: Fixture) -> None:
    _check_functional(fixture)
    load_forward_mode()

    def derivatives() -> Iterator[Derivative]:
        with fixture.isolated():
            gradients = fixture.backward(fixture.terms().sum())
        for direction, _, size in project(fixture, gradients, _COARSE):
            with fixture.isolated(), forward_ad.dual_level():
                variables, names = fixture.variables, fixture.inputs.names
                duals = {n: forward_ad.make_dual(variables[n], v) for n, v in direction.items()}
                leaves = list(map(duals.pop, names, fixture.inputs.leaves))
                tangent = forward_ad.unpack_dual(fixture.with_leaves(leaves).terms(duals).sum())[1]
            yield Derivative(direction, 0 if tangent is None else float(tangent), size)

    verify(fixture, Fixture.terms, list(derivatives()), "The forward derivative")


def _per_sample(fixture: Fixture) -> None:
    _check_functional(fixture)
    if not fixture.parameters:
        raise NotApplicable("nothing is trained")
    fixture = fixture._replace(inputs=fixture.inputs.map(Tensor.detach))
    batch = find_batch(fixture)
    samples, each = [batch.select(fixture, [row % batch.size]) for row in range(_SAMPLES)], []
    for sample in samples:
        with fixture.isolated():
            try:
                loss = sample.terms().sum()
            except Exception:
                raise NotApplicable("the model cannot take a single sample") from None
            each.append(sample.backward(loss))
    mapped = [place for place, axis in enumerate(batch.axes) if axis is not None]
    if any(isinstance(fixture.inputs.leaves[place], list) for place in mapped):
        raise NotApplicable("vmap cannot map over a list; pass it as a tensor, or use bs.record")

    def loss_of(parameters: dict[str, Tensor], own: dict[int, Tensor]) -> Tensor:
        leaves = [own.get(place, leaf) for place, leaf in enumerate(fixture.inputs.leaves)]
        return fixture.with_leaves(leaves).terms(parameters).sum()

    stacked = {place: torch.stack([s.inputs.leaves[place] for s in samples]) for place in mapped}
    parameters = {name: parameter.detach() for name, parameter in fixture.parameters.items()}
    found = torch.vmap(torch.func.grad(loss_of), (None, 0), randomness="same")(parameters, stacked)
    # In fewer bits, rounding alone may flip a ReLU or move a solver's steps.
    for row, expected in enumerate(each if fixture.measuring else ()):
        compare({name: g[row] for name, g in found.items()}, expected, "vmap(grad)", 2e-2)


def _other_batches(fixture: Fixture) -> None:
    batch = find_batch(fixture)
    if batch.shape_error:
        raise WrongValues(batch.shape_error)
    # Batch norm needs two samples to train.
    least = 2 if fixture.subject.module.training else 1
    sizes = [batch.size - 1] * (batch.size > least) + [batch.size + 2, batch.size]
    batches = [batch.select(fixture, [row % batch.size for row in range(size)]) for size in sizes]
    fresh = list(map(_shapes, batches))
    for size, resized, expected in zip(sizes, batches, fresh, strict=True):
        is_steady = _shapes(fixture := fixture.step()) == fresh[-1]  # A cache may grow by design.
        resized = resized._replace(resets=True)
        if is_steady and (found := _shapes(resized)) != expected:
            raise WrongValues(
                f"After a batch of {batch.size}, one of {size} gives outputs of shape {found}, but "
                f"on a fresh model {expected}."
            )
        _backward(resized, _COARSE)
        resized.step()


def _shapes(fixture: Fixture) -> list[list[int]]:
    return [list(each.shape) for each in fixture.trial_outputs()]


def _after_reset(fixture: Fixture) -> None:
    if not resets_of(fixture.subject.module):
        raise NotApplicable("no Stateful, and no reset method")
    fixture = fixture.step()
    _backward(fixture, _COARSE)
    fixture.step()


def _against_cpu(fixture: Fixture) -> None:
    """Compare with float64 on the CPU, where the other modes took their differences."""
    outputs = fixture.trial_outputs(draw=1)
    if any(each.itemsize < 4 for each in outputs):
        raise NotApplicable("16 bits are too few to compare")
    pairs = zip(outputs, fixture.trial_outputs(), strict=True)
    if not all(torch.allclose(*pair, rtol=1e-4, atol=1e-6, equal_nan=True) for pair in pairs):
        raise NotApplicable("the model draws random numbers, in eval mode too")
    with fixture.isolated():
        found = {"the output": (terms := fixture.terms()), **fixture.backward(terms.sum())}
    try:
        with set_up(fixture.subject._replace(device=torch.device("cpu")), False, True) as exact:
            exact = exact._replace(scales=fixture.scales)
            expected = {"the output": (terms := exact.terms()), **exact.backward(terms.sum())}
    except Exception:
        raise NotApplicable("the model does not run in float64 on the CPU") from None
    compare(found, expected, "The result in float64 on the CPU", 0.1)


class GradientMode(NamedTuple):
    name: str
    run: Callable[[Fixture], None]
    training: bool | None  # None for whichever has a working backward pass, train mode first
    is_run_twice: bool = True  # as the model is, for its errors, and in float64, for its values


TRAIN = GradientMode("backward in train mode", _backward, True)
EVAL = GradientMode("backward in eval mode", _backward, False)
BATCHED = GradientMode("batched backward", _batched, None)
DOUBLE = GradientMode("double backward", _double, None)
FORWARD = GradientMode("forward mode", _forward, None)
PER_SAMPLE = GradientMode("per-sample gradients", _per_sample, False)
REPEATED = GradientMode("repeated backward", _repeated, None)
BATCHES = GradientMode("shorter, then longer batch", _other_batches, None)
RESET = GradientMode("backward after a reset", _after_reset, None)
PRECISION = GradientMode("against float64", _against_cpu, False, is_run_twice=False)
DEVICE = PRECISION._replace(name="CUDA against CPU")

MODES = TRAIN, EVAL, REPEATED, BATCHED, DOUBLE, FORWARD, PER_SAMPLE, BATCHES, RESET

"""The module under test, set up on one device and in one precision, with a loss."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backsweep._torch import leaf_of, walk
from backsweep.diagnosis.harness import _overrides as overrides
from backsweep.diagnosis.harness._arguments import CallInputs, as_real, is_differentiable, leaves_of
from backsweep.diagnosis.harness._isolation import default_dtype, isolated, seed
from backsweep.diagnosis.harness._overrides import InFloat64, TrueDerivatives
from backsweep.nn import Stateful

_RESETS = "reset", "reset_state", "reset_states", "reset_hidden", "reset_hidden_state"


def resets_of(model: nn.Module) -> list[Callable[[], object]]:
    """Return what puts the state back: ours, and the user's methods that have a usual name."""
    found: list[Callable[[], object]] = []
    for module in model.modules():
        if isinstance(module, Stateful):
            found.append(lambda layer=module: setattr(layer, "state", None))  # type: ignore[misc]
        for method in (getattr(module, name, None) for name in _RESETS):
            if inspect.ismethod(method):
                with contextlib.suppress(TypeError):
                    inspect.signature(method).bind()
                    found.append(method)
    return found


class Harness(nn.Module):
    """Holds the model, so that it can be swapped, and calls a part of it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, path: str, resets: bool, inputs: CallInputs) -> Any:
        module, (positional, keywords) = self.get_submodule(path), inputs.build()
        for reset in resets_of(module) if resets else ():
            reset()
        return module(*positional, **keywords)


class Subject(NamedTuple):
    """The module under test, at `path` in `harness`, and its inputs."""

    harness: Harness
    path: str
    inputs: CallInputs
    device: torch.device
    batch: int | None = None  # its size, if that is known

    @property
    def module(self) -> nn.Module:
        return self.harness.get_submodule(self.path)


class Fixture(NamedTuple):
    """A subject that is ready to be called.

    Attributes:
        widening: set in float64.
        measuring: set if finite differences are to be taken.
        skipped: by name, why each variable has gone unchecked, if it has.
        resets: whether each call starts with a reset.
        scales: the typical size of each output.
    """

    subject: Subject
    inputs: CallInputs
    widening: InFloat64 | None
    measuring: TrueDerivatives | None
    skipped: dict[str, str]
    resets: bool = False
    scales: Sequence[float] = ()

    @property
    def parameters(self) -> dict[str, Tensor]:
        named = self.subject.module.named_parameters(self.subject.path)
        return {
            name: each for name, each in named if each.requires_grad and is_differentiable(each)
        }

    @property
    def variables(self) -> dict[str, Tensor]:
        """Return all that is differentiated."""
        named = zip(self.inputs.names, self.inputs.leaves, strict=True)
        return self.parameters | {
            name: x for name, x in named if is_differentiable(x) and x.requires_grad
        }

    @property
    def data(self) -> set[str]:
        """Return the names of the inputs that were given without `requires_grad`."""
        given = zip(self.inputs.names, self.subject.inputs.leaves, strict=True)
        return {name for name, leaf in given if not getattr(leaf, "requires_grad", False)}

    def with_leaves(self, leaves: Sequence[Any]) -> "Fixture":
        return self._replace(inputs=self.inputs._replace(leaves=leaves))

    def outputs(
        self, parameters: Mapping[str, Tensor] | None = None, draw: int = 0
    ) -> list[Tensor]:
        seed(draw)
        harness, arguments = self.subject.harness, (self.subject.path, self.resets, self.inputs)
        nothing = contextlib.nullcontext()
        with self.widening or nothing, self.measuring or nothing:
            if parameters:
                result = torch.func.functional_call(harness, dict(parameters), arguments)
            else:
                result = harness(*arguments)
        tensors = (each for _, each in leaves_of(result) if isinstance(each, Tensor))
        return [as_real(each) for each in map(dense, tensors) if is_differentiable(each)]

    def trial_outputs(self, draw: int = 0) -> list[Tensor]:
        """Return the outputs of a call that leaves no trace on the model."""
        with self.isolated():
            return [each.detach() for each in self.outputs(draw=draw)]

    def in_loss(self, output: Tensor, place: int) -> Tensor:
        """Return where an output is finite, and is not the huge value of a mask."""
        return output.double().abs() < 1e8 * self._scale(place)

    def terms(self, parameters: Mapping[str, Tensor] | None = None) -> Tensor:
        """Return a term for each number in the output. They curve, as a real loss does."""
        parts = []
        for place, output in enumerate(self.outputs(parameters)):
            values = output.reshape(-1).double()
            values = torch.where(self.in_loss(values, place), values, 0) / self._scale(place)
            phases = torch.arange(len(values), dtype=torch.float64, device=values.device) + place
            parts.append(
                ((phases + 1).square().sin() * values * (1 + values / 4)).to(self.subject.device)
            )
        return torch.cat(parts)

    def _scale(self, place: int) -> float:
        return self.scales[place] if place < len(self.scales) else 1.0

    def backward(self, loss: Tensor, keep: bool = False) -> dict[str, Tensor | None]:
        """Use `Tensor.backward`, as training does: a reentrant checkpoint allows nothing else."""
        variables = self.variables
        leaves = {*variables.values(), *graph_leaves(loss)}
        before = [(leaf, leaf.grad) for leaf in leaves]
        try:
            for leaf in leaves:
                leaf.grad = None
            if loss.requires_grad:
                loss.backward(retain_graph=keep)
            return {n: None if x.grad is None else dense(x.grad) for n, x in variables.items()}
        finally:
            for leaf, gradient in before:
                leaf.grad = gradient

    def step(self) -> "Fixture":
        """Go forward and backward, and return the fixture for the next batch."""
        self.backward(self.terms().sum())
        return self._replace(resets=True)

    def isolated(self) -> contextlib.AbstractContextManager[None]:
        """Undo afterwards whatever calls do to the model."""
        return isolated(self.subject.harness)


def dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout in (torch.strided, torch.jagged) else tensor.to_dense()


def graph_leaves(tensor: Tensor) -> list[Tensor]:
    return [leaf for leaf in map(leaf_of, walk([tensor.grad_fn])) if leaf is not None]


@contextlib.contextmanager
def set_up(
    subject: Subject, training: bool, in_float64: bool = False, is_measured: bool = False
) -> Iterator[Fixture]:
    """Yield a fixture whose forward pass is known to run, or raise what that does."""

    def moved(tensor: Tensor) -> Tensor:
        dtype = overrides.widened(tensor.dtype) if in_float64 else None
        return tensor.detach().to(subject.device, dtype, copy=True)

    default = torch.float64 if in_float64 else torch.get_default_dtype()
    with isolated(subject.harness), default_dtype(default):
        harness = subject.harness.to(subject.device)
        with contextlib.suppress(NotImplementedError):  # An exported program has one mode.
            harness.train(training)
        for tensor in (*harness.parameters(), *harness.buffers()) if in_float64 else ():
            if tensor.is_complex():  # `double` leaves these alone.
                tensor.data = overrides.widened(tensor.data)
        for module in (harness.double() if in_float64 else harness).modules():
            if isinstance(module, Stateful):
                module.state = None
            for name, value in vars(module).items():
                if type(value) is Tensor and not value.requires_grad:
                    vars(module)[name] = moved(value)
                elif type(value) is Tensor and value.device != subject.device:
                    vars(module)[name] = moved(value).requires_grad_()
        if is_measured:
            overrides.make_measurable(harness)
        modes = InFloat64() if in_float64 else None, TrueDerivatives() if is_measured else None
        yield _first_that_runs(Fixture(subject, subject.inputs.map(moved), *modes, skipped={}))


def _first_that_runs(plain: Fixture) -> Fixture:
    """A model may refuse its inputs' gradients, need a reset first, or want lengths on the CPU."""
    pairs = zip(plain.inputs.leaves, plain.subject.inputs.leaves, strict=True)
    lengths_unmoved = plain.with_leaves([old if _is_lengths(old) else new for new, old in pairs])
    errors = []
    for each in plain, plain._replace(resets=True), lengths_unmoved:
        for inputs in each.inputs.map(_variable), each.inputs.map(Tensor.detach):
            fixture = each._replace(inputs=inputs)
            try:
                return fixture._replace(scales=list(map(_typical_size, fixture.trial_outputs())))
            except Exception as error:
                errors.append(error)
    raise errors[1]  # that of the call as the user gave it


def _is_lengths(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim == 1 and not is_differentiable(leaf)


def _variable(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(is_differentiable(tensor))


def _typical_size(output: Tensor) -> float:
    """Return a power of two, so that each precision and device finds the same."""
    sizes = output.abs().double()
    sizes = sizes[(sizes > 0) & (sizes < 1e8)]
    return 2 ** float(sizes.mean().log2().ceil()) if len(sizes) else 1.0

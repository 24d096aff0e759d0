"""Derivatives against central differences, along random directions."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep.diagnosis._errors import Unverifiable, WrongValues
from backsweep.diagnosis.harness._arguments import as_real
from backsweep.diagnosis.harness._fixture import Fixture

Direction: TypeAlias = dict[str, Tensor]
Objective: TypeAlias = Callable[[Fixture], Tensor]  # gives the terms of a sum

_DATA = "It gets no finite derivative, and is taken for data. If it is not, have it require grad."
_KINK = "Finite differences are not reliable here, as at a kink or a jump. Try other inputs."


class Derivative(NamedTuple):
    """A derivative along a direction, and the size that one along any such direction has."""

    direction: Direction
    slope: float
    size: float


def directions(fixture: Fixture, groups: int) -> Iterator[Direction]:
    """Yield one for each input, and for each of at most `groups` runs of parameters."""
    variables, names = fixture.variables, list(fixture.parameters)
    length, generator = -(-len(names) // groups) or 1, torch.Generator().manual_seed(0)
    runs = [names[start : start + length] for start in range(0, len(names), length)]
    for run in [*runs, *([name] for name in variables if name not in names)]:
        yield {name: _random_like(variables[name].detach(), generator) for name in run}


def _random_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_complex(_random_like(as_real(tensor), generator).contiguous())
    noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float64, device="cpu")
    size = tensor.nan_to_num(0, 0, 0).abs().mean().nan_to_num().clamp(0.01, 1)
    return torch.where(tensor.isfinite(), noise.to(tensor) * size, 0)


def slopes_along(vector: Tensor, gradient: Tensor) -> Tensor:
    """Return the terms of the derivative along `vector`."""
    vector = as_real(vector)
    return torch.where(vector != 0, as_real(gradient).double() * vector, 0).flatten()


def project(
    fixture: Fixture, gradients: Mapping[str, Tensor | None], groups: int
) -> Iterator[Derivative]:
    """Yield the derivatives that `gradients` imply along random directions.

    An input with no finite gradient is taken to be data, unless it asked for a gradient.
    """
    for direction in directions(fixture, groups):
        products = [
            slopes_along(vector, gradient)
            for name, vector in direction.items()
            if (gradient := gradients[name]) is not None
        ]
        terms = torch.cat(products) if products else torch.zeros(1)
        if (products and terms.isfinite().all()) or not fixture.data >= direction.keys():
            yield Derivative(direction, float(terms.sum()), float(terms.norm()))
        else:
            fixture.skipped.update(dict.fromkeys(direction, _DATA))


def _shifted(fixture: Fixture, objective: Objective, direction: Direction, step: float) -> Tensor:
    leaves = [
        (leaf.detach() + step * direction[name]).requires_grad_() if name in direction else leaf
        for name, leaf in zip(fixture.inputs.names, fixture.inputs.leaves, strict=True)
    ]
    with fixture.isolated():
        for name, parameter in fixture.parameters.items():
            if name in direction:
                parameter.detach().add_(direction[name], alpha=step)
        return objective(fixture.with_leaves(leaves)).detach()


class _Tolerances(NamedTuple):
    """How far differences can be trusted."""

    eps: float
    steps: Sequence[float]  # The others confirm a mismatch at the first.
    tolerance: float  # of a derivative's own size
    floor: float = 0  # of the largest derivative's
    slack: float = 1  # the tolerances by which the step sizes' estimates may differ


_FLOAT64 = _Tolerances(1e-16, (1e-6, 7e-6), 1e-3)
_FLOAT32 = _Tolerances(1e-7, (3e-3, 2e-2), 5e-2)
# An adaptive solver moves its steps too, which only a long difference averages out.
_ADAPTIVE = _Tolerances(1e-16, (1e-6, 1e-3, 2e-2), 2e-2, floor=2e-3, slack=10)


def verify(
    fixture: Fixture, objective: Objective, derivatives: Iterable[Derivative], what: str
) -> None:
    """Raise `WrongValues` if a derivative of `objective` is wrong, except at a kink or a jump."""
    if fixture.measuring is None:
        return
    derivatives, middle = list(derivatives), _shifted(fixture, objective, {}, 0)
    in_float64 = _ADAPTIVE if fixture.measuring.reads_values else _FLOAT64
    tolerances = in_float64 if fixture.widening else _FLOAT32
    eps, (step, *other_steps), tolerance, floor, slack = tolerances
    largest = max((each.size for each in derivatives if math.isfinite(each.size)), default=0)
    noise = 200 * eps * float(middle.norm()) / step + floor * largest

    def estimate(direction: Direction, step: float) -> tuple[float, float]:
        """Return the slope, and how much it differs between the two sides."""
        try:
            ahead, behind = (
                float((_shifted(fixture, objective, direction, h) - middle).sum()) / h
                for h in (step, -step)
            )
        except Exception:  # The model takes only special values there, such as a mask's.
            return math.nan, math.nan
        return (ahead + behind) / 2, abs(ahead - behind)

    wrong, smooth = [], 0
    for direction, slope, size in derivatives:
        found, asymmetry = estimate(direction, step)
        allowed = tolerance * max(abs(found), size if math.isfinite(size) else 0) + noise
        smooth += asymmetry <= allowed
        if not asymmetry <= allowed:
            fixture.skipped.update(dict.fromkeys(direction, _KINK))
        elif not abs(found - slope) <= allowed:
            disagreements = [abs(estimate(direction, h)[0] - found) for h in other_steps]
            is_settled = all(each <= slack * allowed for each in disagreements)
            if is_settled and not abs(found - slope) <= allowed + 2 * max(disagreements):
                wrong.append((next(iter(direction)), slope, found))
            else:
                fixture.skipped.update(dict.fromkeys(direction, _KINK))
    if wrong:
        (name, slope, found), more = wrong[-1], len(wrong) - 1
        raise WrongValues(
            f"{what} in {name} is {slope:.4g} along a random direction, but finite differences "
            f"give {found:.4g}." + f" They disagree in {more} more of those tried." * bool(more)
        )
    if derivatives and not smooth:
        raise Unverifiable("it runs, but these inputs sit on a kink or a jump; pass random ones")


def compare(
    found: Mapping[str, Tensor | None],
    expected: Mapping[str, Tensor | None],
    what: str,
    tolerance: float | None = None,
) -> None:
    """Raise `WrongValues` if two sets of gradients differ by more than rounding. None is zero."""
    known = [as_real(each) for each in expected.values() if each is not None and each.numel()]
    overall = max((float(each.nan_to_num(0, 0, 0).double().norm()) for each in known), default=0)
    for name, reference in expected.items():
        present = [each for each in (found.get(name), reference) if each is not None]
        if not present:
            continue
        share = tolerance or max(10 * torch.finfo(present[0].dtype).eps ** 0.5, 1e-6)
        ours, theirs = (
            torch.zeros(()) if each is None else as_real(each.detach()).cpu().double()
            for each in (found.get(name), reference)
        )
        error = float(torch.where(theirs.isfinite(), ours - theirs, 0).norm())
        size = float(theirs.nan_to_num(0, 0, 0).norm())
        if not error <= share * (size + 1e-2 * overall):
            raise WrongValues(
                f"{what} differs in {name}, by {error:.3g} where the norm is {size:.3g}."
            )

"""Derivatives against central differences, along random directions."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep.diagnosis._errors import Unverifiable, WrongValues
from backsweep.diagnosis.harness._arguments import as_real
from backsweep.diagnosis.harness._fixture import Trial

Direction: TypeAlias = dict[str, Tensor]
Measure: TypeAlias = Callable[[Trial], Tensor]  # gives the terms of a sum

_DATA = "It gets no finite derivative, and is taken for data. If it is not, have it require grad."
_KINK = "Finite differences are not reliable here, as at a kink or a jump. Try other inputs."


class Claim(NamedTuple):
    """A derivative along a direction, and the size that one along any such direction has."""

    direction: Direction
    slope: float
    size: float


def directions(trial: Trial, groups: int) -> Iterator[Direction]:
    """Yield one for each input, and for each of at most `groups` runs of parameters."""
    variables, names = trial.variables, list(trial.parameters)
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


def slopes_along(way: Tensor, gradient: Tensor) -> Tensor:
    """Return the terms of the derivative along `way`."""
    way = as_real(way)
    return torch.where(way != 0, as_real(gradient).double() * way, 0).flatten()


def claims_of(trial: Trial, gradients: Mapping[str, Tensor | None], groups: int) -> Iterator[Claim]:
    """An input with no finite gradient is taken to be data, unless it asked for a gradient."""
    for direction in directions(trial, groups):
        products = [
            slopes_along(way, gradient)
            for name, way in direction.items()
            if (gradient := gradients[name]) is not None
        ]
        terms = torch.cat(products) if products else torch.zeros(1)
        if (products and terms.isfinite().all()) or not trial.data >= direction.keys():
            yield Claim(direction, float(terms.sum()), float(terms.norm()))
        else:
            trial.skipped.update(dict.fromkeys(direction, _DATA))


def _shifted(trial: Trial, measure: Measure, direction: Direction, step: float) -> Tensor:
    leaves = [
        (leaf.detach() + step * direction[name]).requires_grad_() if name in direction else leaf
        for name, leaf in zip(trial.inputs.names, trial.inputs.leaves, strict=True)
    ]
    with trial.aside():
        for name, parameter in trial.parameters.items():
            if name in direction:
                parameter.detach().add_(direction[name], alpha=step)
        return measure(trial.with_leaves(leaves)).detach()


class _Precision(NamedTuple):
    """How far differences can be trusted."""

    eps: float
    steps: Sequence[float]  # The others are second opinions on the first.
    tolerance: float  # of a derivative's own size
    floor: float = 0  # of the largest derivative's
    spread: float = 1  # the tolerances by which opinions may differ


_FLOAT64 = _Precision(1e-16, (1e-6, 7e-6), 1e-3)
_FLOAT32 = _Precision(1e-7, (3e-3, 2e-2), 5e-2)
# An adaptive solver moves its steps too, which only a long difference averages out.
_ADAPTIVE = _Precision(1e-16, (1e-6, 1e-3, 2e-2), 2e-2, floor=2e-3, spread=10)


def verify(trial: Trial, measure: Measure, claims: Iterable[Claim], what: str) -> None:
    """Raise `WrongValues` if a claim about `measure` is false, except at a kink or a jump."""
    if trial.measuring is None:
        return
    claims, middle = list(claims), _shifted(trial, measure, {}, 0)
    in_float64 = _ADAPTIVE if trial.measuring.reads_values else _FLOAT64
    eps, (step, *other_steps), tolerance, floor, spread = in_float64 if trial.widening else _FLOAT32
    largest = max((claim.size for claim in claims if math.isfinite(claim.size)), default=0)
    noise = 200 * eps * float(middle.norm()) / step + floor * largest

    def estimate(direction: Direction, step: float) -> tuple[float, float]:
        """Return the slope, and how much it differs between the two sides."""
        try:
            ahead, behind = (
                float((_shifted(trial, measure, direction, h) - middle).sum()) / h
                for h in (step, -step)
            )
        except Exception:  # The model takes only special values there, such as a mask's.
            return math.nan, math.nan
        return (ahead + behind) / 2, abs(ahead - behind)

    wrong, smooth = [], 0
    for direction, slope, size in claims:
        found, bend = estimate(direction, step)
        allowed = tolerance * max(abs(found), size if math.isfinite(size) else 0) + noise
        smooth += bend <= allowed
        if not bend <= allowed:
            trial.skipped.update(dict.fromkeys(direction, _KINK))
        elif not abs(found - slope) <= allowed:
            doubts = [abs(estimate(direction, h)[0] - found) for h in other_steps]
            is_settled = all(doubt <= spread * allowed for doubt in doubts)
            if is_settled and not abs(found - slope) <= allowed + 2 * max(doubts):
                wrong.append((next(iter(direction)), slope, found))
            else:
                trial.skipped.update(dict.fromkeys(direction, _KINK))
    if wrong:
        (name, slope, found), more = wrong[-1], len(wrong) - 1
        raise WrongValues(
            f"{what} in {name} is {slope:.4g} along a random direction, but finite differences "
            f"give {found:.4g}." + f" They disagree in {more} more of those tried." * bool(more)
        )
    if claims and not smooth:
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

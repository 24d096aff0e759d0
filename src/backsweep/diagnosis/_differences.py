"""Derivatives against central differences, along random directions."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from backsweep.diagnosis._trial import NotApplicable, Trial, WrongValues

Direction: TypeAlias = dict[str, Tensor]
Measure: TypeAlias = Callable[[Trial], Tensor]  # gives the terms of a sum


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
    tables = [m for m in trial.module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    for run in [*runs, *([name] for name in variables if name not in names)]:
        ways = {name: _random_like(variables[name].detach(), generator) for name in run}
        for name, way in ways.items():
            for table in tables:
                if table.weight is variables[name]:
                    way[_held_rows(table)] = 0
        yield ways


def _held_rows(table: nn.Embedding | nn.EmbeddingBag) -> slice | list[int]:
    """Return the rows whose gradient is, by design, not the derivative."""
    if table.max_norm is not None or table.scale_grad_by_freq:
        return slice(None)
    return [] if table.padding_idx is None else [table.padding_idx]


def _random_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float64, device="cpu")
    size = tensor.nan_to_num(0, 0, 0).abs().mean().nan_to_num().clamp(0.01, 1)
    return torch.where(tensor.isfinite(), noise.to(tensor) * size, 0)


def claims_of(trial: Trial, gradients: Mapping[str, Tensor | None], groups: int) -> Iterator[Claim]:
    """An input that no gradient reaches is taken to be data, unless it asked for one."""
    given = zip(trial.inputs.names, trial.subject.inputs.leaves, strict=True)
    optional = {name for name, leaf in given if not getattr(leaf, "requires_grad", False)}
    for direction in directions(trial, groups):
        products = [
            torch.where(way != 0, gradient.double() * way, 0).flatten()
            for name, way in direction.items()
            if (gradient := gradients[name]) is not None
        ]
        if products:
            terms = torch.cat(products)
            yield Claim(direction, float(terms.sum()), float(terms.norm()))
        elif not optional >= direction.keys():
            yield Claim(direction, 0, 0)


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


def verify(trial: Trial, measure: Measure, claims: Iterator[Claim], what: str) -> None:
    """Raise `WrongValues` if a claim about `measure` is false, except at a kink or a jump."""
    if not trial.is_measured:
        return
    middle = _shifted(trial, measure, {}, 0)
    eps, step, tolerance = (1e-16, 1e-6, 1e-3) if trial.widening else (1e-7, 3e-3, 5e-2)
    if trial.widening and trial.widening.reads_values:  # An adaptive solver moves its steps too.
        tolerance = 2e-2
    noise = 200 * eps * float(middle.norm()) / step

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

    wrong, tried, smooth = [], 0, 0
    for direction, slope, size in claims:
        found, bend = estimate(direction, step)
        allowed = tolerance * max(abs(found), size if math.isfinite(size) else 0) + noise
        tried, smooth = tried + 1, smooth + (bend <= allowed)
        is_suspect = bend <= allowed and not abs(found - slope) <= allowed
        if is_suspect and abs(estimate(direction, 7 * step)[0] - found) <= allowed:
            wrong.append((next(iter(direction)), slope, found))
    if wrong:
        (name, slope, found), more = wrong[-1], len(wrong) - 1
        raise WrongValues(
            f"{what} in {name} is {slope:.4g} along a random direction, but finite differences "
            f"give {found:.4g}." + f" So it is for {more} more." * bool(more)
        )
    if tried and not smooth:
        raise NotApplicable("it runs, but these inputs sit on a kink or a jump; pass random ones")


def compare(
    found: Mapping[str, Tensor | None],
    expected: Mapping[str, Tensor | None],
    what: str,
    tolerance: float | None = None,
) -> None:
    """Raise `WrongValues` if two sets of gradients differ by more than rounding. None is zero."""
    known = [each for each in expected.values() if each is not None and each.numel()]
    overall = max((float(each.nan_to_num(0, 0, 0).double().norm()) for each in known), default=0)
    for name, reference in expected.items():
        present = [each for each in (found.get(name), reference) if each is not None]
        if not present:
            continue
        share = tolerance or max(10 * torch.finfo(present[0].dtype).eps ** 0.5, 1e-6)
        ours, theirs = (
            torch.zeros(()) if each is None else each.detach().cpu().double()
            for each in (found.get(name), reference)
        )
        error = float(torch.where(theirs.isfinite(), ours - theirs, 0).norm())
        size = float(theirs.nan_to_num(0, 0, 0).norm())
        if not error <= share * (size + 1e-2 * overall):
            raise WrongValues(
                f"{what} differs in {name}, by {error:.3g} where the norm is {size:.3g}."
            )

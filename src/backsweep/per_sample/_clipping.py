"""The sum of gradients that are each clipped, as in DP-SGD (Abadi et al., 2016).

The bound must hold for what is added, rounding included. So wherever a gradient's norm and its part
in the sum could round apart, both come from the same written-out numbers.
"""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor, nn

from backsweep.per_sample._jacobian import HELD_BYTES, Jacobian, is_in_range
from backsweep.per_sample._terms import ALL, Dense, Term, spans

MaxNorm: TypeAlias = float | Tensor | Mapping[str, float] | Sequence[float]
Bounds: TypeAlias = float | list[float]  # for the whole gradient, or for each parameter

# If a gradient's squared parts exceed its own square by more, it is written out before it is added.
_CANCELLATION = 2.0**10
_SMALLEST_BOUND = 2.0**-30  # Below this, a norm that float32 loses to underflow may exceed it.


def read_bounds(max_norm: Any, model: nn.Module, names: Sequence[str]) -> Bounds:
    """Return `max_norm` as a number, or as one for each of `names`."""
    if hasattr(max_norm, "tolist"):  # a tensor or an array
        max_norm = max_norm.item() if max_norm.reshape(-1).shape == (1,) else max_norm.tolist()
    if isinstance(max_norm, Mapping):
        known = dict(model.named_parameters())
        if unknown := [name for name in max_norm if name not in known]:
            raise ValueError(
                f"max_norm has the key {unknown[0]!r}, which names no parameter. "
                f"Use the names in model.named_parameters(), such as {names[0]!r}."
            )
        if missing := [name for name in names if name not in max_norm]:
            raise ValueError(
                f"max_norm has no bound for {missing[0]!r}. "
                "Give one for each parameter that requires grad."
            )
        return [_read_bound(max_norm[name], f"max_norm[{name!r}]") for name in names]
    if isinstance(max_norm, Sequence) and not isinstance(max_norm, str):
        if len(max_norm) != len(names):
            raise ValueError(
                f"max_norm has {len(max_norm)} bounds, but {len(names)} parameters require grad. "
                "Give one for each, in the order of model.parameters(), or a dict by name."
            )
        return [_read_bound(bound, f"max_norm[{i}]") for i, bound in enumerate(max_norm)]
    return _read_bound(max_norm, "max_norm")


def _read_bound(bound: Any, name: str) -> float:
    if isinstance(bound, Tensor) and bound.numel() == 1:
        bound = bound.item()
    if not (isinstance(bound, numbers.Real) and float(bound) > 0):
        raise ValueError(f"{name} must be a number above zero, but it is {bound!r}.")
    return float(bound)


def clip(jacobian: Jacobian, bounds: Bounds) -> tuple[list[Tensor], Tensor]:
    """Return each parameter's clipped sum, and the norms before clipping, [bounds, count]."""
    limits = bounds if isinstance(bounds, list) else [bounds]
    dtype = jacobian.dtype if min(limits) >= _SMALLEST_BOUND else torch.float64
    totals, squares = _clip_in(dtype, jacobian, limits)
    if jacobian.count and not is_in_range(squares, squares):
        totals, squares = _clip_in(torch.float64, jacobian, limits)
    sums = [_laid_out(totals.get(i), p) for i, p in enumerate(jacobian.parameters)]
    checks = [squares.sum(), *(each.sum(dtype=jacobian.dtype).to(squares) for each in sums)]
    if not torch.stack(checks).isfinite().all():
        rows = (~squares.isfinite()).any(0).nonzero().flatten().tolist()
        refuse_infinite(f"The gradient of losses[{rows[0]}]" if rows else "A gradient")
    return sums, squares.sqrt_().to(jacobian.dtype)


def _laid_out(total: Tensor | None, parameter: Tensor) -> Tensor:
    if total is None:
        return torch.zeros_like(parameter)
    total = total.reshape(parameter.shape)
    is_alike = total.dtype == parameter.dtype and total.stride() == parameter.stride()
    return total if is_alike else torch.empty_like(parameter).copy_(total)


def refuse_infinite(subject: str) -> NoReturn:
    raise ValueError(
        f"{subject} is not finite, so it cannot be clipped. Look for NaN or infinity in the data "
        "and its padding, for a root or a logarithm of zero, and for overflow in float16."
    ) from None


def _clip_in(
    dtype: torch.dtype, jacobian: Jacobian, limits: Sequence[float]
) -> tuple[dict[int, Tensor], Tensor]:
    """Return the sums of the parameters that are used, and the squared norms, in `dtype`."""
    count, device = jacobian.count, jacobian.device
    bounds = torch.tensor(limits, dtype=dtype, device=device).unsqueeze(1)
    squares = torch.zeros(len(limits), count, dtype=dtype, device=device)
    bound_of = range(len(limits)) if len(limits) > 1 else [0] * len(jacobian.parameters)

    def scales(samples: slice) -> Sequence[Tensor]:
        return (bounds / squares[:, samples].sqrt()).clamp_(max=1).unbind()

    terms = {index: term.for_two_passes(dtype) for index, term in jacobian.terms.items()}
    own = {index: term.squared_norms(dtype) for index, term in terms.items()}
    for index, part in own.items():
        squares[bound_of[index]].add_(part.to(device))

    # The pullbacks take the same samples together, so that each gradient is formed once.
    totals: dict[int, Tensor] = {}
    size = sum(jacobian.parameters[i].nbytes for p in jacobian.pullbacks for i in p.indices)
    for samples in spans(count, HELD_BYTES // size) if size else ():
        held = {
            index: Dense(gradients)
            for pullback in jacobian.pullbacks
            for index, gradients in zip(
                pullback.indices, pullback.dense(pullback.indices, samples), strict=True
            )
        }
        for index, dense in held.items():
            squares[bound_of[index], samples] += dense.squared_norms(dtype).to(device)
        weights = scales(samples)
        for index, dense in held.items():
            total = dense.weighted(weights[bound_of[index]].to(dense.device))
            totals[index] = totals[index].add_(total) if index in totals else total
        del held, dense  # before the next are formed

    weights = scales(ALL)
    for index, term in terms.items():
        totals[index] = _weighted(term, weights[bound_of[index]].to(term.device), own[index])
    return totals, squares


def _weighted(term: Term, weights: Tensor, squares: Tensor) -> Tensor:
    """`term.weighted`, with the gradients whose parts cancel written out first."""
    gross = term.gross_squares(weights.dtype)
    if gross is None or not (cancels := gross > _CANCELLATION * squares).any():
        return term.weighted(weights)
    total = term.weighted(weights * ~cancels).reshape(-1)
    for samples, block in term.by_samples(weights.dtype, cancels):
        total.addmv_(block.T, (weights * cancels)[samples])
    return total

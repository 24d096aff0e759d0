"""The polynomial pieces through measured values, in which each channel has gaps of its own.

It is plain torch with no loop over the knots, so every mode differentiates it.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

DEGREES = {"hold": 0, "linear": 1, "cubic": 3}


def pieces(times: Tensor, values: Tensor, degree: int, is_known: Tensor | None) -> Tensor:
    """Return coefficients [1 + K, B, 1 + degree, C], in powers of the time since each knot.

    The first piece is what comes before the first knot.

    Args:
        times: [K, B or 1, 1], finite.
        values: [K, B, C].
        is_known: which of `values` are, unless all.
    """
    if is_known is None:
        terms = _through(times, values, degree, None)
        first = values[:1]
    else:  # Each channel gets a spline of its own, which is then cut at all the knots.
        order = (~is_known).int().argsort(dim=0, stable=True)
        own_times = times.expand_as(values).gather(0, order)
        own = torch.where(is_known, values, 0).gather(0, order)
        terms, first = _through(own_times, own, degree, is_known.gather(0, order)), own[:1]
        latest = is_known.cumsum(0) - 1
        has_begun, latest = latest >= 0, latest.clamp(min=0)
        terms = [each.gather(0, latest) for each in terms]
        terms[1:] = [each * has_begun for each in terms[1:]]
        terms = _shifted(terms, times - own_times.gather(0, latest))
    before = pad(first.unsqueeze(2), (0, 0, 0, degree))
    return torch.cat([before, torch.stack(terms, 2)])


def _through(times: Tensor, values: Tensor, degree: int, is_used: Tensor | None) -> list[Tensor]:
    """Return each power's coefficients, [K, B, C]. From the last knot in use, they are constant."""
    if not degree:
        return [values]
    is_used = torch.ones_like(times, dtype=torch.bool) if is_used is None else is_used
    is_inside = _next(is_used)
    h = torch.where(is_inside, _next(times) - times, 1)
    slope = (_next(values) - values) * is_inside / h
    if degree == 1:
        return [values, slope]
    # Half the second derivative. A natural spline has none at its ends.
    is_between = is_inside & _previous(is_used)
    lower, upper, turn = (each * is_between for each in (_previous(h), h, slope - _previous(slope)))
    bend = _solve_tridiagonal(lower, 2 * (_previous(h) + h), upper, 3 * turn)
    return [values, slope - h * (2 * bend + _next(bend)) / 3, bend, (_next(bend) - bend) / (3 * h)]


def _shifted(terms: list[Tensor], offset: Tensor) -> list[Tensor]:
    """Return the same polynomial about `offset`, by synthetic division."""
    for lowest in range(len(terms) - 1):
        for power in reversed(range(lowest, len(terms) - 1)):
            terms[power] = terms[power] + offset * terms[power + 1]
    return terms


def _next(x: Tensor) -> Tensor:
    return torch.cat([x[1:], torch.zeros_like(x[:1])])


def _previous(x: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(x[:1]), x[:-1]])


def _solve_tridiagonal(lower: Tensor, diagonal: Tensor, upper: Tensor, right: Tensor) -> Tensor:
    """Cyclic reduction along the first axis, which is stable for a dominant diagonal.

    References:
        Hockney, A fast direct solution of Poisson's equation using Fourier analysis, Journal of the
        ACM 12, 1965.
    """
    if (count := len(right)) == 1:
        return right / diagonal
    if count % 2 == 0:  # One more equation, `x = 0`, gives each odd row two neighbours.
        lower, upper, right = (torch.cat([x, 0 * x[:1]]) for x in (lower, upper, right))
        diagonal = torch.cat([diagonal, torch.ones_like(diagonal[:1])])
    below, above = lower[1::2] / diagonal[:-1:2], upper[1::2] / diagonal[2::2]
    odd = _solve_tridiagonal(
        -below * lower[:-1:2],
        diagonal[1::2] - below * upper[:-1:2] - above * lower[2::2],
        -above * upper[2::2],
        right[1::2] - below * right[:-1:2] - above * right[2::2],
    )
    odd = torch.cat([odd, torch.zeros_like(odd[:1])])
    even = (right[::2] - lower[::2] * _previous(odd) - upper[::2] * odd) / diagonal[::2]
    return torch.stack([even, odd], 1).flatten(0, 1)[:count]

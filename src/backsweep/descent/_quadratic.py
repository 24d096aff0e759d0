"""Many quadratic programs with one matrix: minimise `x A x / 2 + b x` over `x >= 0`, for each `b`.

Their solution has `slack = A x + b >= 0`, and `x * slack = 0`. Three methods share the work:

1. ADMM (Boyd et al., 2011) guesses which entries are positive. One inverse serves all the programs,
   so an iteration is a single matrix product.
2. Block principal pivoting (Judice and Pires, 1994) solves for those entries exactly, and corrects
   the guess. It nearly always ends in a round or two.
3. An interior-point method (Mehrotra, 1992) takes the programs on which pivoting does not settle,
   which have a nearly singular `A`.

`A` is positive definite, in float64, with a diagonal near one.
"""

import torch
from torch import Tensor

_GUESSES, _PIVOTS, _INTERIOR_STEPS = 40, 12, 80
_FEW = 16  # variables, for which pivoting needs no guess
_NUMBERS = 2**24  # in the matrices that are factorised together
_TOLERANCE = 1e-13


def minimise_nonnegative(matrix: Tensor, linear: Tensor) -> Tensor:
    """Return the solutions [k, m], given `A` [m, m] and a `b` in each row of `linear` [k, m]."""
    # Only negative entries move the solution from zero, so they set its scale.
    scales = -linear.amin(1, keepdim=True).clamp(max=0)
    solutions = torch.zeros_like(linear)
    rows = scales.view(-1).nonzero().view(-1)
    if len(rows):
        linear = (linear[rows] / scales[rows]).clamp_(max=1e12)
        free = linear < 0 if len(matrix) <= _FEW else _guess(matrix, linear)
        for part in torch.arange(len(rows)).split(max(_NUMBERS // matrix.numel(), 1)):
            solutions[rows[part]] = _pivot(matrix, linear[part], free[part])
    return solutions * scales


def _guess(matrix: Tensor, linear: Tensor) -> Tensor:
    """Return which entries are likely to be positive, [k, m]."""
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    penalty, relaxation = 0.25, 0.8
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(matrix + penalty * identity))
    # The state is the primal variable where positive, and the scaled dual where negative.
    reflection = (relaxation * (2 * penalty * inverse - identity)).float()
    shift = (-2 * relaxation * linear @ inverse).float()
    state = shift
    for _ in range(_GUESSES):
        state = torch.addmm(shift, state.abs(), reflection).add_(state, alpha=1 - relaxation)
    return state > 0


def _pivot(matrix: Tensor, linear: Tensor, free: Tensor) -> Tensor:
    solutions = torch.zeros_like(linear)
    pending = torch.arange(len(linear), device=linear.device)
    for _ in range(_PIVOTS):
        x = _solve_free(matrix, linear, free)
        slack = torch.addmm(linear, x, matrix)
        tolerance = _TOLERANCE * (1 + x.abs().amax(1, keepdim=True))
        wrong = ~(torch.where(free, x, slack) >= -tolerance)
        solutions[pending] = x.clamp_(min=0)
        unsolved = wrong.any(1).nonzero().view(-1)
        if not len(unsolved):
            return solutions
        pending, linear, free = pending[unsolved], linear[unsolved], (free ^ wrong)[unsolved]
    solutions[pending] = _interior_point(matrix, linear)
    return solutions


def _solve_free(matrix: Tensor, linear: Tensor, free: Tensor) -> Tensor:
    """Return the `x` that is zero outside `free` and has no slack inside it."""
    count, size = len(matrix), int(free.sum(1).max())
    is_free, index = (part[:, :size] for part in free.sort(dim=1, descending=True, stable=True))
    # Smaller systems are padded with variables of their own, which come out as zero.
    index = torch.where(is_free, index, torch.arange(count, count + size, device=index.device))
    padded = torch.block_diag(matrix, torch.eye(size, dtype=matrix.dtype, device=matrix.device))
    linear = torch.nn.functional.pad(linear, (0, size))
    systems = padded.take(index.unsqueeze(2) * len(padded) + index.unsqueeze(1))
    values = _solve(torch.linalg.cholesky_ex(systems).L, -linear.gather(1, index))
    return torch.zeros_like(linear).scatter_(1, index, values)[:, :count]


def _solve(factors: Tensor, right: Tensor) -> Tensor:
    halfway = torch.linalg.solve_triangular(factors, right.unsqueeze(2), upper=False)
    return torch.squeeze(torch.linalg.solve_triangular(factors.mT, halfway, upper=True), 2)


def _interior_point(matrix: Tensor, linear: Tensor) -> Tensor:
    solutions = torch.empty_like(linear)
    pending = torch.arange(len(linear), device=linear.device)
    slack = linear.clamp(min=1)
    x = slack.reciprocal()
    for _ in range(_INTERIOR_STEPS):
        residual, gap = torch.addmm(linear - slack, x, matrix), (x * slack).mean(1, keepdim=True)
        tolerance = _TOLERANCE * (1 + x.amax(1, keepdim=True) + linear.abs())
        solved = ((residual.abs() <= tolerance) & (x.minimum(slack) <= tolerance)).all(1)
        solutions[pending] = x
        if solved.all():
            return solutions
        pending, linear, x, slack, residual, gap = (
            tensor[~solved] for tensor in (pending, linear, x, slack, residual, gap)
        )
        factors = torch.linalg.cholesky_ex(matrix + torch.diag_embed(slack / x)).L
        target = torch.zeros_like(x)  # for x * slack
        for _ in "predictor", "corrector":
            dx = _solve(factors, target / x - slack - residual)
            d_slack = (target - slack * dx) / x - slack
            steepest_fall = -(dx / x).minimum(d_slack / slack).amin(1, keepdim=True)
            step = 1 / (steepest_fall / 0.99).clamp(min=1)
            moved = x + step * dx, slack + step * d_slack
            shrinkage = (moved[0] * moved[1]).mean(1, keepdim=True) / gap
            target = gap * shrinkage**3 - step * dx * d_slack
        x, slack = moved
    raise RuntimeError(
        "The weighting's quadratic program did not converge. Form the Gramian in float64, or skip "
        "this batch."
    )

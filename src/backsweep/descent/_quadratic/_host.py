"""Many quadratic programs with one matrix: minimise `x A x / 2 + b x` over `x >= 0`, for each `b`.

Their solution has `slack = A x + b >= 0`, and `x * slack = 0`. Three methods share the work:

1. ADMM (Boyd et al., 2011) guesses which entries are positive. One inverse serves all the programs,
   so an iteration is a single matrix product.
2. Block principal pivoting (Judice and Pires, 1994) solves for those entries exactly, and corrects
   the guess. A round factorises a matrix for each program, which costs as much as a hundred
   iterations or more, so ADMM goes on until one round is nearly always enough.
3. An interior-point method (Mehrotra, 1992) takes the few programs on which pivoting cycles.

`A` is positive definite, in float64, with a diagonal near one. It may be nearly singular. The
loops here read their progress at every turn, which suits the host. `_gpu.py` has a GPU's.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_PIVOTS, _INTERIOR_STEPS = 20, 80
_FEW = 16  # variables, for which pivoting needs no guess
# Iterations of ADMM between two looks at its progress. A slow program needs longer to show any.
WINDOWS = 20, 20, 20, 20, 30, 40, 60, 80, 120, 160, 240, 320
_RELAXATION = 0.95
_PENALTIES = 1e-12, 1.0  # the least and the greatest
MOST_CHANGE = 32  # the factor by which the penalty may change at once
# In the matrices that are factorised together. A CPU is twice as fast if they stay in its cache.
_CPU_NUMBERS, _NUMBERS = 2**18, 2**24
_TOLERANCE = 1e-13


def minimise_nonnegative(matrix: Tensor, linear: Tensor, guess: Tensor | None = None) -> Tensor:
    """Return the solutions [k, m], given `A` [m, m] and a `b` in each row of `linear` [k, m].

    Args:
        guess: nearly the solutions, to start from in place of ADMM's.
    """
    linear, scales, rows = normalised(linear)
    solutions = torch.zeros_like(linear)
    if len(rows):
        own = linear[rows]
        if guess is not None:
            guess = (guess / scales)[rows]
        else:
            guess = -own if len(matrix) <= _FEW else _guess(matrix, own)
        rows = _pivot(matrix, linear, rows, guess, solutions)
    if len(rows):
        for part in rows.split(batch_size(matrix, len(matrix))):
            solutions[part] = _interior_point(matrix, linear[part])
    return solutions * scales


def normalised(linear: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `linear / scales`, the `scales` [k, 1], and the rows whose solution is not zero."""
    # Only negative entries move the solution from zero, so they set its scale.
    scales = -linear.amin(1, keepdim=True).clamp(max=0)
    return (linear / scales).clamp_(max=1e12), scales, scales.view(-1).nonzero().view(-1)


def batch_size(matrix: Tensor, size: int) -> int:
    """Return how many systems of `size` variables to factorise together."""
    numbers = _CPU_NUMBERS * torch.get_num_threads() if matrix.is_cpu else _NUMBERS
    return max(numbers // max(size, 1) ** 2, 1)


def _guess(matrix: Tensor, linear: Tensor) -> Tensor:
    """Return nearly the solutions, [k, m], with negative numbers in place of their zeros.

    The state is `x` where positive, and `-slack / penalty` where negative. ADMM is fast if the two
    parts have one size, which takes a penalty as small as the ridge if `A` is nearly singular. The
    programs share the median of their penalties, and each leaves once its guess has settled.
    """
    guess = torch.empty_like(linear, dtype=torch.float32)
    pending = torch.arange(len(linear), device=linear.device)
    penalty = first_penalty(matrix)
    reflection, shift = admm_operands(matrix, linear, penalty)
    state = shift
    windows = WINDOWS[: max(len(matrix) // 16 - 3, 1)]
    for number, window in enumerate(windows, 1):
        before, state = state, admm_iterations(state, reflection, shift, window)
        guess[pending] = state
        if number == len(windows):
            break
        wanted, largest = wanted_penalties(state, penalty), state.amax(1, keepdim=True).clamp(min=0)
        # Entries that are zero but for rounding change their sign for ever.
        flips = ((state > 0) != (before > 0)) & (state.abs() > 1e-5 * largest)
        # With a penalty far from its own, a program hardly moves, settled or not.
        is_stalled = (wanted / penalty).log2_().abs_() > 4
        moving = is_stalled | (flips.sum(1) > window // 30)  # Pivoting fixes a few more cheaply.
        if not len(kept := moving.nonzero().view(-1)):
            break
        pending, state, shift = pending[kept], state[kept], shift[kept]
        ratio = float(wanted[kept].median()) / penalty
        if max(ratio, 1 / ratio) > (1.5 if len(kept) > 16 else 4):  # A change costs an inverse.
            ratio = min(max(ratio, 1 / MOST_CHANGE), MOST_CHANGE)
            penalty *= ratio
            state = torch.where(state > 0, state, state / ratio)
            reflection, shift = admm_operands(matrix, linear[pending], penalty)
    return guess.double()


def first_penalty(matrix: Tensor) -> float:
    # About half of the entries are positive, so start a little above the curvature of A's middle
    # direction, which its pivots estimate. From below, the penalty is slow to adapt.
    pivots = torch.linalg.cholesky(matrix).diagonal()
    return max(float(pivots.kthvalue(len(matrix) * 3 // 5).values) ** 2, _PENALTIES[0])


def wanted_penalties(state: Tensor, penalty: Tensor | float) -> Tensor:
    """Return, for each program, the penalty that would give both parts of its state one size."""
    x, dual = state.clamp(min=0), state.clamp(max=0)
    return (penalty * dual.sum(1) / -x.sum(1)).abs_().nan_to_num_(1).clamp_(*_PENALTIES)


def admm_operands(matrix: Tensor, linear: Tensor, penalty: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return the matrix and the shift of an iteration of ADMM. float32 is enough for a guess."""
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    factor = torch.linalg.cholesky_ex(matrix + penalty * identity).L
    if matrix.is_cpu:
        inverse = torch.cholesky_inverse(factor)
    else:  # That would wait for the device, to check its result.
        root = torch.linalg.solve_triangular(factor, identity, upper=False)
        inverse = root.T @ root
    reflection = _RELAXATION * (2 * penalty * inverse - identity)
    return reflection.float(), (-2 * _RELAXATION * linear @ inverse).float()


def admm_iterations(state: Tensor, reflection: Tensor, shift: Tensor, count: int) -> Tensor:
    for _ in range(count):
        state = shift.add(state, alpha=1 - _RELAXATION).addmm_(state.abs(), reflection)
    return state


def _pivot(matrix: Tensor, linear: Tensor, rows: Tensor, guess: Tensor, out: Tensor) -> Tensor:
    """Write the solutions of `rows` to `out`, starting from their `guess`. Return the unsolved."""
    free, point = guess > 0, guess.clamp(min=0)
    for _ in range(_PIVOTS):
        x = solve_free(matrix, own := linear[rows], free, free.sum(1).tolist())
        wrong = violations(matrix, own, free, x)
        out[rows] = x.clamp(min=0)
        unsolved = wrong.any(1).nonzero().view(-1)
        if not len(unsolved):
            return unsolved
        if len(matrix) > _FEW:
            wrong, point = damped(wrong, free, point, x)
            point = point[unsolved]
        rows, free = rows[unsolved], (free ^ wrong)[unsolved]
    return rows


def violations(matrix: Tensor, linear: Tensor, free: Tensor, x: Tensor) -> Tensor:
    """Return where `x` is negative inside `free`, or its slack is outside it."""
    slack = torch.addmm(linear, x, matrix)
    tolerance = _TOLERANCE * (1 + x.abs().amax(1, keepdim=True))
    return ~(torch.where(free, x, slack) >= -tolerance)


def damped(wrong: Tensor, free: Tensor, point: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return which of the `wrong` entries to exchange, and the next `point`, which is feasible.

    One entry too many can make a system nearly singular, and most of `x` wrong. So go towards `x`
    only until the first entries reach zero, and exchange only those.
    """
    reach = torch.where(wrong & free, point / (point - x), 1)
    step = (2 * reach.amin(1, keepdim=True)).clamp_(max=1)
    return wrong & (reach <= step), torch.lerp(point, x, step).clamp_(min=0)


def solve_free(matrix: Tensor, linear: Tensor, free: Tensor, sizes: Sequence[int]) -> Tensor:
    """Return the `x` that is zero outside `free` and has no slack inside it.

    Args:
        sizes: for each row of `free`, at least the number of its entries.
    """
    count, size = len(matrix), max(sizes)
    is_free, index = (part[:, :size] for part in free.sort(dim=1, descending=True, stable=True))
    # Smaller systems are padded with variables of their own, which come out as zero.
    index = torch.where(is_free, index, torch.arange(count, count + size, device=index.device))
    padded = torch.block_diag(matrix, torch.eye(size, dtype=matrix.dtype, device=matrix.device))
    linear = torch.nn.functional.pad(linear, (0, size))

    def solve(entries: Tensor, own: Tensor) -> Tensor:
        places = entries.unsqueeze(2) * len(padded) + entries.unsqueeze(1)
        systems = padded.view(-1).index_select(0, places.view(-1)).view(places.shape)
        return _solve(torch.linalg.cholesky_ex(systems.mT).L, -own)

    own = linear.gather(1, index)
    if len(free) <= (batch := batch_size(matrix, size)):
        values = solve(index.int(), own)
    else:  # Systems of like size go together, and need little padding.
        values, order = torch.zeros_like(own), free.sum(1).argsort(descending=True)
        widths = sorted(sizes, reverse=True)[::batch]
        for rows, width in zip(order.split(batch), widths, strict=True):
            values[rows, :width] = solve(index[rows, :width].int(), own[rows, :width])
    return torch.zeros_like(linear).scatter_(1, index, values)[:, :count]


def _solve(factors: Tensor, right: Tensor) -> Tensor:
    halfway = torch.linalg.solve_triangular(factors, right.unsqueeze(2), upper=False)
    return torch.squeeze(torch.linalg.solve_triangular(factors.mT, halfway, upper=True), 2)


def _interior_point(matrix: Tensor, linear: Tensor) -> Tensor:
    solutions = torch.empty_like(linear)
    pending = torch.arange(len(linear), device=linear.device)
    x, slack = interior_start(linear)
    for _ in range(_INTERIOR_STEPS):
        solved = has_converged(matrix, linear, x, slack)
        solutions[pending] = x
        if solved.all():
            return solutions
        pending, linear, x, slack = (tensor[~solved] for tensor in (pending, linear, x, slack))
        x, slack = interior_step(matrix, linear, x, slack)
    raise RuntimeError(
        "The weighting's quadratic program did not converge. Form the Gramian in float64, or skip "
        "this batch."
    )


def interior_start(linear: Tensor) -> tuple[Tensor, Tensor]:
    slack = linear.clamp(min=1)
    return slack.reciprocal(), slack


def has_converged(matrix: Tensor, linear: Tensor, x: Tensor, slack: Tensor) -> Tensor:
    residual = torch.addmm(linear - slack, x, matrix)
    tolerance = _TOLERANCE * (1 + x.amax(1, keepdim=True) + linear.abs())
    return ((residual.abs() <= tolerance) & (x.minimum(slack) <= tolerance)).all(1)


def interior_step(
    matrix: Tensor, linear: Tensor, x: Tensor, slack: Tensor
) -> tuple[Tensor, Tensor]:
    residual, gap = torch.addmm(linear - slack, x, matrix), (x * slack).mean(1, keepdim=True)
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
    return moved

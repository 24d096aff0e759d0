"""Large quadratic programs on a GPU, with at most four waits for it.

The methods are those of `_host.py`, but each runs for a fixed number of steps, since a look at
its progress would wait for the device. Between methods the host drops the programs that are
solved, and it finishes the rest itself as soon as they are few.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from backsweep._devices import is_cuda
from backsweep.descent._quadratic import _host as quadratic
from backsweep.kernels import send

# Work is the number of programs times the cube of their size. Up to these amounts, the host is done
# before a GPU has launched its kernels: for the whole problem, and for what one method leaves.
_HOST_WORK, _HOST_REMAINDER = 2**27, 2**30
_HOST_PROGRAMS = 32  # If more are left, they are hard ones that will take many rounds.
_PIVOTS, _INTERIOR_STEPS = 16, 48


def minimise_with(device: torch.device, matrix: Tensor, linear: Tensor) -> Tensor:
    """Return `minimise_nonnegative` of tensors on the host, using `device` where it is faster."""
    work = len(matrix) ** 3
    if not is_cuda(device) or len(linear) * work <= _HOST_WORK:
        return quadratic.minimise_nonnegative(matrix, linear)
    linear, scales, rows = quadratic.normalised(linear)
    points = torch.zeros_like(linear)
    if not len(rows):
        return points
    sent, penalty = send(matrix, device), quadratic.first_penalty(matrix)
    # About as many iterations as a round of pivoting costs are enough at nearly every rank.
    guess = _guess(sent, send(linear[rows], device), penalty, max(len(matrix) // 2, 80))
    sizes = (guess > 0).sum(1).tolist()
    bound = min(max(sizes) + len(matrix) // 8, len(matrix))
    methods: list[Callable[[Tensor], tuple[Tensor, Tensor]]] = [
        lambda own: _pivot(sent, own, guess, sizes, 1),
        lambda own: _pivot(sent, own, _guess(sent, own, penalty), [bound] * len(own), _PIVOTS),
        lambda own: _interior_point(sent, own),
    ]
    for method in methods:
        result = torch.column_stack(method(send(linear[rows], device))).cpu()
        points[rows], rows = result[:, :-1], rows[result[:, -1] == 0]
        if len(rows) <= _HOST_PROGRAMS and len(rows) * work <= _HOST_REMAINDER:
            break
    points[rows] = quadratic.minimise_nonnegative(matrix, linear[rows], points[rows])
    return points * scales


def _guess(matrix: Tensor, linear: Tensor, first_penalty: float, most: float = math.inf) -> Tensor:
    """Return ADMM's state after all its windows, or after the one that makes `most` iterations."""
    penalty = matrix.new_full((), first_penalty)
    reflection, shift = quadratic.admm_operands(matrix, linear, penalty)
    done, *windows = quadratic.WINDOWS
    state = quadratic.admm_iterations(shift, reflection, shift, done)
    for window in windows:
        median = quadratic.wanted_penalties(state, penalty).sort().values[len(state) // 2]
        ratio = (median / penalty).clamp_(1 / quadratic.MOST_CHANGE, quadratic.MOST_CHANGE)
        penalty, state = penalty * ratio, torch.where(state > 0, state, state / ratio)
        reflection, shift = quadratic.admm_operands(matrix, linear, penalty)
        state = quadratic.admm_iterations(state, reflection, shift, window)
        if (done := done + window) >= most:
            break
    return state.double()


def _pivot(
    matrix: Tensor, linear: Tensor, guess: Tensor, sizes: Sequence[int], rounds: int
) -> tuple[Tensor, Tensor]:
    """Return the solutions or better guesses, [k, m], and which are solutions, [k].

    Args:
        sizes: the most positive entries that each may have.
    """
    free, point = guess > 0, guess.clamp(min=0)
    for _ in range(rounds):
        free &= free.cumsum(1) <= max(sizes)
        x = quadratic.solve_free(matrix, linear, free, sizes)
        wrong = quadratic.violations(matrix, linear, free, x)
        exchanged, point = quadratic.damped(wrong, free, point, x)
        free ^= exchanged
    unsolved = wrong.any(1, keepdim=True)
    better = torch.where(free, point.clamp(min=1e-100), 0)  # An entry is free if it is positive.
    return torch.where(unsolved, better, x.clamp(min=0)), ~unsolved.view(-1)


def _interior_point(matrix: Tensor, linear: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `_pivot` does."""
    points, solved = [], []
    for own in linear.split(quadratic.batch_size(matrix, len(matrix))):
        x, slack = quadratic.interior_start(own)
        for _ in range(_INTERIOR_STEPS):
            stays = quadratic.has_converged(matrix, own, x, slack).unsqueeze(1)
            moved = quadratic.interior_step(matrix, own, x, slack)
            x, slack = x.where(stays, moved[0]), slack.where(stays, moved[1])
        points.append(x)
        solved.append(quadratic.has_converged(matrix, own, x, slack))
    return torch.cat(points), torch.cat(solved)

"""Bracketed roots for a batch. Chandrupatla, Advances in Engineering Software 28 (1997)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_ITERATIONS = 8


class Bracket(NamedTuple):
    """An interval for each row. The function is positive at `near`, and is not at `far`.

    `near_value` is NaN while no positive value has been seen, as just after a bounce.
    """

    near: Tensor
    far: Tensor
    near_value: Tensor
    far_value: Tensor

    def is_tight(self, tolerance: Tensor) -> Tensor:
        return (self.far - self.near <= 2 * tolerance) | (self.far_value == 0)


def tighten(
    function: Callable[[Tensor, Tensor], Tensor], bracket: Bracket, tolerance: Tensor
) -> Bracket:
    """Take a fixed number of iterations, without a word to the host. It is enough for smooth roots.

    Args:
        function: of the points, and of the rows that have seen no positive value yet.
    """
    b, a, fb, fa = bracket  # a is the newest point, b the other end, and c the one dropped
    fraction = (fa / (fa - fb)).nan_to_num(0.5)
    for _ in range(_ITERATIONS):
        least = tolerance / (b - a).abs()
        moves = (least < 0.5) & (fa != 0)
        x = torch.where(moves, torch.lerp(a, b, fraction.clamp(least, 1 - least)), a)
        fx = torch.where(moves, function(x, fb.isnan()), fa)
        same_side = (fx <= 0) == (fa <= 0)
        c, fc = torch.where(same_side, a, b), torch.where(same_side, fa, fb)
        b, fb = torch.where(same_side, b, a), torch.where(same_side, fb, fa)
        a, fa = x, fx
        xi, phi = (a - b) / (c - b), (fa - fb) / (fc - fb)
        quadratic = fa / (fb - fc) * (fc / (fb - fa) - (c - a) / (b - a) * fb / (fc - fa))
        is_safe = (phi.square() < xi) & ((1 - phi).square() < 1 - xi)
        fraction = torch.where(is_safe, quadratic, 0.5)
    passed = fa <= 0
    return Bracket(*(torch.where(passed, *pair) for pair in ((b, a), (a, b), (fb, fa), (fa, fb))))

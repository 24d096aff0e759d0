"""Pseudo-random directions in which to differentiate. They are a hash, and use no random stream.

The eager and the compiled solver number them alike, and so take the same steps on most fields.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def direction(shape: Sequence[int], seed: int, like: Tensor) -> Tensor:
    """Return entries of either sign and of size 1/2 to 1, in the dtype and device of `like`."""
    places = torch.arange(math.prod(shape), dtype=torch.float64, device=like.device)
    draws = (places.mul(math.pi**2).add(1 + seed * math.e**4).sin() * 10_007).frac()
    return (draws + draws.sign()).div(2).to(like.dtype).view(tuple(shape))


def factors(outputs: int, inputs: int, seed: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return a matrix's direction, of rank one. It moves a product about as much as a bias does."""
    first = -2 * seed
    return direction([outputs], first, like), direction([inputs], first + 1, like) / inputs**0.5

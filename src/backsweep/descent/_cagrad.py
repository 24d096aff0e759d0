"""CAGrad, by Newton's method on the least product `g_i @ d`.

For a given level of that product, the update `d` nearest to the mean gradient is a quadratic
program. Its distance is convex in the level, so Newton's method from above finds the radius.
"""

import math
import numbers

from torch import Tensor

from backsweep.descent._quadratic._gpu import minimise_with
from backsweep.descent._quadratic._host import minimise_nonnegative
from backsweep.descent._weighting import CosineWeighting, NormalisedGramian

_NEWTON_STEPS = 100
_CLOSE = 1.01  # times the radius, from where the next solution has nearly the same zeros


class CAGrad(CosineWeighting):
    """Conflict-averse descent: the `d` with the largest `min_i g_i @ d` and `|d - g| <= c * |g|`.

    `g` is the mean gradient. Choose it if the mean loss is the goal: for `c < 1`, `d` lowers that.

    Example:
        >>> J = torch.tensor([[-4.0, 1, 1], [6, 1, 1]])
        >>> bs.descent.CAGrad()(J @ J.T) @ J
        tensor([0.1835, 1.2041, 1.2041])

    Args:
        c: the radius around the mean gradient, as a fraction of its norm. Zero gives `Mean`.

    References:
        Liu et al., "Conflict-Averse Gradient Descent for Multi-task Learning", NeurIPS, 2021.
    """

    def __init__(self, c: float = 0.5) -> None:
        self.c = c
        if not (isinstance(c, numbers.Real) and 0 <= self.c < math.inf):
            raise ValueError(f"c must be a finite number, zero or above, but it is {c!r}.")

    def _weights(self, gradients: NormalisedGramian) -> Tensor:
        mean, norms, (matrix, ridge) = gradients.mean(), gradients.norms, gradients.definite
        nonzero = (~gradients.is_zero).double()
        agreement = (mean * norms * nonzero) @ gradients.cosines  # with each unit gradient
        radius = self.c * math.sqrt(max(float(agreement @ (mean * norms)), 0))
        if not radius:
            return mean

        def nearest(level: float, guess: Tensor | None = None) -> Tensor:
            linear = (agreement - level / norms).unsqueeze(0)
            if guess is None:
                return minimise_with(gradients.device, matrix, linear)[0]
            return minimise_nonnegative(matrix, linear, guess.unsqueeze(0))[0]

        level, guess = float(((agreement + radius) * norms * nonzero).min()), None
        for _ in range(_NEWTON_STEPS):
            offset = nearest(level, guess)
            distance = math.sqrt(max(float(offset @ matrix @ offset), 0))
            if distance <= radius * (1 + 1e-11):
                break
            level -= (distance - radius) * distance / float((offset / norms).sum())
            guess = offset if distance < _CLOSE * radius else None
        # If no update helps every objective, the ridge has taken up the rest of the radius.
        if level > 0 and 2 * ridge * float(offset @ offset) > distance**2:
            offset = nearest(0)
        return mean + offset / norms

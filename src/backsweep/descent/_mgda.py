"""MGDA. Désidéri, "Multiple-gradient descent algorithm for multiobjective optimization", 2012.

The `w` on the simplex that minimises `w G w` is proportional to the `y >= 0` that minimises
`y G y / 2 + s sum(y)^2 / 2 - sum(y)`, for any `s > 0`. That is solved exactly, not by Frank-Wolfe.
"""

from torch import Tensor

from backsweep.descent._quadratic._gpu import minimise_with
from backsweep.descent._weighting import CosineWeighting, Gradients


class MGDA(CosineWeighting):
    """The shortest convex combination of the gradients. It is zero if any gradient is."""

    def _weights(self, gradients: Gradients) -> Tensor:
        if gradients.is_zero.any():
            weights = gradients.is_zero.double()
        else:
            ones = gradients.norms.min() / gradients.norms  # in units of each gradient's norm
            matrix = gradients.definite.matrix + ones.outer(ones)
            weights = minimise_with(gradients.device, matrix, -ones.unsqueeze(0))[0] * ones
        return weights / weights.sum()

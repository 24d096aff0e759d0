"""MGDA, as one non-negative quadratic program.

The `w` on the simplex that minimises `w G w` is proportional to the `y >= 0` that minimises
`y G y / 2 + s sum(y)^2 / 2 - sum(y)`, for any `s > 0`. That is solved exactly, not by Frank-Wolfe.
"""

from torch import Tensor

from backsweep.descent._quadratic._gpu import minimise_with
from backsweep.descent._weighting import CosineWeighting, NormalisedGramian


class MGDA(CosineWeighting):
    """Multiple-gradient descent: the shortest `w @ J` with `w >= 0` and `sum(w) = 1`.

    It conflicts with no gradient, but is never longer than the shortest, and is zero if any is.

    Example:
        >>> J = torch.tensor([[-4.0, 1, 1], [6, 1, 1]])
        >>> bs.descent.MGDA()(J @ J.T)
        tensor([0.6000, 0.4000])

    References:
        Désidéri, "Multiple-gradient descent algorithm (MGDA) for multiobjective optimization",
        Comptes Rendus Mathématique, 2012.
    """

    def _weights(self, gradients: NormalisedGramian) -> Tensor:
        if gradients.is_zero.any():
            weights = gradients.is_zero.double()
        else:
            ones = gradients.norms.min() / gradients.norms  # in units of each gradient's norm
            matrix = gradients.definite.matrix + ones.outer(ones)
            weights = minimise_with(gradients.device, matrix, -ones.unsqueeze(0))[0] * ones
        return weights / weights.sum()

"""IMTL-G, as one linear system in the gradients' cosines."""

import torch
from torch import Tensor

from backsweep.descent._weighting import CosineWeighting, NormalisedGramian


class IMTLG(CosineWeighting):
    """Impartial descent: the `d = w @ J` with `sum(w) = 1` and one `g_i @ d / |g_i|` for all i.

    Choose it if the losses' scales mean nothing. Weights may be negative. Zero gradients are left
    out. If no such combination exists, the result is the mean.

    Example:
        >>> J = torch.tensor([[-4.0, 1, 1], [6, 1, 1]])
        >>> bs.descent.IMTLG()(J @ J.T)
        tensor([0.5923, 0.4077])

    References:
        Liu et al., "Towards Impartial Multi-task Learning", ICLR, 2021.
    """

    def _weights(self, gradients: NormalisedGramian) -> Tensor:
        nonzero = (~gradients.is_zero).double()
        weights = torch.linalg.solve(gradients.definite.matrix, nonzero) / gradients.norms
        total = weights.sum()
        exists = total.abs() > gradients.definite.ridge * weights.abs().sum()
        return torch.where(exists, weights / total, gradients.mean())

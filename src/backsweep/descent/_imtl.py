"""IMTL-G. Liu et al., "Towards Impartial Multi-task Learning", 2021."""

import torch
from torch import Tensor

from backsweep.descent._weighting import CosineWeighting, Gradients


class IMTLG(CosineWeighting):
    """The combination, with weights that sum to one, that has one projection on every gradient.

    Weights may be negative. Zero gradients are left out. If no such combination exists, the result
    is the mean.
    """

    def _weights(self, gradients: Gradients) -> Tensor:
        live = (~gradients.is_zero).double()
        weights = torch.linalg.solve(gradients.definite.matrix, live) / gradients.norms
        total = weights.sum()
        exists = total.abs() > gradients.definite.ridge * weights.abs().sum()
        return torch.where(exists, weights / total, gradients.mean())

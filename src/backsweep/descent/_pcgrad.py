"""PCGrad, on the gradients' cosines, for all the rows at once."""

import torch
from torch import Tensor

from backsweep._devices import is_cuda
from backsweep.descent._weighting import CosineWeighting, NormalisedGramian
from backsweep.kernels import send

_MOST_ON_HOST = 128  # objectives. With more, a GPU repays the launches that each one costs.


class PCGrad(CosineWeighting):
    """Gradient surgery: the sum of the gradients, each less its conflict with every other in turn.

    For each `j != i`, `g_i -= min(g_i @ g_j, 0) / |g_j|**2 * g_j`, with the original `g_j`. With
    three or more losses the result depends on a random order, and may still conflict.

    Example:
        >>> J = torch.tensor([[-4.0, 1, 1], [6, 1, 1]])
        >>> bs.descent.PCGrad()(J @ J.T) @ J
        tensor([0.5848, 3.8012, 3.8012])

    Args:
        generator: draws that order; by default PyTorch's own on the CPU.

    References:
        Yu et al., "Gradient Surgery for Multi-Task Learning", NeurIPS, 2020.
    """

    def __init__(self, generator: torch.Generator | None = None) -> None:
        self.generator = generator

    def _weights(self, gradients: NormalisedGramian) -> Tensor:
        count, cosines, norms = gradients.count, gradients.cosines, gradients.norms
        if count > _MOST_ON_HOST and is_cuda(gradients.device):
            cosines = send(cosines, gradients.device)
        source = "cpu" if self.generator is None else self.generator.device
        draws = torch.rand(count, count, generator=self.generator, device=source)
        draws = send(draws, cosines.device)
        orders = draws.fill_diagonal_(2).argsort(1)[:, :-1]  # Each row skips itself.
        # Row i is what is left of unit gradient i, as a combination of all the unit gradients.
        combinations = torch.eye(count, dtype=cosines.dtype, device=cosines.device)
        for others in orders.T:
            conflicts = torch.linalg.vecdot(combinations, cosines[others]).clamp_(max=0)
            combinations.scatter_add_(1, others.unsqueeze(1), -conflicts.unsqueeze(1))
        return (send(norms, cosines.device) @ combinations).cpu() / norms

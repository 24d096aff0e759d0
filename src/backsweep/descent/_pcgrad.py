"""PCGrad. Yu et al., "Gradient Surgery for Multi-Task Learning", 2020."""

import torch
from torch import Tensor

from backsweep._devices import is_cuda
from backsweep.descent._weighting import CosineWeighting, Gradients
from backsweep.kernels import send

_MOST_ON_HOST = 128  # objectives. With more, a GPU repays the launches that each one costs.


class PCGrad(CosineWeighting):
    """From each gradient, remove what conflicts with each other one in turn; then take the sum.

    With three or more objectives the result depends on a random order, and may still conflict.

    Args:
        generator: draws that order; by default PyTorch's own on the CPU.
    """

    def __init__(self, generator: torch.Generator | None = None) -> None:
        self.generator = generator

    def _weights(self, gradients: Gradients) -> Tensor:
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

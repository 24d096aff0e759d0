import pytest
import torch

from backsweep import ode

SENSITIVITIES = {
    "discrete": ode.DiscreteAdjoint(),
    "checkpoints": ode.DiscreteAdjoint(checkpoints=3),
    "interpolating": ode.InterpolatingAdjoint(),
    "checkpointing": ode.InterpolatingAdjoint(checkpointing=True),
    "backsolve": ode.BacksolveAdjoint(),
    "backprop": ode.Backprop(),
}


@pytest.fixture(params=SENSITIVITIES)
def sensitivity(request):
    return SENSITIVITIES[request.param]


@pytest.fixture
def tensor(device):
    """Make float64 tensors that need a gradient."""

    def make(values, grad=True):
        return torch.tensor(values, dtype=torch.float64, device=device, requires_grad=grad)

    return make

import pytest
import torch

from backsweep import _torch, ode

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


@pytest.fixture(params=["eager", pytest.param("compiled", marks=pytest.mark.slow)])
def either_path(request, monkeypatch):
    """Run a test as it is written, and again with every solve compiled that can be."""
    solve = ode.solve

    def compiled(*arguments, **options):
        sensitivity = options.get("sensitivity", ode.DiscreteAdjoint())
        has_all_modes = sensitivity in (ode.DiscreteAdjoint(), ode.Backprop())
        can = has_all_modes or not (
            sensitivity == ode.BacksolveAdjoint() or _torch.is_intercepted()
        )
        sol = solve(*arguments, **options, compile=can)
        assert sol.stats.compiled == can
        return sol

    if request.param == "compiled":
        monkeypatch.setattr(ode, "solve", compiled)
    return request.param

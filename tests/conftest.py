import pytest
import torch
from hypothesis import HealthCheck, settings

import backsweep as bs

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]

# torch.nn is a peer in many tests, and must be as precise as its dtype.
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(params=DEVICES, autouse=True)
def device(request):
    """Run every test on each device. Tests marked `cpu_only` are about the CPU itself."""
    if request.param != "cpu" and request.node.get_closest_marker("cpu_only"):
        pytest.skip("concerns the CPU only")
    torch.manual_seed(0)
    return torch.device("cpu") if request.param == "cpu" else torch.device(request.param, 0)


@pytest.fixture(params=["reference", "cpu"])
def backend(request, device):
    if request.param == "cpu" and device.type != "cpu":
        pytest.skip("this back end serves the CPU only")
    with bs.backend(request.param):
        yield request.param


@pytest.fixture
def threads():
    """Return `torch.set_num_threads`, and undo it afterwards."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)

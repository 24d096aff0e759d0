import contextlib
import gc
import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import backsweep as bs
from backsweep.kernels import triton_obstacle
from tests.strict_device.assembly import assembled

pytest_plugins = ["pytester", "tests.sampling"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

KINDS = "cpu", "cuda", "strict"
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
HAS_TRITON = importlib.util.find_spec("triton") is not None

# Triton reads this on import: a process either interprets its kernels or compiles them.
if "cuda" not in DEVICES:
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    parser.addoption("--device", choices=[*DEVICES, "strict"], help="run on this device only")
    assemble = "compile each kernel that the strict device runs for real GPUs, with this Triton"
    parser.addoption("--assemble", metavar="FOLDER", help=assemble)


def pytest_configure(config):
    if config.getoption("--device") == "strict":
        try:
            from tests.strict_device import DEVICE  # noqa: F401
        except RuntimeError as error:
            raise pytest.UsageError(error) from None
    else:  # cuDNN is a peer and a back end, and must be as precise as its dtype.
        torch.backends.cudnn.allow_tf32 = False


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("--device")
    metafunc.parametrize("device", [chosen] if chosen else DEVICES, indirect=True)


@pytest.hookimpl(wrapper=True, tryfirst=True)  # before `sampling` chooses
def pytest_collection_modifyitems(items):
    def applies(item):
        device, backend = map(item.callspec.params.get, ("device", "backend"))
        if (device, backend) == ("cpu", "triton"):
            if item.get_closest_marker("many_launches"):
                return False
            item.add_marker("interpreted")
        path, sensitivity = map(item.callspec.params.get, ("either_path", "sensitivity"))
        if path == "compiled" or item.get_closest_marker("on_default_device"):
            item.add_marker("generates_kernels")
        is_interpreted = device == "strict" and item.get_closest_marker("generates_kernels")
        if is_interpreted and (not HAS_TRITON or item.get_closest_marker("many_launches")):
            return False
        if path == "compiled" and isinstance(sensitivity, str) and sensitivity != "discrete":
            return False
        if device == "cpu" and item.get_closest_marker("accelerator_only"):
            return False
        if device == "strict" and item.path.name.startswith("test_triton"):  # It has a stand-in.
            return False
        only = {name for name in KINDS if item.get_closest_marker(f"{name}_only")}
        only |= {backend} & {"cpu"}
        return only <= {device}

    items[:] = filter(applies, items)
    return (yield)


def pytest_collection_finish():
    gc.freeze()  # Every full collection would walk torch and all the tests again.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except NotImplementedError as error:
        if "from the 'Sparsestrict' backend" in str(error):
            pytest.skip("The strict device has no sparse tensors.")
        raise


@pytest.fixture(scope="session", autouse=True)
def kernel_folder(pytestconfig, tmp_path_factory):
    """Keep compiled kernels in pytest's cache, not the user's. `--cache-clear` empties it."""
    cache = getattr(pytestconfig, "cache", None)  # missing under `-p no:cacheprovider`
    assembles = pytestconfig.getoption("--assemble")  # A kernel from the cache would escape that.
    make = cache.mkdir if cache and not assembles else tmp_path_factory.mktemp
    folder = make("kernels")
    with (
        pytest.MonkeyPatch.context() as patch,
        assembled(assembles) if assembles else contextlib.nullcontext(),
    ):
        patch.setenv("BACKSWEEP_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(autouse=True)
def device(request):
    """Run every test on each device, unless it is marked `<kind>_only`."""
    torch.manual_seed(0)
    return torch.device("cpu") if request.param == "cpu" else torch.device(request.param, 0)


@pytest.fixture(autouse=True)
def default_device(request, device):
    is_moved = device.type != "cpu" and request.node.get_closest_marker("on_default_device")
    with device if is_moved else contextlib.nullcontext():
        yield


@pytest.fixture(params=["reference", "cpu", "triton", "vendor"])
def backend(request, device):
    if request.param == "triton" and (obstacle := triton_obstacle(device)):
        # A run that is meant to test the kernels must not pass without them.
        meant = device.type == "cuda" or request.config.getoption("markexpr") == "interpreted"
        (pytest.fail if meant else pytest.skip)(obstacle)
    with bs.backend(request.param):
        yield request.param


@pytest.fixture
def few_programs(backend, device, monkeypatch):
    """Give each program many rows if Triton is interpreted, where its cost is by the program."""
    if (device.type, backend) == ("cpu", "triton"):
        from backsweep.kernels.triton._variants import ARITHMETICS

        monkeypatch.setitem(ARITHMETICS, "float64", ARITHMETICS["float64"]._replace(rows=128))


@pytest.fixture
def tf32(monkeypatch):
    """Leave cuDNN's TF32 on, as it is for users. On a real GPU the other tests turn it off."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)


@pytest.fixture
def no_tf32(monkeypatch):
    """For a comparison with cuDNN to the precision of float32."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def threads():
    """Return `torch.set_num_threads`, and undo it afterwards."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)

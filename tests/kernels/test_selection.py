import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Fake

import pytest
import torch

import backsweep as bs
from backsweep.cli import _info
from backsweep.kernels import _availability, _selection, choose_backend, triton_obstacle
from tests.oracle import assert_matches, loop, make_layer, sequence

CPU, CUDA, MPS = map(torch.device, ("cpu", "cuda", "mps"))


def chosen(device, dtype=torch.float32):
    return _selection.choose_kernels(choose_backend(device, dtype).backend, device)


@pytest.fixture
def machine(monkeypatch):
    """Describe a machine with a GPU."""
    found = Fake(capability=(9, 0), cudnn=91900, start=lambda: None)
    found.triton = Fake(
        __version__="3.6.0+git",
        knobs=Fake(runtime=Fake(interpret=False)),
        runtime=Fake(driver=Fake(active=Fake(get_current_target=lambda: found.start()))),
    )
    monkeypatch.setitem(sys.modules, "triton", found.triton)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: found.capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: found.cudnn)
    for name in "_has_cudnn", "_gpu_obstacle":
        monkeypatch.setattr(_availability, name, getattr(_availability, name).__wrapped__)
    return found


def test_blocks_nest_and_unwind():
    assert chosen(CPU) == "cpu"
    with bs.backend("reference"):
        with pytest.raises(KeyError), bs.backend("auto"):
            raise KeyError(chosen(CPU))
        assert chosen(CPU) == "reference"
    assert chosen(CPU) == "cpu"


def test_choice_belongs_to_its_thread():
    with bs.backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(chosen, CPU).result() == "cpu"


def test_other_devices_fall_to_the_reference():
    assert chosen(MPS) == "reference"
    assert not choose_backend(MPS, torch.float32).vendor


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str
)
def test_auto_on_a_gpu(dtype, machine):
    assert choose_backend(CUDA, dtype).vendor
    assert chosen(CUDA, dtype) == "triton"
    with bs.backend("triton"):
        assert not choose_backend(CUDA, dtype).vendor
        assert chosen(CUDA, dtype) == "triton"


def test_auto_leaves_out_a_cudnn_that_would_not_run(machine, monkeypatch):
    machine.cudnn = 91000
    assert not choose_backend(CUDA, torch.bfloat16).vendor
    assert "training in float64, float32, float16; else triton" in _info.describe(CUDA)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert not choose_backend(CUDA, torch.float32).vendor


def no_compiler():
    raise RuntimeError("Failed to find C compiler")


OBSTACLES = {
    "Triton cannot be imported": lambda machine: sys.modules.update(triton=None),
    "Triton 3.5.1 is installed": lambda machine: vars(machine.triton).update(__version__="3.5.1"),
    "this GPU has 7.5": lambda machine: vars(machine).update(capability=(7, 5)),
    "Failed to find C compiler": lambda machine: vars(machine).update(start=no_compiler),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_without_triton_auto_falls_back_and_says_why(reason, machine):
    OBSTACLES[reason](machine)
    assert choose_backend(CUDA, torch.float32).vendor
    with pytest.warns(UserWarning, match=reason):
        assert chosen(CUDA) == "reference"
    assert reason in _info.describe(CUDA)
    with bs.backend("triton"), pytest.raises(ValueError, match=reason):
        chosen(CUDA)


@pytest.mark.parametrize(("name", "target"), [("cpu", CUDA), ("triton", MPS), ("vendor", MPS)])
def test_forced_back_end_refuses_other_devices(name, target, machine):
    with bs.backend(name), pytest.raises(ValueError, match=f"cannot run tensors on {target}"):
        chosen(target)


def test_triton_on_the_cpu_needs_its_interpreter(machine):
    layer = make_layer("gru", 2, 3)
    with bs.backend("triton"), pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        layer(sequence(CPU, 4, 2))
    machine.triton.knobs.runtime.interpret = True
    assert triton_obstacle(CPU) is None


def test_unknown_name():
    with pytest.raises(ValueError, match="'numba' does not exist"), bs.backend("numba"):
        pass


def test_backward_uses_the_back_end_of_its_forward(monkeypatch, device):
    choose, choices = _selection.choose_kernels, []
    monkeypatch.setattr(
        _selection, "choose_kernels", lambda *call: choices.append(choose(*call)) or choices[-1]
    )
    layer, x = make_layer("gru", 2, 3, device=device), sequence(device, 4, 2)
    with bs.backend("reference"):
        results = layer(x)[0], loop(layer, x)[0]
    assert_matches(*(torch.autograd.grad(y.sum(), x) for y in results))
    assert choices == ["reference", "reference"]

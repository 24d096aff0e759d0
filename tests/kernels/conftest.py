import pytest
import torch


@pytest.fixture
def allow_tf32():
    """Return a function that allows TF32 or forbids it, and undo it afterwards."""
    yield lambda allow: torch.set_float32_matmul_precision("high" if allow else "highest")
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def launches(backend, monkeypatch):
    """Return a list that gains the kernel, grid, device, arguments and options of each launch."""
    from backsweep.kernels.triton import _launch

    run, calls = _launch._run, []
    monkeypatch.setattr(_launch, "_run", lambda *call: (calls.append(call), run(*call)))
    return calls

import pytest
import torch


@pytest.fixture
def allow_tf32():
    """Return a function that allows TF32 or forbids it, and undo it afterwards."""
    yield lambda allow: torch.set_float32_matmul_precision("high" if allow else "highest")
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def launches(backend, monkeypatch):
    """Return a list that gains each `KernelLaunch`."""
    from backsweep.kernels.triton import _runtime

    run, calls = _runtime.run, []
    # It returns no compiled kernel, so that repeated launches come this way too.
    monkeypatch.setattr(_runtime, "run", lambda call: (calls.append(call), run(call))[0])
    return calls


@pytest.fixture(params=["persistent", "stepwise"])
def kind(request, monkeypatch):
    """Run Triton's sweeps with one kind of kernel, whatever their size."""
    pytest.importorskip("triton")
    from backsweep.kernels.triton import _launch

    monkeypatch.setattr(_launch, "is_stepwise", lambda *_: request.param == "stepwise")
    return request.param

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import backsweep as bs
from backsweep.kernels import choose_backend, cpu
from tests.oracle import assert_matches, loop, make_layer

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def test_blocks_nest_and_unwind():
    assert choose_backend(CPU) == "cpu"
    with bs.backend("reference"):
        with pytest.raises(KeyError), bs.backend("auto"):
            raise KeyError(choose_backend(CPU))
        assert choose_backend(CPU) == "reference"
    assert choose_backend(CPU) == "cpu"


def test_choice_belongs_to_its_thread():
    with bs.backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(choose_backend, CPU).result() == "cpu"


def test_other_devices_fall_to_the_reference():
    assert choose_backend(torch.device("mps")) == "reference"


def test_cpu_kernels_refuse_other_devices():
    with bs.backend("cpu"), pytest.raises(ValueError, match="cannot run tensors on cuda"):
        choose_backend(CUDA)


def test_unknown_name():
    with pytest.raises(ValueError, match="'numba' does not exist"), bs.backend("numba"):
        pass


def test_backward_uses_the_back_end_of_its_forward(monkeypatch, device):
    monkeypatch.delattr(cpu, "adjoint")
    layer = make_layer("gru", 2, 3, device=device)
    x = torch.randn(4, 2, 2, dtype=torch.float64, device=device, requires_grad=True)
    with bs.backend("reference"):
        results = layer(x)[0], loop(layer, x)[0]
    assert_matches(*(torch.autograd.grad(y.sum(), x) for y in results))

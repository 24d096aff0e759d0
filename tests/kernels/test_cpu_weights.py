"""The kernel for a layer's weight gradients, against matrix products in float64."""

import pytest
import torch

from backsweep.kernels import CELLS, hidden_side, input_side
from backsweep.kernels.cpu import _target, _weight_gradients, weight_gradients

pytestmark = pytest.mark.cpu_only


def check(cell, tokens, inputs, units, outputs, dtype=torch.float64):
    cell = CELLS[cell]
    z, h = (torch.randn(tokens, width, dtype=dtype) for width in (cell.blocks * units, outputs))
    x = torch.randn(inputs, tokens, dtype=dtype).t()
    to_x, to_h = input_side(cell, z.double()), hidden_side(cell, z.double())
    expected = to_x.t() @ x.double(), to_h.t() @ h.double(), to_x.sum(0), to_h.sum(0)
    for ours, exact in zip(weight_gradients(cell, z, x, h), expected, strict=True):
        assert (ours - exact).abs().max() <= 20 * torch.finfo(dtype).eps * exact.abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (97, 7, 19, 5), (200, 32, 64, 64)], ids=str)
@pytest.mark.parametrize("cell", ["RNN_TANH", "GRU", "LSTM"])
def test_edges_of_tiles_panels_and_chunks(cell, sizes, dtype):
    check(cell, *sizes, dtype)


@pytest.mark.parametrize(
    "sizes", [(1001, 17, 35, 35), (101, 70, 150, 150)], ids=["tokens", "panels"]
)
@pytest.mark.parametrize("count", [2, 3])
def test_threads_share_the_work(count, sizes, threads):
    threads(count)
    check("GRU", *sizes)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("target", [_target.AVX512, _target.AVX, _target.NEON, _target.BASELINE])
def test_tile_shape_of_every_target(target, monkeypatch):
    monkeypatch.setattr(_weight_gradients, "host_target", lambda: target)
    check("GRU", 100, 19, 37, 37, torch.float32)


def test_large_weights_are_left_to_blas(threads):
    threads(1)
    x = torch.ones(1, 1024)
    assert weight_gradients(CELLS["RNN_TANH"], x, x, x) is None

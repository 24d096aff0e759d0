"""The compiled per-sample products, at sizes that cross every tile, band and thread boundary."""

import math

import pytest
import torch

from backsweep.kernels import cpu
from backsweep.kernels.cpu import _outer_products, _target
from tests.oracle import assert_matches

pytestmark = pytest.mark.cpu_only


def check(left, right):
    expected = torch.einsum("str,stc->src", left.double(), right.double())
    tolerance = 200 * torch.finfo(left.dtype).eps
    fenced = left.new_full((expected.numel() + 128,), 7)
    cpu.outer_products(left, right, fenced[64:-64].view(expected.shape))
    assert_matches(fenced[64:-64], expected.flatten(), tolerance)
    assert (torch.cat([fenced[:64], fenced[-64:]]) == 7).all()
    assert_matches(cpu.outer_squares(left, right), expected.square().sum(0), tolerance)
    assert_matches(cpu.outer_norms(left, right), expected.square().sum((1, 2)), tolerance)


def factor(samples, tokens, width, dtype=torch.float64):
    """Return a time-first view, with NaN beside each row."""
    values = torch.randn(tokens, samples, width + 2, dtype=dtype)
    values[..., [0, -1]] = math.nan
    return values[..., 1:-1].transpose(0, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "target", sorted({_target.host_target(), _target.BASELINE}), ids=lambda t: t.name
)
def test_awkward_widths(target, dtype, monkeypatch):
    monkeypatch.setattr(_outer_products, "host_target", lambda: target)
    for rows in 1, 5, 6, 7, 239, 240, 241, 481, 9601:
        for columns in 1, 7, 16, 17, 33, 49, 63, 64, 65, 130:
            check(factor(2, 5, rows, dtype), factor(2, 5, columns, dtype))


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("samples", [1, 2, 13])
@pytest.mark.parametrize("tokens", [0, 1, 1024])
def test_awkward_batches(tokens, samples, count, threads):
    threads(count)
    # Whole numbers, so that long sums are exact in any order, the oracle's BLAS included.
    check(*(factor(samples, tokens, width).mul_(256).round_() for width in (250, 9)))


def test_any_strides():
    check(factor(4, 5, 6).mT, factor(1, 1, 1).expand(4, 6, 20))

"""A GPU's backward pass may differ from run to run, and TF32 magnifies the difference."""

import pytest
import torch
from torch import nn

import backsweep as bs
from backsweep.per_sample.ownership import _precision
from tests.models.parts import as_matrix, jacobian_by_loop, per_row
from tests.oracle import assert_matches


class Unrepeatable(torch.autograd.Function):
    """The identity. Its backward pass adds in a random order, and is then rounded to TF32."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        noisy = gradient * (1 + 1e-4 * torch.randn_like(gradient))
        return (noisy.view(torch.int32) + 2**12 & -(2**13)).view(torch.float32)


@pytest.fixture
def model(device, monkeypatch):
    monkeypatch.setattr(_precision, "is_cuda", lambda device: True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    return nn.ModuleList(nn.Conv1d(4, 4, 3, padding=1) for _ in range(4)).to(device)


def losses_of(model, x, between=Unrepeatable.apply, leak=0):
    for place, layer in enumerate(model):
        x = between(layer(x).tanh())
        x = x + leak * x.roll(1, 0) if leak and not place else x
    return per_row(x)


def test_convolutions_keep_the_fast_path_and_their_bound(model, device):
    x = torch.randn(9, 4, 6, device=device)
    with bs.record(model) as tape:
        losses = losses_of(model, x)
    rows = as_matrix(tape.gradients(losses).values())
    total = tape.clipped_sum(losses * torch.eye(9, device=device)[2], 1e-3).values()
    assert torch.cat([each.flatten() for each in total]).norm().item() == pytest.approx(1e-3, 1e-5)
    exact = losses_of(model.double(), x.double(), between=lambda x: x)
    assert_matches(rows.double(), as_matrix(jacobian_by_loop(exact, [*model.parameters()])), 1e-2)


def test_coupling_far_below_that_rounding_is_still_found(model, device):
    with bs.record(model) as tape:
        losses = losses_of(model, torch.randn(9, 4, 6, device=device), leak=1e-4)
    with pytest.raises(ValueError, match="samples are coupled"):
        tape.clipped_sum(losses, 1.0)

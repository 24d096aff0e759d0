"""Jacobian descent and the tape where `torch.compile` is in use."""

import pytest
import torch
from torch import nn

import backsweep as bs
from backsweep.descent import UPGrad, backward
from tests.models.parts import descend_by_loop, grads
from tests.oracle import assert_matches


@pytest.fixture
def model(device):
    torch.compiler.reset()
    layers = nn.Linear(3, 4), nn.Tanh(), nn.LayerNorm(4), nn.Linear(4, 2)
    return nn.Sequential(*layers).to(device, torch.float64)


@pytest.fixture
def x(device):
    return torch.randn(5, 3, dtype=torch.float64, device=device)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's own
def test_inside_a_compiled_step(model, x):
    expected = descend_by_loop(model(x).square().mean(0), model.parameters(), UPGrad())

    @torch.compile(backend="eager")
    def step():
        return backward(model(x).square().mean(0), list(model.parameters()), UPGrad())

    assert_matches((step(), grads(model)), expected)

    @torch.compile(backend="eager")
    def record():
        with bs.record(model):
            return model(x)

    with pytest.raises(RuntimeError, match=r"torch\.compiler\.disable"):
        record()


def test_heads_compiled_with_their_trunk(model, x):
    @torch.compile(backend="aot_eager")
    def forward():
        features = model[:3](x)
        return features, model[3](features)

    features, y = forward()
    with pytest.raises(ValueError, match="Compile the two apart"):
        backward([y.sum(), features.sin().sum()], model.parameters(), UPGrad(), features=features)
    assert grads(model) == [None] * 6


def test_a_backward_pass_compiled_for_one_use(model, x):
    compiled = torch.compile(model, backend="aot_eager")
    compiled(x).sum().backward()
    model.zero_grad()
    with pytest.raises(RuntimeError, match=r"inside `with bs\.record"):
        backward(compiled(x).square().mean(0), model.parameters(), UPGrad(), chunk_size=1)
    expected = descend_by_loop(model(x).square().mean(0), model.parameters(), UPGrad())
    with bs.record(compiled):
        losses = compiled(x).square().mean(0)
    assert_matches((backward(losses, model.parameters(), UPGrad()), grads(model)), expected)

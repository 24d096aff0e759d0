"""A sample is right by its own scale, however much larger the others are."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import backsweep as bs
from tests.models.parts import as_matrix, jacobian_by_loop


def check_rows(model, tape, losses, tolerance):
    expected = as_matrix(jacobian_by_loop(losses, list(model.parameters())))
    errors = (as_matrix(tape.gradients(losses).values()) - expected).norm(dim=1)
    underflow = 1e10 * torch.finfo(losses.dtype).tiny
    assert (errors <= tolerance * expected.norm(dim=1) + underflow).all()


@pytest.mark.filterwarnings("ignore:backsweep")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("temperature", [20, 50, 100])
def test_confident_contrastive_rows(temperature, dtype, device):
    for _ in range(15):
        model, a = nn.Linear(16, 16).to(device, dtype), torch.randn(8, 16).to(device, dtype)
        b = a + 0.1 * torch.randn_like(a)
        b[0].normal_()
        with bs.record(model) as tape:
            logits = temperature * F.normalize(model(a)) @ F.normalize(model(b)).T
            losses = F.cross_entropy(logits, torch.arange(8, device=device), reduction="none")
        check_rows(model, tape, losses, 1e-3)


@pytest.mark.parametrize("scale", [1e5, 1e8, 1e15])
def test_coupled_rows_beside_an_outlier(scale, device):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)).to(device)
    with bs.record(model) as tape:
        y = model(torch.randn(4, 8, device=device))
        losses = torch.cat([scale * y[:1].square().sum(1), (y[1:] * y[1:].roll(1, 0)).sum(1)])
    with pytest.warns(UserWarning, match="coupled"):
        check_rows(model, tape, losses, 1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_saturated_softmax_stays_on_one_sweep_and_opposes_no_row(seed, device):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)).to(device)
    x = torch.randn(32, 8, device=device)
    labels = model(x).argmax(1)
    labels[0] = (labels[0] + 1) % 3
    with bs.record(model) as tape:
        losses = F.cross_entropy(300 * model(x), labels, reduction="none")
    check_rows(model, tape, losses, 1e-4)
    rows = as_matrix(tape.gradients(losses).values()).double()
    weights = bs.descent.backward(losses, model.parameters(), bs.descent.UPGrad(), tape=tape)
    update = torch.cat([p.grad.flatten() for p in model.parameters()]).double()
    assert weights.isfinite().all()
    assert (rows @ update >= -1e-3 * rows.norm(dim=1) * update.norm()).all()

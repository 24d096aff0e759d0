"""Float32 models with cuDNN's TF32 on, as users have it, against float64 loops on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import backsweep as bs
from tests.oracle import loop

pytestmark = [pytest.mark.accelerator_only, pytest.mark.usefixtures("tf32")]

TOLERANCE = 5e-3  # of the largest value; TF32 keeps three digits


class Classifier(nn.Module):
    """Its sizes are multiples of 8, which tensor cores need."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv1d(8, 16, 3), nn.Linear(16, 3)
        self.rnn = nn.LSTM(16, 16, num_layers=2)

    def forward(self, x, run=None):
        features = self.conv(x).tanh().permute(2, 0, 1)
        return self.head((run(self.rnn, features) if run else self.rnn(features))[0].mean(0))


@pytest.fixture
def model(device):
    return bs.convert(Classifier()).to(device)


@pytest.fixture
def batch(device):
    return torch.randn(8, 8, 7).to(device), torch.randint(3, (8,)).to(device)


def losses_of(model, x, y, run=None):
    return F.cross_entropy(model(x, run), y, reduction="none")


def flat(tensors):
    return torch.cat([each.flatten() for each in tensors])


def exact(model, x, y):
    """Return a float64 twin on the CPU, and its losses."""
    twin = copy.deepcopy(model).to("cpu", torch.float64)
    return twin, losses_of(twin, x.cpu().double(), y.cpu(), loop)


def exact_jacobian(model, x, y):
    twin, losses = exact(model, x, y)
    rows = (torch.autograd.grad(each, twin.parameters(), retain_graph=True) for each in losses)
    return torch.stack(list(map(flat, rows)))


def assert_near(actual, expected):
    bound = TOLERANCE * expected.abs().max().item()
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=bound)


@pytest.mark.parametrize("training", [False, True])
def test_first_and_second_derivatives(training, model, batch):
    def derivatives(model, losses):
        parameters = list(model.parameters())
        ordinary = flat(torch.autograd.grad(losses.sum(), parameters, retain_graph=True))
        first = flat(torch.autograd.grad(losses.sum(), parameters, create_graph=True))
        return losses, ordinary, first, flat(torch.autograd.grad(first.square().sum(), parameters))

    actual = derivatives(model, losses_of(model.train(training), *batch))
    for pair in zip(actual, derivatives(*exact(model, *batch)), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("taped", [False, True])
def test_descent(taped, model, batch):
    jacobian, weighting = exact_jacobian(model, *batch), bs.descent.UPGrad()
    with bs.record(model) as tape:
        recorded = losses_of(model, *batch)
    losses, tape = (recorded, tape) if taped else (losses_of(model, *batch), None)
    bs.descent.backward(losses, model.parameters(), weighting, tape=tape)
    expected = weighting(jacobian @ jacobian.T) @ jacobian
    assert_near(flat(each.grad for each in model.parameters()), expected)


def test_tape(model, batch):
    jacobian = exact_jacobian(model, *batch)
    norms = jacobian.norm(dim=1)
    with bs.record(model) as tape:
        losses = losses_of(model, *batch)
    assert_near(torch.cat([g.flatten(1) for g in tape.gradients(losses).values()], 1), jacobian)
    assert_near(tape.norms(losses), norms)
    assert_near(tape.gramian(losses), jacobian @ jacobian.T)
    bound = norms.median().item()
    clipped = (bound / norms).clamp(max=1) @ jacobian
    assert_near(flat(tape.clipped_sum(losses, bound).values()), clipped)


def test_fisher(model, batch):
    x, y = batch
    expected = 0
    for label in range(3):
        labels = torch.full_like(y, label)
        chances = (-exact(model, x, labels)[1].detach()).exp()
        expected += chances @ exact_jacobian(model, x, labels).square() / len(x)
    ewc = bs.continual.EWC(model, kind="exact")
    ewc.consolidate([batch])
    assert_near(flat(ewc.importance.values()), expected)


def test_check_finds_nothing_wrong(device):
    report = bs.check(bs.nn.LSTM(8, 16, device=device), torch.randn(3, 8, 8, device=device))
    assert report.ok, report


@pytest.mark.strict_only
def test_stand_in_rounds_as_cudnn_does(monkeypatch, model, batch):
    expected = exact(model, *batch)[1]
    errors = []
    for allowed in False, True:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        errors.append((losses_of(model, *batch).cpu() - expected).abs().max())
    assert errors[0] < 1e-6 < errors[1]

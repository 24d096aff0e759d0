"""No object remembers a batch size or a length: a used one does what a new one does."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import backsweep as bs
from tests.models.cells import Averaging
from tests.models.parts import grads
from tests.oracle import assert_matches

SIZES = [(8, 4), (8, 2), (5, 6), (1, 1), (8, 3)]  # batch, steps
LAYERS = {
    "RNN": lambda: bs.nn.RNN(2, 3),
    "GRU": lambda: bs.nn.GRU(2, 3, num_layers=2),
    "LSTM": lambda: bs.convert(nn.LSTM(2, 4, proj_size=3)),
    "RNNCell": lambda: bs.nn.Recurrence(bs.nn.RNNCell(2, 3)),
    "GRUCell": lambda: bs.nn.Recurrence(bs.nn.GRUCell(2, 3)),
    "LSTMCell": lambda: bs.nn.Recurrence(bs.nn.LSTMCell(2, 3)),
    "own cell": lambda: bs.nn.Recurrence(Averaging()),
}
WEIGHTINGS = "Mean", "UPGrad", "DualProj", "MGDA", "PCGrad", "CAGrad", "IMTLG"
METHODS = "EWC", "MAS", "SI", "Replay", "LwF", "GEM", "AGEM"


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.rnn, self.head = bs.nn.Stateful(LAYERS[layer](), layer != "own cell"), nn.Linear(3, 3)

    def forward(self, x):
        """Take [B, T, 2] through every way of carrying state."""
        x, rows = x.transpose(0, 1), torch.arange(len(x), device=x.device)
        bs.reset(self)
        y = self.rnn(x, lengths=(x[..., 1] > 0).sum(0), reset=x[..., 0] > 1).sum(0)
        bs.reset(self, x[0, :, 0] > 0)
        bs.keep(self, rows)
        bs.detach(self)
        return self.head(y + self.rnn.step(x[-1]) + self.rnn.layer(x)[0][-1])


def make(layer, device):
    model = Model(layer).to(device, torch.float64)
    tools = {name: getattr(bs.descent, name)() for name in WEIGHTINGS}
    methods = {name: getattr(bs.continual, name)(model) for name in METHODS}
    return model, tools, methods


def use_everything(model, weightings, methods, x, y):
    torch.manual_seed(1)
    parameters, results = list(model.parameters()), []
    with bs.record(model) as tape:
        losses = F.cross_entropy(model(x), y, reduction="none")
    results += [f(losses) for f in (tape.gradients, tape.norms, tape.gramian, tape.second_moment)]
    results += [tape.clipped_sum(losses, 0.1), bs.descent.jacobian(losses, parameters)]
    model.zero_grad()
    for weighting in weightings.values():
        results.append(
            bs.descent.backward(losses, parameters, weighting, tape=tape, retain_graph=True)
        )
    penalty = sum(methods[name].penalty() for name in ("EWC", "MAS", "SI", "Replay"))
    (losses.mean() + penalty + methods["LwF"].penalty(x)).backward()
    methods["SI"].observe()
    methods["GEM"].project()
    methods["AGEM"].project()
    results.append([gradient.clone() for gradient in grads(model)])
    torch.optim.SGD(parameters, 0.01).step()
    methods["SI"].update()
    for method in methods.values():
        method.consolidate([(x, y)])
    results.append(bs.continual.accuracy(model, [(x, y)]))
    return [*results, [methods[name].importance for name in ("EWC", "MAS", "SI")]]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("layer", LAYERS)
def test_every_feature_through_changing_batches(layer, device):
    used = make(layer, device)
    for batch, steps in SIZES:
        x = torch.randn(batch, steps, 2, dtype=torch.float64, device=device)
        y, fresh = torch.randint(3, (batch,), device=device), make(layer, device)
        fresh[0].load_state_dict(used[0].state_dict())
        for name, method in fresh[2].items():
            method.load_state_dict(copy.deepcopy(used[2][name].state_dict()))
        assert_matches(use_everything(*used, x, y), use_everything(*fresh, x, y))

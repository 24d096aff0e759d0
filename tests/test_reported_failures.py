"""The calls on which cuDNN's layers failed their users, on the default back end.

`benchmarks/failures.py` records what torch.nn does with the same calls.
"""

import pytest
import torch

import backsweep as bs
from benchmarks.failures import FAILURES, example
from tests.oracle import assert_matches, loop


class Looped(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return loop(self.layer, x)


@pytest.mark.parametrize("cell", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("job", ["vmapped backward (TorchJD)", "eval-mode backward (Avalanche)"])
def test_call_is_right(job, cell, no_tf32, device):
    layer, x = example(cell, device)
    layer, call = bs.convert(layer), FAILURES[job].ours
    assert_matches(call(layer, x), call(Looped(layer), x), 1e-4)


@pytest.mark.parametrize("learn_initial", [False, True])
@pytest.mark.parametrize("cell", ["RNN", "GRU", "LSTM"])
def test_training_after_a_reset(cell, learn_initial, device):
    """As reported to Flux: single steps, then reset, train, reset, train."""
    layer = getattr(bs.nn, cell)(16, 8)
    rnn = bs.nn.Stateful(layer, learn_initial, detach=False)
    head = torch.nn.Sequential(torch.nn.Linear(8, 1), torch.nn.Sigmoid())
    model = torch.nn.Sequential(rnn, head).to(device)
    x, y = torch.rand(20, 10, 16, device=device), torch.rand(20, 10, 1, device=device)
    optimiser, parameters = torch.optim.SGD(model.parameters(), 0.5), list(model.parameters())

    def loss():
        return (torch.stack([head(rnn.step(x_t)) for x_t in x]) - y).square().mean()

    loss()
    for _ in range(2):
        bs.reset(model)
        optimiser.zero_grad()
        loss().backward()
        states = [initial[:, None].expand(1, 10, 8) for initial in rnn.parameters(recurse=False)]
        logits = loop(layer, x, states)[0] @ head[0].weight.double().T + head[0].bias
        expected = torch.autograd.grad((logits.sigmoid() - y).square().mean(), parameters)
        assert_matches([parameter.grad for parameter in parameters], expected, 1e-6)
        optimiser.step()

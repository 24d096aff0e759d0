"""Captum's Integrated Gradients in eval mode, against a quadrature over a float64 loop."""

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients, LayerIntegratedGradients
from torch import nn

import backsweep as bs
from tests.oracle import CELLS, assert_matches, loop, make_layer

NODES = 8


class Classifier(nn.Module):
    def __init__(self, cell):
        super().__init__()
        options = {"num_layers": 2, "bidirectional": True, "dropout": 0.5, "batch_first": True}
        self.table = nn.Embedding(7, 2, dtype=torch.float64)
        self.rnn = make_layer(cell, 2, 3, library=nn, **options)
        self.head = nn.Linear(2 * (self.rnn.proj_size or 3), 3, dtype=torch.float64)

    def forward(self, x, lengths):
        x = x if x.is_floating_point() else self.table(x)
        return self.head(self.rnn(x, lengths=lengths)[0].sum(1))

    def integrated(self, x, baseline, lengths, target):
        total = 0
        nodes, weights = np.polynomial.legendre.leggauss(NODES)
        weights = weights.astype(np.float32).astype(np.float64)  # as Captum rounds them
        for node, weight in zip((1 + nodes) / 2, weights / 2, strict=True):
            point = (baseline + node * (x - baseline)).detach().requires_grad_()
            logits = self.head(loop(self.rnn, point.transpose(0, 1), lengths=lengths)[0].sum(0))
            total += weight * torch.autograd.grad(logits[:, target].sum(), point)[0]
        return total * (x - baseline)


@pytest.fixture(params=CELLS)
def model(request, device):
    return bs.convert(Classifier(request.param)).to(device).eval()


def test_attributions_of_the_input(model, device, backend):
    x = torch.randn(3, 4, 2, dtype=torch.float64, device=device)
    lengths = torch.tensor([4, 1, 3], device=device)
    found = IntegratedGradients(model).attribute(
        x, target=1, additional_forward_args=lengths, n_steps=NODES
    )
    assert_matches(found, model.integrated(x, torch.zeros_like(x), lengths, 1))
    assert_matches(found[1, 1:], torch.zeros_like(x[1, 1:]), 0)


def test_attributions_of_words(model, device):
    words = torch.randint(1, 7, (3, 4), device=device)
    lengths = torch.tensor([4, 1, 3], device=device)
    found = LayerIntegratedGradients(model, model.table).attribute(
        words, torch.zeros_like(words), target=2, additional_forward_args=lengths, n_steps=NODES
    )
    expected = model.integrated(model.table(words), model.table(words * 0), lengths, 2)
    assert_matches(found, expected)

"""A rule is one class: defining it takes its operation off the slow path."""

import warnings
from typing import ClassVar

import pytest
import torch
from torch import nn

import backsweep as bs
from backsweep._torch import saved
from backsweep.per_sample.rules import _aten


def test_a_rule_for_matrix_vector_products(monkeypatch, device):
    model = nn.ParameterList([torch.randn(3)]).to(device, torch.float64)
    x = torch.randn(5, 4, 3, dtype=torch.float64, device=device)  # 5 steps of 4 samples
    expected = ((x @ model[0]).cos()[..., None] * x).sum(0).detach()

    def gradients():
        with bs.record(model) as tape:
            losses = x.flatten(0, 1).mv(model[0]).sin().view(5, 4).sum(0)
        return tape.gradients(losses)["0"]

    with pytest.warns(bs.SlowPathWarning, match="no one-sweep rule"):
        torch.testing.assert_close(gradients(), expected)
    monkeypatch.setattr(_aten, "_RULES", dict(_aten._RULES))

    class MatrixVectorRule(_aten.AtenRule):
        kinds: ClassVar = {"Mv": (1,)}

        def tokens(self, values):
            return values[:, None]

        def block(self, slot, cotangent, owners):
            return super().block(slot, cotangent * saved(self.node, "self"), owners)

    model[0] = model[0].detach().clone()  # Each parameter is warned of only once.
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(gradients(), expected)

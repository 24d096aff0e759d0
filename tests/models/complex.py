"""A linear recurrent unit with complex and real parameters, and its twin with real pairs."""

import copy

import torch
from torch import nn

from tests.models.parts import as_pairs


class LRU(nn.Module):
    """Takes [B, T, 3] to [B, 2]. The odd sizes leave complex parts unaligned in a flat vector."""

    def __init__(self, device, dtype=torch.float64):
        super().__init__()
        shapes = {"nu": [5], "theta": [5]}, {"B": [5, 3], "C": [3, 5], "gain": [], "unused": [2]}
        for group, kind in zip(shapes, (dtype, dtype.to_complex()), strict=True):
            for name, shape in group.items():
                setattr(self, name, nn.Parameter(torch.randn(shape, dtype=kind).to(device) / 2))
        self.head = nn.Linear(3, 2, device=device, dtype=dtype)

    def features(self, x):
        B, C, gain = (
            p if p.is_complex() else torch.view_as_complex(p) for p in (self.B, self.C, self.gain)
        )
        decay, h = torch.exp(-torch.exp(self.nu) + 1j * self.theta), 0
        for drive in (x.to(B.dtype) @ B.T).unbind(1):
            h = decay * h + drive
        return h @ C.mH * gain

    def read_out(self, features):
        return self.head(features.real + features.conj().imag.tanh())

    def forward(self, x):
        return self.read_out(self.features(x))


def with_real_pairs(model):
    twin = copy.deepcopy(model)
    for name, parameter in model.named_parameters(recurse=False):
        setattr(twin, name, nn.Parameter(as_pairs(parameter.detach()).clone()))
    return twin


def assert_as_twin(actual, expected):
    """Compare tensors by name with the twin's. Those of complex parameters must be complex."""
    torch.testing.assert_close(
        {name: None if t is None else as_pairs(t) for name, t in actual.items()},
        expected,
        rtol=1e-10,
        atol=1e-10,
    )
    assert actual["B"].is_complex()


def named_grads(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}

"""Models with one loss for each of B samples, written in the ways that people write them.

Each function builds a model and returns it with its forward pass. T == B == H unless a case says
otherwise, so that no axis can be told by its size.
"""

import pytest
import torch
from torch import nn

import backsweep as bs

B = 4
LENGTHS = torch.tensor([2, 4, 1, 3])


def build(case, device, dtype=torch.float64):
    """Return the model, and a function of no arguments that gives its losses."""
    if device.type == "strict" and "sparse" in getattr(case, "__name__", ""):
        pytest.skip("The strict device has no sparse tensors.")
    model, forward, *inputs = case()
    inputs = [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in inputs]
    with torch.no_grad():  # Ones and zeros would hide a missing factor.
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 4
    model.to(device, dtype)
    return model, lambda: forward(*inputs)


def jacobian_by_loop(losses, parameters):
    """Return [m, *shape] for each parameter, from one ordinary backward pass for each loss."""
    rows = [
        torch.autograd.grad(loss, list(parameters), retain_graph=True, materialize_grads=True)
        for loss in losses
    ]
    stacks = (torch.stack([g.to_dense() for g in column]) for column in zip(*rows, strict=True))
    return [stack.to(torch.promote_types(stack.dtype, torch.float64)) for stack in stacks]


def as_pairs(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_matrix(jacobian):
    return torch.cat([as_pairs(rows).reshape(len(rows), -1) for rows in jacobian], 1)


def descend_by_loop(losses, parameters, weighting):
    rows = jacobian_by_loop(losses, list(parameters))
    weights = weighting(as_matrix(rows) @ as_matrix(rows).T)
    return weights, [torch.tensordot(weights.to(block), block, 1) for block in rows]


def grads(module):
    return [parameter.grad for parameter in module.parameters()]


def parts(**members):
    model = nn.Module()
    for name, member in members.items():
        setattr(model, name, nn.Parameter(member) if isinstance(member, torch.Tensor) else member)
    return model


def per_row(output, axis=0):
    return (output + 1).sin().movedim(axis, 0).reshape(output.shape[axis], -1).sum(1)


def cube():
    return torch.randn(B, B, B)


def words():
    return torch.randint(6, (B, B))


def on_rows(model, x):
    return model, lambda x: per_row(model(x)), x


def tagger(**options):
    return parts(rnn=bs.nn.LSTM(B, B, **options), head=nn.Linear(B, B))

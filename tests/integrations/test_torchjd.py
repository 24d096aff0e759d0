"""TorchJD on converted layers, with its default chunk size, against a float64 loop."""

import pytest
import torch
from torch import nn
from torchjd.aggregation import UPGrad
from torchjd.autogram import Engine
from torchjd.autojac import backward, jac_to_grad, mtl_backward

import backsweep as bs
from tests.descent import aggregators
from tests.oracle import CELLS, assert_matches, loop, make_layer


def jacobians(losses, parameters):
    rows = [torch.autograd.grad(loss, parameters, retain_graph=True) for loss in losses]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def matrix(parts):
    return torch.cat([part.flatten(1) for part in parts], 1)


@pytest.fixture(params=CELLS)
def layer(request, device):
    return bs.convert(make_layer(request.param, 2, 3, num_layers=2, library=nn, device=device))


@pytest.fixture
def x(device):
    return torch.randn(5, 4, 2, dtype=torch.float64, device=device)


def test_a_loss_for_each_time_step(layer, x, backend):
    def losses(output):
        return (output - x[..., :1]).square().mean((1, 2))

    parameters = list(layer.parameters())
    expected = jacobians(losses(loop(layer, x)[0]), parameters)
    backward(losses(layer(x)[0]))
    assert_matches([p.jac for p in parameters], expected)
    jac_to_grad(parameters, UPGrad())
    assert_matches(torch.cat([p.grad.flatten() for p in parameters]), UPGrad()(matrix(expected)))


def test_a_head_for_each_task(layer, x):
    heads = [nn.Linear(layer.proj_size or 3, 1).to(x) for _ in range(3)]

    def losses(features):
        return [head(features).square().mean() for head in heads]

    parameters = list(layer.parameters())
    expected = jacobians(losses(loop(layer, x)[0]), parameters)
    features = layer(x)[0]
    mtl_backward(losses(features), features=features)
    assert_matches([p.jac for p in parameters], expected)


def test_the_gramian_engine_without_a_batch_axis(layer, x):
    rows = matrix(jacobians(loop(layer, x)[0].square().mean((0, 2)), list(layer.parameters())))
    engine = Engine(layer, batch_dim=None)
    assert_matches(engine.compute_gramian(layer(x)[0].square().mean((0, 2))), rows @ rows.t())


@pytest.mark.filterwarnings("ignore::UserWarning:torchjd", "ignore::FutureWarning:torchjd")  # cvxpy
@pytest.mark.parametrize("name", aggregators.NEED_CVXPY)
def test_their_aggregators_that_need_a_convex_solver(name, x, device):
    pair = aggregators.make(name, x), aggregators.as_aggregator(name, x)
    aggregators.assert_steps_match(*pair, device, tolerance=1e-5)  # the solvers' own

"""TorchJD's weightings in our `backward`, and our layers in TorchJD's."""

import pytest
import torch

import backsweep as bs
from tests.models.parts import as_matrix, jacobian_by_loop, per_row
from tests.oracle import CELLS, assert_matches, loop, make_layer

aggregation = pytest.importorskip("torchjd.aggregation")
autojac = pytest.importorskip("torchjd.autojac")


@pytest.fixture
def x(device):
    return torch.randn(4, 5, 2, dtype=torch.float64, device=device)


def update_of(layer):
    return torch.cat([parameter.grad.flatten() for parameter in layer.parameters()])


def oracle(layer, x):
    return as_matrix(jacobian_by_loop(per_row(9 * loop(layer, x)[0], 1), list(layer.parameters())))


@pytest.mark.parametrize("name", ["UPGrad", "DualProj", "MGDA", "IMTLG", "AlignedMTL", "Mean"])
def test_their_weightings(name, x, device):
    layer = make_layer("lstm", 2, 3, device=device)
    with bs.record(layer) as tape:
        losses = per_row(9 * layer(x)[0], 1)
    weighting = getattr(aggregation, f"{name}Weighting")()
    bs.descent.backward(losses, layer.parameters(), weighting, tape=tape)
    assert_matches(update_of(layer), getattr(aggregation, name)()(oracle(layer, x)), 1e-8)


@pytest.mark.parametrize("name", ["UPGrad", "DualProj"])
def test_our_projections_are_theirs_without_the_regularisation(name, device):
    rows = torch.randn(30, 40, dtype=torch.float64, device=device)
    theirs = getattr(aggregation, f"{name}Weighting")()
    assert_matches(getattr(bs.descent, name)()(rows @ rows.T), theirs(rows @ rows.T), 2e-3)


@pytest.mark.parametrize("cell", CELLS)
def test_their_backward(cell, x, device):
    layer = make_layer(cell, 2, 3, device=device).eval()
    autojac.backward(per_row(9 * layer(x)[0], 1))
    autojac.jac_to_grad(list(layer.parameters()), aggregation.UPGrad())
    assert_matches(update_of(layer), aggregation.UPGrad()(oracle(layer, x)), 1e-8)


def test_an_aggregator_is_not_taken_for_a_weighting(x):
    with pytest.raises(TypeError, match="UPGradWeighting"):
        bs.descent.backward(per_row(x.requires_grad_()), x, aggregation.UPGrad())

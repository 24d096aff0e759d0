"""Jacobian descent on complex parameters takes the step of the same model with real pairs."""

import pytest
import torch

import backsweep as bs
from backsweep.descent import UPGrad, backward
from tests.models.complex import LRU, assert_as_twin, named_grads, with_real_pairs
from tests.models.parts import as_matrix, descend_by_loop, grads, jacobian_by_loop, parts, per_row
from tests.oracle import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:.*by a batched backward pass")


@pytest.fixture
def x(device):
    return torch.randn(4, 3, 3, dtype=torch.float64, device=device)


def test_jacobian_and_gramian(x, device):
    model = LRU(device)
    losses, parameters = per_row(model(x)), list(model.parameters())
    rows = jacobian_by_loop(losses, parameters)
    assert_matches(bs.descent.jacobian(losses, parameters), rows)
    assert_matches(bs.descent.gramian(losses, parameters), as_matrix(rows) @ as_matrix(rows).T)


@pytest.mark.parametrize("route", ["plain", "tape", "features", "aggregator"])
def test_backward(route, x, device):
    weighting = UPGrad()
    if route == "aggregator":  # It is not linear, and takes the Jacobian's columns.
        weighting = pytest.importorskip("torchjd.aggregation").TrimmedMean(1)
    twin, weights = with_real_pairs(model := LRU(device)), []
    for each in model, twin, model, twin:
        with bs.record(each) as tape:
            features = each.features(x)
            losses = list(per_row(each.read_out(features)))
        options = {"tape": {"tape": tape}, "features": {"features": features}}.get(route, {})
        weights.append(backward(losses, each.parameters(), weighting, **options))
    assert_matches(weights[0], weights[1])
    assert_as_twin(named_grads(model), named_grads(twin))


@pytest.mark.parametrize("is_pulled_back", [False, True])
def test_parts_as_weights(is_pulled_back, x, device, monkeypatch):
    monkeypatch.setattr("backsweep.descent._update._local.MAX_DENSE_BYTES", 0)
    model = parts(W=torch.randn(3, 3, dtype=torch.cdouble).to(device))
    with bs.record(model) as tape:
        weight = model.W.sin() if is_pulled_back else model.W
        losses = per_row((x @ weight.real.T).tanh() @ weight.imag)
    expected = descend_by_loop(losses, [model.W], UPGrad())
    assert_matches((backward(losses, [model.W], UPGrad(), tape=tape), grads(model)), expected)

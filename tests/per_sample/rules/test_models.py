"""Every quantity of the tape, for every way of writing a model."""

import re
import warnings

import pytest
import torch

import backsweep as bs
from backsweep.per_sample.jacobian import _blocks, _clipping, _jacobian
from tests.models.fast import FAST
from tests.models.parts import as_matrix, build, jacobian_by_loop
from tests.models.slow import COUPLING, SLOW
from tests.oracle import assert_matches
from tests.per_sample.quantities import check_tape

# PyTorch's own remark, when vmap meets an operation that it must loop over.
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


@pytest.fixture(params=["whole", "in pieces"])
def tiles(request, monkeypatch):
    if request.param == "in pieces":
        for module in _blocks, _jacobian:
            monkeypatch.setattr(module, "tile_size", lambda device: 10)
        monkeypatch.setattr(_blocks, "_FEWEST_ROWS", 2)
        for module in _jacobian, _clipping:
            monkeypatch.setattr(module, "MAX_DENSE_BYTES", 600)


@pytest.mark.parametrize("case", FAST)
def test_one_sweep_models_are_exact_and_silent(case, tiles, device):
    check_tape(*build(FAST[case], device), coupled=case == "batch_norm_first")


@pytest.mark.parametrize("case", SLOW)
def test_other_models_are_exact_and_warn_once(case, tiles, device):
    builder, message = SLOW[case]
    model, forward = build(builder, device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "backsweep")
        for _ in range(2):
            check_tape(model, forward, coupled=case in COUPLING)
    said = [str(warning.message) for warning in caught]
    assert any(re.search(message, text) for text in said), said
    assert len(set(said)) == len(said)


@pytest.mark.parametrize("case", FAST)
def test_float32(case, device):
    coupled = case == "batch_norm_first"
    check_tape(*build(FAST[case], device, torch.float32), tolerance=2e-5, coupled=coupled)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize(
    "case", ["perceptron", "packed", "language_model_with_tied_weights", "convolution_of_frames"]
)
def test_sixteen_bits(case, autocast, dtype, device):
    model, forward = build(FAST[case], device, torch.float32 if autocast else dtype)
    with torch.autocast(device.type, dtype, enabled=autocast):
        forward()  # Autocast keeps this call's casts of the weights for the next.
        check_tape(model, forward, tolerance=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("case", [*FAST, *SLOW])
@pytest.mark.filterwarnings("ignore:backsweep is")
def test_descent_with_and_without_a_tape(case, device):
    model, forward = build(FAST.get(case) or SLOW[case][0], device)
    parameters = [p for p in model.parameters() if p.requires_grad]
    with bs.record(model) as tape:
        losses = forward()
    expected = jacobian_by_loop(losses, parameters)
    gramian = as_matrix(expected) @ as_matrix(expected).T
    assert_matches(bs.descent.jacobian(losses, parameters), expected)
    assert_matches(bs.descent.gramian(losses, parameters), gramian)

    def weighting(gramian):
        return gramian.sum(1) / gramian.trace()

    for option in tape, None:
        model.zero_grad()
        weights = bs.descent.backward(losses, parameters, weighting, tape=option, retain_graph=True)
        assert_matches(weights, weighting(gramian))
        updates = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        assert_matches(updates, [torch.tensordot(weights, rows, 1) for rows in expected])

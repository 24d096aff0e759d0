"""TorchJD's aggregators and weightings in our `backward`, and our layers in TorchJD's."""

import pytest
import torch

import backsweep as bs
from backsweep.descent._update import _aggregation
from tests.models.parts import as_matrix, jacobian_by_loop, per_row
from tests.oracle import CELLS, assert_matches, loop, make_layer

aggregation = pytest.importorskip("torchjd.aggregation")
autojac = pytest.importorskip("torchjd.autojac")
linalg = pytest.importorskip("torchjd.linalg")
theirs = pytest.importorskip("tests.descent.aggregators")


@pytest.fixture
def x(device):
    return torch.randn(4, 5, 2, dtype=torch.float64, device=device)


def update_of(layer):
    return torch.cat([parameter.grad.flatten() for parameter in layer.parameters()])


def oracle(layer, x):
    return as_matrix(jacobian_by_loop(per_row(9 * loop(layer, x)[0], 1), list(layer.parameters())))


@pytest.mark.parametrize("taped", [False, True])
@pytest.mark.parametrize("name", [name for name in theirs.ALL if name not in theirs.NEED_CVXPY])
def test_all_that_they_export(name, taped, x, device):
    tolerance = 1e-5 if name.startswith("FairGrad") else 1e-8  # Its solver stops early.
    pair = theirs.make(name, x), theirs.as_aggregator(name, x)
    theirs.assert_steps_match(*pair, device, taped, tolerance)


@pytest.mark.parametrize("name", ["UPGradWeighting", "UPGrad", "TrimmedMean", "ExcessMTL"])
def test_on_a_recurrent_layer(name, x, device):
    layer = make_layer("lstm", 2, 3, device=device)
    with bs.record(layer) as tape:
        losses = per_row(9 * layer(x)[0], 1)
    bs.descent.backward(losses, layer.parameters(), theirs.make(name, x), tape=tape)
    assert_matches(update_of(layer), theirs.as_aggregator(name, x)(oracle(layer, x)), 1e-8)


@pytest.mark.parametrize("name", ["TrimmedMean", "UPGrad", "ExcessMTLWeighting"])
def test_a_lambda_cannot_pass_the_gramian_off_as_the_jacobian(name, x, device):
    layer, method = make_layer("gru", 2, 3, device=device), theirs.make(name, x)
    losses = per_row(9 * layer(x)[0], 1)
    with pytest.raises(TypeError, match=f"{name}, which takes the Jacobian. Pass that object"):
        bs.descent.backward(losses, layer.parameters(), lambda matrix: method(matrix))
    assert all(parameter.grad is None for parameter in layer.parameters())
    inner = aggregation.UPGradWeighting()
    bs.descent.backward(losses, layer.parameters(), lambda gramian: inner(gramian))
    assert_matches(update_of(layer), aggregation.UPGrad()(oracle(layer, x)), 1e-8)


@pytest.mark.parametrize("name", ["UPGrad", "DualProj"])
def test_our_projections_are_theirs_without_the_regularisation(name, device):
    rows = torch.randn(30, 40, dtype=torch.float64, device=device)
    peer = getattr(aggregation, f"{name}Weighting")()
    assert_matches(getattr(bs.descent, name)()(rows @ rows.T), peer(rows @ rows.T), 2e-3)


@pytest.mark.parametrize("cell", CELLS)
def test_their_backward(cell, x, device):
    layer = make_layer(cell, 2, 3, device=device).eval()
    autojac.backward(per_row(9 * layer(x)[0], 1))
    autojac.jac_to_grad(list(layer.parameters()), aggregation.UPGrad())
    assert_matches(update_of(layer), aggregation.UPGrad()(oracle(layer, x)), 1e-8)


def first_column(matrix):
    return matrix[:, 0].softmax(0)


class OfJacobian(aggregation.Weighting[linalg.Matrix]):
    def forward(self, stat):
        return first_column(stat)


class OfGramian(aggregation.Weighting[linalg.PSDMatrix]):
    def forward(self, stat):
        return first_column(stat)


class Annotated(aggregation.Weighting):
    def forward(self, stat: linalg.Matrix):
        return first_column(stat)


class Named(aggregation.Weighting):
    def forward(self, gramian):
        return first_column(gramian)


class Silent(aggregation.Weighting):
    def forward(self, stat):
        return first_column(stat)


class Clamped(aggregation.UPGrad):
    def forward(self, matrix):
        return super().forward(matrix).clamp(-0.1, 0.1)


class MeanOfEntries(aggregation.MeanWeighting):
    def forward(self, matrix):
        return first_column(matrix)


def hooked(module, part=lambda module: module):
    part(module).register_forward_hook(lambda _, given, result: result * given[0].norm())
    return module


WITH_JACOBIAN, WITH_GRAMIAN = aggregation.WeightedAggregator, aggregation.GramianWeightedAggregator
CUSTOM = {
    "declared Jacobian": (OfJacobian, WITH_JACOBIAN),
    "declared Gramian": (OfGramian, WITH_GRAMIAN),
    "annotated": (Annotated, WITH_JACOBIAN),
    "named": (Named, WITH_GRAMIAN),
    "subclass": (MeanOfEntries, WITH_JACOBIAN),
    "smoothed": (lambda: aggregation.CRMOGMWeighting(OfJacobian()), WITH_JACOBIAN),
    "composed": (lambda: aggregation.MGDA().weighting, WITH_JACOBIAN),
    "hooked weighting": (lambda: hooked(aggregation.MeanWeighting()), WITH_JACOBIAN),
    "advice for a Jacobian": (lambda: WITH_JACOBIAN(Silent()), None),
    "advice for a Gramian": (lambda: WITH_GRAMIAN(Silent()), None),
    "overridden": (Clamped, None),
    "hooked": (lambda: hooked(aggregation.UPGrad()), None),
    "hooked inside": (lambda: hooked(aggregation.UPGrad(), lambda a: a.weighting), None),
    "hooked deeper": (lambda: hooked(aggregation.UPGrad(), lambda a: a.gramian_weighting), None),
}


@pytest.mark.parametrize(("make", "wrap"), CUSTOM.values(), ids=CUSTOM)
def test_users_own(make, wrap, device):
    theirs.assert_steps_match(make(), wrap(make()) if wrap else make(), device)


def test_a_bound_forward_is_its_module(device):
    theirs.assert_steps_match(aggregation.ConFIG().forward, aggregation.ConFIG(), device)


@pytest.mark.parametrize("name", ["UPGrad", "Mean", "MeanWeighting"])
def test_no_jacobian_is_written_out_where_the_gramian_serves(name, x, monkeypatch, device):
    monkeypatch.setattr(_aggregation, "_JACOBIAN_NUMBERS", 1)
    theirs.assert_steps_match(theirs.make(name, x), theirs.as_aggregator(name, x), device, True)


def test_heads_and_unused_parameters(x, device):
    trunk, unused = make_layer("gru", 2, 3, device=device), torch.nn.Parameter(x.clone())
    heads = torch.nn.ModuleList(torch.nn.Linear(3, 1) for _ in range(3)).to(x)
    features = trunk(x)[0]
    losses = [head(features).square().mean() for head in heads]
    jacobian = as_matrix(jacobian_by_loop(torch.stack(losses), list(trunk.parameters())))
    own = torch.autograd.grad(sum(losses), list(heads.parameters()), retain_graph=True)
    params = [unused, *heads.parameters(), *trunk.parameters()]
    assert (
        bs.descent.backward(losses, params, aggregation.TrimmedMean(1), features=features) is None
    )
    assert_matches(update_of(trunk), jacobian.median(0).values)
    assert_matches([p.grad for p in heads.parameters()], own)
    assert unused.grad is None


def test_state_outlives_a_step_that_leaves_a_parameter_out(device):
    a, b = (torch.zeros(2, dtype=torch.float64, device=device, requires_grad=True) for _ in "ab")
    ours, peer = aggregation.ExcessMTL(), aggregation.ExcessMTL()
    for step, rows in enumerate(torch.randn(3, 3, 4).to(a)):
        rows[:, 2:] *= step != 1
        losses = rows[:, :2] @ a + (0 if step == 1 else rows[:, 2:] @ b)
        assert_matches(bs.descent.backward(losses, [a, b], ours), peer.weighting(rows))


def test_overflow_skips_the_aggregator(device):
    p = torch.zeros(2, device=device, requires_grad=True)
    assert bs.descent.backward(p.sqrt(), p, aggregation.ConFIG()) is None
    assert p.grad.isnan().all()
    assert bs.descent.backward(p.sqrt(), p, aggregation.ExcessMTL()).isnan().all()


class Returning(aggregation.Aggregator):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, matrix):
        return self.function(matrix)


@pytest.mark.parametrize(
    ("weighting", "message"),
    [
        (Silent(), r"GramianWeightedAggregator\(weighting\)"),
        (aggregation.CRMOGMWeighting(Silent()), "does not say"),
        (aggregation.MGDAWeighting() << torch.abs, "does not say"),
        (Returning(lambda matrix: matrix.sum(1)), r"shape \[40\]"),
        (Returning(lambda matrix: matrix[0] / 0), "not finite"),
        (aggregation.TrimmedMean(3), "rows"),
    ],
)
def test_refusal_changes_nothing(weighting, message, x):
    losses = per_row(x.requires_grad_().sin())
    with pytest.raises((TypeError, ValueError), match=message):
        bs.descent.backward(losses, x, weighting)
    assert x.grad is None
    losses.sum().backward()


def test_a_jacobian_too_large_is_refused(device):
    p = torch.zeros(2**16, device=device, requires_grad=True)
    with pytest.raises(ValueError, match="whole Jacobian"):
        bs.descent.backward(p.square(), p, aggregation.ConFIG())

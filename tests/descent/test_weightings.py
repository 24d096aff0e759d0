"""The weightings, against their papers' values and against their definitions solved by search."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backsweep.descent import IMTLG, MGDA, CAGrad, DualProj, Mean, PCGrad, UPGrad
from backsweep.descent._quadratic import _host

J = [[-4.0, 1, 1], [6, 1, 1]]
UPDATES = {
    Mean: (1, 1, 1),
    UPGrad: (0.2924, 1.9006, 1.9006),
    MGDA: (0, 1, 1),
    DualProj: (0.556, 1.111, 1.111),
    PCGrad: (0.585, 3.801, 3.801),
    CAGrad: (0.184, 1.204, 1.204),
    IMTLG: (0.077, 1, 1),
}
each_weighting = pytest.mark.parametrize("kind", UPDATES, ids=lambda kind: kind.__name__)


def update(weighting, rows, dtype=torch.float64):
    gramian = (rows @ rows.T).to(dtype)
    weights = weighting(gramian)
    assert (weights.dtype, weights.device, weights.shape) == (dtype, rows.device, rows.shape[:1])
    return weights.double() @ rows


def assert_near(actual, expected, tolerance):
    expected = torch.as_tensor(expected).to(actual)
    torch.testing.assert_close(actual, expected, rtol=0, atol=float(tolerance))


def subsets(count):
    sizes = range(count + 1)
    return [list(s) for size in sizes for s in itertools.combinations(range(count), size)]


def project_by_search(vector, rows):
    """Return the nearest vector that conflicts with no row, by trying each face of the cone."""
    faces = (vector - rows[s].pinverse() @ (rows[s] @ vector) for s in subsets(len(rows)))
    inside = (face for face in faces if (rows @ face >= -1e-9 * rows.norm(dim=1)).all())
    return min(inside, key=lambda face: (face - vector).norm())


@st.composite
def jacobians(draw, most=12):
    """Rows whose norms differ a thousandfold, among them zero, equal and opposite ones."""
    count, width = draw(st.integers(1, most)), draw(st.sampled_from([1, 2, 5, 50]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    rows = torch.randn(count, width, generator=generator, dtype=torch.float64)
    for row in range(count):
        copies = draw(st.sampled_from([None, None, None, 0, 1, -1]))
        if copies is not None:
            rows[row] = copies * rows[draw(st.integers(0, count - 1))]
    return rows * torch.tensor([[draw(st.sampled_from([1, 1, 30, 1000]))] for _ in rows])


@each_weighting
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float32, s) for s in (1, 1e-3, 1e-18, 1e18)] + [(torch.float64, 1e-150)],
)
def test_known_updates_at_any_scale(kind, dtype, scale, device):
    rows = torch.tensor(J, dtype=torch.float64, device=device) * scale
    assert_near(update(kind(), rows, dtype) / scale, UPDATES[kind], 5e-4)


def test_pcgrad_with_a_tiny_gradient(device):
    rows = torch.tensor([[1, 1], [-1e-25, 0]], dtype=torch.float64, device=device)
    assert_near(update(PCGrad(), rows), (0, 1), 1e-12)


@each_weighting
def test_zero_gradients_and_a_single_one(kind, device):
    assert kind()(torch.zeros(3, 3, device=device)).isfinite().all()
    row = torch.tensor([[3.0, 4]], dtype=torch.float64, device=device)
    assert_near(update(kind(), row), row[0] * (1.5 if kind is CAGrad else 1), 1e-9)


@pytest.mark.quick_cases(3)
@each_weighting
@given(rows=jacobians(), dtype=st.sampled_from([torch.float32, torch.float64]))
def test_weights_are_finite_and_ignore_scale(kind, rows, dtype, device):
    gramian = (rows @ rows.T).to(device, dtype)
    torch.manual_seed(0)
    weights = kind()(gramian)
    torch.manual_seed(0)
    assert weights.isfinite().all()
    torch.testing.assert_close(kind()(gramian * 2.0**-60), weights)


@pytest.mark.parametrize("kind", [UPGrad, DualProj, MGDA])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-4)])
@given(rows=jacobians(most=40))
def test_update_conflicts_with_no_row(kind, dtype, tolerance, rows, device):
    norms = rows.norm(dim=1).to(device)
    agreement = rows.to(device) @ update(kind(), rows.to(device), dtype)
    assert (agreement >= -tolerance * norms * norms.mean()).all()


@given(rows=jacobians(most=5))
def test_projections_are_the_nearest(rows, device):
    preferences = torch.arange(len(rows), dtype=torch.float64) / 2
    projections = torch.stack([project_by_search(row, rows) for row in rows])
    actual = (update(kind(preferences), rows.to(device)).cpu() for kind in (UPGrad, DualProj))
    expected = preferences @ projections, project_by_search(preferences @ rows, rows)
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair, 1e-6 * rows.norm())


@given(rows=jacobians())
def test_mgda_is_the_shortest_convex_combination(rows, device):
    weights = MGDA()((rows @ rows.T).to(device)).cpu()
    shortest = weights @ rows
    assert weights.min() >= 0
    assert weights.sum().item() == pytest.approx(1)
    assert (rows @ shortest >= shortest @ shortest - 1e-8 * rows.norm() ** 2).all()


@pytest.mark.parametrize("c", [0, 0.2, 0.9, 3])
@given(rows=jacobians())
def test_no_update_in_the_ball_beats_cagrad(c, rows, device):
    mean, best = rows.mean(0), update(CAGrad(c), rows.to(device)).cpu()
    radius, slack = c * mean.norm(), 1e-6 * rows.norm()
    assert (best - mean).norm() <= radius + slack
    generator = torch.Generator().manual_seed(0)
    steps = torch.randn(2000, len(mean), generator=generator, dtype=torch.float64)
    rivals = best - mean + steps * radius * torch.logspace(-4, 0, 2000).unsqueeze(1)
    rivals = mean + rivals * (radius / rivals.norm(dim=1, keepdim=True)).nan_to_num().clamp(max=1)
    assert (rivals @ rows.T).amin(1).max() <= (rows @ best).min() + slack * rows.norm()


def test_imtl_has_one_projection_on_every_gradient(device):
    rows = torch.randn(6, 20, dtype=torch.float64, device=device)
    rows *= torch.logspace(0, 3, 6, device=device).unsqueeze(1)
    weights = IMTLG()(rows @ rows.T)
    projections = rows @ (weights @ rows) / rows.norm(dim=1)
    assert_near(projections, projections.mean().expand(6), 1e-9)
    assert weights.sum().item() == pytest.approx(1)


def test_pcgrad_is_surgery_in_some_order(device):
    rows = torch.randn(4, 3, dtype=torch.float64)

    def surgery(row, others):
        for other in others:
            row = row - min(row @ other, 0) / (other @ other) * other
        return row

    outcomes = [
        [surgery(row, order) for order in itertools.permutations([*rows[:i], *rows[i + 1 :]])]
        for i, row in enumerate(rows)
    ]
    sums = torch.stack([sum(choice) for choice in itertools.product(*outcomes)])
    stream = torch.get_rng_state()
    seeded = (PCGrad(torch.Generator().manual_seed(seed)) for seed in (0, 0, 1, 2, 3))
    updates = torch.stack([update(weighting, rows.to(device)).cpu() for weighting in seeded])
    assert (updates.unsqueeze(1) - sums).norm(dim=2).amin(1).max() < 1e-12
    assert updates[0].equal(updates[1])
    assert len(updates.unique(dim=0)) > 1
    assert torch.get_rng_state().equal(stream)


@pytest.mark.accelerator_only
@pytest.mark.parametrize(
    ("kind", "count"), [(UPGrad, 130), (PCGrad, 130), (DualProj, 520), (MGDA, 520), (CAGrad, 520)]
)
def test_large_gramians_have_the_same_weights_on_each_device(kind, count, device):
    rows = torch.randn(count, count + 20, dtype=torch.float64)
    found = []
    for gramian in rows @ rows.T, (rows @ rows.T).to(device):
        torch.manual_seed(0)
        found.append(kind()(gramian))
    assert found[1].device == device
    assert_near(found[1], found[0], 1e-9 * found[0].abs().max())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [20, 80, 96, 200])
def test_upgrad_factorises_little_at_any_rank(width, dtype, monkeypatch, device):
    """Factorisations, m**3 each, are what made many losses of a small network slow."""
    systems, solve = [], _host._solve
    monkeypatch.setattr(_host, "_solve", lambda L, b: systems.append(len(b)) or solve(L, b))
    rows = torch.randn(192, width, dtype=torch.float64) * torch.logspace(0, -1, width)
    rows = rows.to(device)
    step = update(UPGrad(torch.arange(192) < 3), rows, dtype)
    if device.type == "cpu":  # A GPU repeats rounds, so as not to wait for their results.
        assert sum(systems) <= (5 if width == 96 else 2) * len(rows)  # Half is the worst rank.
    # The projection of a row is the row plus the least-squares fit of its negative.
    nnls = pytest.importorskip("scipy.optimize").nnls
    columns = rows.T.cpu().numpy()
    fits = torch.stack([torch.from_numpy(nnls(columns, -row)[0]) for row in columns.T[:3]])
    expected = rows[:3].sum(0) + fits.sum(0).to(device) @ rows
    assert_near(step, expected, (1e-6 if dtype == torch.float64 else 1e-2) * rows[0].norm())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: UPGrad()(torch.ones(2, 3)), r"square.*J @ J\.T"),
        (lambda: UPGrad()(torch.ones(0, 0)), "not empty"),
        (lambda: UPGrad()([[1.0]]), "floating-point tensor"),
        (lambda: MGDA()(torch.full((2, 2), torch.nan)), "not finite"),
        (lambda: UPGrad()(torch.tensor([[1.0, 3], [3, 1]])), "not positive semidefinite"),
        (lambda: UPGrad([1, 2])(torch.eye(3)), "2 entries, but there are 3"),
        (lambda: UPGrad([1, -2]), "none below zero"),
        (lambda: DualProj([[1.0]]), "one finite number for each"),
        (lambda: CAGrad(-1), "zero or above"),
        (lambda: UPGrad()(torch.ones(1).expand(2049, 2049)), "at most 2048"),
        (lambda: MGDA()(torch.ones(1).expand(4097, 4097)), "at most 4096"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

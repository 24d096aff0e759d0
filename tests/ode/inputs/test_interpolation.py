"""`Interpolation` by itself, against each channel interpolated alone in NumPy."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backsweep import ode

KINDS = "hold", "linear", "cubic"
NAN = math.nan


def reference(kind, knots, values, t):
    """Return one channel's values and slopes. The spline comes from one dense solve."""
    inside, h = t.clip(knots[0], knots[-1]), np.diff(knots)
    if kind == "hold" or len(knots) == 1:
        return values[np.searchsorted(knots, inside, "right") - 1], 0 * t
    matrix, right = np.eye(len(knots)), np.zeros(len(knots))
    for i in range(1, len(knots) - 1) if kind == "cubic" else ():
        matrix[i, i - 1 : i + 2] = h[i - 1], 2 * (h[i - 1] + h[i]), h[i]
        right[i] = 6 * np.diff(np.diff(values) / h)[i - 1]
    m, i = np.linalg.solve(matrix, right), np.searchsorted(knots[1:-1], inside, "right")
    a, b, h = (knots[i + 1] - inside) / h[i], (inside - knots[i]) / h[i], h[i]
    value = (
        a * values[i] + b * values[i + 1] + ((a**3 - a) * m[i] + (b**3 - b) * m[i + 1]) * h**2 / 6
    )
    slope = (values[i + 1] - values[i]) / h + (
        (1 - 3 * a**2) * m[i] + (3 * b**2 - 1) * m[i + 1]
    ) * h / 6
    return value, slope * (t == inside)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from(KINDS),
    knots=st.integers(1, 12),
    batches=st.sampled_from([(1, 1), (1, 3), (3, 1), (3, 3)]),
    missing=st.sampled_from([0, 0.4]),
    seed=st.integers(0, 100),
)
def test_values_and_slopes(kind, knots, batches, missing, seed):
    random = np.random.default_rng(seed)
    times = random.uniform(0.1, 1, (knots, batches[0])).cumsum(0)
    values = random.normal(size=(knots, batches[1], 2))
    for each in times, values:
        is_missing = random.random(each.shape) < missing
        is_missing[seed % knots] = False
        each[is_missing] = NAN
    x, t = ode.Interpolation(times, values, kind), random.uniform(-1, knots, (9, 3))
    found = torch.stack([x(torch.tensor(t)), x.derivative(torch.tensor(t))]).numpy()
    for row, channel in np.ndindex(3, 2):
        own, y = times[:, row % batches[0]], values[:, row % batches[1], channel]
        is_known = ~np.isnan(own + y)
        expected = reference(kind, own[is_known], y[is_known], t[:, row])
        np.testing.assert_allclose(found[..., row, channel], expected, atol=1e-10)


@pytest.mark.parametrize("kind", KINDS)
def test_derivatives_in_times_values_and_t(kind, tensor):
    times = tensor([[0, 0.1], [NAN, 0.5], [1.1, 0.9], [1.6, 1.7], [2, NAN]])
    values = torch.randn(5, 2, 2).to(times)
    values[2, 0, 0] = values[0, 1, 1] = NAN
    t = tensor([[0.3, 0.2], [1.4, 1.2], [2.5, -1]])

    def read(times, values, t):
        x = ode.Interpolation(times, values, kind)
        return x(t) + x.derivative(t) + 0 * t[..., None]

    inputs = times, values.requires_grad_(), t
    assert torch.autograd.gradcheck(read, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(read, inputs, fast_mode=True)


def test_shapes_and_dtypes():
    shared, own = (ode.Interpolation([0, 1], torch.ones(2, batch, 4, 5)) for batch in (1, 3))
    assert shared(torch.zeros(7)).shape == (7, 4, 5)
    assert shared(0.5).shape == (4, 5)
    assert own(0.5).shape == own(torch.zeros(3)).shape == own(torch.zeros(1)).shape == (3, 4, 5)
    assert own(torch.zeros(6, 1)).shape == (6, 3, 4, 5)
    assert (
        own(torch.zeros(3).double()).dtype == ode.Interpolation([0], [1])(0).dtype == torch.float32
    )
    assert ode.Interpolation([0, 2], [0, 2j])(0.5) == 0.5j
    assert pickle.loads(pickle.dumps(own))(0.5).eq(1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_knot_is_met_however_its_time_was_rounded(dtype):
    times = [0.1, 0.3, 0.7]
    held = ode.Interpolation(torch.tensor(times, dtype=dtype), [1, 2, 3], "hold")
    assert held(times).tolist() == held(torch.tensor(times)).tolist() == [1, 2, 3]
    assert ode.Interpolation(times, [0, 0, 2]).derivative(torch.tensor(0.7, dtype=dtype)) == 5


def test_the_last_value_of_a_repeated_time_is_held():
    assert ode.Interpolation([0, 1, 1], [1, 2, 3], "hold")([0.5, 1]).tolist() == [1, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 2, NAN, 1], [1, 2, 3, 4]), r"times\[3\] = 1 comes after 2 for sample 0. Sort"),
        (([0, 1, 1], [1, 2, 3]), "Merge the values"),
        (([0, 1], [[[1, 2], [3, NAN]], [[1, 2], [3, NAN]]]), "Channel 1 of sample 1 has no value"),
        (([[0, NAN], [1, NAN]], [1, 2]), "Channel 0 of sample 1 has no value"),
        (([0, 1], [1, math.inf]), "Mark what is missing with NaN"),
        (([0, 1, 2], torch.ones(8, 3, 1)), r"values.transpose\(0, 1\)"),
        ((torch.ones(1, 2), torch.ones(1, 3)), r"they are \[1, 2\] and \[1, 3\]"),
        (([], []), "at least one value"),
        (([0], [1], "nearest"), "'linear', 'cubic' or 'hold'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        ode.Interpolation(*arguments)


def test_channels_taken_for_samples():
    with pytest.raises(ValueError, match=r"give values as \[K, 1, ...\]"):
        ode.Interpolation([0, 1], torch.ones(2, 3))(torch.zeros(5))


def test_values_that_an_optimiser_has_changed_are_not_read_stale():
    values = torch.ones(2, requires_grad=True)
    x = ode.Interpolation([0, 1], values)
    x(0.5).backward()
    torch.optim.SGD([values], 0.1).step()
    with pytest.raises(RuntimeError, match="Make it again"):
        x(0.5)


@pytest.mark.parametrize("kind", ["hold", "linear", "cubic"])
def test_infinite_times_hold_the_ends(kind, tensor):
    x = ode.Interpolation([0, 1, 2], tensor([1.0, 5.0, 2.0], False), kind)
    assert x(tensor([-torch.inf, torch.inf], False)).tolist() == [1, 2]

"""Random schedules on a coarse grid, so that doses, saves and both ends often tie."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backsweep import ode
from tests.ode.conftest import SENSITIVITIES

SLOTS = 3
GRID = st.integers(0, 4).map(lambda n: n / 4)
TIMES = st.lists(GRID | st.just(math.nan), min_size=SLOTS, max_size=SLOTS)
SAMPLES = st.lists(st.tuples(GRID, GRID, TIMES, TIMES), min_size=1, max_size=3)


def exact(t, t0, sign, u0, rate, times, amounts, side):
    """Decay from `u0`, and from each dose that has been given by `t`."""
    since = sign * (t - times)
    is_given = (sign * (times - t0) >= 0) & ((since >= 0) if side == "right" else (since > 0))
    doses = amounts[is_given] * (-rate * (t - times[is_given])).exp()
    return u0 * (-rate * (t - t0)).exp() + doses.sum()


def in_span(saves, t0, t1):
    """Order the used slots from `t0` to `t1`, leaving the gaps where they are."""
    is_used = [min(t0, t1) <= t <= max(t0, t1) for t in saves]
    used = iter(sorted((t for t in saves if min(t0, t1) <= t <= max(t0, t1)), reverse=t1 < t0))
    return [next(used) if each else math.nan for each in is_used]


@pytest.mark.slow
@settings(max_examples=70)
@given(SAMPLES, st.sampled_from(["left", "right"]), st.sampled_from([*SENSITIVITIES, "compiled"]))
def test_values_and_every_gradient(device, samples, side, sensitivity):
    columns = zip(*((a, b, d, in_span(s, a, b)) for a, b, d, s in samples), strict=True)
    t0, t1, times, saves = (
        torch.tensor(each, dtype=torch.float64, device=device).t().requires_grad_()
        for each in columns
    )
    u0, rate, amounts = (torch.rand_like(each).requires_grad_() for each in (t0, t0, times))
    doses = ode.PresetTimeCallback(times, lambda t, u, dose: u + dose, amounts)
    options = {"save_side": side, "rtol": 1e-8, "compile": sensitivity == "compiled"}
    options["sensitivity"] = SENSITIVITIES.get(sensitivity, ode.DiscreteAdjoint())
    sol = ode.solve(lambda t, u: -rate * u, u0, (t0, t1), saveat=saves, callbacks=doses, **options)
    assert torch.equal(sol.valid, saves.isfinite())

    expected = []
    for row, (start, end, *_) in enumerate(samples):
        own = t0[row], -1 if end < start else 1, u0[row], rate[row], times[:, row], amounts[:, row]
        ys = [t.new_zeros(()) if t.isnan() else exact(t, *own, side) for t in saves[:, row]]
        expected.append(torch.stack([*ys, exact(t1[row], *own, "right")]))
    inputs = u0, rate, amounts, t0, t1, times, saves
    pair = (
        [each, *torch.autograd.grad(each.sin().sum(), inputs, materialize_grads=True)]
        for each in (torch.cat([sol.ys, sol.u_final[None]]), torch.stack(expected, 1))
    )
    torch.testing.assert_close(*pair, rtol=1e-5, atol=1e-5)

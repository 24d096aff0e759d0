"""Moments that steps could pass over, times that float32 cannot hold, and refilled tensors."""

import math

import pytest
import torch
from torch import nn

from backsweep import ode
from tests.ode.test_faults import approx, climb, decay, grad

pytestmark = pytest.mark.usefixtures("either_path")

UNIX = 1.7e9


def test_brief_crossing_in_a_quiet_stretch(device):
    bump = ode.ContinuousCallback(lambda t, u: (-((u - 50.3) ** 2)).exp() - 0.5)
    sol = ode.solve(climb, torch.zeros(2, device=device), (0, [100, 1]), callbacks=bump)
    half = math.log(2) ** 0.5
    assert sol.events.times[:, 0].tolist() == approx([50.3 - half, 50.3 + half], 1e-5)
    assert sol.stats.accepted.min() >= 10


@pytest.mark.parametrize(
    ("condition", "solver"),
    [
        (lambda t, u: t == 4.1, ode.Tsit5()),
        (lambda t, u: t == 4.1, ode.RK4(0.07)),
        (lambda t, u: (t - 4.1).abs() < 1e-6, ode.Tsit5()),
        (lambda t, u: (t - 4.1) ** 2 < 1e-12, ode.Tsit5()),
        (lambda t, u: ~(t != 4.1), ode.Tsit5()),
        (lambda t, u: (t > 4.0999) & (t < 4.1001), ode.Tsit5()),
    ],
)
def test_condition_at_an_instant_fires(condition, solver, device):
    dose = ode.DiscreteCallback(condition, lambda t, u: u + 10)
    sol = ode.solve(decay, torch.ones(1, device=device), (0, 5), callbacks=dose, solver=solver)
    assert sol.u_final.item() == approx(math.exp(-5) + 10 * math.exp(-0.9), 1e-4)


@pytest.mark.parametrize(
    "condition",
    [
        lambda t, u: t % 2 == 0,
        lambda t, u: t % 2 < 1e-6,
        lambda t, u: t.round() == t,
        lambda t, u: t.round(decimals=3) == 4,
        lambda t, u: u < 0.5 and t == 4,
        lambda t, u: t == 0,
    ],
)
def test_condition_that_hides_its_instants_is_refused(condition, tensor):
    dose = ode.DiscreteCallback(condition, lambda t, u: u + 1)
    with pytest.raises(ValueError, match=r"callbacks\[0\].*times="):
        ode.solve(decay, tensor([1.0]), (0, 5), callbacks=dose)


@pytest.mark.parametrize("hour", [lambda t: t % 24, lambda t: 24 * (t / 24).frac()])
def test_condition_that_is_a_sawtooth(hour, device):
    daily = ode.ContinuousCallback(lambda t, u: hour(t) - 23, direction=1)
    sol = ode.solve(climb, torch.zeros(1, device=device), (0, 500), callbacks=daily)
    assert sol.events.times[:, 0].tolist() == approx(range(23, 500, 24), 1e-5)


@pytest.mark.filterwarnings("ignore:Converting a tensor", "ignore:This solve ran eagerly")
def test_gradients_of_times_that_the_field_takes_into_python(either_path, sensitivity, tensor):
    if either_path == "compiled":
        pytest.skip("It has no kernel.")
    t0, t1, when = tensor(0.0), tensor(2.0), tensor([1.0])
    options = {"callbacks": ode.PresetTimeCallback(when, lambda t, u: u + 1), "batched": False}
    field = lambda t, u: math.sin(t) - u  # noqa: E731
    end = ode.solve(field, tensor(1.0), (t0, t1), sensitivity=sensitivity, **options).u_final
    expected = [math.exp(-2), math.sin(2) - end.item(), math.exp(-1)]
    assert grad(end, t0, t1, when) == approx(expected, 1e-4)


def test_condition_that_stays_at_zero(tensor):
    empty = ode.ContinuousCallback(lambda t, u: u.clamp(min=0), terminal=True)
    sol = ode.solve(lambda t, u: -climb(t, u), tensor([1.0], False), (0, 4), callbacks=empty)
    assert sol.t_final.item() == approx(1)


def test_unix_time_with_a_float32_state(device):
    field = lambda t, u: ((t - UNIX) / 100).cos() + (t > UNIX + 590)  # noqa: E731
    end = ode.solve(field, torch.zeros(1, device=device), (UNIX, UNIX + 600)).u_final
    assert (end.dtype, end.item()) == (torch.float32, approx(100 * math.sin(6) + 10, 1e-3))


def test_times_that_cannot_be_resolved_are_refused(device):
    u0, layer = torch.zeros(1, 1, device=device), nn.Linear(1, 1, device=device)
    with pytest.raises(ValueError, match="Count time from t0"):
        ode.solve(lambda t, u: layer(t[:, None]), u0, (UNIX, UNIX + 600))
    with pytest.raises(ValueError, match="casts t to float32"):
        ode.solve(lambda t, u: (t.to(u.dtype) - UNIX)[:, None], u0, (UNIX, UNIX + 600))
    with pytest.raises(ValueError, match="given in float32"):
        ode.solve(decay, u0, torch.tensor([UNIX, UNIX + 600]))
    nn.init.ones_(layer.weight), nn.init.zeros_(layer.bias)
    assert ode.solve(lambda t, u: layer(t[:, None]), u0, (500, 501)).u_final.item() == approx(500.5)


def test_field_that_refills_one_tensor(either_path, tensor):
    if either_path == "compiled":
        pytest.skip("It has no kernel.")
    slope = tensor([[0.0, 0.0]], False)

    def field(t, u):
        slope[:, 0], slope[:, 1] = u[:, 1], -k * u[:, 0]
        return slope

    k, arguments = 1, (field, tensor([[1.0, 0.0]], False), (0, 2))
    for solver in ode.RK4(0.05), ode.Tsit5():
        end = ode.solve(*arguments, solver=solver).u_final
        assert end[0].tolist() == approx([math.cos(2), -math.sin(2)], 1e-4)
    k = tensor(1.0)
    with pytest.raises(ValueError, match="Return a new tensor"):
        ode.solve(*arguments)

"""Fields that jump at given times, such as held inputs and infusions."""

import math

import pytest
import torch

from backsweep import ode
from tests.ode.test_faults import approx

pytestmark = pytest.mark.usefixtures("either_path")

TIGHT = {"rtol": 1e-8, "atol": 1e-10}


def stop_at(times):
    return ode.PresetTimeCallback(times, lambda t, u: u)


@pytest.mark.parametrize("stops", [[], [1.0]])
@pytest.mark.parametrize("is_on", [torch.ge, torch.gt])
def test_switch_stays_where_it_is_when_earlier_times_move(is_on, stops, sensitivity, tensor):
    """From u0 at t0, a reset from 0.5 to 0.4, a dose, and then an input from t = 1."""
    u0, t0, dose_time = inputs = tensor([0.8]), tensor(0.1), tensor([0.7])
    callbacks = [
        ode.ContinuousCallback(lambda t, u: u - 0.5, lambda t, u: 0 * u + 0.4, -1),
        ode.PresetTimeCallback(dose_time, lambda t, u: u + 1),
        stop_at(stops),
    ]
    options = {"callbacks": callbacks, "sensitivity": sensitivity, **TIGHT}
    found = ode.solve(lambda t, u: is_on(t, 1).double() - u, u0, (t0, 2), **options).u_final
    exact = 0.8 * u0 * (t0 - 2).exp() + (dose_time - 2).exp() + 1 - math.exp(-1)
    pair = ([each, *torch.autograd.grad(each, inputs)] for each in (found, exact))
    torch.testing.assert_close(*pair, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("is_after", [torch.ge, torch.gt])
def test_infusion_between_two_stops(is_after, dtype, sensitivity, device):
    ends = torch.tensor([12.0, 12.5], dtype=dtype, device=device, requires_grad=True)

    def field(t, u):
        return 100 * (is_after(t, ends[0]) & ~is_after(t, ends[1])) - 0.1 * u

    options = {"callbacks": stop_at(ends), "sensitivity": sensitivity}
    sol = ode.solve(field, ends.new_zeros(1), (0, 24), **options)
    exact = 1000 * (0.1 * (ends - 24)).exp().diff()
    pair = ([each, *torch.autograd.grad(each, ends)] for each in (sol.u_final, exact))
    torch.testing.assert_close(*pair, rtol=2e-4, atol=0)
    assert sol.stats.rejected < 5


def test_fixed_steps_read_each_side_of_a_stop(tensor):
    options = {"callbacks": stop_at([1, 2]), "solver": ode.RK4(0.5)}
    sol = ode.solve(lambda t, u: t.floor(), tensor([0.0]), (0, 3), **options)
    assert sol.u_final.item() == approx(3)


def test_switch_moves_with_the_last_stop_of_a_tie(sensitivity, tensor):
    dose_time, switch = tensor([1.0]), tensor([1.0])
    callbacks = [ode.PresetTimeCallback(dose_time, lambda t, u: u + 1), stop_at(switch)]
    options = {"callbacks": callbacks, "sensitivity": sensitivity, **TIGHT}
    ode.solve(lambda t, u: 3 * (t >= switch) - u, tensor([0.0]), (0, 2), **options).ys.backward()
    assert [dose_time.grad.item(), switch.grad.item()] == approx([1 / math.e, -3 / math.e])


def test_switch_within_the_rounding_of_a_stop(tensor):
    """The steps must be free to get shorter than the distance at which times tie."""
    stop = stop_at(tensor([1.0], False).float())
    options = {"callbacks": stop, "rtol": 1e-9, "atol": 1e-10, "max_steps": 500}
    sol = ode.solve(lambda t, u: (t > 1 - 1e-7).double(), tensor([0.0]), (0, 2), **options)
    assert sol.u_final.item() == approx(1 + 1e-7, 1e-8)


def test_jump_t(tensor):
    t = tensor([0.0, 2.0]).detach().float().requires_grad_()
    options = {"jump_t": t.new_ones(1)}
    end = ode.odeint(lambda t, y: 1.0 * (t >= 1) - y, t.new_ones(()), t, options=options)[-1]
    end.backward()
    assert t.grad[0].item() == approx(math.exp(-2), 1e-4)

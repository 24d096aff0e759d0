"""`sol(t)` and `sol.ts`, against closed forms and `saveat`."""

import copy
import dataclasses
import math
import pickle

import pytest
import torch

from backsweep import ode
from tests.modes import MODES

TIGHT = {"rtol": 1e-7, "atol": 1e-9}
TIMES = [1.9, 0.0, 0.2, 2.0, 1.3]


def refilled(x, w, times=TIMES, **options):
    """A leak that is refilled once, at a level."""
    rate, level = 1 + w[0] / 10, 1 + w[1] / 10
    refill = ode.ContinuousCallback(lambda t, u: u - level, lambda t, u: 9 * u)
    options = {"callbacks": refill, "dense": True} | TIGHT | options
    sol = ode.solve(lambda t, u: -rate * u, 2 + x[:, 0] / 10, (0, 2), **options)
    return sol(times).flatten()


def closed_form(x, w, times=TIMES):
    t = torch.as_tensor(times, dtype=x.dtype, device=x.device)[:, None]
    return ((2 + x[:, 0] / 10) * (-(1 + w[0] / 10) * t).exp() * (1 + 8 * (t > 1))).flatten()


def compare(mode, tensor, found, expected=closed_form, tolerance=1e-5):
    point = tensor([[1.0], [0.0]], False), tensor([0.5, 0.2], False)
    pair = ((torch.manual_seed(1), MODES[mode](each, *point))[1] for each in (found, expected))
    torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance)


@pytest.mark.cpu_only
@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "mode",
    ["inference_mode", "is_grads_batched", "jacfwd", "double_backward", "ensemble_gradients"],
)
def test_modes(mode, tensor, either_path):
    compare(mode, tensor, refilled)


@pytest.mark.quick_cases(2)
def test_sensitivities(sensitivity, tensor, either_path):
    compare("backward", tensor, lambda x, w: refilled(x, w, sensitivity=sensitivity))


@pytest.mark.cpu_only
@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("mode", ["backward", "hessian"])
def test_derivatives_in_t(mode, tensor, either_path):
    def at_trained_times(function):
        return lambda x, w: function(x, w, torch.stack([1.6 + w[0] / 10, 0.2 + w[1] / 10]))

    compare(mode, tensor, *map(at_trained_times, (refilled, closed_form)), tolerance=1e-4)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("span", [(0, 2), (2, 0)])
@pytest.mark.parametrize(
    "solver", [ode.Tsit5(), ode.Dopri8(), ode.Rodas5P(), ode.Euler(0.3)], ids=str
)
def test_equal_to_saves_at_events_and_between(solver, span, side, tensor, either_path):
    doses = ode.PresetTimeCallback([0, 0.7, 2], lambda t, u: {"x": u["x"] + 1})
    times = tensor([[0, 0], [0.7, 0.1], [math.nan, 0.7], [1.11, 1.5], [2, 2]], False)
    times = times.flip(0) if span[0] else times
    options = {"callbacks": doses, "solver": solver, "save_side": side, "saveat": times}
    u0 = {"x": tensor([[1.0, 2], [3, 4]], False)}
    sol = ode.solve(lambda t, u: {"x": u["x"].sin()}, u0, span, dense=True, **options)
    torch.testing.assert_close(sol.ts, times, equal_nan=True)
    torch.testing.assert_close(sol(times.flip(0))["x"].flip(0), sol.ys["x"], rtol=1e-12, atol=1e-12)
    torch.testing.assert_close(sol(times.float()), sol.ys, rtol=1e-6, atol=1e-6)


def test_short_steps_among_coarse_times():
    """After the dose, whole steps lie within the rounding of a float32 time."""
    dose = ode.PresetTimeCallback(torch.tensor([1000.0]), lambda t, u: u + 1)
    options = {"callbacks": dose, "solver": ode.Rodas5P(), "dense": True}
    sol = ode.solve(lambda t, u: -1e3 * u, torch.zeros(1).double(), (999, 1001), **options)
    delays = torch.linspace(3e-4, 3e-3, 10).double()
    torch.testing.assert_close(sol(1000 + delays)[:, 0], (-1e3 * delays).exp(), rtol=1e-4, atol=0)


def test_shapes_of_one_system_and_of_rows_that_mix():
    u0, times = torch.tensor([1.0, 0]), torch.tensor([[0.1, 0.2], [0.4, 0.3]])
    exact = torch.stack([times[:, 0].cosh(), times[:, 1].sinh()], 1)
    mixed = ode.solve(lambda t, u: u.flip(0), u0, (0, 1), saveat=times.sort(0)[0], dense=True)
    torch.testing.assert_close(mixed(times), exact)
    assert torch.equal(mixed.ts, times.double())

    one = ode.solve(lambda t, u: u.flip(0), u0, (0, 1), dense=True, batched=False)
    torch.testing.assert_close(one(times[:, 0])[:, 0], exact[:, 0])
    assert (one(0.5).shape, one([]).shape, one.ts.tolist()) == ((2,), (0, 2), [1])


def test_an_empty_span():
    sol = ode.solve(lambda t, u: u, torch.ones(2), (0, [0, 1]), dense=True)
    assert sol(0).tolist() == [1, 1]


def test_it_keeps_the_solution_that_was_solved():
    rate = torch.tensor(1.0, requires_grad=True)
    sol = ode.solve(lambda t, u: -rate * u, torch.ones(1), (0, 1), dense=True)
    with torch.no_grad():
        rate += 1e-4
    assert sol(0.5).item() == pytest.approx(math.exp(-0.5), rel=1e-5)
    with pytest.raises(ode.SolveError, match="has changed since"):
        sol(torch.tensor(0.5, requires_grad=True))


def test_bad_times():
    end = ode.ContinuousCallback(lambda t, u: u - 2, terminal=True)
    arguments = lambda t, u: u, torch.tensor([0.1, 1]), (0, 1)
    with pytest.raises(ValueError, match="Pass dense=True"):
        ode.solve(*arguments)(0.5)
    sol = ode.solve(*arguments, callbacks=end, dense=True)
    with pytest.raises(ValueError, match=r"t = -0.5 is outside the span of sample 0.*0 to 1\."):
        sol([-0.5])
    with pytest.raises(ValueError, match=r"sample 1, which runs from 0 to 0.693.*sol.t_final"):
        sol([0.1, 0.9])
    with pytest.raises(ValueError, match="Time comes first"):
        sol(torch.zeros(2, 3))


def test_a_time_with_a_gradient_needs_the_graph_of_the_solve(tensor):
    rates, u0 = [tensor(0.5)], tensor([1.0], False)
    sol = ode.solve(lambda t, u: -rates[0] * u, u0, (0, 1), dense=True)
    with torch.no_grad():
        plain = ode.solve(lambda t, u: -rates[0] * u, u0, (0, 1), dense=True)
    with pytest.raises(ValueError, match="no_grad"):
        plain(tensor(0.3))
    with pytest.raises(ValueError, match="inside another solve"):
        ode.solve(lambda t, u: sol(t[None])[0], u0, (0, tensor(1.0)))
    rates.insert(0, tensor(0.5))  # Its gradient would go to this one.
    with pytest.raises(ode.SolveError, match="has changed"):
        sol(tensor(0.3))


def test_pickling_names_what_can_be_saved(tensor):
    sol = ode.solve(lambda t, u: -u, tensor([1.0], False), (0, 1), dense=True)
    assert torch.equal(copy.deepcopy(sol)(0.5), sol(0.5))
    with pytest.raises(TypeError, match=r"dataclasses\.replace"):
        pickle.dumps(sol)
    assert torch.equal(pickle.loads(pickle.dumps(dataclasses.replace(sol))).u_final, sol.u_final)

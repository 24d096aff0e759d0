"""Solves that read an `Interpolation`, against the integral of each piece."""

import itertools
import math

import pytest
import torch
from torch import nn

import backsweep as bs
from backsweep import ode
from tests.modes import MODES

TIGHT = {"rtol": 1e-6, "atol": 1e-8}
END = 3.0


def parts(x, w):
    """Return the times [3, B], the values [3, B] and a rate."""
    return w[:3, None] + x[:, 0] / 20, w[3:6, None] * x[:, 0], 0.5 + w[6] ** 2


def driven(kind, x, w, lag=None, **options):
    times, values, rate = parts(x, w)
    forcing = ode.Interpolation(times, values, kind)

    def field(t, u):
        return forcing(t if lag is None else t - lag) - rate * u

    return ode.solve(field, x[:, 0], (0, END), **TIGHT | options).u_final


def integral(kind, x, w):
    times, values, rate = parts(x, w)
    edges, u = [0 * times[0], *times, 0 * times[0] + END], x[:, 0]
    for n, (start, end) in enumerate(itertools.pairwise(edges)):
        first, last = values[max(n - 1, 0)], values[min(n, 2)]
        slope = (last - first) / (end - start) * (kind == "linear")
        steady = (first - slope / rate) / rate
        u = steady + slope / rate * (end - start) + (u - steady) * (rate * (start - end)).exp()
    return u


def compare(mode, kind, tensor, tolerance=1e-5, **options):
    point = tensor([[1.0], [-2.0]], False), tensor([0.5, 1.4, 2.3, 1.0, -2.0, 0.7, 0.4], False)
    found, expected = (
        (torch.manual_seed(1), MODES[mode](each, *point))[1]
        for each in (lambda *x: driven(kind, *x, **options), lambda *x: integral(kind, *x))
    )
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.cpu_only
@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("kind", ["hold", "linear"])
@pytest.mark.parametrize(
    "mode",
    [
        *("backward", "inference_mode", "is_grads_batched", "dual_tensors", "jacfwd", "hessian"),
        *("double_backward", "per_sample_gradients", "ensemble_gradients"),
    ],
)
def test_modes(mode, kind, tensor, either_path):
    compare(mode, kind, tensor)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("kind", ["hold", "linear"])
def test_sensitivities(kind, sensitivity, tensor, either_path):
    compare("backward", kind, tensor, sensitivity=sensitivity)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("solver", [ode.RK4(0.05), ode.Rodas5P()], ids=str)
def test_solvers(solver, tensor, either_path):
    compare("backward", "hold", tensor, solver=solver)


def test_a_read_at_another_time_is_a_switch(tensor, either_path):
    compare("backward", "hold", tensor, lag=0.0)


def test_steps_end_at_the_knots_and_nowhere_else(tensor, either_path):
    times = tensor([[0.3, 0.2], [0.301, math.nan], [0.9, 5]], False)
    pulse = ode.Interpolation(times, tensor([0, 1000, 0], False)[:, None].expand(3, 2), "hold")
    sol = ode.solve(lambda t, u: pulse(t), 0 * times[0], (0, 1), solver=ode.Euler(1))
    assert sol.stats.accepted.tolist() == [3, 1]  # A held value does not change at its first knot.
    assert sol.events.valid.shape == (0, 2)
    torch.testing.assert_close(sol.u_final, tensor([599, 0], False))


@pytest.mark.parametrize("span", [(0, 1), (1, 0)])
def test_a_control_is_recovered_from_its_derivative(span, device, either_path):
    """In float32, with channels of one system that each have their own gaps."""
    values = torch.randn(30, 3, device=device)
    values[1:-1].masked_fill_(torch.rand(28, 3, device=device) < 0.5, math.nan)
    x = ode.Interpolation(torch.linspace(0, 1, 30), values.requires_grad_(), "cubic")
    sol = ode.solve(lambda t, u: x.derivative(t), x(span[0]), span, batched=False)
    torch.testing.assert_close(sol.u_final, values[-span[1]], rtol=0, atol=1e-4)
    expected = torch.zeros_like(values)
    expected[-span[1]] = 1
    gradient = torch.autograd.grad(sol.u_final.sum(), values)[0]
    torch.testing.assert_close(gradient, expected, rtol=0, atol=1e-4)


def test_callbacks_read_it_too(tensor, either_path):
    level = tensor([2.0, 0.0])
    x = ode.Interpolation([0, 2], level)
    callbacks = [
        ode.ContinuousCallback(lambda t, u: u - x(t), terminal=True),
        ode.DiscreteCallback(lambda t, u: x(t) > 1, lambda t, u: u + x(t) / 3, times=[0.5, 1.2]),
    ]
    sol = ode.solve(lambda t, u: 0 * u, tensor([0.0], False), (0, 2), callbacks=callbacks, **TIGHT)
    exact = (level[0] - (3 * level[0] + level[1]) / 12) / (level[0] - level[1]) * 2
    pairs = ((x, *torch.autograd.grad(x, level)) for x in (sol.t_final[0], exact))
    torch.testing.assert_close(*pairs)


@pytest.mark.slow
def test_an_algebraic_state_jumps_with_its_input(tensor, either_path):
    times = tensor([0.0, 0.4])
    x = ode.Interpolation(times, tensor([1, 3], False), "hold")
    options = {"mass_matrix": [[1, 0], [0, 0]], "solver": ode.Rodas5P(), "batched": False}

    def field(t, u):
        return torch.stack([u[1], u[1] - x(t) ** 2])

    final = ode.solve(field, 0 * times.detach(), (0, 1), **options).u_final
    torch.testing.assert_close(final, tensor([5.8, 9], False))
    assert torch.autograd.grad(final[0], times)[0][1].item() == pytest.approx(-8)


def test_a_time_changed_in_place_is_not_the_solvers(tensor):
    x, lag = ode.Interpolation([0, 1], tensor([0.0, 1.0], False), "hold"), tensor(0.5)
    sol = ode.solve(lambda t, u: x(t.sub_(lag)), tensor([0.0], False), (0, 2))
    assert sol.u_final.item() == pytest.approx(0.5)
    assert torch.autograd.grad(sol.u_final, lag)[0].item() == pytest.approx(-1)


def test_odeint_finds_its_jumps(tensor):
    times = tensor([0.0, 0.4, 0.41])
    x = ode.Interpolation(times, tensor([0, 100, 0], False), "hold")
    final = ode.odeint(lambda t, y: x(t), tensor(0.0, False), tensor([0, 1], False))[-1]
    torch.testing.assert_close(torch.autograd.grad(final, times)[0], tensor([0, -100, 100], False))


class ControlledNetwork(nn.Module):
    def __init__(self, compile):
        super().__init__()
        self.field, self.compile = nn.Linear(3, 6), compile

    def forward(self, series):
        x = ode.Interpolation(range(series.shape[1]), series.transpose(0, 1), "cubic")

        def field(t, u):
            return (self.field(u).tanh().view(-1, 3, 2) @ x.derivative(t)[..., None])[..., 0]

        options = {"solver": ode.RK4(1), "compile": self.compile}
        return ode.solve(field, series.new_ones(len(series), 3), (0, 3), **options).u_final


@pytest.mark.cpu_only
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_per_sample_gradients_of_a_neural_cde(compile):
    model, series = ControlledNetwork(compile).double(), torch.randn(4, 4, 2).double()
    with bs.record(model) as tape:
        losses = model(series).square().sum(1)
    rows = [torch.autograd.grad(model(x[None]).square().sum(), model.parameters()) for x in series]
    rows = torch.stack([torch.cat([each.flatten() for each in row]) for row in rows])
    torch.testing.assert_close(tape.gramian(losses), rows @ rows.T)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.cpu_only)])
@pytest.mark.parametrize(
    "copy", [lambda t: t[:, None], lambda t: t.clone().view(-1, 1), lambda t: t.double()[..., None]]
)
def test_fixed_steps_stop_for_a_copy_of_t(copy, compile, tensor):
    for start in 1.0, 2.05:  # The second solve finds the first one's set-up.
        times = tensor([0, start, start + 0.01])
        pulse = ode.Interpolation(times, tensor([0.0, 100.0, 0.0], False), "hold")
        options = {"solver": ode.RK4(0.3), "compile": compile}
        u0 = tensor([[0.0], [0.0]], False)
        end = ode.solve(lambda t, u, x=pulse: x(copy(t)), u0, (0, 4), **options).u_final
        torch.testing.assert_close(end, u0 + 1)
        [slopes] = torch.autograd.grad(end[0, 0], times)
        torch.testing.assert_close(slopes[1:], tensor([-100.0, 100.0], False))


@pytest.mark.parametrize("kind", ["hold", "linear"])
def test_fixed_steps_refuse_jumps_at_which_they_cannot_stop(kind, tensor):
    x = ode.Interpolation([0, 1, 2], tensor([0.0, 1.0, 0.0], False), kind)
    read, u0 = x if kind == "hold" else x.derivative, tensor([0.0], False)
    with pytest.raises(ValueError, match="move a lag into its times"):
        ode.solve(lambda t, u: read(t - 0.1), u0, (0, 3), solver=ode.RK4(0.3))
    with pytest.raises(ValueError, match="adaptive method"):
        ode.odeint(lambda t, u: read(t) + 0 * u, u0, tensor([0.0, 3.0], False), method="rk4")


def test_fixed_steps_go_across_a_continuous_read(tensor):
    x, u0 = ode.Interpolation([0, 1, 2], tensor([0.0, 1.0, 0.0], False)), tensor([0.0], False)
    lagged = ode.solve(lambda t, u: x(t - 0.5), u0, (0, 3), solver=ode.RK4(0.5)).u_final
    grid = tensor([0.0, 1.0, 2.0], False)
    on_grid = ode.odeint(lambda t, u: x(t) + 0 * u, u0, grid, method="rk4")[-1]
    torch.testing.assert_close((lagged, on_grid), (u0 + 1, u0 + 1))


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.cpu_only)])
@pytest.mark.parametrize("kind", ["hold", "linear"])
def test_an_update_that_keeps_the_version_is_refused(kind, compile, tensor):
    values = tensor([0.0, 4.0, 0.0])
    x = ode.Interpolation([0, 1, 3], values, kind)
    sol = ode.solve(lambda t, u: x(t), tensor([0.0], False), (0, 4), compile=compile)
    values.data.add_(1)  # as a fused optimiser does
    with pytest.raises(RuntimeError, match="Make it again"):
        ode.solve(lambda t, u: x(t), tensor([0.0], False), (0, 4), compile=compile)
    with pytest.raises(RuntimeError, match="Make it again"):
        sol.u_final.sum().backward()
    assert values.grad is None


@pytest.mark.parametrize(
    "read",
    [
        lambda x, u0: x(0.5),
        lambda x, u0: ode.solve(lambda t, u: x(t), u0, (0, 1)),
        lambda x, u0: ode.solve(lambda t, u: x(t / 2), u0, (0, 1), solver=ode.RK4(0.5)),
        lambda x, u0: ode.odeint(lambda t, y: x(t) + 0 * y, u0, u0.new_tensor([0, 1])),
        lambda x, u0: ode.odeint(
            lambda t, y: x(t) + 0 * y, u0, u0.new_tensor([0, 1]), method="rk4"
        ),
    ],
    ids=["alone", "solve", "lagged", "odeint", "odeint's fixed steps"],
)
@torch.no_grad()
def test_a_read_without_gradients_sees_a_change_that_keeps_the_version(tensor, either_path, read):
    values, u0 = tensor([0.0, 1.0]), tensor([0.0], False)
    x = ode.Interpolation([0, 1], values)
    read(x, u0)
    values.data += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        read(x, u0)

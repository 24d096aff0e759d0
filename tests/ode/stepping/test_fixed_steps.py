"""Fixed steps that the host schedules are those of the general loop, and of a plain one."""

import functools
import math
import random

import pytest
import torch

from backsweep import ode
from backsweep.ode import _eager_solve
from backsweep.ode._stepping._scheduled import _window

NAN = math.nan


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    monkeypatch.setattr(_window, "_MOST_STEPS", 5)


def problem(seed, tensor):
    """Return some inputs, and a solve of them with ties, gaps, and rows that end early."""
    draw = random.Random(seed)
    sign, is_timed = draw.choice([1, 1, -1]), draw.random() < 0.6
    grid = [0, 0, 0.2, 0.25, 0.3, 0.3, 0.55, 0.8, 1, 1]

    def times(count, is_own):
        def column():
            chosen = sorted(draw.choices(grid, k=count))
            return [NAN if draw.random() < 0.15 else sign * each for each in chosen]

        table = [*zip(column(), column(), column(), strict=True)] if is_own else column()
        return tensor(table, is_timed)

    t0 = tensor(0.0, is_timed)
    t1 = tensor(draw.choice([sign * 1.0, [sign * 1.0, sign * 1.32, sign * 1.0]]), is_timed)
    saveat, doses = times(4, draw.random() < 0.3), times(draw.randint(1, 3), draw.random() < 0.4)
    values, period = tensor(torch.rand(doses.shape).tolist()), tensor(0.5, is_timed)
    rate, u0 = tensor([0.7, 1.3]), tensor(torch.rand(3, 2).tolist())
    options = {
        "solver": draw.choice([ode.Euler, ode.Heun, ode.RK4])(draw.choice([0.125, 0.17, 2])),
        "save_side": draw.choice(["left", "right"]),
    }
    count = draw.choice([0, 1, 2, 2])

    def solve(u0, rate, values, t0, t1, saveat, doses, period, **more):
        callbacks = [
            ode.PresetTimeCallback(doses, lambda t, u, x: u + (x * t.cos())[:, None], values),
            ode.PeriodicCallback(period, lambda t, u: u.sin() * rate),
        ][:count]

        def field(t, u):
            return (t.sin() + (t.abs() < 0.3))[:, None] - rate * u.flip(1).tanh()

        return ode.solve(field, u0, (t0, t1), saveat=saveat, callbacks=callbacks, **options, **more)

    return [u0, rate, values, t0, t1, saveat, doses, period], solve


def differentiable(sol):
    events = sol.events
    parts = sol.ys, sol.u_final, sol.t_final, events.times, events.before, events.after
    return torch.cat([each.flatten() for each in parts])


def gradients(output, inputs, **options):
    wanted = [each for each in inputs if each.requires_grad]
    weights = torch.arange(len(output)).to(output).cos()
    found = torch.autograd.grad(output @ weights, wanted, materialize_grads=True, **options)
    return torch.cat([each.flatten() for each in found])


def assert_matches_general_loop(monkeypatch, run):
    found = run()
    monkeypatch.setattr(_eager_solve, "schedule_for", lambda problem: None)
    torch.testing.assert_close(found, run(), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("seed", range(24))
def test_same_solution_and_gradients_as_the_general_loop(seed, tensor, monkeypatch):
    inputs, solve = problem(seed, tensor)
    sensitivity = [ode.DiscreteAdjoint(), ode.DiscreteAdjoint(2), ode.Backprop()][seed % 3]

    def run():
        sol = solve(*inputs, sensitivity=sensitivity)
        events, stats, output = sol.events, sol.stats, differentiable(sol)
        counts = sol.valid, sol.status, stats.accepted, stats.rejected
        return output, gradients(output, inputs), counts, events.callback, events.valid, events.rate

    assert_matches_general_loop(monkeypatch, run)


@pytest.mark.filterwarnings("ignore:torch.searchsorted")  # of a copy in its own rule for vmap
@pytest.mark.parametrize("seed", range(30, 38))
def test_same_higher_and_batched_derivatives(seed, tensor, monkeypatch):
    inputs, solve = problem(seed, tensor)

    def run():
        if seed % 4 == 0:
            output = differentiable(solve(*inputs, sensitivity=ode.Backprop()))
            return gradients(gradients(output, inputs, create_graph=True), inputs)
        if seed % 4 == 1:
            output = differentiable(solve(*inputs))
            wanted = [each for each in inputs if each.requires_grad]
            cotangents = torch.stack([output, output.cos()]).detach()
            options = {"is_grads_batched": True, "allow_unused": True}
            return torch.autograd.grad(output, wanted, cotangents, **options)
        plain = tuple(each.detach() for each in inputs)
        if seed % 4 == 2:
            tangents = tuple(torch.ones_like(each) for each in plain)
            return torch.func.jvp(lambda *x: differentiable(solve(*x)), plain, tangents)
        gradient = torch.func.grad(lambda rate: solve(plain[0], rate, *plain[2:]).ys.sum())
        return torch.vmap(gradient)(torch.stack([plain[1], 2 * plain[1]]))

    assert_matches_general_loop(monkeypatch, run)


def test_same_as_a_plain_loop(sensitivity, tensor):
    inputs = rate, dose, u0 = tensor([0.7, 1.3]), tensor(0.4), tensor([[1.0, -0.5]])

    def field(t, u):
        return t.sin()[:, None] - rate * u.flip(1).tanh()

    ys, u, h = [], u0, 0.125
    for step in range(24):
        t = tensor([step * h], False)
        a = field(t, u)
        b = field(t + h / 2, u + h / 2 * a)
        c = field(t + h / 2, u + h / 2 * b)
        ys.append(u := u + h / 6 * (a + 2 * b + 2 * c + field(t + h, u + h * c)))
        u = u + dose * (step == 7)
    sol = ode.solve(
        field,
        u0,
        (0, 3),
        saveat=[1, 2, 3],
        callbacks=ode.PresetTimeCallback([1], lambda t, u: u + dose),
        solver=ode.RK4(h),
        sensitivity=sensitivity,
    )
    found, expected = (
        (each, gradients(each, inputs)) for each in (sol.ys.flatten(), torch.cat(ys[7::8], 1)[0])
    )
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-13)


def test_checkpoints_change_no_bit(tensor):
    rate, u0 = tensor(0.7), tensor([1.0])
    solve = functools.partial(ode.solve, lambda t, u: -rate * u.sin(), u0, (0, 1))
    first, *others = (
        gradients(solve(solver=ode.Heun(0.02), sensitivity=each).u_final, [rate, u0])
        for each in map(ode.DiscreteAdjoint, (None, 1, 7, 32))
    )
    assert all(first.equal(each) for each in others)


def test_failure_that_an_affect_would_hide(sensitivity, tensor):
    u0 = tensor([1.0, -1.0])
    options = {
        "callbacks": ode.PresetTimeCallback([0.5], lambda t, u: torch.ones_like(u)),
        "solver": ode.Euler(0.25),
        "sensitivity": sensitivity,
    }
    solve = functools.partial(ode.solve, lambda t, u: (u + 1.1 - t).sqrt(), u0, (0, 1), **options)
    with pytest.raises(ode.SolveError, match=r"Sample 1 failed at t = 0\.25"):
        solve()
    sol = solve(throw=False)
    assert sol.status.tolist() == [ode.Status.OK, ode.Status.NOT_FINITE]
    assert gradients(sol.u_final, [u0]).isfinite().all()


def test_failure_is_reported_though_the_field_refuses_nan(tensor):
    def field(t, u):
        assert math.isfinite(u.item())
        return u / (0.5 - t)

    with pytest.raises(ode.SolveError, match=r"t = 0\.5: the state"):
        ode.solve(field, tensor([1.0], False), (0, 1), solver=ode.Euler(0.25))


@pytest.mark.cpu_only
def test_failure_ends_a_long_solve_early(tensor):
    times = []

    def field(t, u):
        times.append(t.item())
        return u / (2 - t)

    with pytest.raises(ode.SolveError, match="t = 2: the state"):
        ode.solve(field, tensor([1.0], False), (0, 1e6), solver=ode.Euler(1))
    assert max(times) < 100


def test_row_that_has_ended_spoils_no_gradient(sensitivity, tensor):
    """It ends at zero, where the field has no derivative."""
    rate, options = tensor(1.0), {"solver": ode.Euler(1.0), "sensitivity": sensitivity}
    sol = ode.solve(lambda t, u: -rate * u.sqrt(), tensor([1.0, 9.0]), (0, [1, 2]), **options)
    expected = -1 - 3 - 6**0.5 + 1.5 / 6**0.5
    assert gradients(sol.u_final.sum()[None], [rate]).item() == pytest.approx(expected)


@pytest.mark.parametrize("is_timed", [False, True])
def test_field_may_change_its_time(is_timed, sensitivity, tensor):
    lag, t1 = tensor(0.25), tensor(1.0, is_timed)

    def field(t, u):
        t -= lag
        return t * t

    sol = ode.solve(field, tensor([0.0]), (0, t1), solver=ode.RK4(0.3), sensitivity=sensitivity)
    expected = [-0.5, 0.75**2][: 1 + is_timed]
    assert gradients(sol.u_final, [lag, t1]).tolist() == pytest.approx(expected)

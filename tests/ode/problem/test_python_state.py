"""Functions that keep state in Python, or take `u` there: right, or refused."""

import math
import random

import numpy as np
import pytest
import torch

from backsweep import ode
from tests.ode.test_faults import approx, grad

CHANGED, HIDDEN = "gave another result for the same t and u", "takes u into Python"


@pytest.mark.parametrize("write", [torch.Tensor.fill_, lambda x, value: x.data.fill_(value)])
def test_affect_that_fills_what_the_field_reads(write, tensor):
    rate = tensor(0.0, False)
    switch_on = ode.PresetTimeCallback([0.5], lambda t, u: u + 0 * write(rate, 1))
    with pytest.raises(ValueError, match=f"f {CHANGED}"):
        ode.solve(lambda t, u: rate + 0 * u, tensor([1.0], False), (0, 1), callbacks=switch_on)


def test_state_that_changes_only_late_in_the_solve(tensor):
    valve = {"flow": 0.0}

    def field(t, u):
        if u > 1.5:
            valve["flow"] = 1.0
        return u - valve["flow"]

    with pytest.raises(ValueError, match="after a change to valve"):
        ode.solve(field, tensor([1.0], False), (0, 1))
    assert valve == {"flow": 0.0}


def test_the_remedy_is_a_state_whose_derivative_is_zero(tensor):
    rate, u0 = tensor(1.0), (tensor([1.0], False), tensor([0.0], False))
    switch_on = ode.PresetTimeCallback([0.5], lambda t, u: (u[0], u[1] + rate))
    level = ode.solve(lambda t, u: (u[1], 0 * u[1]), u0, (0, 1), callbacks=switch_on).u_final[0]
    assert [level.item(), *grad(level, rate)] == approx([1.5, 0.5])


def test_counters_and_logs_are_allowed(sensitivity, tensor):
    rate, log = tensor(1.0), []

    def field(t, u):
        log.append(u.item())
        return -rate * u + 0.1 * (u - u.detach())  # The slope that it adds is the user's own.

    u = ode.solve(field, tensor([1.0], False), (0, 1), sensitivity=sensitivity).u_final
    assert u.item() == approx(math.exp(-1), 1e-4)
    assert grad(u, rate) == approx([-(math.exp(-0.9) - math.exp(-1)) / 0.1], 1e-3)


@pytest.mark.parametrize("draw", [random.random, lambda: torch.rand(()).item()])
def test_random_affect_beside_a_counter(draw, tensor):
    calls = []
    kick = ode.PresetTimeCallback([0.5], lambda t, u: calls.append(0) or u + draw())
    sol = ode.solve(lambda t, u: -u, tensor([0.0], False), (0, 1), callbacks=kick)
    assert sol.u_final.item() == approx(sol.events.after.item() * math.exp(-0.5), 1e-4)


@pytest.mark.parametrize(
    "square",
    [
        lambda u: u * u.item(),
        lambda u: 0 * u + math.pow(u.detach(), 2),
        lambda u: torch.from_numpy(u.numpy(force=True) ** 2).to(u),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_slope_that_passes_through_python(square, dtype, tensor):
    rate, u0 = tensor(1.0), tensor([1.0], False).to(dtype)

    def final(rate):
        return ode.solve(lambda t, u: -rate.to(u) * square(u), u0, (0, 1)).u_final

    with pytest.raises(ValueError, match=HIDDEN):
        final(rate)
    assert final(rate.detach()).item() == approx(0.5, 1e-4)


def test_slope_that_is_hidden_in_an_affect_or_zero_at_the_start(tensor):
    rate, u0 = tensor(1.0), tensor([0.0], False)
    doubling = ode.PresetTimeCallback([0.5], lambda t, u: u + u.item())
    with pytest.raises(ValueError, match=f"affect .* {HIDDEN}"):
        ode.solve(lambda t, u: rate - u, u0, (0, 1), callbacks=doubling)
    with pytest.raises(ValueError, match=HIDDEN):
        ode.solve(lambda t, u: rate + 0 * u - u.item() ** 2, u0, (0, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_number_that_cancels_is_allowed(dtype, tensor):
    def field(t, u):
        scale = u.abs().item()
        return -rate.to(u) * (u / scale) ** 2 * scale**2

    rate = tensor(1.0)
    u = ode.solve(field, tensor([1.0], False).to(dtype), (0, 1)).u_final
    assert grad(u, rate) == approx([-0.25], 1e-3)


JUMPS = {
    "upward": lambda k: lambda t, u: (k if u.item() < 1 else 1.0) + 0 * u,
    "narrow band": lambda k: lambda t, u: (1.0 if 0.7 < float(u.detach()) < 1.1 else k) + 0 * u,
    "moving threshold": lambda k: lambda t, u: (k if u.item() < 1 - t.item() else 1.0) + 0 * u,
    "rounded": lambda k: lambda t, u: k - 0.5 * math.floor(u.item()) + 0 * u,
}


@pytest.mark.parametrize("jump", JUMPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_jump_that_is_decided_in_python(jump, dtype, tensor):
    rate, u0 = tensor(2.0).to(dtype), tensor([0.25], False).to(dtype)
    with pytest.raises(ValueError, match="passes a threshold"):
        ode.solve(JUMPS[jump](rate), u0, (0, 1))
    with torch.no_grad():
        assert ode.solve(JUMPS[jump](rate), u0, (0, 1)).u_final > 1


def logged(field):
    return lambda k: lambda t, u: (u.item(), field(k, t, u))[1] + 0 * u


@pytest.mark.parametrize(
    ("field", "slope"),
    [
        (logged(lambda k, t, u: k if u < 1 else 1.0), 0.25),  # the remedy
        (logged(lambda k, t, u: torch.where(u < 1, k, 1.0)), 0.25),
        (logged(lambda k, t, u: k if t.item() < 0.505 else 1.0), 0.505),
        (logged(lambda k, t, u: k * math.cos(t)), math.sin(1)),
        (lambda k: lambda t, u: (k if u.item() < 5 else 1.0) + 0 * u, 1),  # never reached
        (lambda k: lambda t, u: k * u if u.item() > 1 else k + 0 * u, math.e),  # a kink
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_python_numbers_that_hide_no_jump(field, slope, dtype, tensor):
    rate, u0 = tensor(2.0), tensor([0.0], False).to(dtype)
    u = ode.solve(field(rate.to(dtype)), u0, (0, 1), rtol=1e-6, atol=1e-6).u_final
    assert grad(u, rate) == approx([slope], 1e-3)


def test_an_affect_may_carry_the_state_over_a_python_threshold(tensor):
    rate, kick = tensor(1.0), ode.PresetTimeCallback([0.5], lambda t, u: u + 2)
    field = JUMPS["upward"](rate / 2)
    u = ode.solve(field, tensor([0.0], False), (0, 1), callbacks=kick).u_final
    assert [u.item(), *grad(u, rate)] == approx([2.75, 0.25])


def asserting(t, u):
    first, second = u[0].tolist()
    assert abs(first + second - 1) < 1e-9
    return first * u[:, :1] * u.new_tensor([-1, 1])


LATE = {  # Each adds nothing at the start, or resists a probe there.
    "table": lambda t, u: -u * np.interp(u[0, 0].item(), [0.5, 0.6], [3, 1]),
    "gated": lambda t, u: t.sin() * u[0, 0].item() - u,
    "branch": lambda t, u: (math.tanh(u[0, 0].item()) if t > 0.5 else 0) - u,
    "array": lambda t, u: -torch.as_tensor(np.sin(u.numpy(force=True))).to(u),
    "asserting": asserting,
}


@pytest.mark.parametrize("late", LATE)
@pytest.mark.parametrize("solver", [ode.Tsit5(), ode.RK4(0.05)])
def test_slope_that_is_hidden_along_the_way(solver, late, tensor):
    rate, u0 = tensor(1.0), tensor([[0.8, 0.2]], False)
    with pytest.raises(ValueError, match=HIDDEN):
        ode.solve(lambda t, u: rate * LATE[late](t, u), u0, (0, 1), solver=solver)


def test_affect_whose_slope_is_hidden_only_when_it_fires(tensor):
    late = ode.PresetTimeCallback([0.5], lambda t, u: u + t * (1 - t) * u.item())
    with pytest.raises(ValueError, match=f"affect .* {HIDDEN}"):
        ode.solve(lambda t, u: -u, tensor([1.0]), (0, 1), callbacks=late)


@pytest.mark.parametrize("odeint", [ode.odeint, ode.odeint_adjoint])
def test_odeint_refuses_a_python_threshold(odeint, tensor):
    field, u0 = JUMPS["upward"](2.0), tensor([0.25])
    options = {"adjoint_params": ()} if odeint is ode.odeint_adjoint else {}
    with pytest.raises(ValueError, match="passes a threshold"):
        odeint(field, u0, tensor([0.0, 1.0], False), **options)

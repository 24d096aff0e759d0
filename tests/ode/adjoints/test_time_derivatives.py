"""Higher derivatives in the time of a save, an event or the span are right, or raise."""

import math

import pytest
import torch
from torch import nn

from backsweep import ode

BACKPROP = {"sensitivity": ode.Backprop()}
EULER = {"method": "euler", "options": {"step_size": 0.2}}
LIKE_SOLVE = {"method": "tsit5", "rtol": 1e-5, "atol": 1e-7}


def solve(x, k, span, **options):
    """`1 / u` grows at `k (1 + t)`, from 1."""
    return ode.solve(lambda t, u: -k * (1 + t) * u**2, x.new_ones(1), span, **BACKPROP | options)


def odeint(x, k, *t, **options):
    t = torch.stack([torch.as_tensor(each).to(x) for each in t])
    return ode.odeint(lambda t, u: -k * (1 + t) * u**2, x.new_ones(1), t, **LIKE_SOLVE | options)


def exact(k, t0, t1, u0=1):
    return 1 / (1 / u0 + k * (t1 - t0) * (1 + (t0 + t1) / 2))


def root(x, k):
    return (1 + 2 * (1 / x - 1) / k).sqrt() - 1


def halve_at(x, **options):
    return {"callbacks": ode.ContinuousCallback(lambda t, u: u - x, lambda t, u: u / 2, **options)}


def dose_at(x):
    return {"callbacks": ode.PresetTimeCallback(x[None], lambda t, u: u + 0.25)}


CASES = {
    "save": (
        lambda x, k, **o: solve(x, k, (0, 1), saveat=x[None], **o).ys,
        lambda x, k: exact(k, 0, x),
    ),
    "end": (lambda x, k, **o: solve(x, k, (0, x), **o).u_final, lambda x, k: exact(k, 0, x)),
    "start": (lambda x, k, **o: solve(x, k, (x, 1), **o).u_final, lambda x, k: exact(k, x, 1)),
    "backwards": (
        lambda x, k, **o: solve(x, k, (x + 0.1, x / 2), **o).ys,
        lambda x, k: exact(k, x + 0.1, x / 2),
    ),
    "root": (
        lambda x, k, **o: solve(x, k, (0, 1), **halve_at(x, terminal=True), **o).t_final,
        root,
    ),
    "after a root": (
        lambda x, k, **o: solve(x, k, (0, 1), **halve_at(x), **o).u_final,
        lambda x, k: exact(k, root(x, k), 1, x / 2),
    ),
    "after a dose": (
        lambda x, k, **o: solve(x, k, (0, 1), **dose_at(x), **o).u_final,
        lambda x, k: exact(k, x, 1, exact(k, 0, x) + 0.25),
    ),
    "right of a dose": (
        lambda x, k, **o: solve(x, k, (0, x), **dose_at(x), save_side="right", **o).ys,
        lambda x, k: exact(k, 0, x) + 0.25,
    ),
    "odeint save": (lambda x, k: odeint(x, k, 0, x, 1)[1], lambda x, k: exact(k, 0, x)),
    "odeint span": (lambda x, k: odeint(x, k, x / 4, x)[1], lambda x, k: exact(k, x / 4, x)),
    "odeint stop": (
        lambda x, k: odeint(x, k, 0, x, options={"step_t": x / 2})[1],
        lambda x, k: exact(k, 0, x),
    ),
    "odeint root": (lambda x, k: odeint(x, k, 0, 1, event_fn=lambda t, u: u - x)[0], root),
}


def derivative(y, *inputs):
    for each in inputs:
        [y] = torch.autograd.grad(y.sum(), each, create_graph=True)
    return y


def assert_close(found, expected, tolerance=3e-4):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance / 10)


def assert_right(found, expected, x, order):
    for _ in range(order):
        found, expected = derivative(found, x), derivative(expected, x)
        assert_close(found, expected)
    return found


def assert_limit(found, expected, x, order, message):
    last = assert_right(found, expected, x, order)
    with pytest.raises(RuntimeError, match=f"above order {order} .*{message}"):
        last.sum().backward()


@pytest.mark.parametrize("case", CASES)
def test_orders_lose_no_digits(case, tensor):
    x, k = tensor(0.7), tensor(0.6)
    pair = [each(x, k).sum() for each in CASES[case]]
    for _ in range(3):
        pair = [torch.autograd.grad(each, (x, k), create_graph=True) for each in pair]
        assert_close(*pair)
        pair = [each[0] for each in pair]


@pytest.mark.parametrize("case", ["save", "backwards", "after a root", "after a dose"])
def test_first_derivatives_are_the_discrete_adjoints(case, tensor):
    x, k, run = tensor(0.7), tensor(0.6), CASES[case][0]
    expected, end = (
        torch.autograd.grad(run(x, k, sensitivity=ode.DiscreteAdjoint()), (x, k)),
        run(x, k),
    )
    for create_graph in False, True:
        assert_close(torch.autograd.grad(end, (x, k), None, True, create_graph), expected, 1e-12)


@pytest.mark.parametrize(("case", "modes"), [("end", "ff"), ("save", "fr"), ("odeint span", "rf")])
def test_transforms(case, modes, tensor):
    """The time is curved in its input, so that its tangent has a derivative too."""
    k, pair = tensor(0.6, False), [lambda x, k, f=each: f(x**2, k) for each in CASES[case]]
    for mode in modes:
        pair = [(torch.func.jacfwd if mode == "f" else torch.func.jacrev)(each) for each in pair]
    found, expected = (each(tensor(0.7, False), k).sum() for each in pair)
    assert_close(found, expected, 3e-5)


def test_rows_with_their_own_saves_beside_a_jump(tensor):
    x, level = tensor([[0.2, 0.7], [0.9, math.nan]]), tensor([0.5, 0.4], False)
    field = lambda t, u: -(1 + (t > level)) * u**2  # noqa: E731
    ys = ode.solve(field, torch.ones_like(level), (0, 1), saveat=x, **BACKPROP).ys
    at = torch.where(x.isnan(), 0, x)
    assert_right(ys, 1 / (1 + at + (at - level).relu()), x, 3)


@pytest.mark.parametrize("case", ["save", "odeint save"])
def test_fourth_order_raises(case, tensor):
    x = tensor(0.7)
    assert_limit(*(each(x, 0.6) for each in CASES[case]), x, 3, "finite differences")


def test_stiff_problems_raise(tensor):
    x, one = tensor([0.1]), tensor([1.0], False)

    def field(t, u):
        return 400 * (t.cos() - u) - t.sin()

    def run(**options):
        return ode.solve(field, one, (0, 0.11), saveat=x, **BACKPROP, **options).ys

    for found in (
        run(),
        run(solver=ode.Kvaerno5()),
        ode.odeint(field, one, torch.cat([0 * one, x]), **LIKE_SOLVE)[1],
    ):
        with pytest.raises(RuntimeError, match=r"stiff.*max_step to 0\.0005"):
            derivative(found, x, x, x)


def test_short_steps_lift_that_limit(tensor):
    x, options = tensor([0.02]), {"max_step": 0.002, **BACKPROP}
    field = lambda t, u: 100 * (t.cos() - u) - t.sin()  # noqa: E731
    ys = ode.solve(field, tensor([1.0], False), (0, 0.021), saveat=x, **options).ys
    assert_right(ys, x.cos(), x, 3)


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_time_that_goes_into_python_has_one_order(tensor):
    x, options = tensor(0.7), {"batched": False, "max_step": 0.5, **BACKPROP}
    level = ode.ContinuousCallback(lambda t, u: u - x, terminal=True)
    field, zero = lambda t, u: math.cos(t) + 0 * u, tensor(0.0, False)
    end = ode.solve(field, zero, (0, x), **options).u_final
    assert_limit(end, x.sin(), x, 1, "torch's functions on t")
    time = ode.solve(field, zero, (0, 1), callbacks=level, **options).t_final
    assert_limit(time, x.asin(), x, 1, "torch's functions on t")


def test_func_with_effects_is_called_once_a_stage_and_has_one_order(tensor):
    x, one, calls = tensor([0.5]), tensor([1.0]), []

    def collects(t, u):
        calls.append(u)
        return -u

    def draws(t, u):
        return 0 * nn.functional.dropout(u) - u

    for func in collects, draws:
        ys = ode.odeint(
            func, one, torch.cat([0 * x, x]), options={"first_step": 0.5}, rtol=1e-2, atol=1e-2
        )
        assert_limit(ys[1], (-x).exp(), x, 1, "more calls of func")
        time, _ = ode.odeint_event(func, one, 0, event_fn=lambda t, u: u - x)
        assert_limit(time, -x.log(), x, 1, "more calls of func")
    calls.clear()
    ode.odeint(collects, one, torch.cat([0 * x, x]), options={"first_step": 0.5}, rtol=1, atol=1)
    assert len(calls) % 6 == 1


@pytest.mark.parametrize(
    ("run", "order"),
    [
        (lambda x: solve(x, 1, (0, x), solver=ode.Euler(0.3)).u_final, 1),
        (lambda x: solve(x, 1, (0, 1), saveat=x[None], solver=ode.RK4(0.3)).ys, 3),
        (lambda x: solve(x, 1, (0, x), solver=ode.Heun(0.3), **halve_at(0.01)).u_final, 2),
        (lambda x: odeint(x, 1, 0, x, 1, method="rk4", options={"step_size": 0.3})[1], 1),
        (lambda x: solve(x, 1, (0, 1), solver=ode.Euler(0.2), **halve_at(x)).u_final, 1),
        (lambda x: odeint(x, 1, 0, 1, event_fn=lambda t, u: u - x, **EULER)[0], 1),
        (lambda x: odeint(x, 1, 0, x, 1, method="midpoint")[1], 2),
    ],
)
def test_fixed_steps_name_their_order(run, order, tensor):
    x = tensor(0.7)
    last = derivative(run(x), *[x] * order)
    with pytest.raises(RuntimeError, match=f"fixed-step solver has order {order}.*Tsit5"):
        last.backward()

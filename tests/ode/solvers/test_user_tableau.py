"""`RungeKutta`, and the dense output that it derives."""

import math
import pickle

import numpy as np
import pytest
import torch

from backsweep import ode
from tests.ode.solvers.test_solvers import exact, riccati


def square(*rows):
    return [[*row, *[0] * (len(rows) + 1 - len(row))] for row in ([], *rows)]


CLASSICAL = square([1 / 2], [0, 1 / 2], [0, 0, 1]), [1 / 6, 1 / 3, 1 / 3, 1 / 6], 4
BOGACKI = (
    square([1 / 2], [0, 3 / 4], [2 / 9, 1 / 3, 4 / 9]),
    [2 / 9, 1 / 3, 4 / 9, 0],
    3,
    [-5 / 72, 1 / 12, 1 / 9, -1 / 8],
)
# Cash and Karp (1990), with the embedded method's own weights. No stage is the slope at the end.
CASH_KARP = (
    square(
        [1 / 5],
        [3 / 40, 9 / 40],
        [3 / 10, -9 / 10, 6 / 5],
        [-11 / 54, 5 / 2, -70 / 27, 35 / 27],
        [1631 / 55296, 175 / 512, 575 / 13824, 44275 / 110592, 253 / 4096],
    ),
    [37 / 378, 0, 250 / 621, 125 / 594, 0, 512 / 1771],
    5,
    [2825 / 27648, 0, 18575 / 48384, 13525 / 55296, 277 / 14336, 1 / 4],
)
# Two stages share a time, and the last is not at the end.
REPEATED = square([2 / 3], [0, 2 / 3]), [1 / 4, 3 / 8, 3 / 8], 3, [0, -3 / 8, 3 / 8]


def extrapolated(levels):
    """Return the midpoint rule in 2, 4, ... substeps, extrapolated to order `2 levels`."""
    size, counts = 1 + levels**2, range(2, 2 * levels + 1, 2)
    a, b, unit = [np.zeros(size)], 0, np.eye(size)
    for count in counts:
        before, now = np.zeros(size), unit[0] / count
        for _ in range(count - 1):
            a.append(now)
            before, now = now, before + 2 * unit[len(a) - 1] / count
        b = b + now * math.prod(count**2 / (count**2 - n**2) for n in counts if n != count)
    return np.array(a), b, 2 * levels


@pytest.mark.parametrize(
    ("tableau", "steps"),
    [
        (([[0]], [1], 1), 16),
        (REPEATED[:3], 16),
        (CASH_KARP[:3], 16),
        (extrapolated(3), 8),
        (extrapolated(5), 2),
    ],
)
def test_saves_converge_at_the_order_of_the_steps(tableau, steps, tensor):
    def error(steps):
        times = (torch.arange(steps).double() + 0.37) / steps
        solver = ode.RungeKutta(*tableau, dt=1 / steps)
        sol = ode.solve(riccati, tensor([1.0], False), (0, 1), solver=solver, saveat=times)
        return (sol.ys[:, 0].cpu() - exact(times)).abs().max()

    assert math.log2(error(steps) / error(2 * steps)) > 0.8 * tableau[2]


@pytest.mark.parametrize(
    ("ours", "built_in"),
    [(ode.RungeKutta(*CLASSICAL, dt=0.1), ode.RK4(0.1)), (ode.RungeKutta(*BOGACKI), ode.Bosh3())],
    ids=["fixed", "adaptive"],
)
def test_known_tableau_takes_the_steps_of_its_solver(ours, built_in, tensor):
    y0 = tensor([0.5, 0.8])
    found, expected = (ode.solve(riccati, y0, (0, 2), solver=each) for each in (ours, built_in))
    assert torch.equal(found.stats.steps, expected.stats.steps)
    results = ([x.u_final, *torch.autograd.grad(x.u_final.sum(), y0)] for x in (found, expected))
    torch.testing.assert_close(*results, rtol=1e-12, atol=0)


SOLVERS = {
    "cash_karp": (ode.RungeKutta(*CASH_KARP), 1e-7),
    "fixed": (ode.RungeKutta(*CASH_KARP[:3], dt=0.1), 1e-7),
    "repeated": (ode.RungeKutta(*REPEATED), 1e-3),
    "dopri8": (ode.Dopri8(), 1e-11),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_saves_events_and_gradients_meet_the_tolerance(name, sensitivity, tensor):
    check_decay(*SOLVERS[name], tensor, sensitivity=sensitivity)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["repeated", "dopri8"])
def test_compiled(name, tensor):
    assert check_decay(*SOLVERS[name], tensor, compile=True).stats.compiled


def check_decay(solver, rtol, tensor, **options):
    inputs = u0, rate, level, time = [tensor(x) for x in ([1.0, 2.0], 0.7, 0.6, [0.3, 1.9])]
    callback = ode.ContinuousCallback(lambda t, u: u - level, lambda t, u: 4 * u)
    options |= {"solver": solver, "rtol": rtol, "atol": rtol / 100}
    sol = ode.solve(lambda t, u: -rate * u, u0, (0, 2), saveat=time, callbacks=callback, **options)
    found = torch.cat([sol.ys, sol.events.times])
    saves = u0 * (-rate * time[:, None]).exp() * tensor([[1], [4]], False)
    expected = torch.cat([saves, (u0 / level).log()[None] / rate])
    torch.testing.assert_close(found, expected, rtol=20 * rtol, atol=0)
    gradients = (torch.autograd.grad(each.sum(), inputs) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=50 * rtol, atol=0)
    return sol


def test_estimate_that_is_blind_to_forcing_still_resolves_it(tensor):
    amplitude, solver = tensor(0.0), ode.RungeKutta(*REPEATED)
    options = {"solver": solver, "rtol": 1e-3}
    forced = ode.solve(lambda t, u: (9 * t).cos(), tensor([1.0], False), (0, 1), **options)
    assert forced.u_final.item() == pytest.approx(1 + math.sin(9) / 9, rel=3e-3)
    ode.solve(
        lambda t, u: amplitude * (9 * t).cos(), tensor([1.0], False), (0, 1), **options
    ).ys.backward()
    assert amplitude.grad.item() == pytest.approx(math.sin(9) / 9, rel=1e-2)


@pytest.mark.parametrize("dt", [None, 0.1])
@pytest.mark.parametrize("convert", [torch.tensor, np.array])
def test_tableau_may_be_tensors_in_float32_or_arrays(convert, dt, tensor):
    a, b, order, embedded = CASH_KARP
    solver = ode.RungeKutta(convert(a), convert(b), order, convert(embedded), dt)
    times = tensor([0.33, 1.0, 1.77], False)
    sol = ode.solve(riccati, tensor([1.0], False), (0, 2), saveat=times, solver=solver, rtol=1e-7)
    torch.testing.assert_close(sol.ys[:, 0], exact(times), rtol=2e-6, atol=0)


def test_is_a_value():
    a, b, order = CLASSICAL
    solver = ode.RungeKutta(a, weights := list(b), order, dt=0.1)
    weights[0] = 0
    assert {solver, pickle.loads(pickle.dumps(solver))} == {ode.RungeKutta(a, b, order, dt=0.1)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b_error": None}, "needs b_error=.* or dt="),
        ({"a": [[], [1]]}, r"shape \[2, 2\].*Fill short rows"),
        ({"a": [[0, 0]]}, r"a must have shape \[2, 2\].* has \[1, 2\]"),
        ({"a": [[0, 1], [0, 0]]}, r"a\[0\]\[1\] is 1.*Kvaerno5"),
        ({"a": [[0, 0], [math.nan, 0]]}, "a must be finite"),
        ({"a": [[0, 0], [0.999, 0]]}, "miss the conditions of order 2.*mistyped"),
        ({"b": [1, 1]}, "b must sum to 1"),
        ({"b": [[0.5, 0.5], [1, 0]]}, "goes in b_error="),
        ({"b": []}, r"b must have shape \[1 to 64\]"),
        ({"b": torch.tensor([0.5, 0.5], requires_grad=True)}, r"Pass b\.detach\(\)"),
        ({"order": 3}, "miss the conditions of order 3.*pass order=2"),
        ({"order": 11}, "order must be a whole number from 1 to 10"),
        ({"b_error": [1]}, r"b_error must have shape \[2\]"),
        ({"b_error": 0.1}, "For a fixed step, pass dt="),
        ({"b_error": [0.5, 0]}, "b_error sums to 0.5"),
        ({"b_error": [0, 0]}, "error of zero"),
        ({"b_error": [0.5, 0.5]}, "error of zero"),
        ({"b_error": [0.4999, 0.5001]}, "error of zero, up to rounding"),
        ({"b_error": [0.9999, 0]}, "sums to 0.9999, but must sum to 1 as an embedded"),
        ({"dt": 0}, "dt must be a positive number"),
    ],
)
def test_bad_tableau_is_refused(change, message):
    heun = {"a": [[0, 0], [1, 0]], "b": [0.5, 0.5], "order": 2, "b_error": [-0.5, 0.5]}
    with pytest.raises(ValueError, match=message):
        ode.RungeKutta(**heun | change)


SHU_OSHER = square([1], [1 / 4, 1 / 4]), [1 / 6, 1 / 6, 2 / 3], 3, [1 / 2, 1 / 2, 0]


@pytest.mark.parametrize("time", ["event", "save", "end", "start"])
@pytest.mark.parametrize("tableau", [SHU_OSHER, (square([1]), [1 / 2, 1 / 2], 2, [1, 0])])
def test_higher_derivatives_in_time_are_right_at_any_order_of_the_method(tableau, time, tensor):
    x, u0 = tensor(0.9), tensor([1.0], False)
    level = ode.ContinuousCallback(lambda t, u: u - x, terminal=True)
    span, options, expected = {
        "event": ((0, 1), {"callbacks": level}, -x.log()),
        "save": ((0.8, 1), {"saveat": x[None]}, (0.8 - x).exp()),
        "end": ((0.8, x), {}, (0.8 - x).exp()),
        "start": ((x, 1), {}, (x - 1).exp()),
    }[time]
    options |= {"solver": ode.RungeKutta(*tableau), "sensitivity": ode.Backprop(), "max_step": 0.02}
    sol = ode.solve(lambda t, u: -u, u0, span, rtol=1e-3, **options)
    found = sol.t_final if time == "event" else sol.ys
    for _ in range(3):
        found, expected = (
            torch.autograd.grad(y, x, create_graph=True)[0] for y in (found, expected)
        )
        torch.testing.assert_close(found, expected, rtol=0.05, atol=0)

import math

import numpy as np
import pytest
import torch

from backsweep import ode
from tests.ode.test_faults import TIGHT, approx, climb, decay, fall, floor, grad

pytestmark = pytest.mark.usefixtures("either_path")

Status = ode.Status


def same(t, y):
    return y


def failures(tensor):
    """For each status, arguments under which the sample with the flag set meets it."""
    flag = tensor([0.0, 1.0, 0.0], False)
    return {
        "blow-up": (Status.STEP_UNDERFLOW, {"f": lambda t, y: 5 * flag * y**2}),
        "domain": (Status.NOT_FINITE, {"f": lambda t, y: 0 * (1.5 - flag - t + 0 * y).sqrt()}),
        "start": (Status.NOT_FINITE, {"u0": (1 - flag) / (1 - flag)}),
        "affect": (Status.NOT_FINITE, {"values": [(0 * flag / (1 - flag)).tolist()]}),
        "condition": (Status.NOT_FINITE, {"condition": lambda t, y: 1 + (1.5 - flag - t).sqrt()}),
        "steps": (
            Status.TOO_MANY_STEPS,
            {"f": lambda t, y: flag * (999 * t).sin(), "max_steps": 60},
        ),
        "events": (
            Status.TOO_MANY_EVENTS,
            {"condition": lambda t, y: (1 + 30 * t * flag).sin(), "max_events": 4},
        ),
        "flat": (Status.FLAT_CROSSING, {"condition": lambda t, y: (2 - 1.3 * flag - t).sign()}),
    }


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    "name", ["blow-up", "domain", "start", "affect", "condition", "steps", "events", "flat"]
)
def test_one_sample_fails_and_the_others_are_unharmed(name, sensitivity, tensor):
    status, options = failures(tensor)[name]
    rate, scale = tensor(0.5), tensor(2.0)
    extra, u0 = options.pop("f", lambda t, y: 0), options.pop("u0", tensor([1.0] * 3, False))
    callbacks = [
        ode.ContinuousCallback(options.pop("condition", lambda t, y: y)),
        ode.PresetTimeCallback(
            [[0.1] * 3], lambda t, y, d: scale * (y + d), options.pop("values", [[0] * 3])
        ),
    ]
    arguments = lambda t, y: extra(t, y) - rate * y, u0, (0, 1)
    options |= {"callbacks": callbacks, "sensitivity": sensitivity, "rtol": 1e-6}
    with pytest.raises(ode.SolveError, match=r"Sample 1 failed at t = \d.*throw=False") as error:
        ode.solve(*arguments, **options)
    if blamed := {"affect": 1, "condition": 0, "events": 0, "flat": 0}.get(name, -1) + 1:
        assert f"callbacks[{blamed - 1}]" in str(error.value)

    sol = ode.solve(*arguments, throw=False, **options)
    assert sol.status.tolist() == [Status.OK, status, Status.OK]
    assert sol.valid[0].tolist() == [True, name == "flat", True]
    y = 2 * math.exp(-0.5)
    assert [*sol.ys[0, ::2].tolist(), *grad(sol.ys[0, ::2], rate, scale)] == approx(
        [y, y, -2 * y, y], 1e-5
    )


def test_piled_up_ball_leaves_the_other_alone(sensitivity, tensor):
    restitution = tensor(0.5)
    options = {"callbacks": [floor(restitution)], "sensitivity": sensitivity, "throw": False}
    sol = ode.solve(fall, tensor([[0.05, 0.0], [5.0, 0.0]]), (0, 2.2), **options)
    assert sol.status.tolist() == [Status.EVENTS_PILE_UP, Status.OK]
    assert [sol.t_final[0].item(), *grad(sol.events.times[1, 1], restitution)] == approx([0.3, 2])


def test_endless_solve(tensor):
    stop = ode.ContinuousCallback(lambda t, y: y + 1, terminal=True)
    with pytest.raises(ode.SolveError, match="no terminal event"):
        ode.solve(climb, tensor([0.0]), (0, math.inf), callbacks=[stop])


def test_overflow_with_fixed_steps(device):
    with pytest.raises(ode.SolveError, match=r"not finite.*shorten dt"):
        ode.solve(
            lambda t, y: -1e4 * y, torch.ones(1, device=device), (0, 9), solver=ode.Euler(0.1)
        )


def test_infinite_threshold_turns_a_callback_off(sensitivity, tensor):
    levels = tensor([0.5, math.inf])
    stop = ode.ContinuousCallback(lambda t, y: y - levels, terminal=True)
    options = {"callbacks": [stop], "sensitivity": sensitivity, **TIGHT}
    sol = ode.solve(climb, tensor([0.0, 0.0]), (0, 1), **options)
    sol.u_final.sum().backward()
    assert [*sol.t_final.tolist(), *levels.grad.tolist()] == approx([0.5, 1, 1, 0])


def test_empty_schedules_and_saves(sensitivity, tensor):
    y0, never = tensor([1.0]), ode.PresetTimeCallback([], lambda t, y, d: y + d, [])
    sol = ode.solve(decay, y0, (0, 1), saveat=[], callbacks=[never], sensitivity=sensitivity)
    assert (sol.ys.shape, grad(sol.u_final, y0)) == ((0, 1), approx([1 / math.e], 1e-4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"u0": [1.0, 2.0]}, "u0 must be a tensor"),
        ({"u0": torch.tensor(1.0)}, r"u0\[None\]"),
        ({"u0": (torch.ones(2), torch.ones(3))}, "same batch"),
        ({"u0": torch.ones(0, 3)}, "empty"),
        ({"u0": torch.ones(2).long()}, "float32 or all float64"),
        ({"u0": torch.ones(2).half()}, "autocast"),
        ({"u0": torch.ones(2, 5000), "solver": ode.Kvaerno5()}, "forms Jacobians"),
        ({"f": None}, "f must be a function"),
        ({"f": lambda t, u: None}, "f returned a NoneType"),
        ({"f": lambda t, u: u[:, 0]}, r"f returned shape \[2\] for a state of shape \[2, 3\]"),
        ({"f": lambda t, u: u.neg_()}, "in place"),
        ({"f": lambda t, u: u[0], "u0": (torch.ones(2),) * 2}, "nested as u0"),
        ({"span": torch.linspace(0, 1, 5)}, "pair.*saveat="),
        ({"span": (0, torch.ones(3))}, "t1 must be a scalar, or.*2 samples"),
        ({"span": (0, math.nan)}, "NaN"),
        ({"span": (0, math.inf)}, "terminal=True"),
        ({"saveat": [0.5, 0.2]}, r"saveat\[1\] = 0.2 is out of order for sample 0"),
        ({"saveat": [0.5, math.nan, 0.2]}, r"saveat\[2\] = 0.2 is out of order"),
        ({"saveat": [0.2, 0.5], "span": (1, 0)}, r"saveat\[1\] = 0.5 is out of order"),
        ({"saveat": [[0.5, 1.5]]}, r"saveat\[0\] = 1.5 lies outside the span for sample 1"),
        ({"saveat": torch.zeros(2, 5)}, "Time comes first"),
        ({"saveat": [[0.1, 0.2, 0.3], [0.4, 0.5]]}, "NaN"),
        ({"saveat": torch.zeros(2).half()}, "float32 or float64"),
        ({"callbacks": ode.PresetTimeCallback([0, 1], same, (torch.ones(2),) * 2)}, "torch.stack"),
        ({"save_side": "both"}, "'left' or 'right'"),
        ({"solver": "tsit5"}, r"Tsit5\(\)"),
        ({"solver": ode.Tsit5}, r"Tsit5\(\)"),
        ({"solver": ode.Euler(1e-9)}, "1e\\+09 steps.*max_steps"),
        ({"sensitivity": ode.Backprop}, r"DiscreteAdjoint\(\)"),
        ({"rtol": 0, "atol": 0}, "both zero"),
        ({"atol": torch.ones(7)}, "atol must be a number, or broadcast"),
        ({"max_step": -1}, "max_step must be a positive"),
        ({"max_steps": 0.5}, "max_steps must be a whole"),
        ({"callbacks": [same]}, "has a function"),
        ({"callbacks": [ode.PeriodicCallback(0, same)]}, "must be positive"),
        ({"callbacks": [ode.PeriodicCallback(1e-12, same)]}, "limit is 10,000,000"),
        ({"callbacks": [ode.PresetTimeCallback([1], same, [1, 2])]}, r"values of callbacks\[0\]"),
        ({"callbacks": [ode.PresetTimeCallback([9], lambda t, u: t)]}, r"affect of callbacks\[0\]"),
        ({"callbacks": [ode.DiscreteCallback(same, same)]}, "several callbacks"),
        ({"callbacks": [ode.ContinuousCallback(lambda t, u: t > 1)]}, "u - level"),
        ({"callbacks": [ode.DiscreteCallback(lambda t, u: t, same)]}, "must return booleans"),
    ],
)
@pytest.mark.cpu_only
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ode.solve(**{"f": decay, "u0": torch.ones(2, 3), "span": (0, 1)} | options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ode.Tsit5(dt=0.1), r"Tsit5\(\) takes no arguments.*RK4"),
        (lambda: ode.Kvaerno5(0.1), "chooses its own steps"),
        (lambda: ode.RK4(0), "dt must be a positive"),
        (lambda: ode.RK4(torch.ones((), requires_grad=True)), "gets no gradient"),
        (lambda: ode.DiscreteAdjoint(checkpoints=0), "checkpoints must be"),
        (lambda: ode.ContinuousCallback(same, direction=2), "direction must be"),
        (lambda: ode.PresetTimeCallback(same, [1.0]), "order of the arguments"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_reversed_numpy_times(tensor):
    times = np.linspace(0, 1, 3)[::-1]
    sol = ode.solve(lambda t, u: 1 + 0 * u, tensor([1.0]), (1, 0), saveat=times)
    assert sol.ys[:, 0].tolist() == pytest.approx([1, 0.5, 0])


def test_shape_errors_name_their_remedy(device):
    u0 = torch.zeros(4, 2, device=device)
    with pytest.raises(RuntimeError, match=r"write t\[:, None\]"):
        ode.solve(lambda t, u: t - u, u0, (0, 1))
    with pytest.raises(TypeError, match=r"full_like\(u, -9.8\)"):
        ode.solve(lambda t, u: (u[1], -9.8), (u0, u0), (0, 1))

"""Fields that jump where no callback says so."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from backsweep import ode
from tests.ode.stepping.test_step_control import ADAPTIVE
from tests.ode.test_faults import approx, grad
from tests.torchscript import needs_torchscript


def infused(duration, **options):
    field = lambda t, u: 100 / duration * (t < duration) - u / 2  # noqa: E731
    return ode.solve(field, duration.new_zeros(1), (0, 4), **options).u_final[0]


def infused_exactly(duration):
    return 200 / duration * (1 - (-duration / 2).exp()) * (duration / 2 - 2).exp()


def two_speeds(a, **options):
    return ode.solve(lambda t, u: torch.where(u < 1, a, 3 * a), a.new_zeros(1), (0, 2), **options)


@pytest.mark.parametrize("solver", ADAPTIVE, ids=str)
def test_pulse(solver, either_path, device):
    field = lambda t, u: 100 * ((t >= 12) & (t < 13)) - 0.1 * u  # noqa: E731
    sol = ode.solve(field, torch.zeros(1, device=device), (0, 24), solver=solver)
    assert sol.u_final.item() == approx(1000 * (math.exp(-1.1) - math.exp(-1.2)), 1e-4)
    assert sol.events.times.shape == (0, 1)


def test_short_pulse_late_in_a_float32_span(either_path, device):
    field = lambda t, u: 1000 * ((t >= 900) & (t < 900.001)).to(u)  # noqa: E731
    assert ode.solve(field, torch.zeros(1, device=device), (0, 1e3)).u_final.item() == approx(
        1, 1e-3
    )


@pytest.mark.parametrize("solver", [ode.Tsit5(), ode.Kvaerno5()], ids=str)
def test_duration_and_level(solver, sensitivity, either_path, tensor):
    d, a, options = tensor(2.0), tensor(1.0), {"solver": solver, "sensitivity": sensitivity}
    assert grad(infused(d, **options), d) == approx(grad(infused_exactly(d), d), 1e-3)
    assert grad(two_speeds(a, **options).u_final, a) == approx([6], 1e-3)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("modes", ["f", "fr", "rr"])
def test_forward_mode_and_hessians(modes, tensor):
    found, expected = infused, infused_exactly
    for mode in modes:
        transform = torch.func.jacfwd if mode == "f" else torch.func.jacrev
        found, expected = transform(found), transform(expected)
    assert found(tensor(2.0, False)).item() == approx(expected(tensor(2.0, False)).item(), 1e-3)


def branches(t, d):
    if t < d:
        return 0 * t
    if t < 2 * d:
        return 1 + 0 * t
    return 3 + t % d // (d / 2)


def written_in_place(t, d):
    rate = torch.zeros(2).to(t)
    rate[torch.stack([t > d, t > 3 * d])] = 2
    return rate.sum()


def under_no_grad(t, d):
    with torch.no_grad():
        is_on = t > d
    return 1.0 * is_on


def table(t):
    return t.new_tensor([1, 5, 2, 7, 3])


# Each is a rate, of the time and of d = 0.9, and its integral from 0 to 3.
RATES = {
    "periodic": (lambda t, d: 1.0 * (t % d < 0.1 * d), lambda d: 0.4 * d),
    "sawtooth": (lambda t, d: torch.fmod(t, d), lambda d: 1.5 * d**2 + (3 - 3 * d) ** 2 / 2),
    "floor": (lambda t, d: (t / d).floor(), lambda d: 9 - 6 * d),
    "ceil": (lambda t, d: (t / d + 1e-9).ceil(), lambda d: 12 - 6 * d),
    "round": (lambda t, d: torch.round(t / d), lambda d: 9 - 4.5 * d),
    "negative trunc": (lambda t, d: (1.5 - t / d).trunc(), lambda d: 3 * d - 3),
    "sign": (lambda t, d: (t - d).sign(), lambda d: 3 - 2 * d),
    "heaviside": (lambda t, d: torch.heaviside(t - d, t.new_ones(())), lambda d: 3 - d),
    "threshold": (lambda t, d: F.threshold(t - d, 1.0, 0.0), lambda d: ((3 - d) ** 2 - 1) / 2),
    "index": (lambda t, d: table(t)[(t / d).long()], lambda d: 21 - 13 * d),
    "int": (lambda t, d: table(t)[int(t / d)], lambda d: 21 - 13 * d),
    "searchsorted": (
        lambda t, d: table(t)[torch.searchsorted(torch.stack([d, 2 * d]), t)],
        lambda d: 6 + 2 * d,
    ),
    "argmax": (lambda t, d: table(t)[torch.stack([d, t]).argmax()], lambda d: 15 - 4 * d),
    "topk": (lambda t, d: table(t)[torch.stack([d, t]).topk(1)[1][0]], lambda d: 15 - 4 * d),
    "atan2": (
        lambda t, d: torch.atan2((4 * t * d).sin(), (4 * t * d).cos()),
        lambda d: (12 * d - 4 * math.pi) ** 2 / (8 * d),
    ),
    "window": (lambda t, d: 1e3 * ((t - 2).abs() < 1e-3 * d), lambda d: 2 * d),
    "if": (branches, lambda d: 9 - 4.5 * d),
    "mask": (written_in_place, lambda d: 12 - 8 * d),
    "no_grad": (under_no_grad, lambda d: 3 - d),
    "no value past it": (
        lambda t, d: 1 + (0.9 - t).sqrt() if t < 0.9 else d + 0 * t,
        lambda d: 0.9 + 0.9**1.5 / 1.5 + 2.1 * d,
    ),
}


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("name", RATES)
def test_each_kind_of_jump(name, tensor):
    (rate, integral), d = RATES[name], tensor(0.9)
    end = ode.solve(lambda t, u: rate(t, d), tensor(0.0, False), (0, 3), batched=False).u_final
    assert [end.item(), *grad(end, d)] == approx([integral(d).item(), *grad(integral(d), d)], 1e-3)


def test_each_sample_switches_by_itself_and_backwards(sensitivity, either_path, tensor):
    """The comparison has the batch as its second axis, and NaN for a switch that is not used."""
    times, ends = tensor([[1.0, -0.5, 1.0], [2.0, -1.5, math.nan]]), tensor([3.0, -2.0, 2.0], False)
    field = lambda t, u: (t >= times).sum(0).double()  # noqa: E731
    end = ode.solve(field, 0 * ends, (0, ends), sensitivity=sensitivity).u_final
    assert end.tolist() == approx([3, -2, 1])
    assert torch.autograd.grad(end.sum(), times)[0].flatten().tolist() == approx(
        [-1, 1, -1, -1, 1, 0]
    )


def test_switches_that_tie_have_their_own_derivatives(sensitivity, either_path, tensor):
    ends, speeds = tensor([1.0, 1.0]), tensor([1.0, 1.0])

    def field(t, u):
        doses = 2.0 * (t < ends[0]) + 5.0 * (t < ends[1])
        # Between these two comparisons there is no field at all.
        climb = (u[:2] < 1) * speeds + (u[:2] >= 1) * 3 * speeds
        return torch.cat([climb, doses[None]])

    options = {"batched": False, "sensitivity": sensitivity}
    end = ode.solve(field, tensor([0.5, 0.5, 0.0], False), (0, 2), **options).u_final
    found = torch.autograd.grad(end @ end.new_tensor([1, 2, 1]), [ends, speeds])
    assert torch.cat(found).tolist() == approx([2, 5, 6, 12], 1e-4)


def test_switch_that_ties_with_callbacks(sensitivity, either_path, tensor):
    d, same = tensor([2.0]), lambda t, u: u
    callbacks = [ode.PresetTimeCallback(d, same), ode.PresetTimeCallback([2.0], same)]
    options = {"callbacks": callbacks, "sensitivity": sensitivity, "max_events": 2}
    sol = ode.solve(lambda t, u: 50 * (t < d) - u / 2, tensor([0.0]), (0, 4), **options)
    assert grad(sol.u_final, d) == approx([50 / math.e], 1e-3)
    assert sol.events.callback.tolist() == [[0], [1]]


def test_dose_that_jumps_over_a_switch(sensitivity, either_path, tensor):
    """It falls at 3 above the level and at 1 below. The switch on the way up is the dose's."""
    time, level = tensor([1.0]), tensor(2.0)
    dose = ode.PresetTimeCallback(time, lambda t, u: u + 5)
    floor = ode.ContinuousCallback(lambda t, u: u - 1.5, direction=-1, terminal=True)
    options = {"callbacks": [dose, floor], "sensitivity": sensitivity}
    sol = ode.solve(lambda t, u: -1 - 2.0 * (u > level), tensor([1.0]), (0, 9), **options)
    assert [sol.t_final.item(), *grad(sol.t_final, time, level)] == approx([2.5, 2 / 3, 2 / 3])
    assert sol.events.callback.tolist() == [[0], [1]]


def test_table_is_not_read_past_the_span(tensor):
    field = lambda t, u: table(t)[t.long()]  # noqa: E731
    assert ode.solve(field, tensor([0.0]), (0, 5)).u_final.item() == approx(18)


def test_rest_on_a_switch_and_a_start_from_it(either_path, tensor):
    push = tensor([0.0, 2.0])
    field = lambda t, u: (u[1], push + 1.0 * (u[0] > 0))  # noqa: E731
    x, _ = ode.solve(field, (0 * push, 0 * push), (0, 2)).u_final
    assert [*x.tolist(), torch.autograd.grad(x[1], push)[0][1].item()] == approx([0, 6, 2], 1e-4)


def in_place(x):
    x = x.clone()
    x[x < 0] *= 0.1
    return x


CONTINUOUS = {
    "where": lambda x: torch.where(x > 0, x, 0.1 * x),
    "masks": lambda x: x * (x > 0) + 0.1 * x * (x <= 0),
    "slopes": lambda x: x * torch.where(x >= 0, 1.0, 0.1),
    "in place": in_place,
    "elu": lambda x: torch.where(x > 0, x, x.exp() - 1),
    "huber": lambda x: torch.where(x.abs() < 0.5, x**2, x.abs() - 0.25),
    "drag": lambda x: x.sign() * x**2 / 4,
    "nested": lambda x: torch.where(x < 0, 0, torch.where(x > 1, 1, x)),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_selection_costs_no_events(name, device):
    first, second = nn.Linear(2, 64, device=device), nn.Linear(64, 2, device=device)
    calls, u0 = [], torch.randn(3, 2, device=device)

    def field(t, u):
        calls.append(None)
        return second(CONTINUOUS[name](first(u))) + u.flip(1) * u.new_tensor([1, -1])

    with torch.no_grad():
        steps = ode.solve(field, u0, (0, 3)).stats.steps.max()
    assert len(calls) < 6 * steps + 10  # Watching for switches takes nine more a step.


def test_jump_that_is_zero_at_first_is_no_continuous_selection(tensor):
    """With a gap of zero it is continuous. But its second derivative sees the crossing."""

    def end(gap, a):
        field = lambda t, u: torch.where(u > 1, a + gap * (t > 0.5), a)  # noqa: E731
        return ode.solve(field, a.new_zeros(1), (0, 2)).u_final

    gap, a = tensor(0.0), tensor(1.0)
    assert grad(end(gap, a), gap) == approx([1], 1e-4)
    assert grad(end(gap + 1, a), a) == approx([3], 1e-4)


def test_sliding_is_refused(either_path, tensor):
    force = tensor([0.5, -3.0])
    arguments = lambda t, v: force - v.sign(), tensor([1.0, 1.0]), (0, 3)
    with pytest.raises(ode.SolveError, match=r"Sample 0 failed at t = 2\b.*slide.*torch.tanh"):
        ode.solve(*arguments)
    sol = ode.solve(*arguments, throw=False)
    assert sol.status.tolist() == [ode.Status.SLIDING, ode.Status.OK]
    assert sol.u_final[1].item() == approx(-5.5)


def test_fixed_steps_are_taken_as_they_are(tensor):
    d = tensor(0.75)
    sol = ode.solve(lambda t, u: d * (t < 0.75), tensor([0.0]), (0, 2), solver=ode.Euler(0.5))
    assert [sol.u_final.item(), *grad(sol.u_final, d)] == approx([0.75, 1])


def test_pulse_that_python_decides(tensor):
    field = lambda t, u: u.new_tensor(float(12 <= t.item() < 13))  # noqa: E731
    end = ode.solve(field, tensor(0.0, False), (0, 24), batched=False).u_final
    assert end.item() == approx(1, 1e-3)


@needs_torchscript
def test_switch_in_torchscript_is_refused(tensor):
    scripted = torch.jit.script(nn.Threshold(1.0, 5.0))
    with pytest.raises((ValueError, ode.SolveError), match=r"TorchScript.*plain torch"):
        ode.solve(lambda t, u: scripted(u), tensor([0.0]), (0, 2))


def test_what_cannot_be_followed_is_refused(tensor):
    d, u0 = tensor(1.0), tensor([0.0])
    for field, message in [
        (lambda t, u: 0 * u + (t.item() < d), r"\.item\(\).*t < d"),
        (lambda t, u: 1.0 + (u.detach() > 1), "a switch in f.*detach"),
    ]:
        with pytest.raises((ValueError, ode.SolveError), match=message):
            ode.solve(field, u0, (0, 2))


@pytest.mark.parametrize(
    ("rate", "start", "step"),
    [(lambda m: m > 0, 1.0, -1), (torch.floor, 0.0, 1)],
    ids=["off", "on"],
)
def test_flag_that_a_callback_sets_right_on_its_threshold(rate, start, step, either_path, tensor):
    time = tensor([1.3])
    flip = ode.PresetTimeCallback(time, lambda t, u: (u[0], u[1] + step))
    u0, field = (tensor([0.0]), tensor([start])), lambda t, u: (rate(u[1]).double(), 0 * t)
    total, _ = ode.solve(field, u0, (0, 4), callbacks=flip).u_final
    assert [total.item(), *grad(total, time)] == approx([2 + 0.7 * step, -step])


@pytest.mark.parametrize("is_left", [lambda x: x > 0, lambda x: x != 0], ids=["gt", "ne"])
def test_operand_that_reaches_its_threshold_and_stays(is_left, either_path, tensor):
    rate = tensor(0.7)

    def field(t, u):
        flow = rate * is_left(u[0].clamp(min=0))
        return -flow, flow

    _, delivered = ode.solve(field, (tensor([1.0]), tensor([0.0])), (0, 4)).u_final
    assert [delivered.item(), 1 + grad(delivered, rate)[0]] == approx([1, 1], 1e-5)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("has_begun", [torch.ge, torch.gt])
def test_lag_of_zero_has_the_derivative_of_a_positive_one(
    has_begun, sensitivity, either_path, tensor
):
    lag = tensor(0.0)
    field = lambda t, u: (has_begun(t, lag) & (t < lag + 1)).double() - u  # noqa: E731
    end = ode.solve(field, tensor([0.0]), (0, 4), sensitivity=sensitivity).u_final
    assert [end.item(), *grad(end, lag)] == approx([math.exp(-3) - math.exp(-4)] * 2, 1e-3)


@pytest.mark.parametrize(
    ("pulse", "area"),
    [
        (lambda t: (1 - (t - 14).abs() / 0.05).relu(), 0.05),
        (lambda t: (-((t - 14) ** 2)).exp(), math.pi**0.5),
    ],
    ids=["triangle", "bell"],
)
def test_continuous_pulse_in_a_quiet_field(pulse, area, either_path, device):
    end = ode.solve(lambda t, u: pulse(t), torch.zeros(1, device=device), (0, 24)).u_final
    assert end.item() == approx(area, 1e-3)


def test_fixed_steps_need_a_stop_for_a_trained_jump(sensitivity, either_path, tensor):
    d, options = tensor(2.03), {"solver": ode.RK4(0.1), "sensitivity": sensitivity}
    for times in [], [d / 2], [d.detach()]:
        stops = [ode.PresetTimeCallback(each[None], lambda t, u: u) for each in times]
        with pytest.raises(ValueError, match="fixed steps do not look for that switch"):
            infused(d, callbacks=stops, **options)
    stop = ode.PresetTimeCallback(d[None], lambda t, u: u)
    found = grad(infused(d, callbacks=stop, **options), d)
    assert found == approx(grad(infused_exactly(d), d), 1e-3)


def test_fixed_steps_need_no_stop_for_a_kink_or_past_the_span(either_path, tensor):
    def slope(field, d):
        return grad(ode.solve(field, d.new_zeros(1), (0, 1), solver=ode.RK4(0.01)).u_final, d)

    d, late = tensor(0.43), tensor(5.0)
    assert slope(lambda t, u: torch.where(t < d, t, d) + 0 * u, d) == approx([0.57], 1e-2)
    assert slope(lambda t, u: (t < late) / late + 0 * u, late) == approx([-1 / 25])


def test_fixed_steps_and_a_trained_jump_that_recurs(tensor):
    def final(*stops):
        field = lambda t, u: 2 * (t % 0.5 < d) + 0 * u  # noqa: E731
        return ode.solve(
            field, d.new_zeros(1), (0, 1), solver=ode.RK4(0.1), callbacks=stops
        ).u_final

    d = tensor(0.23)
    with pytest.raises(ValueError, match="fixed steps do not look for that switch"):
        final()
    stops = ode.PresetTimeCallback(torch.stack([d, 0 * d + 0.5, d + 0.5]), lambda t, u: u)
    assert grad(final(stops), d) == approx([4])

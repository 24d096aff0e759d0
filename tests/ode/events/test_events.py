import csv
import math
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from backsweep import ode
from tests.ode.test_faults import TIGHT, approx, climb, decay, fall, floor, grad

pytestmark = pytest.mark.usefixtures("either_path")


def ball_at(t, height, restitution):
    """Return the height of a dropped ball, and its number of bounces, in closed form."""
    impact = (height / 5).sqrt()
    y, count, speed = height - 5 * t**2, torch.zeros_like(height), 10 * impact
    for _ in range(60):
        speed, since = restitution * speed, t - impact
        y, count = torch.where(since > 0, speed * since - 5 * since**2, y), count + (since > 0)
        impact = impact + speed / 5
    return y, count


# Tsit5's weights reach 15, and each of up to nine bounces adds its rounding to the later ones.
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-11)])
@pytest.mark.parametrize(("direction", "level"), [(-1, 0), (0, 3)])
def test_many_balls(direction, level, dtype, tolerance, sensitivity, device):
    heights = torch.cat([torch.linspace(1, 10, 56), torch.full((8,), 4.0)]).to(device, dtype)
    restitution, times = heights.new_tensor(0.8), torch.linspace(0, 3.5, 8, device=device)
    leaves = heights.requires_grad_(), restitution.requires_grad_()
    ground = ode.ContinuousCallback(
        lambda t, u: u[:, 0] - level, floor(restitution).affect, direction
    )
    u0 = torch.stack([heights + level, 0 * heights], 1)
    sol = ode.solve(fall, u0, (0, 3.5), saveat=times, callbacks=[ground], sensitivity=sensitivity)

    expected, bounces = ball_at(times.double()[:, None], heights.double(), restitution.double())
    assert torch.equal(sol.events.valid.sum(0), bounces[-1].long())
    torch.testing.assert_close(sol.ys[..., 0].double() - level, expected, rtol=0, atol=tolerance)
    gradients = (torch.autograd.grad(y.sum(), leaves) for y in (sol.ys[..., 0], expected))
    for ours, exact in zip(*gradients, strict=True):
        assert (ours - exact).norm() < tolerance * exact.norm()


@pytest.mark.parametrize("solver", [ode.Tsit5(), ode.RK4(2.0), ode.Kvaerno5()])
def test_flight_far_shorter_than_the_step(solver, tensor):
    options = {"callbacks": [floor(1e-3)], "solver": solver, "throw": False}
    sol = ode.solve(fall, tensor([[5.0, 0.0]], False), (0, 50), **options)
    assert sol.events.times[:3, 0].tolist() == approx([1, 1.002, 1.002002], 1e-10)
    assert sol.status == ode.Status.EVENTS_PILE_UP


def test_ball_without_restitution_does_not_fall_through(tensor):
    with pytest.raises(ode.SolveError, match=r"t = 1\b.*pile up"):
        ode.solve(fall, tensor([[5.0, 0.0]]), (0, 2), callbacks=[floor(0.0)])


def test_ball_comes_to_rest_and_is_kicked(sensitivity, tensor):
    def field(t, u):
        return {"y": u["v"], "v": -10 * u["flies"], "flies": 0 * t}

    def land(t, u):
        flies = (u["v"] < -3).to(t)
        return u | {"v": -0.5 * u["v"] * flies, "flies": flies}

    speed = tensor(4.0)
    callbacks = [
        ode.ContinuousCallback(lambda t, u: u["y"], land, -1),
        ode.PresetTimeCallback([5], lambda t, u: u | {"v": speed + 0 * t, "flies": 1 + 0 * t}),
    ]
    u0 = {"y": tensor([5.0]), "v": tensor([0.0]), "flies": tensor([1.0])}
    sol = ode.solve(field, u0, (0, 9), callbacks=callbacks, sensitivity=sensitivity)
    assert sol.events.times[:, 0].tolist() == approx([1, 2, 2.5, 5, 5.8, 6.2])
    assert grad(sol.events.times[-1], speed) == approx([0.3])


@pytest.mark.parametrize(("direction", "turns"), [(0, [1, 2, 3, 4]), (1, [2, 4]), (-1, [1, 3])])
@pytest.mark.parametrize("sign", [1, -1])
def test_direction_along_the_solve_with_no_affect(direction, turns, sign, tensor):
    callback = ode.ContinuousCallback(lambda t, y: (sign * math.pi * y).sin(), direction=direction)
    sol = ode.solve(climb, tensor([0.0]), (0, sign * 4.5), callbacks=[callback])
    assert sol.events.times[:, 0].tolist() == approx([sign * turn for turn in turns])
    assert sol.events.rate[:, 0].tolist() == approx([math.pi] * len(turns))


def test_oscillating_condition_holds_the_steps_back(tensor):
    callback = ode.ContinuousCallback(lambda t, y: (20 * t).sin() - 0.99, direction=1)
    sol = ode.solve(lambda t, y: 0 * y, tensor([0.0], False), (0, 10), callbacks=[callback])
    expected = [(math.asin(0.99) + 2 * math.pi * turn) / 20 for turn in range(32)]
    assert sol.events.times[:, 0].tolist() == approx(expected)


def test_ceilings_just_below_the_apex(tensor):
    ceilings = 5 - torch.logspace(-6, 0, 50).to(tensor(0.0))
    stop = ode.ContinuousCallback(lambda t, u: u[:, 0] - ceilings, terminal=True)
    sol = ode.solve(fall, tensor([[0.0, 10.0]] * 50), (0, 10), callbacks=[stop])
    torch.testing.assert_close(sol.t_final, 1 - ((5 - ceilings) / 5).sqrt())


@pytest.mark.parametrize("shape", [lambda x: x**3, lambda x: (1e4 * x).tanh(), torch.sign])
def test_hard_roots(shape, tensor):
    stop = ode.ContinuousCallback(lambda t, y: shape(y - math.e), terminal=True)
    sol = ode.solve(climb, tensor([0.0, 1.0], False), (0, math.inf), callbacks=[stop])
    assert sol.t_final.tolist() == approx([math.e, math.e - 1], 1e-13)


def test_condition_without_a_slope_fires_each_time(tensor):
    callback = ode.ContinuousCallback(lambda t, y: (math.pi * t).cos().sign())
    sol = ode.solve(climb, tensor([0.0], False), (0, 3), callbacks=[callback], max_step=1)
    assert sol.events.times[:, 0].tolist() == approx([0.5, 1.5, 2.5])


def test_earliest_root_wins(tensor):
    stops = [ode.ContinuousCallback(lambda t, y, x=x: y - x, terminal=True) for x in (3.0, 2.9)]
    sol = ode.solve(climb, tensor([0.0]), (0, 10), callbacks=stops)
    assert (sol.t_final.item(), sol.events.callback.tolist()) == (approx(2.9), [[1]])


def test_ball_in_a_corner(sensitivity, tensor):
    def wall(axis):
        mirror = tensor([1.0 - 2 * (index == 2 + axis) for index in range(4)], False)
        return ode.ContinuousCallback(lambda t, u: u[:, axis], lambda t, u: u * mirror)

    def field(t, u):
        return torch.cat([u[:, 2:], 0 * u[:, 2:]], 1)

    u0 = tensor([[0.7, 2.1, -1, -3]])
    sol = ode.solve(field, u0, (0, 2), callbacks=[wall(0), wall(1)], sensitivity=sensitivity)
    assert sol.events.callback[:, 0].tolist() == [0, 1]
    assert sol.u_final[0].tolist() == approx([1.3, 3.9, 1, 3])
    [gradient] = torch.autograd.grad(sol.u_final[0, :2].sum(), u0)
    assert gradient[0].tolist() == approx([-1, -1, -2, -2])


def test_two_callbacks_on_one_condition(sensitivity, tensor):
    level = tensor(0.4)
    callbacks = [
        ode.ContinuousCallback(lambda t, u: u[0] - level, lambda t, u: (0 * u[0], u[1])),
        ode.ContinuousCallback(lambda t, u: u[0] - level, lambda t, u: (u[0], u[1] + t)),
    ]
    options = {"callbacks": callbacks, "sensitivity": sensitivity}
    sol = ode.solve(lambda t, u: (1 + 0 * t, 0 * t), (tensor([0.0]),) * 2, (0, 1), **options)
    assert sol.events.callback[:, 0].tolist() == [0, 1, 0, 1]
    assert [sol.u_final[1].item(), *grad(sol.u_final[1], level)] == approx([1.2, 3])


@pytest.mark.parametrize(("side", "saved"), [("left", 0), ("right", 21134)])
@pytest.mark.parametrize("t1", [0.5, 1])
def test_order_in_a_tie(side, saved, t1, tensor):
    def append(digit):
        return lambda t, u: (u[0], 10 * u[1] + digit)

    callbacks = [
        ode.PresetTimeCallback([0.5, 0.5], append(1)),
        ode.ContinuousCallback(lambda t, u: u[0] - 0.5, append(2)),
        ode.DiscreteCallback(lambda t, u: u[1] == 211, append(3)),
        ode.DiscreteCallback(lambda t, u: u[1] == 0, append(9), times=[0.5]),
        ode.PresetTimeCallback([0.5], append(4)),
    ]
    options = {"callbacks": callbacks, "saveat": [0.5], "save_side": side}
    sol = ode.solve(lambda t, u: (1 + 0 * t, 0 * t), (tensor([0.0]),) * 2, (0, t1), **options)
    assert (sol.ys[1].item(), sol.u_final[1].item()) == (saved, 21134)
    assert sol.events.callback[:, 0].tolist() == [1, 0, 0, 2, 4]


def test_jump_over_zero_is_no_crossing(tensor):
    callbacks = [
        ode.ContinuousCallback(lambda t, y: y - 2),
        ode.PresetTimeCallback([0.1], lambda t, y: 0 * y + 4),
    ]
    sol = ode.solve(decay, tensor([1.0]), (0, 2), callbacks=callbacks, **TIGHT)
    assert sol.events.times[:, 0].tolist() == approx([0.1, 0.1 + math.log(2)])


@pytest.mark.parametrize("side", ["left", "right"])
def test_float32_times_tie(side, device):
    counts = torch.arange(101, device=device)
    count = ode.PresetTimeCallback(counts * 0.1, lambda t, y: y + 1)
    options = {"saveat": counts / 10, "save_side": side, "callbacks": [count]}
    sol = ode.solve(lambda t, y: 0 * y, torch.zeros(1, device=device), (0, 10), **options)
    assert torch.equal(sol.ys[:, 0].long(), counts + (side == "right"))


def test_event_times_keep_their_precision_late(device):
    u0 = torch.tensor([[5.0, 0.0]], device=device)
    sol = ode.solve(fall, u0, (1e4, 1e4 + 3), callbacks=[floor()])
    assert (sol.events.times[:, 0] - 1e4).tolist() == pytest.approx([1, 2.6], abs=2e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_periodic(sign, sensitivity, tensor):
    t0, period = tensor(0.2), tensor([0.3, 0.45])
    options = {"sensitivity": sensitivity, **TIGHT}
    dose = ode.PeriodicCallback(period, lambda t, y: y + t)
    sol = ode.solve(decay, tensor([1.0, 1.0]), (t0, 0.2 + sign), callbacks=[dose], **options)
    times = t0 + sign * period * tensor([[1], [2], [3]], False)
    valid = (times - 0.2).abs() <= 1
    expected = (t0 - 0.2 - sign).exp() + (valid * times * (times - 0.2 - sign).exp()).sum(0)
    assert torch.equal(sol.events.valid, valid)
    torch.testing.assert_close(sol.events.times, times * valid)
    gradients = (torch.autograd.grad(y.sum(), (t0, period)) for y in (sol.u_final, expected))
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=0)


def test_period_that_divides_the_span_fires_at_its_end(tensor):
    count = ode.PeriodicCallback(0.1, lambda t, y: y + 1)
    assert ode.solve(lambda t, y: 0 * y, tensor([0.0]), (0, 0.7), callbacks=[count]).u_final == 7


def test_discrete_callback_after_each_step(sensitivity, tensor):
    y0, share, t0 = tensor([1.0, 0.2]), tensor(0.5), tensor(0.0)
    cut = ode.DiscreteCallback(lambda t, y: y > 2, lambda t, y: share * y + t / 9)
    options = {"callbacks": [cut], "sensitivity": sensitivity, **TIGHT}
    sol = ode.solve(lambda t, y: y, y0, (t0, 0.9), **options)
    assert sol.events.valid.tolist() == [[True, False]]
    time = sol.events.times[0, 0].detach()  # The controller's choices are frozen.
    assert math.log(2) < time < 0.9
    first = (share * y0[0] * (time - t0).exp() + time / 9) * (0.9 - time).exp()
    expected = first + y0[1] * (0.9 - t0).exp()
    gradients = (torch.autograd.grad(y.sum(), (y0, share, t0)) for y in (sol.u_final, expected))
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=1e-7)


def test_affect_that_is_singular_in_rows_that_do_not_fire(sensitivity, tensor):
    scale, y0 = tensor(2.0), tensor([4.0, -1.0, 0.0])
    root = ode.DiscreteCallback(lambda t, y: y > 1, lambda t, y: scale * y.sqrt(), times=[0.3, 0.6])
    never = ode.DiscreteCallback(
        lambda t, y: y > 9, lambda t, y: scale * (y - 9).log(), times=[0.5]
    )
    options = {"callbacks": [root, never], "sensitivity": sensitivity}
    ode.solve(lambda t, y: 0 * y, y0, (0, 1), **options).u_final.sum().backward()
    assert [scale.grad.item(), *y0.grad.tolist()] == approx([3, 0.25, 1, 1])


def test_field_that_is_singular_where_a_sample_ends(sensitivity, tensor):
    """The first tank empties at once, and must wait for the second without spoiling it."""
    rate, y0 = tensor(1.0), tensor([1.0, 9.0])
    drain = ode.PresetTimeCallback([[0.0, math.nan]], lambda t, y: y)
    empty = ode.ContinuousCallback(lambda t, y: y - 0.25, lambda t, y: 0 * y, terminal=True)
    options = {"callbacks": [drain, empty], "sensitivity": sensitivity, **TIGHT}
    sol = ode.solve(lambda t, y: -rate * y.sqrt(), y0, (0, 9), **options)
    assert [*sol.t_final.tolist(), *grad(sol.t_final, rate)] == approx([1, 5, -6])


def test_affect_may_work_in_place(sensitivity, tensor):
    def bounce(t, u):
        u[:, 1] *= -0.8
        return u

    u0, ground = tensor([[5.0, 0.0]]), ode.ContinuousCallback(lambda t, u: u[:, 0], bounce)
    sol = ode.solve(fall, u0, (0, 3), callbacks=[ground], sensitivity=sensitivity)
    assert sol.events.before[:, 0, 1].tolist() == approx([-10, -8])
    assert torch.autograd.grad(sol.events.times[1], u0)[0][0, 0].item() == approx(0.26)


def test_nonmem_predictions_for_every_infant_at_once(device):
    infants = {}
    with (Path(__file__).parents[3] / "examples/data/phenobarbital.csv").open() as file:
        for row in csv.DictReader(file):
            infants.setdefault(row.pop("ID"), []).append([*map(float, row.values())])
    table = pad_sequence([*map(torch.tensor, infants.values())], padding_value=math.nan).to(device)
    time, amount, weight, apgar, _, predicted = table.unbind(2)
    volume = 0.984258 * weight[0] * (1 + 0.15892 * (apgar[0] < 5))
    rate = 0.00469555 * weight[0] / volume
    doses = ode.PresetTimeCallback(time.where(amount > 0, math.nan), lambda t, a, d: a + d, amount)
    options = {"saveat": time, "save_side": "right", "callbacks": [doses]}
    sol = ode.solve(lambda t, a: -rate * a, 0 * rate, (0, time.nan_to_num().amax(0)), **options)
    assert (sol.valid.shape[1], sol.valid.sum(), sol.events.valid.sum()) == (59, 744, 589)
    torch.testing.assert_close(
        (sol.ys / volume)[sol.valid], predicted[sol.valid], rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_affect_sees_the_threshold_reached(dtype, device):
    """Each sample is a layer of neurons, and the affect finds out which of them spiked."""
    drive = 1.5 + torch.rand(50, 3, dtype=dtype, device=device)
    spike = ode.ContinuousCallback(lambda t, u: u.amax(1) - 1, lambda t, u: u * (u < 1), 1)
    sol = ode.solve(lambda t, u: drive - u, 0 * drive, (0, 2), callbacks=spike, rtol=1e-6)
    since = 2 % (drive / (drive - 1)).log()
    torch.testing.assert_close(sol.u_final, drive * (1 - (-since).exp()), rtol=0, atol=1e-4)


def test_float32_period_long_after_zero(tensor):
    count = ode.PeriodicCallback(tensor(60.0, False).float(), lambda t, u: u + 1)
    options = {"callbacks": count, "saveat": [1.7e9 + t for t in (90, 200, 2950)]}
    sol = ode.solve(lambda t, u: 0 * u, tensor([0.0]), (1.7e9, 1.7e9 + 3600), **options)
    assert [*sol.ys[:, 0].tolist(), sol.u_final.item()] == [1, 3, 49, 60]


def test_periodic_doses_until_a_threshold(tensor):
    dose = ode.PeriodicCallback(1, lambda t, u: u + 1)
    options = {"callbacks": [dose, ode.ContinuousCallback(lambda t, u: u - 6.5, terminal=True)]}
    sol = ode.solve(lambda t, u: 1 + 0 * u, tensor([0.0]), (0, math.inf), **options)
    assert sol.t_final.item() == approx(3.5)
    with pytest.raises(ode.SolveError, match="max_events=5"):
        ode.solve(lambda t, u: 0 * u, tensor([0.0]), (0, math.inf), max_events=5, **options)


@pytest.mark.quick_cases(2)
def test_a_condition_that_jumps_over_zero_at_a_fixed_time(sensitivity, tensor, either_path):
    """It then crosses back smoothly. The dose before it moves the start of its step."""
    inputs = rate, dose_time = tensor(0.3), tensor(0.99)
    level = ode.Interpolation([0, 1], tensor([2, 0], False), "hold")
    callbacks = [
        ode.ContinuousCallback(lambda t, u: u - level(t) - (t > 1) * (t - 1)),
        ode.PresetTimeCallback(dose_time[None], lambda t, u: u),
    ]
    options = {"callbacks": callbacks, "sensitivity": sensitivity}
    events = ode.solve(lambda t, u: rate + 0 * u, tensor([0], False), (0, 2), **options).events
    assert events.rate[1].isinf()
    found = torch.cat([events.times[1:, 0], events.before[1]])
    exact = torch.stack([1 + 0 * dose_time, 1 / (1 - rate), rate])
    pairs = ((x, torch.autograd.grad(x.cumsum(0).sum(), inputs)) for x in (found, exact))
    torch.testing.assert_close(*pairs)


def test_a_condition_whose_jump_moves_has_no_gradient(tensor, either_path):
    time = tensor(1.0)
    drop = ode.ContinuousCallback(lambda t, u: u - 2 * (t < time) * time, terminal=True)
    with pytest.raises(ode.SolveError, match="by a jump that moves"):
        ode.solve(lambda t, u: 0.3 + 0 * u, tensor([0], False), (0, 2), callbacks=drop)


def test_values_that_the_samples_share_at_times_of_their_own(tensor, either_path):
    amounts, times = tensor([[1], [10]]), tensor([[0.1, 0.2], [0.3, 7]], False)
    doses = ode.PresetTimeCallback(times, lambda t, u, dose: u + dose, amounts)
    final = ode.solve(lambda t, u: 0 * u, 0 * times[0], (0, 1), callbacks=doses).u_final
    assert final.tolist() == [11, 1]
    assert torch.autograd.grad(final.sum(), amounts)[0].tolist() == [[2], [1]]

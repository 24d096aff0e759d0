"""Inputs that break other libraries, with their values in closed form."""

import math

import pytest
import torch
from torch import nn

from backsweep import ode

pytestmark = pytest.mark.usefixtures("either_path")

TIGHT = {"rtol": 1e-9, "atol": 1e-12}


def approx(expected, tolerance=1e-6):
    return pytest.approx(expected, rel=tolerance, abs=tolerance / 100)


def grad(output, *inputs):
    return [each.item() for each in torch.autograd.grad(output.sum(), inputs, retain_graph=True)]


def climb(t, y):
    return torch.ones_like(y)


def decay(t, y):
    return -y


def fall(t, u):
    return torch.stack([u[:, 1], torch.full_like(t, -10)], 1)


def floor(restitution=0.8, direction=-1):
    def bounce(t, u):
        return torch.stack([u[:, 0], -restitution * u[:, 1]], 1)

    return ode.ContinuousCallback(lambda t, u: u[:, 0], bounce, direction)


def test_parameter_of_the_condition_alone(sensitivity, tensor):
    level = tensor(0.7)
    stop = ode.ContinuousCallback(lambda t, y: y - level, terminal=True)
    sol = ode.solve(climb, tensor([0.0]), (0, 2), callbacks=[stop], sensitivity=sensitivity)
    assert [sol.t_final.item(), *grad(sol.t_final, level)] == approx([0.7, 1])


def test_event_time_moves_the_state(sensitivity, tensor):
    level = tensor(0.7)
    reset = ode.ContinuousCallback(lambda t, y: y - level, lambda t, y: 0 * y)
    sol = ode.solve(climb, tensor([0.0]), (0, 1), callbacks=[reset], sensitivity=sensitivity)
    assert [sol.u_final.item(), *grad(sol.u_final, level)] == approx([0.3, -1])


def test_jumps_that_use_or_change_parameters(sensitivity, tensor):
    q, p = tensor(3.0), tensor([3.0])
    options = {"sensitivity": sensitivity, **TIGHT}
    scale = ode.PresetTimeCallback([0.5], lambda t, y: q * y)
    sol = ode.solve(decay, tensor([1.0]), (0, 1), callbacks=[scale], **options)
    assert grad(sol.u_final, q) == approx([1 / math.e])

    def grow(t, state):
        return state[1] * state[0], 0 * state[1]

    rise = ode.PresetTimeCallback([0.5], lambda t, state: (state[0], state[1] + 0.1))
    u, _ = ode.solve(grow, (tensor([2.0]), p), (0, 1), callbacks=[rise], **options).u_final
    assert [u.item(), *grad(u, p)] == approx([2 * math.exp(3.05)] * 2)


def test_saves_after_a_terminal_event(sensitivity, tensor):
    a, times = tensor(1.0), tensor([0, 0.25, 0.5, 0.75, 1])
    stop = ode.ContinuousCallback(lambda t, y: y - 0.5, terminal=True)
    options = {"saveat": times, "callbacks": [stop], "sensitivity": sensitivity, **TIGHT}
    sol = ode.solve(lambda t, y: -a * y, tensor([1.0]), (0, 1), **options)
    assert [sol.t_final.item(), *grad(sol.t_final, a)] == approx([math.log(2), -math.log(2)])
    assert sol.valid[:, 0].tolist() == [True, True, True, False, False]
    assert sol.ys[3:].eq(0).all()
    assert grad(sol.ys, a) == approx([-sum(t * math.exp(-t) for t in (0.25, 0.5))])


def test_callback_at_the_start(sensitivity, tensor):
    d = tensor(2.0)
    dose = ode.PresetTimeCallback([0], lambda t, y: y + d)
    options = {"saveat": [0, 1], "callbacks": [dose], "sensitivity": sensitivity, **TIGHT}
    sol = ode.solve(decay, tensor([0.0]), (0, 1), **options)
    assert [*sol.ys[:, 0].tolist(), *grad(sol.ys, d)] == approx([0, 2 / math.e, 1 / math.e])


def test_callbacks_at_the_end_and_beyond(sensitivity, tensor):
    doses = tensor([2.0, 5.0])
    callback = ode.PresetTimeCallback([1, 2], lambda t, y, dose: y + dose, doses)
    sol = ode.solve(decay, tensor([0.0]), (0, 1), callbacks=[callback], sensitivity=sensitivity)
    assert (sol.ys.item(), sol.u_final.item(), sol.t_final.item()) == (0, 2, 1)
    assert torch.autograd.grad(sol.u_final, doses)[0].tolist() == [1, 0]


@pytest.mark.parametrize(("side", "value", "slope"), [("left", 0.5, 0), ("right", 0, -1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_event_on_a_save_time(side, value, slope, dtype, sensitivity, device):
    level = torch.tensor(0.5, dtype=dtype, device=device, requires_grad=True)
    half = level.detach()
    times = torch.stack([half.nextafter(0 * half), half, half.nextafter(2 * half)])
    reset = ode.ContinuousCallback(lambda t, y: y - level, lambda t, y: 0 * y)
    options = {"saveat": times, "save_side": side, "callbacks": [reset], "sensitivity": sensitivity}
    sol = ode.solve(climb, 0 * half[None], (0, 0.9), **options)
    assert sol.ys[:, 0].tolist() == pytest.approx([value] * 3, abs=1e-6)
    assert [grad(y, level)[0] for y in sol.ys] == pytest.approx([slope] * 3, abs=1e-5)


def test_two_events_at_one_instant(sensitivity, tensor):
    a, b = tensor(2.0), tensor(5.0)
    callbacks = [ode.PresetTimeCallback([0.5], f) for f in (lambda t, y: y + a, lambda t, y: y * b)]
    options = {"callbacks": callbacks, "sensitivity": sensitivity}
    sol = ode.solve(lambda t, y: 0 * y, tensor([1.0]), (0, 1), **options)
    assert [sol.u_final.item(), *grad(sol.u_final, a, b)] == approx([15, 5, 3])


@pytest.mark.parametrize("direction", [-1, 0])
def test_no_firing_on_the_surface(direction, tensor):
    u0 = tensor([[5.0, 0.0], [0.0, 5.0]], grad=False)
    times = ode.solve(fall, u0, (0, 4), callbacks=[floor(direction=direction)]).events.times
    assert times[:3, 0].tolist() == approx([1, 2.6, 3.88])
    assert times[:3, 1].tolist() == approx([1, 1.8, 2.44])


def test_brief_crossing_inside_a_long_step(tensor):
    callback = ode.ContinuousCallback(lambda t, y: (y - 4.9) * (y - 5.1))
    sol = ode.solve(climb, tensor([0.0]), (0, 10), callbacks=[callback])
    assert sol.events.times[:, 0].tolist() == approx([4.9, 5.1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bounces_that_pile_up(dtype, device):
    u0 = torch.tensor([[5.0, 0.0]], dtype=dtype, device=device)
    message = r"Sample 0 failed at t = (8\.9999|9\.0000|9\b).*callbacks\[0\].*pile up.*resting mode"
    with pytest.raises(ode.SolveError, match=message):
        ode.solve(fall, u0, (0, 10), callbacks=[floor()])


def test_each_sample_has_its_own_event(sensitivity, tensor):
    def times(y0):
        stop = ode.ContinuousCallback(lambda t, y: y, terminal=True)
        options = {"callbacks": [stop], "sensitivity": sensitivity}
        return ode.solve(lambda t, y: -climb(t, y), y0, (0, 5), **options).t_final

    y0 = tensor([1.0, 2.0])
    torch.testing.assert_close(times(y0), y0)
    torch.testing.assert_close(torch.autograd.functional.jacobian(times, y0), torch.eye(2).to(y0))


def test_tensor_that_is_no_parameter(sensitivity, tensor):
    k = tensor(0.5)
    sol = ode.solve(lambda t, y: k * y, tensor([1.0]), (0, 1), sensitivity=sensitivity, **TIGHT)
    assert grad(sol.u_final, k) == approx([math.exp(0.5)])


@pytest.mark.slow
@pytest.mark.parametrize("sensitivity", [ode.Backprop(), ode.DiscreteAdjoint()])
def test_higher_order_forward_and_mapped(sensitivity, tensor):
    def end(a):
        options = {"sensitivity": sensitivity, **TIGHT}
        return ode.solve(lambda t, y: a * y, tensor([1.0], False), (0, 1), **options).u_final[0]

    one, rates = tensor(1.0, False), tensor([1.0, -2.0, 0.3], False)
    assert torch.func.hessian(end)(one).item() == approx(math.e)
    assert torch.func.jacfwd(torch.func.jacfwd(lambda a: a * end(a)))(one).item() == approx(
        3 * math.e
    )
    assert torch.vmap(torch.func.grad(end))(rates).tolist() == approx(rates.exp().tolist())


def test_solution_that_is_unstable_backwards(sensitivity, tensor):
    a = tensor(1.0)
    options = {"sensitivity": sensitivity, "rtol": 1e-3}
    sol = ode.solve(lambda t, y: -a * y**3, tensor([10.0]), (0, 10), **options)
    if isinstance(sensitivity, ode.BacksolveAdjoint):
        with pytest.raises(ode.SolveError, match=r"sample 0.*InterpolatingAdjoint"):
            grad(sol.u_final, a)
    else:
        assert grad(sol.u_final, a) == approx([-10 * 20.01**-1.5], 1e-2)


def test_gradient_is_that_of_a_coarse_result(sensitivity, tensor):
    a = tensor(1.0)
    options = {"solver": ode.Euler(1.0), "sensitivity": sensitivity}
    sol = ode.solve(lambda t, y: a * y, tensor([1.0]), (0, 1), **options)
    assert [sol.u_final.item(), *grad(sol.u_final, a)] == [2, 1]


def test_checkpointed_interpolating_adjoint_with_a_discrete_callback(device):
    """The call that SciMLSensitivity could not make on a GPU, beside a plain float64 loop."""
    layers = nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)
    net, u0 = nn.Sequential(*layers).to(device), torch.randn(5, 4, device=device)
    sol = ode.solve(
        lambda t, u: net(u),
        u0,
        (0, 10),
        saveat=torch.arange(1.0, 11),
        callbacks=[
            ode.DiscreteCallback(lambda t, u: t < 9.5, lambda t, u: u / 2 + 1, range(1, 11))
        ],
        sensitivity=ode.InterpolatingAdjoint(checkpointing=True),
    )
    found = torch.autograd.grad(sol.ys.square().sum(), list(net.parameters()))

    net, u, loss, h = net.double(), u0.double(), 0, 1 / 20
    for _ in range(10):
        for _ in range(20):
            k1 = net(u)
            k2 = net(u + h / 2 * k1)
            k3 = net(u + h / 2 * k2)
            u = u + h / 6 * (k1 + 2 * k2 + 2 * k3 + net(u + h * k3))
        loss, u = loss + u.square().sum(), u / 2 + 1
    for ours, expected in zip(
        found, torch.autograd.grad(loss, list(net.parameters())), strict=True
    ):
        assert (ours - expected).norm() < 1e-4 * expected.norm()

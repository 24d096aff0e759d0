"""One callback with a vector of conditions, against the closed form of leaky neurons."""

import pytest
import torch

from backsweep import ode
from tests.modes import MODES

TIGHT = {"rtol": 1e-8, "atol": 1e-10}
END = 1.0


def parts(x, w):
    """Return the voltages [B, 3] and the drives [3]. Each neuron spikes once."""
    return x / 10, 2.2 + w / 10


def simulated(x, w, **options):
    v0, drive = parts(x, w)

    def reset(t, u, fired):  # The second tensor keeps each spike's time.
        return torch.where(fired, -1, u[0]), u[1] + fired * t[:, None]

    spike = ode.ContinuousCallback(lambda t, u: u[0] - 1, reset, direction=1)
    options = {"callbacks": [spike]} | TIGHT | options
    sol = ode.solve(lambda t, u: (drive - u[0], 0 * u[1]), (v0, 0 * v0), (0, END), **options)
    return torch.cat(sol.u_final, 1).flatten()


def closed_form(x, w):
    v0, drive = parts(x, w)
    time = ((drive - v0) / (drive - 1)).log()
    return torch.cat([drive - (1 + drive) * (time - END).exp(), time], 1).flatten()


def compare(mode, point, **options):
    found, expected = (
        (torch.manual_seed(1), MODES[mode](each, *point))[1]
        for each in (lambda *x: simulated(*x, **options), closed_form)
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.fixture(params=["apart", "together"])
def point(request, tensor):
    """Together, the neurons of a row are equal, but each has a gradient of its own."""
    if request.param == "apart":
        return tensor([[0, 1, 2], [1, 0, -1]], False), tensor([1, 0, 2], False)
    return tensor([[0, 0, 0], [1, 0, 1]], False), tensor([0, 0, 0], False)


@pytest.mark.cpu_only
@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "mode", ["backward", "is_grads_batched", "jacfwd", "hessian", "per_sample_gradients"]
)
def test_modes(mode, point, either_path):
    compare(mode, point)


@pytest.mark.quick_cases(2)
def test_sensitivities(sensitivity, point, either_path):
    compare("backward", point, sensitivity=sensitivity)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("solver", [ode.RK4(0.02), ode.Rodas5P()], ids=str)
def test_solvers(solver, point, either_path):
    compare("backward", point, solver=solver)


def test_the_log_has_one_event_for_conditions_that_cross_together(tensor, either_path):
    """Beside a switch in the field, a callback with one condition and a shorter vector."""
    speed = tensor([[1, 1, 0.4], [0.8, 0.5, 0.5]])
    callbacks = [
        ode.PeriodicCallback(2.2, lambda t, u: u),
        ode.ContinuousCallback(lambda t, u: t - 0.3),
        ode.ContinuousCallback(lambda t, u: u - 1, lambda t, u, fired: u - 5 * fired),
        ode.ContinuousCallback(lambda t, u: t[:, None] - u.new_tensor([9, 2.1])),
    ]

    def field(t, u):
        return speed * (t < 2.05)[:, None]

    events = ode.solve(field, 0 * speed, (0, 2.3), callbacks=callbacks).events
    assert events.callback.T.tolist() == [[1, 2, 3, 0, -1], [1, 2, 2, 3, 0]]
    fired = (events.fired * torch.tensor([1, 2, 4], device=speed.device)).sum(2)
    assert fired.T.tolist() == [[0, 3, 2, 0, 0], [0, 1, 6, 2, 0]]
    torch.testing.assert_close(events.before[1, 0], speed[0])
    torch.testing.assert_close(events.after[1, 0], tensor([-4, -4, 0.4], False))
    [gradient] = torch.autograd.grad(events.times[1].sum(), speed)
    torch.testing.assert_close(gradient[:, 0], -1 / speed[:, 0] ** 2)


def test_an_affect_that_needs_all_of_fired_gets_it_at_once(tensor, either_path):
    level = tensor(1.0)

    def count(t, u, fired):
        return u + (fired.sum() == 2) * t

    both = ode.ContinuousCallback(
        lambda t, u: torch.stack([t - level, 2 * (level - t), t + 1]), count
    )
    sol = ode.solve(lambda t, u: 0 * u, tensor(0.0, False), (0, 2), callbacks=both, batched=False)
    assert sol.events.fired.tolist() == [[True, True, False]]
    assert sol.u_final.item() == pytest.approx(1)
    assert torch.autograd.grad(sol.u_final, level)[0].item() == pytest.approx(1)


def test_balls_bounce_as_with_a_callback_each(device, either_path):
    """In float32, from the floor itself, where each bounce leaves its condition at zero."""
    u0 = torch.zeros(2, 4, device=device), 2 + torch.rand(2, 4, device=device)
    floor = ode.ContinuousCallback(
        lambda t, u: u[0], lambda t, u, fired: (u[0], torch.where(fired, -u[1], u[1]))
    )
    sol = ode.solve(lambda t, u: (u[1], 0 * u[0] - 10), u0, (0, 2), callbacks=floor)
    phase = 2 % (u0[1] / 5)
    torch.testing.assert_close(sol.u_final[0], (u0[1] - 5 * phase) * phase, rtol=0, atol=1e-4)
    assert torch.equal(sol.events.fired.sum(0), (10 / u0[1]).long())


def test_the_first_of_terminal_conditions_ends_the_solve(tensor, either_path):
    walls = tensor([[1.0, 2.0], [4.0, 3.0]])
    hit = ode.ContinuousCallback(lambda t, u: u[:, None] - walls, terminal=True)
    sol = ode.solve(lambda t, u: 0 * u + 2, tensor([0, 0], False), (0, torch.inf), callbacks=hit)
    assert sol.events.fired.tolist() == [[[True, False], [False, True]]]
    torch.testing.assert_close(
        torch.autograd.grad(sol.t_final.sum(), walls)[0].cpu(), torch.eye(2).double() / 2
    )


@pytest.mark.parametrize("affect", [lambda t, u: u - 9, lambda t, u, fired: u - 9 * fired])
def test_a_vector_of_one_follows_its_affect(affect):
    reset = ode.ContinuousCallback(lambda t, u: u - 1, affect)
    sol = ode.solve(lambda t, u: 0 * u + 1, torch.zeros(2, 1), (0, 2), callbacks=reset)
    torch.testing.assert_close(sol.u_final, torch.full((2, 1), -7.0))


@pytest.mark.parametrize(
    ("condition", "affect", "message"),
    [
        (lambda t, u: u, lambda t, u: u, r"3 conditions, so its affect must take \(t, u, fired\)"),
        (
            lambda t, u: t,
            lambda t, u, fired: u,
            r"only if the condition returns a vector, \[2, K\]",
        ),
        (lambda t, u: u.T, None, r"returned shape \[3, 2\].*return \[2, K\]"),
        (lambda t, u: u[..., None], None, r"returned shape \[2, 3, 1\].*return \[2, K\]"),
    ],
)
def test_bad_conditions(condition, affect, message):
    callback = ode.ContinuousCallback(condition, affect)
    with pytest.raises((TypeError, ValueError), match=message):
        ode.solve(lambda t, u: u, torch.ones(2, 3), (0, 1), callbacks=callback)


def test_fired_does_not_replace_a_default(tensor):
    spike = ode.ContinuousCallback(lambda t, v: v - 1, lambda t, v, reset=0.2: 0 * v + reset)
    with pytest.raises(TypeError, match="replace the default of 'reset'"):
        ode.solve(lambda t, v: 2 - v, tensor([[0.0, 0.5]], False), (0, 1), callbacks=spike)


def test_terminal_is_one_boolean():
    with pytest.raises(TypeError, match="a callback of their own"):
        ode.ContinuousCallback(lambda t, v: v - 1, terminal=[True, False])

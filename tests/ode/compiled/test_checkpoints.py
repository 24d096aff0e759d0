"""Compiled solves that keep few states, and the compiled interpolating adjoint's own steps."""

import pytest
import torch

from backsweep import ode
from backsweep.ode._compiled._launch import Launches

pytestmark = pytest.mark.on_default_device


def gradients(sensitivity, steps, tensor, **options):
    """A driven pendulum with a wall, a switch and kicks. Each row has another span."""
    inputs = drive, wall, kick, ends = (
        tensor([0.3, 0.0]),
        tensor(0.4),
        tensor(0.2),
        tensor([9.0, 2.0, 5.0]),
    )

    def field(t, u):
        force = drive[0] * t.cos() + drive[1] * (t > 3.3) - u[:, 0].sin()
        return torch.stack([u[:, 1], force], 1)

    callbacks = [
        ode.ContinuousCallback(
            lambda t, u: u[:, 0] - wall, lambda t, u: u * u.new_tensor([1, -0.9]), 1
        ),
        ode.PeriodicCallback(1.7, lambda t, u: u - kick),
    ]
    options |= {"saveat": torch.linspace(0, 1, 30).double()[:, None] * ends, "callbacks": callbacks}
    options |= {"sensitivity": sensitivity, "max_step": 9 / steps, "rtol": 1e-8, "compile": True}
    sol = ode.solve(field, ends.new_tensor([[0, 1.0]] * 3), (0, ends), **options)
    losses = torch.stack([sol.ys.sin().sum(), sol.events.times.sum()])
    return losses, *torch.autograd.grad(
        losses, inputs, torch.eye(2).double(), is_grads_batched=True
    )


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("steps", [20, 1500])
@pytest.mark.parametrize("sensitivity", [ode.DiscreteAdjoint(2), ode.InterpolatingAdjoint(True)])
def test_checkpoints_give_the_same_gradient_from_a_short_tape(
    sensitivity, steps, tensor, monkeypatch
):
    expected, lengths, new_tape = (
        gradients(ode.DiscreteAdjoint(), steps, tensor),
        [],
        Launches.new_tape,
    )
    monkeypatch.setattr(
        Launches, "new_tape", lambda self, n: lengths.append(n) or new_tape(self, n)
    )
    torch.testing.assert_close(
        gradients(sensitivity, steps, tensor), expected, rtol=1e-5, atol=1e-6
    )
    assert max(lengths) <= 65


def test_interpolating_adjoint_refuses_a_graph_and_an_infinite_slope(tensor):
    u0, options = tensor([1.0, 2.0]), {"sensitivity": ode.InterpolatingAdjoint(), "compile": True}
    sol = ode.solve(lambda t, u: -(u - 1).sqrt(), u0, (0, 1), **options)
    with pytest.raises(RuntimeError, match="leave sensitivity= out"):
        torch.autograd.grad(sol.u_final[1], u0, create_graph=True)
    assert torch.autograd.grad(sol.u_final[1], u0, retain_graph=True)[0].tolist() == pytest.approx(
        [0, 0.5]
    )
    with pytest.raises(ode.SolveError, match="backward pass failed for sample 0 at t = 1"):
        sol.u_final.sum().backward()
    assert u0.grad is None

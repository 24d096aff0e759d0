"""A method of another family, written here alone, has events and every sensitivity."""

import functools
import math

import pytest
import torch

from backsweep import ode
from backsweep.ode._solvers._interface import Method, StepResult


class Ros2Method(Method):
    """The Rosenbrock method of Verwer et al. (1999), which has order 2 with any Jacobian."""

    order, dense_order, is_adaptive, is_a_stable = 2, 2, True, True

    def __init__(self, dtype, device):
        self.adjoint = ode.Kvaerno5()._method(dtype, device)

    def __repr__(self):
        return "Ros2"

    def step(self, field, interval, u, first, end_only):
        f, h = field.function, interval.h.to(u.dtype)[:, None]
        solve = field.stage_solver(field.frozen_jacobian(interval.first, u), (1 + 0.5**0.5) * h)
        k1 = solve(first)
        k2 = solve(f(interval.last, u + h * k1) - 2 * k1)
        mean = 1.5 * k1 + 0.5 * k2
        return StepResult(u + h * mean, h * (mean - k1), [first, mean - first], None)

    def extension(self, theta):
        return torch.cat([torch.ones_like(theta), theta], -1)

    def adjoint_methods(self):
        return self.adjoint.adjoint_methods()


class Ros2(ode.Solver):
    _method = staticmethod(functools.cache(Ros2Method))


def test_rosenbrock_method(sensitivity, tensor):
    inputs = u0, rate = tensor([1.0]), tensor(0.7)
    callback = ode.ContinuousCallback(lambda t, u: u - 0.9, lambda t, u: 2 * u)
    options = {"solver": Ros2(), "sensitivity": sensitivity, "rtol": 3e-3, "atol": 1e-3}
    sol = ode.solve(
        lambda t, u: -rate * u, u0, (0, 0.3), saveat=[0.1], callbacks=callback, **options
    )
    found = torch.cat([sol.ys[0], sol.events.times[0], sol.u_final])
    expected = torch.cat(
        [u0 / (0.1 * rate).exp(), (u0 / 0.9).log() / rate, 2 * u0 / (0.3 * rate).exp()]
    )
    torch.testing.assert_close(found, expected, rtol=3e-3, atol=0)
    gradients = (torch.autograd.grad(each.sum(), inputs) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=0)


@pytest.mark.cpu_only
def test_rosenbrock_method_is_stiffly_stable_and_compiles(tensor):
    options = {"solver": Ros2(), "rtol": 1e-2, "atol": 1e-2, "compile": True}
    sol = ode.solve(lambda t, u: 1e6 * (math.e - u), tensor([0.0], False), (0, 1), **options)
    assert sol.stats.compiled
    assert sol.u_final.item() == pytest.approx(math.e, rel=1e-3)
    assert sol.stats.steps < 100


@pytest.mark.parametrize("name", ["solver", "sensitivity", "callbacks"])
def test_base_classes_are_refused(name):
    base = {"solver": ode.Solver, "sensitivity": ode.Sensitivity, "callbacks": ode.Callback}[name]
    with pytest.raises(TypeError, match=f"{name} must be"):
        ode.solve(lambda t, u: -u, torch.ones(1), (0, 1), **{name: base()})

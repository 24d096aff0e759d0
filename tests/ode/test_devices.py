"""A device has an autograd thread of its own, and its tensors mix with scalars on the CPU."""

import contextvars
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import backsweep as bs
from backsweep import ode
from backsweep.kernels import requested_backend
from tests.ode.conftest import SENSITIVITIES

TOLERANCES = {"rtol": 1e-5, "atol": 1e-7}


def approx(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-6)


def on_cpu(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def on_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.fixture(params=[*SENSITIVITIES, "fixed", "odeint", "odeint_adjoint"])
def end(request):
    """Solve one system from 0 to 1, in each of the ways, and return the last state."""

    def solve(f, y0):
        if request.param.startswith("odeint"):
            times = torch.tensor([0, 1], dtype=torch.float64)
            return getattr(ode, request.param)(f, y0, times, **TOLERANCES)[-1]
        options = {"solver": ode.RK4(0.1)}
        if request.param != "fixed":
            options = {"sensitivity": SENSITIVITIES[request.param], **TOLERANCES}
        return ode.solve(f, y0, (0, 1), batched=False, **options).u_final

    return solve


def test_field_that_differentiates_a_hamiltonian(end, tensor):
    root = tensor(0.9)
    stiffness = root**2

    def field(t, y):
        with torch.enable_grad():
            y = y if y.requires_grad else y.detach().requires_grad_()
            energy = (stiffness * y[0] ** 2 + y[1] ** 2) / 2
            [slope] = torch.autograd.grad(energy, y, create_graph=True)
        return torch.stack([slope[1], -slope[0]])

    position = end(field, tensor([1.0, 0.0], False))[0]
    position.backward()
    assert [position.item(), root.grad.item()] == approx([math.cos(0.9), -math.sin(0.9)])


def test_field_that_works_on_another_thread(end, tensor):
    rate = tensor(0.5)
    with ThreadPoolExecutor(1) as pool:
        y = end(lambda t, y: pool.submit(lambda: -rate * y).result(), tensor(1.0, False))
        y.backward()
    assert rate.grad.item() == approx(-math.exp(-0.5))


@pytest.mark.parametrize("solver", [ode.Euler(1.0), ode.Euler(0.5)], ids=["one step", "two"])
def test_capture_whose_number_on_its_own_thread_is_that_of_a_call(solver, tensor):
    def chain(x, skipped):
        for _ in range(skipped):
            x.neg()
        return x.exp().log()

    def solve(rate):
        return ode.solve(lambda t, y: -rate * y, tensor([1.0], False), (0, 1), solver=solver)

    for skipped in range(16):
        leaf = tensor(0.5)
        on_new_thread(solve, on_new_thread(chain, leaf, skipped)).u_final.backward()
        assert leaf.grad.item() == approx(-1 if solver.dt == 1 else -0.75)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_solve_inside_a_backward_pass(end, tensor, use_reentrant):
    leaf, y0 = tensor(0.25), tensor(1.0)

    def solve(y0, rate):
        return end(lambda t, y: -rate * y, y0)

    checkpoint(solve, y0, 2 * leaf, use_reentrant=use_reentrant).backward()
    assert [y0.grad.item(), leaf.grad.item()] == approx([math.exp(-0.5), -2 * math.exp(-0.5)])


def test_backward_pass_sees_the_context_and_back_end_of_the_solve(end, tensor):
    rate, seen = contextvars.ContextVar("rate"), set()

    def field(t, y):
        seen.add(requested_backend())
        return -rate.get() * y

    token = rate.set(leaf := tensor(0.5))
    with bs.backend("reference"):
        y = end(field, tensor(1.0, False))
    rate.reset(token)
    y.backward()
    assert (leaf.grad.item(), seen) == (approx(-math.exp(-0.5)), {"reference"})


def test_parameter_on_the_cpu(end, tensor):
    rate, scale = on_cpu(0.5), tensor([1.0, 2.0])
    end(lambda t, y: -rate * scale * y, tensor([1.0, 1.0], False)).sum().backward()
    assert rate.grad.item() == approx(-math.exp(-0.5) - 2 * math.exp(-1))
    assert scale.grad.tolist() == approx([-0.5 * math.exp(-0.5), -0.5 * math.exp(-1)])


def test_field_that_returns_a_parameter_on_the_cpu(end, tensor):
    speed = on_cpu(0.5)
    end(lambda t, y: speed, tensor(0.0, False)).backward()
    assert speed.grad.item() == approx(1)


def test_times_values_and_conditions_on_the_cpu(sensitivity, tensor):
    inputs = t0, t1, save, time, dose, halving, stop = [
        on_cpu(each) for each in (0.0, 1.0, 0.9, 0.2, 2.0, 0.4, 0.6)
    ]
    callbacks = [
        ode.PresetTimeCallback([time], lambda t, y, value: y + value, values=[dose]),
        ode.ContinuousCallback(lambda t, y: t.cpu() - halving, lambda t, y: y / 2),
    ]
    sol = ode.solve(
        lambda t, y: (t.cpu() < stop).to(y) - y,
        tensor([1.0], False),
        (t0, t1),
        saveat=[save],
        callbacks=callbacks,
        sensitivity=sensitivity,
        rtol=torch.tensor(1e-6),
        max_step=torch.tensor(0.5),
    )
    halved = (1 + dose * (time - halving).exp()) / 2
    stopped = 1 + (halved - 1) * (halving - stop).exp()
    exact = stopped * ((stop - save).exp() + (stop - t1).exp()) + 0 * t0
    found, expected = (
        torch.stack(torch.autograd.grad(each, inputs)).tolist()
        for each in (sol.ys.sum() + sol.u_final.sum(), exact)
    )
    assert found == approx(expected)


def test_odeint_takes_its_times_from_any_device(tensor):
    t = on_cpu([0.0, 1.0])
    options = {"step_t": torch.tensor([0.2]), "jump_t": tensor([0.3], False)}
    ode.odeint(lambda t, y: -y, tensor(1.0, False), t, options=options)[-1].backward()
    assert t.grad.tolist() == approx([math.exp(-1), -math.exp(-1)])

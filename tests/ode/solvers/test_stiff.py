"""What is particular to the implicit solvers, and the test for stiffness."""

import math

import pytest
import torch
from torch import nn

import backsweep as bs
from backsweep import ode

SOLVERS = [ode.Rodas5P(), ode.Kvaerno5()]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_gradient_at_rest(solver, either_path, tensor):
    dose, rate = tensor([0.0]), tensor(1e3)

    def field(t, u):
        return torch.stack([-rate * u[:, 0], rate * u[:, 0] - u[:, 1]], 1)

    sol = ode.solve(field, torch.stack([dose, 0 * dose], 1), (0, 3), solver=solver)
    [found] = torch.autograd.grad(sol.u_final[0, 1], dose)
    assert found.item() == pytest.approx(math.exp(-3) * 1e3 / 999, rel=1e-4)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_singular_stage_matrix_shortens_the_step(solver, either_path, tensor):
    gamma = 0.26 if solver == ode.Kvaerno5() else 0.21193756319429014
    rates = tensor([1 / gamma, 1.0])
    sol = ode.solve(lambda t, u: rates * u, 0 * rates + 1, (0, 1), solver=solver, first_step=1)
    assert abs(1 - gamma * rates[0]) < 2e-16
    found = sol.u_final, *torch.autograd.grad(sol.u_final.sum(), rates)
    torch.testing.assert_close(found, (rates.exp(),) * 2, rtol=1e-4, atol=0)


class Square(torch.autograd.Function):
    """It has no forward mode."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * ctx.saved_tensors[0] * cotangent


FIELDS = {
    "custom function": lambda k, t, u: -k * Square.apply(u) * t.cos(),
    "time in Python": lambda k, t, u: -k * u * u * math.cos(t.item()),
    "infinite slopes": lambda k, t, u: -k * u * u * t.cos() + (t.sqrt() - t.sqrt()),
}


@pytest.mark.parametrize("name", FIELDS)
def test_fields_that_are_hard_to_differentiate(name, tensor):
    k = tensor(0.7)
    sol = ode.solve(lambda t, u: FIELDS[name](k, t, u), k.new_ones(1), (0, 1), solver=ode.Rodas5P())
    exact = 1 / (1 + k * math.sin(1))
    pair = ([u, *torch.autograd.grad(u, k)] for u in (sol.u_final[0], exact))
    torch.testing.assert_close(*pair, rtol=1e-4, atol=0)
    assert sol.stats.steps <= (100 if name == "time in Python" else 30)  # The least it may take.


def test_wrong_jacobian_costs_steps_and_not_accuracy(tensor):
    sol = ode.solve(
        lambda t, u: -u * u.detach(), tensor([1.0], False), (0, 1), solver=ode.Rodas5P()
    )
    assert sol.u_final.item() == pytest.approx(0.5, rel=3e-4)


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_network_has_the_eager_gradient(dtype):
    network = nn.Sequential(nn.Linear(3, 20), nn.Tanh(), nn.Linear(20, 3)).to(dtype)
    u0, results = torch.randn(11, 3, dtype=dtype), []
    for options in {"solver": ode.Rodas5P(), "compile": True}, {"rtol": 1e-7, "atol": 1e-8}:
        u = ode.solve(lambda t, u: network(u) * t[:, None], u0, (1, 0), **options).u_final
        results.append([u, *torch.autograd.grad(u.sin().sum(), list(network.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.cpu_only
@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("form", ["roll", "matrix"])
def test_diffusion_on_a_ring_is_not_dense_work(form, tensor):
    """As a dense matrix, its Jacobian would be too large to compile."""
    size = 200
    eye, rate = torch.eye(size, dtype=torch.float64), tensor(300.0)
    stencil = eye.roll(1, 0) - 2 * eye + eye.roll(-1, 0)

    def field(t, u):
        return rate * (stencil @ u if form == "matrix" else u.roll(1) - 2 * u + u.roll(-1))

    u0, options = torch.randn(size, dtype=torch.float64), {"batched": False, "compile": True}
    sol = ode.solve(field, u0, (0, 1), solver=ode.Rodas5P(), rtol=1e-7, **options)
    pair = (
        [u, *torch.autograd.grad(u.square().sum(), rate)]
        for u in (sol.u_final, (rate * stencil).matrix_exp() @ u0)
    )
    torch.testing.assert_close(*pair, rtol=1e-5, atol=1e-7)


@pytest.mark.cpu_only
def test_large_dense_jacobian_runs_eagerly(tensor):
    u0 = torch.randn(1, 160, dtype=torch.float64)
    with pytest.warns(bs.SlowPathWarning, match="Jacobian is too dense"):
        sol = ode.solve(
            lambda t, u: -u.mean(1, True).expand_as(u),
            u0,
            (0, 1),
            solver=ode.Rodas5P(),
            compile=True,
        )
    torch.testing.assert_close(sol.u_final, u0 + u0.mean() * math.expm1(-1), rtol=1e-4, atol=1e-5)


def spring(stiffness, damping):
    return lambda t, u: torch.stack([u[:, 1], t.cos() - stiffness * u[:, 0] - damping * u[:, 1]], 1)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("solver", [ode.Tsit5(), ode.Bosh3(), ode.Dopri8()], ids=str)
@pytest.mark.parametrize(
    ("stiffness", "damping", "is_stiff"), [(1e4, 1e4, True), (1e8, 1e4, True), (1e4, 0.0, False)]
)
def test_out_of_steps_says_stiff_only_if_it_is(
    solver, stiffness, damping, is_stiff, either_path, tensor
):
    u0 = tensor([[1e-4 * (not is_stiff) + 1 / stiffness, 0.0]], False)
    with pytest.raises(ode.SolveError, match="more than max_steps=100 steps") as caught:
        ode.solve(spring(stiffness, damping), u0, (0, 100), solver=solver, max_steps=100)
    message = str(caught.value)
    assert ("stiff" in message, "Rodas5P" in message, "Raise max_steps" not in message) == (
        is_stiff,
    ) * 3


def test_odeint_names_its_own_stiff_method(tensor):
    given = lambda t, y: 1e5 * (t.cos() - y), tensor([1.0], False), tensor([0.0, 1.0], False)
    with pytest.raises(ode.SolveError, match=r"stiff.*method='rodas5p'"):
        ode.odeint(*given, options={"max_num_steps": 100})
    assert ode.odeint(*given, method="rodas5p", rtol=1e-5)[1].item() == pytest.approx(
        math.cos(1), 1e-4
    )


@pytest.mark.parametrize("solver", [ode.Tsit5(), *SOLVERS], ids=str)
def test_python_floats_times_0d_states_in_float32(solver, tensor):
    def final(k):
        def field(t, u):
            return torch.stack([-0.5 * u[0], k * u[0] - u[1]])

        return ode.solve(field, k.new_tensor([1, 0]), (0, 1), solver=solver, batched=False).u_final

    k = tensor(1.0).float()
    found = torch.func.jacfwd(final)(k)[1], torch.autograd.grad(final(k)[1], k)[0]
    exact = 2 * (math.exp(-0.5) - math.exp(-1))
    assert [each.item() for each in found] == pytest.approx([exact] * 2, rel=1e-4)


@pytest.mark.cpu_only
@pytest.mark.parametrize("solver", SOLVERS, ids=str)
@pytest.mark.parametrize("form", ["list", "numpy"])
def test_field_that_hides_its_jacobian(form, solver, tensor):
    def field(t, u):
        y = u.numpy() if form == "numpy" else u
        return torch.tensor([-1e5 * (y[0] - y[1] ** 2), -y[1]], dtype=u.dtype)

    sol = ode.solve(field, tensor([0.0, 1.0], False), (0, 1), solver=solver, batched=False)
    assert sol.u_final.tolist() == pytest.approx([math.exp(-2), math.exp(-1)], rel=1e-4)
    assert sol.stats.steps < 100

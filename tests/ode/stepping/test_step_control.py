"""With default settings, the steps resolve derivatives that move while the state does not."""

import math
import threading

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from backsweep import ode
from tests.ode.test_faults import approx, grad

ADAPTIVE = [ode.Tsit5(), ode.Dopri5(), ode.Bosh3(), ode.Kvaerno5()]
FORCED = (math.sin(20) - 5 * math.cos(20) + 5 * math.exp(-4)) / 26  # u' = sin(5t) - u, at t = 4


@pytest.fixture
def leaf(device):
    return lambda value: torch.tensor(value, device=device, requires_grad=True)


def forced(amplitude, **options):
    u0 = torch.zeros(1, device=amplitude.device)
    return ode.solve(lambda t, u: amplitude * (5 * t).sin() - u, u0, (0, 4), **options).u_final[0]


@pytest.mark.parametrize("solver", ADAPTIVE, ids=str)
@pytest.mark.parametrize("start", [10.0, 10.0001])
def test_equilibrium(start, solver, either_path, leaf):
    k, u0 = leaf(5.0), leaf([start])
    end = ode.solve(lambda t, u: k - u / 2, u0, (0, 12), solver=solver).u_final
    assert grad(end, k, u0) == pytest.approx([2 - 2 * math.exp(-6), math.exp(-6)], rel=1e-3)


def test_forcing_of_zero_amplitude(sensitivity, either_path, leaf):
    assert grad(forced(a := leaf(0.0), sensitivity=sensitivity), a) == approx([FORCED], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ADAPTIVE, ids=str)
def test_forcing_of_zero_amplitude_beside_a_large_state(solver, either_path, leaf):
    a, k = leaf(0.0), leaf(1e4)
    field = lambda t, u: k + a * (5 * t).sin() - u  # noqa: E731
    end = ode.solve(field, k.detach()[None], (0, 4), solver=solver).u_final
    assert grad(end, a) == approx([FORCED], 1e-3)


@pytest.mark.slow
def test_error_falls_with_the_tolerance(tensor):
    a = tensor(0.0)
    for rtol in 1e-4, 1e-7, 1e-10:
        options = {"rtol": rtol, "atol": rtol / 100}
        end = ode.solve(lambda t, u: a * (5 * t).sin() - u, 0 * a[None], (0, 4), **options).u_final
        assert grad(end, a) == approx([FORCED], 30 * rtol)


def test_late_dose_of_zero(either_path, leaf):
    k, amount = leaf(1.0), leaf([0.0])
    dose = ode.PresetTimeCallback([100.0], lambda t, u, d: u + d, amount)
    end = ode.solve(lambda t, u: k - u, k.detach()[None], (0, 105), callbacks=dose).u_final
    assert grad(end, amount, k) == pytest.approx([math.exp(-5), 1], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ADAPTIVE[:3], ids=str)
def test_long_rest_at_an_equilibrium(solver, either_path, leaf):
    k, rates = leaf([3.0] * 64), 2 ** torch.arange(64.0).remainder(4).sub(2).to(leaf(0.0))
    ends = torch.linspace(80, 300, 64).to(k)
    end = ode.solve(lambda t, u: rates * (k - u), k.detach(), (0, ends), solver=solver).u_final
    assert torch.autograd.grad(end.sum(), k)[0].tolist() == approx([1] * 64, 1e-3)


def test_long_rest_in_odeint(leaf):
    k = leaf(3.0)
    end = ode.odeint(lambda t, y: k - y, k.detach(), leaf([0.0, 200.0]).detach())[-1]
    assert grad(end, k) == approx([1], 1e-3)


def test_last_layer_of_zeros(either_path, device):
    net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    nn.init.zeros_(net[2].weight), nn.init.zeros_(net[2].bias)
    end = ode.solve(lambda t, u: net(u) - u, torch.zeros(1, 1, device=device), (0, 20)).u_final
    assert grad(end, net[2].bias) == approx([1], 1e-3)


def test_forward_mode_and_transforms(leaf):
    zero, one = leaf(0.0).detach(), leaf(1.0).detach()
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(forced(forward_ad.make_dual(zero, one))).tangent
    found = dual, torch.func.jvp(forced, (zero,), (one,))[1], torch.func.grad(forced)(zero)
    assert [each.item() for each in found] == approx([FORCED] * 3, 1e-3)


@pytest.mark.slow
def test_second_derivative_where_the_first_is_zero_throughout(leaf):
    a = leaf(0.0)
    u0 = torch.zeros_like(a[None])

    def end(a, **options):
        return ode.solve(lambda t, u: a * a * (5 * t).sin() - u, u0, (0, 4), **options).u_final[0]

    [first] = torch.autograd.grad(end(a, sensitivity=ode.Backprop()), a, create_graph=True)
    found = [*grad(first, a), torch.func.hessian(end)(a.detach()).item()]
    assert found == approx([2 * FORCED] * 2, 1e-3)


def kinked(level, **options):
    """It climbs to `level`, and then relaxes towards `level + 1/2`."""
    u0 = torch.zeros_like(level)
    return ode.solve(lambda t, u: 1 - 2 * (u - level).relu(), u0, (0, 2), **options).u_final


def test_few_kinks_are_located(either_path, leaf):
    level = leaf([0.3, 0.55, 0.8, 1.05, 1.3])
    [found] = torch.autograd.grad(kinked(level).sum(), level)
    torch.testing.assert_close(found, 1 - (2 * level - 4).exp(), rtol=1e-3, atol=0)


@pytest.mark.slow
def test_second_derivative_through_a_kink(leaf):
    level = leaf([1.2])
    [first] = torch.autograd.grad(
        kinked(level, sensitivity=ode.Backprop()), level, create_graph=True
    )
    found = [*grad(first, level), torch.func.hessian(kinked)(level.detach()).item()]
    assert found == approx([-2 * math.exp(-1.6)] * 2, 1e-3)


def test_second_derivative_through_a_kink_refuses_a_changed_field(leaf):
    level, held = leaf([1.2]), [1.0]
    options = {"sensitivity": ode.Backprop()}
    end = ode.solve(lambda t, u: held[0] - (u - level).relu(), 0 * level, (0, 2), **options).u_final
    held[0] = 2.0
    with pytest.raises(ode.SolveError, match="has changed"):
        torch.autograd.grad(end, level, create_graph=True)


def test_relu_network(either_path, device):
    net = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)).to(device)
    u0 = torch.randn(4, 2, device=device)

    def gradient(end):
        return nn.utils.parameters_to_vector(torch.autograd.grad(end.sum(), [*net.parameters()]))

    found = gradient(ode.solve(lambda t, u: net(u), u0, (0, 4)).u_final)
    net, u, h = net.double(), u0.double(), 4 / 2000
    for _ in range(2000):
        u = u + h * net(u + h / 2 * net(u))
    expected = gradient(u)
    assert (found - expected).norm() < 1e-2 * expected.norm()


class Opaque(torch.autograd.Function):
    """A product with neither a forward-mode rule nor a second derivative."""

    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, cotangent):
        x, y = ctx.saved_tensors
        return cotangent * y, cotangent * x


@pytest.mark.parametrize("solver", [ode.Tsit5(), ode.Kvaerno5()], ids=str)
@pytest.mark.parametrize("given", [torch.clone, lambda a: a], ids=["copy", "itself"])
def test_field_that_forward_mode_cannot_follow(solver, given, leaf):
    a = leaf([0.0, 0.0])
    field = lambda t, u: Opaque.apply(given(a), (5 * t).sin()) - u  # noqa: E731
    end = ode.solve(field, torch.zeros_like(a), (0, 4), solver=solver).u_final
    assert torch.autograd.grad(end.sum(), a)[0].tolist() == approx([FORCED] * 2, 1e-3)


def test_results_repeat_and_the_random_stream_is_untouched(either_path, leaf):
    a, before = leaf(0.0), torch.get_rng_state()
    assert grad(forced(a), a) == grad(forced(a), a)
    assert torch.equal(torch.get_rng_state(), before)


def test_solves_on_several_threads(leaf):
    found, leaves = [], [leaf(0.0) for _ in range(3)]
    work = lambda a: found.extend(grad(forced(a), a))  # noqa: E731
    threads = [threading.Thread(target=work, args=(a,)) for a in leaves]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert found == approx([FORCED] * 3, 1e-3)


def test_without_gradients_only_the_state_sets_the_steps(leaf):
    k = leaf(5.0)
    with torch.no_grad():
        sol = ode.solve(lambda t, u: k - u / 2, 2 * k[None], (0, 1e4))
    assert sol.stats.steps < 15


def test_stiff_solver_keeps_its_long_steps(tensor):
    rate = tensor(1e6)
    sol = ode.solve(lambda t, u: rate * (1 - u), tensor([1.0]), (0, 1e6), solver=ode.Kvaerno5())
    assert sol.stats.steps < 100
    assert grad(sol.u_final, rate) == approx([0])


@pytest.mark.slow
@pytest.mark.unsampled
def test_a_gradient_costs_few_more_steps_at_tight_tolerances(tensor):
    k = tensor([0.04, 3e7, 1e4])

    def robertson(t, u):
        a, b, c = k * torch.stack([u[0], u[1] ** 2, u[1] * u[2]])
        return torch.stack([c - a, a - b - c, b])

    def steps():
        options = {"solver": ode.Kvaerno5(), "rtol": 1e-8, "atol": 1e-11, "batched": False}
        return ode.solve(robertson, tensor([1.0, 0, 0]), (0, 100), **options).stats.steps

    assert steps() < 3 * torch.no_grad()(steps)()


def test_derivative_in_small_units(either_path, leaf):
    a = leaf(0.0)
    field = lambda t, u: 1e-6 * a * (5 * t).sin() - u  # noqa: E731
    assert grad(1e6 * ode.solve(field, 0 * a[None].detach(), (0, 4)).u_final, a) == approx(
        [FORCED], 1e-3
    )


def test_rounding_does_not_set_the_steps(leaf):
    k, x = leaf(0.5), leaf(1.3)
    sol = ode.solve(lambda t, u: k * (10 - u), leaf([10.0001]).detach(), (0, 48))
    assert sol.stats.steps < 100
    sol = ode.solve(lambda t, u: ((t - x) / 1e-3).tanh(), 0 * x[None].detach(), (0, 4))
    assert sol.stats.steps < 200
    assert grad(sol.u_final, x) == approx([-2], 1e-3)


def test_field_that_uses_transforms(leaf):
    k, u0 = leaf(0.5), leaf([[0.0, 1.0]])
    energy = lambda x: k * x.square().sum() / 2  # noqa: E731
    end = ode.solve(lambda t, u: -torch.vmap(torch.func.grad(energy))(u), u0, (0, 2)).u_final
    assert grad(end, k) == approx([-2 / math.e], 1e-3)


def beside_a_large_state(p, **options):
    """`p[1]` moves the field a thousand times as much as `p[0]`, once the infusion has run."""
    field = lambda t, u: p[0] * (5 * t).cos() - p[1] * u + 1e3 * (t < 1)  # noqa: E731
    return ode.solve(field, p.new_zeros(1), (0, 10), **options).u_final[0]


HIDDEN = (0.01 * math.cos(50) + 5 * math.sin(50) - 0.01 * math.exp(-0.1)) / 25.0001


@pytest.mark.slow
@pytest.mark.parametrize("amplitude", [0.0, 1.0])
def test_one_parameter_does_not_hide_another(amplitude, sensitivity, either_path, leaf):
    p = leaf([amplitude, 0.01])
    [found] = torch.autograd.grad(beside_a_large_state(p, sensitivity=sensitivity), p)
    assert found[0].item() == pytest.approx(HIDDEN, 1e-3)


@pytest.mark.slow
@pytest.mark.unsampled
def test_nor_under_a_transform(leaf):
    for transform in torch.func.jacfwd, torch.func.grad:
        found = transform(beside_a_large_state)(leaf([0.0, 0.01]).detach())
        assert found[0].item() == pytest.approx(HIDDEN, 1e-3)


def test_nor_in_odeint(leaf):
    a, k, t = leaf(0.0), leaf(0.01), leaf([0.0, 10.0]).detach()
    end = ode.odeint(lambda t, y: a * (5 * t).cos() - k * y, leaf([1e3]).detach(), t)[-1]
    assert grad(end, a) == approx([HIDDEN], 1e-3)


def test_nor_when_the_clock_is_a_state(either_path, leaf):
    a, k = leaf(0.0), leaf(0.01)

    def field(t, u):
        return torch.stack([a * (5 * u[1]).cos() - k * u[0], 1 + 0 * u[1]])

    end = ode.solve(field, leaf([1e3, 0]).detach(), (0, 10), batched=False).u_final[0]
    assert grad(end, a) == approx([HIDDEN], 1e-3)


def test_nor_a_last_layer_of_zeros(either_path, device):
    layer, k = nn.Linear(1, 1, device=device), torch.tensor(0.01, device=device, requires_grad=True)
    nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
    u0 = torch.full((3, 1), 1e3, device=device)
    end = ode.solve(lambda t, u: layer((5 * t).cos()[:, None]) - k * u, u0, (0, 10)).u_final
    assert grad(end, layer.weight) == approx([3 * HIDDEN], 1e-3)


def test_gradient_that_is_nan_raises(either_path, leaf):
    scale, u0 = leaf(2.3), leaf([1.0]).detach()

    def weibull(offset):
        field = lambda t, u: -1.5 / scale * ((t + offset) / scale) ** 0.5 * u  # noqa: E731
        return ode.solve(field, u0, (0, 2)).u_final

    with pytest.raises(ode.SolveError, match="off zero"):
        weibull(0).backward()
    assert scale.grad is None
    hazard = (2 / 2.3) ** 1.5
    assert grad(weibull(1e-12), scale) == approx([1.5 * hazard / 2.3 * math.exp(-hazard)], 1e-3)

"""Every mode through a compiled solve, against closed forms. A slow path warns, and so fails."""

import warnings

import pytest
import torch
from torch import nn

import backsweep as bs
from backsweep import ode
from backsweep.compiler import Unsupported
from backsweep.ode._compiled import _kernels
from tests.modes import MODES
from tests.per_sample.quantities import check_tape

pytestmark = pytest.mark.on_default_device

TIGHT = {"rtol": 1e-11, "atol": 1e-13}


def solved(x, w, **options):
    """A leak with a weight for its rate, refilled at a level, and a dose. Every time is varied."""
    level, refill, dose, dose_time, save, t0, t1 = w[:7]
    callbacks = [
        ode.ContinuousCallback(
            lambda t, u: u[:, 0] - level, lambda t, u: u + 9 * refill * t[:, None]
        ),
        ode.PresetTimeCallback(dose_time[None], lambda t, u, d: u + d[:, None], dose[None]),
    ]
    options = {"saveat": save[None], "callbacks": callbacks, "compile": True} | TIGHT | options
    rate = 0.7 + w[7:].view(1, 1) ** 2 / 2
    sol = ode.solve(lambda t, u: -u @ rate, x, (t0, t1), **options)
    assert sol.stats.compiled == options["compile"]
    events = sol.events
    return torch.cat([sol.ys[0, :, 0], sol.u_final[:, 0], *events.times, events.after[0, :, 0]])


def closed_form(x, w):
    level, refill, dose, dose_time, save, t0, t1, rate = w
    x, rate = x[:, 0], 0.7 + rate**2 / 2
    root = t0 + (x / level).log() / rate
    refilled = level + 9 * refill * root
    dosed = refilled * (rate * (root - dose_time)).exp() + dose
    states = (dosed * (rate * (dose_time - t)).exp() for t in (save, t1))
    return torch.cat([*states, root, dose_time + 0 * x, refilled])


def compare(mode, function, expected, x, w, tolerance=1e-6):
    def derive(function):
        torch.manual_seed(1)
        return MODES[mode](function, x, w)

    torch.testing.assert_close(derive(function), derive(expected), rtol=tolerance, atol=tolerance)


@pytest.fixture
def point(tensor):
    """Far enough from any change in the events for the modes that move it by 0.1 or so."""
    return tensor([[12.0], [14.0]], False), tensor([4.0, 3.0, 3.0, 2.4, 2.9, 0.1, 3.4, 0.3], False)


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("mode", MODES)
def test_every_mode(mode, point):
    if mode == "triple_backward":
        return compare(mode, solved, closed_form, *point, tolerance=1e-4)
    return compare(mode, solved, closed_form, *point)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["is_grads_batched", "jacfwd", "hessian"])
@pytest.mark.parametrize("solver", [ode.Rodas5P(), ode.Kvaerno5()], ids=str)
def test_stiff_solvers(solver, mode, point):
    compare(mode, lambda x, w: solved(x, w, solver=solver), closed_form, *point)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "mode",
    [
        "double_backward",
        "vectorized_hessian",
        "backward_of_is_grads_batched",
        "checkpointed_double_backward",
    ],
)
def test_eager_default_has_second_derivatives(mode, point):
    options = {"compile": False, "rtol": 1e-7, "atol": 1e-9}
    compare(mode, lambda x, w: solved(x, w, **options), closed_form, *point, tolerance=1e-3)


HESSIANS = {
    "func": lambda f, p: torch.func.hessian(f)(p),
    "autograd": lambda f, p: torch.autograd.functional.hessian(f, p, vectorize=True),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("hessian", HESSIANS)
@pytest.mark.parametrize("compile", [True, False])
def test_hessian_where_every_first_derivative_is_zero(hessian, compile, tensor):
    def final(p):
        def field(t, u):
            return torch.stack([p[0] * u[:, 1] - u[:, 0], p[1] - 30 * u[:, 1]], 1)

        return ode.solve(field, p.new_zeros(1, 2), (0, 3), compile=compile).u_final[0, 0]

    decay = tensor(-3.0, False).exp()
    mixed = (1 - decay) / 30 - (decay - decay**30) / (30 * 29)
    found = HESSIANS[hessian](final, tensor([0.0, 0.0], False))
    torch.testing.assert_close(found, mixed * (1 - torch.eye(2).to(mixed)), rtol=1e-4, atol=1e-9)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("hessian", "compile", "kinks", "has_switch"),
    [
        ("autograd", True, 1, False),
        ("autograd", True, 6, False),
        ("autograd", True, 6, True),
        ("func", True, 6, False),
        ("autograd", False, 6, True),
    ],
)
def test_hessian_through_kinks(hessian, compile, kinks, has_switch, tensor):
    """Each state rises at the rate p[0] until it is 1, and by p[1] (u - 1) faster from then on."""
    u0 = torch.linspace(0.2, 0.7, kinks, dtype=torch.float64)[None]

    def final(p):
        def field(t, u):
            slope = p[0] + p[1] * (u - 1).relu()
            return slope * (t[:, None] < p[2]) if has_switch else slope

        return ode.solve(field, u0, (0, 2), rtol=1e-7, atol=1e-9, compile=compile).u_final.sum()

    def exact(p):
        late = (p[2] if has_switch else 2) - (1 - u0) / p[0]
        return (1 + p[0] / p[1] * (p[1] * late).expm1()).sum()

    p = tensor([0.9, 0.6, 1.7], False)
    found, expected = (HESSIANS[hessian](each, p) for each in (final, exact))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_hessian_in_weights_at_a_zero_residual(tensor):
    """Every cotangent is zero there, though its derivatives are not."""
    x, w = torch.randn(3, 2, dtype=torch.float64), torch.randn(2, 2, dtype=torch.float64)

    def loss(flow):
        return lambda v: (flow(v) - flow(w)).square().sum()

    def flow(v):
        return ode.solve(lambda t, u: u @ v, x, (0, 1), compile=True, **TIGHT).u_final

    for hessian in HESSIANS.values():
        expected = hessian(loss(lambda v: x @ v.matrix_exp()), w)
        torch.testing.assert_close(hessian(loss(flow), w), expected)


@pytest.mark.slow
def test_fixed_steps_have_the_derivatives_of_the_eager_ones(tensor):
    def final(p, **options):
        bounce = ode.ContinuousCallback(lambda t, u: u - p[1], lambda t, u: 2 * u)
        options |= {"callbacks": bounce, "solver": ode.RK4(0.1)}
        return ode.solve(lambda t, u: -p[0] * u * u, p.new_ones(1), (0, 1), **options).u_final.sum()

    p = tensor([1.0, 0.7], False)
    found = torch.func.hessian(lambda p: final(p, compile=True))(p)
    torch.testing.assert_close(found, torch.func.hessian(final)(p))


@pytest.mark.slow
def test_orders_in_time_that_would_be_wrong_raise(tensor):
    def state(t, rate, solver):
        options = {"solver": solver, "compile": True}
        return ode.solve(
            lambda s, u: rate * (s.cos() - u), tensor([1.0]), (0, t), **options
        ).u_final[0]

    with pytest.raises(RuntimeError, match=r"above order 1 in the time .* stiff"):
        torch.autograd.functional.hessian(lambda t: state(t, 1e6, ode.Rodas5P()), tensor(1.0))


@pytest.mark.parametrize("mode", ["backward", "jacfwd", "vectorized_hessian"])
def test_derivative_without_a_kernel_runs_eagerly(mode, point, monkeypatch):
    def refuse(*_):
        raise Unsupported("of a test")

    monkeypatch.setattr(_kernels.SolveKernels, "_in_kernels", refuse)
    options = {"rtol": 1e-6, "atol": 1e-8}
    with pytest.warns(bs.SlowPathWarning, match="derivative .* ran eagerly, because of a test"):
        compare(mode, lambda x, w: solved(x, w, **options), closed_form, *point, tolerance=5e-3)


class Dosed(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.encode, self.options = nn.Linear(2, 3), options
        self.field = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))
        self.dose, self.time = nn.Parameter(torch.ones(1, 3)), nn.Parameter(torch.tensor([0.4]))

    def forward(self, x, **options):
        dose = ode.PresetTimeCallback(
            self.time.expand(1, len(x)), lambda t, u, d: u + d, self.dose.expand(1, len(x), 3)
        )
        options = {"callbacks": dose, "rtol": 1e-9, "atol": 1e-10} | options
        return ode.solve(lambda t, u: self.field(u), self.encode(x), (0, 1), **options).u_final


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("sensitivity", [ode.DiscreteAdjoint(), ode.InterpolatingAdjoint(True)])
def test_tape(sensitivity):
    model, x = Dosed().double(), torch.randn(5, 2, dtype=torch.float64)

    def losses(**options):
        return model(x, **options).square().sum(1)

    check_tape(model, lambda: losses(compile=True, sensitivity=sensitivity), 1e-7, oracle=losses)


@pytest.mark.parametrize("source", ["u0", "f", "saveat", None])
@pytest.mark.cpu_only
def test_clipping_sees_data_in_a_solve_that_the_samples_share(source):
    model, x = nn.Linear(2, 2), torch.rand(4, 2)
    model.register_buffer("start", torch.ones(1, 2))
    with bs.record(model) as tape:
        u0, rate = x[:1] if source == "u0" else model.start, x.mean(0) if source == "f" else 1
        saveat = x[0].sort().values if source == "saveat" else None
        sol = ode.solve(lambda t, u: rate * model(u), u0, (0, 1), saveat=saveat, compile=True)
        losses = (x * sol.ys[-1]).sum(1)
    with warnings.catch_warnings(action="ignore", category=bs.SlowPathWarning):
        if source is None:
            found = tape.clipped_sum(losses, 1e3)["bias"]
            torch.testing.assert_close(found, torch.autograd.grad(losses.sum(), model.bias)[0])
        else:
            with pytest.raises(ValueError, match="coupled"):
                tape.clipped_sum(losses, 1.0)

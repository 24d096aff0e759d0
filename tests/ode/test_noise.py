"""Stochastic equations, against closed forms on the solver's own Brownian path."""

import math

import pytest
import torch

import backsweep as bs
from backsweep import ode
from backsweep.ode._solvers._brownian import normals, split_mix
from tests.modes import MODES


def seeded(f, g, u0, span, solver, **options):
    generator = torch.Generator().manual_seed(3)
    return ode.solve(f, u0, span, noise=g, solver=solver, generator=generator, **options)


def brownian(like, dt, span=(0, 1), **options):
    """Return the solution that is the path itself."""
    u0, solver = torch.zeros_like(like), ode.EulerMaruyama(dt)
    return seeded(lambda t, u: 0 * u, lambda t, u: 0 * u + 1, u0, span, solver, **options)


def stop_at(*times):
    return ode.PresetTimeCallback(list(times), lambda t, u: u)


def test_published_outputs_of_split_mix():
    found = split_mix(torch.tensor(1234567), torch.arange(1, 4)).tolist()
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [each % 2**64 for each in found] == published


def test_draws_are_independent_and_normal():
    draws = normals(torch.arange(50_000)[:, None], 5, torch.float64)
    torch.testing.assert_close(draws.T.cov(), torch.eye(5).double(), rtol=0, atol=0.02)
    levels = torch.special.ndtr(draws.flatten().sort()[0])
    assert (levels - torch.linspace(0, 1, len(levels))).abs().max() < 1.7 / len(levels) ** 0.5


def test_the_path_has_brownian_covariance_at_stops_too(tensor, either_path):
    zeros, times = tensor(0.0, False).expand(20_000), [0.1, 0.15, 0.5, 0.8, 0.9]
    path = brownian(zeros, 0.5, (0, 0.9), saveat=times, callbacks=stop_at(0.1, 0.15, 0.8))
    at = tensor(times, False)
    torch.testing.assert_close(path.ys.cov(), at.minimum(at[:, None]), rtol=0.05, atol=0.004)
    assert path.stats.accepted.eq(5).all()


def test_stops_and_crossings_leave_the_grid_as_it_was(tensor, either_path):
    zeros, saves = tensor(0.0, False).expand(7, 3), [0.1, 0.3, 0.7, 1]
    callbacks = [stop_at(0, 0.13, 0.17, 0.3, 0.3), ode.ContinuousCallback(lambda t, u: u - 0.1)]
    refined = brownian(zeros, 0.1, saveat=saves, callbacks=callbacks)
    assert refined.events.fired.any()
    torch.testing.assert_close(refined.ys, brownian(zeros, 0.1, saveat=saves).ys)


@pytest.mark.cpu_only
@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("solver", [ode.EulerMaruyama, ode.Milstein, ode.Heun])
def test_a_seed_gives_one_path_eager_compiled_and_in_float32(solver):
    def final(dtype, compile):
        u0, options = torch.ones(20, 3, dtype=dtype), {"callbacks": stop_at(0.33)}
        sol = seeded(
            lambda t, u: -u,
            lambda t, u: u.cos(),
            u0,
            (0, 1),
            solver(0.1),
            compile=compile,
            **options,
        )
        assert sol.stats.compiled == compile
        return sol.u_final

    expected = final(torch.float64, False)
    torch.testing.assert_close(final(torch.float64, True), expected, rtol=1e-12, atol=1e-12)
    torch.testing.assert_close(final(torch.float32, True).double(), expected, rtol=1e-4, atol=1e-4)


def test_the_default_generator_gives_new_paths():
    def final():
        options = {"noise": lambda t, u: u, "solver": ode.EulerMaruyama(0.5)}
        return ode.solve(lambda t, u: u, torch.ones(3), (0, 1), **options).u_final

    first, second, again = (
        (torch.manual_seed(0), final())[1],
        final(),
        (torch.manual_seed(0), final())[1],
    )
    assert torch.equal(first, again)
    assert len({*first.tolist(), *second.tolist()}) == 6


def geometric(solver, x, mu, sigma, w, elapsed=1.0):
    return x * ((mu - sigma**2 / 2 * (solver is not ode.Heun)) * elapsed + sigma * w).exp()


@pytest.mark.parametrize("span", [(0, 1), (1, 0)])
@pytest.mark.parametrize(
    ("solver", "order"), [(ode.EulerMaruyama, 0.5), (ode.Milstein, 1), (ode.Heun, 1)]
)
def test_strong_orders(solver, order, span, tensor):
    ones, mu, errors = tensor(1.0, False).expand(2000), 0.2, []
    for dt in 2**-4, 2**-7:
        found = seeded(lambda t, u: mu * u, lambda t, u: 0.8 * u, ones, span, solver(dt)).u_final
        path = brownian(ones, dt, span).u_final
        errors.append(
            (found - geometric(solver, ones, mu * (span[1] - span[0]), 0.8, path)).abs().mean()
        )
    assert math.log2(errors[0] / errors[1]) / 3 == pytest.approx(order, abs=0.1)


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("solver", "tolerance"), [(ode.EulerMaruyama, 3e-2), (ode.Milstein, 5e-4), (ode.Heun, 5e-4)]
)
def test_gradients_converge_to_the_closed_form(solver, tolerance, tensor):
    inputs = x, mu, sigma = [tensor(each) for each in ([1.0, 2, 3], [0.3, 0, -1], [0.5, 0, 0.2])]
    sol = seeded(lambda t, u: mu * u, lambda t, u: sigma * u, x, (0, 1), solver(1e-4), compile=True)
    exact = geometric(solver, x, mu, sigma, brownian(x, 1e-4, compile=True).u_final)
    pairs = ((y, *torch.autograd.grad(y.sum(), inputs)) for y in (sol.u_final, exact))
    torch.testing.assert_close(*pairs, rtol=tolerance, atol=tolerance)


DT = 0.25


def dosed(solver, x, w, **options):
    """Geometric motion, with a dose at the middle."""
    dose = ode.PresetTimeCallback([0.5], lambda t, u: u + w[2])
    functions = lambda t, u: w[0] * u, lambda t, u: w[1] * u
    return seeded(*functions, x, (0, 1), solver(DT), callbacks=dose, **options).u_final.flatten()


def by_hand(solver, x, w, path):
    for number, change in enumerate(path.diff(dim=0)):
        linear = w[0] * DT + w[1] * change
        second = {ode.Milstein: w[1] ** 2 * (change**2 - DT) / 2, ode.Heun: linear**2 / 2}
        x = x * (1 + linear + second.get(solver, 0)) + w[2] * (number == 1)
    return x.flatten()


def compare(mode, solver, tensor, **options):
    point = tensor([[1.0, 0], [2, -1]], False), tensor([0.3, 0.7, 0.5], False)
    path = brownian(point[0], DT, saveat=torch.arange(5) * DT).ys
    found, expected = (
        (torch.manual_seed(1), MODES[mode](each, *point))[1]
        for each in (lambda *x: dosed(solver, *x, **options), lambda *x: by_hand(solver, *x, path))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.cpu_only
@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("mode", "solver"),
    [
        ("backward", ode.EulerMaruyama),
        ("backward", ode.Heun),
        *((mode, ode.Milstein) for mode in ("inference_mode", "backward", "is_grads_batched")),
        *((mode, ode.Milstein) for mode in ("dual_tensors", "jacrev", "jacfwd", "hessian")),
        *((mode, ode.Milstein) for mode in ("double_backward", "checkpointed")),
    ],
)
def test_modes(mode, solver, tensor, either_path):
    compare(mode, solver, tensor)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_follows_its_randomness(randomness, tensor, either_path):
    def final(sigma):
        functions = lambda t, u: 0 * u, lambda t, u: sigma + 0 * u
        return seeded(*functions, tensor([0.0], False), (0, 1), ode.Heun(0.5)).u_final[0]

    slopes, values = torch.vmap(torch.func.grad_and_value(final), randomness=randomness)(
        tensor([1, 2], False)
    )
    torch.testing.assert_close(slopes * tensor([1, 2], False), values)
    assert torch.isclose(*slopes) == (randomness == "same")


def test_checkpoints_repeat_the_path(tensor, either_path):
    def gradient(sensitivity):
        sigma, options = tensor(0.5), {"sensitivity": sensitivity, "callbacks": stop_at(0.333)}
        functions = lambda t, u: -u, lambda t, u: sigma * u.cos()
        sol = seeded(*functions, tensor([1, 2], False), (0, 1), ode.EulerMaruyama(0.01), **options)
        return torch.autograd.grad(sol.u_final.sum(), sigma)

    torch.testing.assert_close(*map(gradient, (ode.DiscreteAdjoint(4), ode.Backprop())))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("solver", [ode.EulerMaruyama, ode.Heun])
def test_times_of_crossings_and_stops_have_the_derivative_at_a_fixed_seed(
    solver, tensor, either_path
):
    def final(w):
        level, time, end, save = w
        callbacks = [
            ode.ContinuousCallback(lambda t, u: u - level, lambda t, u: u / 3, direction=1),
            ode.PresetTimeCallback(torch.stack([time, time + 0.02]), lambda t, u: 0.9 * u + t / 9),
        ]
        functions = lambda t, u: 2 - u, lambda t, u: 0.3 * u
        options = {"callbacks": callbacks, "saveat": save[None]}
        sol = seeded(*functions, w.new_full((3,), 0.5), (0, end), solver(0.1), **options)
        assert (sol.events.callback == 0).any(0).all()
        return sol.u_final + sol.ys[0] + sol.events.times.sum(0)

    assert torch.autograd.gradcheck(final, tensor([1.0, 0.43, 1.06, 0.77]), fast_mode=True)


def test_a_crossing_on_the_grid_moves_along_the_step_before(tensor, either_path):
    def final(time):
        double = ode.ContinuousCallback(lambda t, u: t - time, lambda t, u: 2 * u)
        return brownian(time.expand(2), 0.25, callbacks=double).u_final

    time = tensor(0.5)
    [gradient] = torch.autograd.grad(final(time).sum(), time)
    torch.testing.assert_close(gradient, (final(time) - final(time - 0.01)).sum() / 0.01)


def test_general_noise_on_a_nested_complex_state(tensor, either_path):
    mixing = tensor([[1, 0, 2], [0, -1, 1]], False)
    u0 = {"x": tensor(0.0, False).expand(5, 2), "z": tensor(0.0, False).expand(5) * 1j}

    def g(t, u):
        return {"x": mixing.expand(5, 2, 3), "z": 1j * mixing[0].expand(5, 3)}

    def f(t, u):
        return {name: 0 * each for name, each in u.items()}

    sol = seeded(f, g, u0, (0, 1), ode.EulerMaruyama(0.25), dense=True)
    path = brownian(mixing.new_zeros(5, 3), 0.25, saveat=[0.6]).ys[0] @ mixing.T
    torch.testing.assert_close(sol(0.6), {"x": path, "z": 1j * path[:, 0]})


def test_rows_that_mix_keep_motions_of_their_own():
    def f(t, u):
        return u.mean(0) - u

    sol = seeded(f, lambda t, u: u.new_ones(4000, 1), torch.zeros(4000), (0, 1), ode.Milstein(1))
    assert sol.u_final.var().item() == pytest.approx(1, abs=0.08)


def test_a_start_on_a_noisy_condition_is_no_crossing(tensor, either_path):
    zero = ode.ContinuousCallback(lambda t, u: u)
    functions = lambda t, u: 0 * u + 1, lambda t, u: 0 * u + 9
    u0, saves = tensor(0.0, False).expand(30), torch.arange(1, 5) / 4
    sol = seeded(*functions, u0, (0, 1), ode.EulerMaruyama(0.25), callbacks=zero, saveat=saves)
    assert torch.equal(sol.events.valid.sum(0), (sol.ys.sign().diff(dim=0) != 0).sum(0))


@pytest.mark.slow
@pytest.mark.cpu_only
def test_side_effects_of_the_noise_are_seen():
    calls = []

    def g(t, u):
        calls.append(1)
        return u

    with pytest.warns(bs.SlowPathWarning, match="calls"):
        seeded(lambda t, u: u, g, torch.ones(2), (0, 1), ode.Heun(0.5), compile=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": lambda t, u: u[:, 0]}, r"shape \[2\] for a state of shape \[2, 3\].*ones_like"),
        ({"noise": lambda t, u: 0.1}, "returned a float"),
        ({"noise": 0.1}, "must be a function"),
        ({"noise": lambda t, u: u.new_ones(2, 3, 2), "solver": ode.Milstein(0.1)}, "EulerMaruyama"),
        ({"solver": ode.Tsit5()}, r"the solver is Tsit5\(\). Pass solver=bs.ode.EulerMaruyama"),
        ({"solver": ode.RK4(0.1)}, "EulerMaruyama"),
        ({"sensitivity": ode.InterpolatingAdjoint()}, r"DiscreteAdjoint\(checkpoints=16\)"),
        ({"sensitivity": ode.BacksolveAdjoint()}, "no continuous adjoint"),
        ({"generator": 0}, "manual_seed"),
        ({"noise": None, "generator": torch.Generator()}, "which was not given"),
        ({"span": (torch.tensor(0.0, requires_grad=True), 1)}, "t0 has no derivative"),
        ({"span": (0, torch.tensor(1.0, requires_grad=True))}, "multiple of dt"),
        ({"callbacks": stop_at(0.55, torch.tensor(0.55, requires_grad=True))}, "tie with another"),
    ],
)
def test_bad_arguments_draw_nothing(options, message):
    state = torch.get_rng_state()
    defaults = {"span": (0, 1), "noise": lambda t, u: u, "solver": ode.EulerMaruyama(0.1)}
    with pytest.raises((TypeError, ValueError), match=message):
        ode.solve(lambda t, u: u, torch.ones(2, 3), **defaults | options)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.cpu_only)])
def test_a_trained_jump_needs_a_stop(compile, tensor):
    time, u0 = tensor(0.43), tensor([0.0, 0.0], False)
    held = ode.Interpolation(torch.stack([0 * time, time]), tensor([2.0, 0.0], False), "hold")

    def slope(f, **options):
        options |= {"solver": ode.EulerMaruyama(0.1), "compile": compile}
        sol = seeded(f, lambda t, u: 0 * u + 0.3, u0, (0, 1), **options)
        return torch.autograd.grad(sol.u_final.mean(), time)[0].item()

    def compared(t, u):
        return 2 * (t < time) + 0 * u

    for stops in [], [tensor(0.27)], [tensor(0.43)], [time / 2]:
        with pytest.raises(ValueError, match="PresetTimeCallback"):
            slope(compared, callbacks=stop_at(*stops) if stops else ())
    lagged = stop_at(tensor(0.11), time + 0.2)
    assert slope(lambda t, u: compared(t - 0.2, u), callbacks=lagged) == pytest.approx(2)
    assert slope(compared, callbacks=stop_at(time)) == pytest.approx(2)
    scaled = slope(lambda t, u: 2 * (3 * (time - t) / 2 > 0) + 0 * u, callbacks=stop_at(time))
    assert scaled == pytest.approx(2)
    for repeated in (
        lambda t, u: compared(t % 0.5, u),
        lambda t, u: compared(t - 0.5 * (2 * t).floor(), u),
        lambda t, u: compared((t - 0.86).abs(), u),
        lambda t, u: (t % 0.5 - time).sign() + 0 * u,
    ):
        with pytest.raises(ValueError, match="more than once"):
            slope(repeated, callbacks=stop_at(time))
    assert slope(lambda t, u: held(t)) == pytest.approx(2)

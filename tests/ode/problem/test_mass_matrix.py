"""`mass_matrix=`, against closed forms. `test_published_values.py` has the published problems."""

import math

import pytest
import torch

from backsweep import ode
from backsweep.ode import Status

SOLVERS = [ode.Rodas5P(), ode.Kvaerno5()]
SEMI_EXPLICIT = [[1, 0], [0, 0]]


def gradients(outputs, inputs):
    weights = torch.arange(1, len(outputs) + 1).to(outputs).cos()
    return torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)


def assert_same(found, expected, inputs, tolerance=1e-4):
    pair = ([each, *gradients(each, inputs)] for each in (found, expected))
    torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance / 100)


def cubic(gain):
    """`y' = -z`, where `z = gain y` solves an equation that is not linear."""

    def field(t, u):
        y, z = u.unbind(-1)
        return torch.stack([-z, z**3 + z - (gain * y) ** 3 - gain * y], -1)

    return field


def test_a_matrix_that_may_be_singular_is_refused():
    stray = torch.tensor([[1e-6 + 1e-12, -1e-6], [-1e-6, 1e-6]])
    with pytest.raises(ValueError, match="Build it in float64"):
        ode.solve(
            lambda t, u: -u, torch.ones(1, 2), (0, 1), mass_matrix=stray, solver=ode.Rodas5P()
        )


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_start_and_affects_are_made_consistent(solver, sensitivity, either_path, tensor):
    if solver == SOLVERS[1] and sensitivity not in (
        ode.DiscreteAdjoint(),
        ode.InterpolatingAdjoint(),
    ):
        pytest.skip("These differ only in what the solvers share.")
    inputs = y0, guess, gain, level, dose, when = [
        *map(tensor, ([1.0, 1.2], 0.0, 0.7, 0.6, 0.5, 0.9))
    ]
    callbacks = [
        ode.ContinuousCallback(
            lambda t, u: u[:, 1] - level, lambda t, u: u * u.new_tensor([2, -5])
        ),
        ode.PresetTimeCallback([when], lambda t, u: u + dose),
    ]
    options = {"solver": solver, "sensitivity": sensitivity, "mass_matrix": SEMI_EXPLICIT}
    u0 = torch.stack([y0, guess.expand(2)], 1)
    sol = ode.solve(
        cubic(gain), u0, (0, 1), saveat=[0, 0.8], callbacks=callbacks, rtol=1e-6, **options
    )
    found = [*sol.ys[:, :, 1], sol.events.times[0], *sol.events.after[:, :, 1], sol.u_final[:, 1]]

    z0 = gain * y0
    dosed = 2 * z0 * (-gain * when).exp() + gain * dose
    expected = [z0, 2 * z0 * (-0.8 * gain).exp(), (z0 / level).log() / gain, 2 * level + 0 * z0]
    expected += [dosed, dosed * (gain * (when - 1)).exp()]
    assert_same(torch.cat(found), torch.cat(expected), inputs)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "matrix",
    [
        [[2, 1], [1, 3]],
        [[1, -1], [-1, 1]],
        [[0, 0], [2, 0]],
        [[1e-12, 0], [0, 1]],
        [[0, 0], [0, 0]],
    ],
    ids=["regular", "dependent rows", "permuted", "tiny", "zero"],
)
def test_any_matrix(matrix, either_path, tensor):
    """`M (u - p)' = p - u`, for `p = sin(a t)`, keeps to `p` whatever `M` is. It runs backwards."""
    mass, a = tensor(matrix, False), tensor([0.5, 1.5])
    inputs = a, t0, t1 = a, tensor(-0.3), tensor(-1.1)

    def field(t, u):
        pull = u - (a * t).sin()
        return mass @ (a * (a * t).cos()) + pull + 0.25 * pull.flip(0)

    options = {"solver": ode.Rodas5P(), "mass_matrix": mass, "batched": False, "rtol": 1e-6}
    sol = ode.solve(field, (a * t0).sin(), (t0, t1), **options)
    assert_same(sol.u_final, (a * t1).sin(), inputs)


@pytest.mark.quick_cases(1)
def test_algebraic_state_that_jumps_at_a_switch(either_path, tensor):
    inputs = when, height = tensor(0.4), tensor(2.0)

    def field(t, u):
        return {"y": u["z"], "z": height * (t > when) + u["y"] - u["z"]}

    u0 = {"y": tensor([0.0], False), "z": tensor([0.0], False)}
    sol = ode.solve(field, u0, (0, 1), solver=ode.Rodas5P(), mass_matrix=SEMI_EXPLICIT)
    z = height * (1 - when).exp()
    assert_same(
        torch.cat([sol.u_final["y"], sol.u_final["z"]]), torch.stack([z - height, z]), inputs
    )


@pytest.mark.slow
def test_second_derivatives_through_an_event(either_path, tensor):
    def final(p):
        double = ode.ContinuousCallback(lambda t, u: u[1] - p[1], lambda t, u: 2 * u)
        options = {
            "callbacks": double,
            "mass_matrix": SEMI_EXPLICIT,
            "batched": False,
            "rtol": 1e-7,
        }
        sol = ode.solve(cubic(p[0]), p.new_ones(2), (0, 0.4), solver=ode.Rodas5P(), **options)
        return sol.u_final[1] * sol.events.times[0]

    def exact(p):
        return 2 * (-0.4 * p[0]).exp() * (p[0] / p[1]).log()

    found, expected = (
        torch.autograd.functional.hessian(f, tensor([0.7, 0.6])) for f in (final, exact)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_order_in_the_algebraic_state(solver, tensor):
    def error(steps):
        options = {"first_step": 1 / steps, "max_step": 1 / steps, "atol": 1e3, "rtol": 0}
        options |= {"solver": solver, "mass_matrix": SEMI_EXPLICIT, "batched": False}
        sol = ode.solve(cubic(1.0), tensor([1.0, 1.0], False), (0, 1), **options)
        assert sol.stats.steps == steps
        return abs(sol.u_final[1].item() - math.exp(-1))

    assert math.log2(error(12) / error(24)) > 4.5


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_hard_guesses(dtype, either_path, device):
    """A diode from far on either side, and a square root from zero, where its equation is flat."""
    supply = torch.tensor([5.0, 5.0], dtype=dtype, device=device)

    def field(t, u):
        v, root = u.unbind(1)
        return torch.stack([(supply - v) / 1e3 - 1e-12 * (v / 0.026).expm1(), root**2 - supply], 1)

    u0 = supply.new_tensor([[0, 0], [2, 1e3]])
    u = ode.solve(field, u0, (0, 1), solver=ode.Rodas5P(), mass_matrix=torch.zeros(2, 2)).u_final
    v = 0.026 * ((5 - u[:, 0]) * 1e9).log1p()
    torch.testing.assert_close(u, torch.stack([v, supply.sqrt()], 1), rtol=1e-5, atol=0)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("at", ["start", "affect"])
def test_sample_without_a_consistent_state(at, either_path, tensor):
    scale = tensor(1.0)

    def field(t, u):
        y, a, b = u.unbind(1)
        return torch.stack([-y, a - 5, b * b - scale * y], 1)

    def solve(**options):
        signs = tensor([1.0, -1.0, 1.0], False)[:, None]
        flip = ode.PresetTimeCallback([0.5], lambda t, u: u * signs if at == "affect" else u)
        u0 = torch.ones(3, 3).to(signs) * (signs if at == "start" else 1)
        options |= {"solver": ode.Rodas5P(), "mass_matrix": torch.diag(torch.tensor([1, 0, 0]))}
        return ode.solve(field, u0, (0, 1), callbacks=flip, **options)

    time = {"start": "0:", "affect": r"0.5, .* callbacks\[0\]"}[at]
    with pytest.raises(
        ode.SolveError, match=f"Sample 1 failed at t = {time}.* equation in row 2 of f"
    ):
        solve()
    sol = solve(throw=False)
    assert sol.status.tolist() == [Status.OK, Status.INCONSISTENT, Status.OK]
    assert_same(sol.u_final[::2, 2], (scale / math.e).sqrt().expand(2), [scale])


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("is_hidden", [False, True])
@pytest.mark.parametrize("y0", [0.0, 0.3])
def test_higher_index(is_hidden, y0, either_path, tensor):
    """`y' = z` and `0 = y - sin t`. In other coordinates, rounding hides the singularity."""
    change = tensor([[0.3, 0.7], [-0.9, 0.1]] if is_hidden else [[1, 0], [0, 1]], False)

    def field(t, u):
        y, z = change @ u
        return torch.stack([z, y - t.sin()])

    options = {"mass_matrix": tensor(SEMI_EXPLICIT, False) @ change, "batched": False}
    u0 = torch.linalg.solve(change, tensor([y0, 1.0], False))
    with pytest.raises(ode.SolveError, match=r"t = 0: .* index is above 1\. Differentiate"):
        ode.solve(field, u0, (0, 1), solver=ode.Rodas5P(), **options)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": ode.Tsit5()}, "Tsit5 is explicit. Pass solver=bs.ode.Rodas5P"),
        ({"mass_matrix": [1, 0]}, r"\[2, 2\].* torch.diag"),
        ({"mass_matrix": torch.ones(3, 2, 2)}, "The samples share it"),
        ({"mass_matrix": [[1, 0], [0, math.nan]]}, "must be finite"),
        ({"mass_matrix": torch.eye(2, requires_grad=True)}, "divide its equation"),
    ],
)
def test_bad_matrices(options, message, compile, device):
    options = {"solver": ode.Rodas5P(), "mass_matrix": SEMI_EXPLICIT, "compile": compile} | options
    with pytest.raises(ValueError, match=message):
        ode.solve(lambda t, u: -u, torch.ones(3, 2, device=device), (0, 1), **options)


def test_matrix_under_a_transform_is_a_constant_or_raises(tensor):
    def final(rate, mass):
        options = {"solver": ode.Rodas5P(), "mass_matrix": mass * torch.eye(1).to(rate)}
        return ode.solve(lambda t, u: -rate * u, rate.new_ones(1), (0, 1), **options).u_final[0]

    rate, mass = tensor(1.0, False), tensor(2.0, False)
    assert torch.func.grad(final)(rate, mass).item() == pytest.approx(-math.exp(-0.5) / 2, 1e-4)
    for transform in torch.func.grad, torch.func.jacfwd:
        with pytest.raises(ValueError, match="mass_matrix is a constant"):
            transform(final, 1)(rate, mass)


def test_rows_that_mix_are_refused(device):
    options = {"solver": ode.Rodas5P(), "mass_matrix": SEMI_EXPLICIT}
    with pytest.raises(ValueError, match=r"its own mass_matrix, but f mixes .* batched=False"):
        ode.solve(lambda t, u: u.mean(0) - u, torch.ones(3, 2, device=device), (0, 1), **options)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("direction", [0, 1, -1])
def test_switch_that_carries_an_algebraic_state_over_a_threshold(direction, either_path, tensor):
    onset = tensor(1.0)

    def field(t, u):
        return torch.stack([-u[0], u[1] - 5 * (t > onset)])

    alarm = ode.ContinuousCallback(lambda t, u: u[1] - 2.5, None, direction, terminal=True)
    options = {"solver": ode.Rodas5P(), "mass_matrix": SEMI_EXPLICIT, "batched": False}
    sol = ode.solve(field, tensor([1.0, 0.0], False), (0, 3), callbacks=alarm, **options)
    end = onset if direction >= 0 else 3 + 0 * onset
    assert_same(torch.stack([sol.t_final, sol.u_final[0]]), torch.stack([end, (-end).exp()]), onset)


AMPLIFIERS = {"clamp": lambda x: x.clamp(-0.5, 0.5), "tanh": lambda x: 5 * x.tanh()}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("name", "gain", "start"),
    [("clamp", 1e3, 1.0), ("clamp", 1e3, 0.3), ("clamp", 1e5, 1.0), ("tanh", 1e5, 0.3)],
)
def test_follower_whose_guess_saturates_it(name, gain, start, dtype, either_path, tensor):
    def field(t, u):
        return torch.stack([-u[0], u[1] - AMPLIFIERS[name](gain * (u[0] - u[1]))])

    options = {"solver": ode.Rodas5P(), "mass_matrix": SEMI_EXPLICIT, "batched": False}
    u0 = tensor([start, 0.0], False).to(dtype)
    sol = ode.solve(field, u0, (0, 2), saveat=[0, 2], max_steps=300, **options)
    expected = [min(0.5, x * gain / (1 + gain)) for x in (start, start * math.exp(-2))]
    assert sol.ys[:, 1].tolist() == pytest.approx(expected, rel=1e-4)

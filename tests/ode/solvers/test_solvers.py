import dataclasses
import math

import pytest
import torch

from backsweep import ode

ADAPTIVE = {ode.Tsit5: 5, ode.Dopri5: 5, ode.Bosh3: 3, ode.Kvaerno5: 5, ode.Rodas5P: 5}
STIFF = ode.Rodas5P(), ode.Kvaerno5()
FIXED = {ode.Euler: 1, ode.Heun: 2, ode.RK4: 4}
SOLVERS = [*(kind() for kind in ADAPTIVE), *(kind(0.1) for kind in FIXED)]


def riccati(t, y):
    return -(y**2) * t.cos()


def exact(t, y0=1.0):
    return 1 / (1 / y0 + t.sin())


@pytest.mark.parametrize(("kind", "order"), (ADAPTIVE | FIXED).items())
@pytest.mark.parametrize("between_steps", [False, True])
def test_order_of_convergence(kind, order, between_steps, tensor):
    def error(steps):
        h = 2 / steps
        times = h * (torch.arange(steps).double() + (0.37 if between_steps else 1))
        options = {"solver": kind(h)} if kind in FIXED else {"solver": kind(), "atol": 1e3}
        options |= {"saveat": times, "first_step": h, "max_step": h}
        sol = ode.solve(riccati, tensor([1.0], False), (0, 2), **options)
        assert sol.stats.steps.item() == steps
        return (sol.ys[:, 0].cpu() - exact(times)).abs().max()

    assert order - 0.3 < math.log2(error(32) / error(64)) < order + 1.1


@pytest.mark.parametrize("kind", [*ADAPTIVE, ode.Dopri8])
@pytest.mark.parametrize("rtol", [1e-4, 1e-8])
def test_tolerance_is_met_by_each_sample(kind, rtol, tensor):
    y0, times = tensor([0.1, 0.5, 0.8], False), tensor([0.0, 0.3, 1.7, 2.0, 3.0], False)
    sol = ode.solve(riccati, y0, (0, 3), saveat=times, solver=kind(), rtol=rtol, atol=0)
    torch.testing.assert_close(sol.ys, exact(times[:, None], y0), rtol=20 * rtol, atol=0)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: type(solver).__name__)
@pytest.mark.unsampled
def test_gradient_is_that_of_the_steps_taken(solver, tensor):
    def outputs(u0, rate, level, dose_time, dose, t0, t1, save):
        callbacks = [
            ode.PresetTimeCallback([dose_time], lambda t, u, d: u + d * t[:, None], [dose]),
            ode.ContinuousCallback(
                lambda t, u: u[:, 0] - level * t, lambda t, u: u.flip(1) + t[:, None]
            ),
        ]
        if not hasattr(solver, "dt"):  # Freeze the steps for finite differences too.
            callbacks.append(ode.PresetTimeCallback([n / 10 for n in range(10)], lambda t, u: u))
        sol = ode.solve(
            lambda t, u: -rate * u.flip(1) * t[:, None].cos(),
            u0,
            (t0, t1),
            saveat=[save],
            callbacks=callbacks,
            solver=solver,
            first_step=0.1,
            max_step=0.1,
            atol=1e3,
        )
        return sol.ys, sol.u_final, sol.events.times, sol.events.before, sol.events.after

    inputs = [[0.5, 1.0], [0.3, 0.9]], 0.8, 0.4, 0.73, 0.2, 0.01, 0.97, 0.55
    assert torch.autograd.gradcheck(
        outputs, [*map(tensor, inputs)], rtol=1e-6, atol=1e-7, fast_mode=True
    )


def test_a_sample_does_not_depend_on_its_batch(tensor):
    rates, y0 = tensor([0.1, 30.0, 3.0], False), tensor([1.0, 2.0, 3.0], False)

    def run(rows):
        return ode.solve(lambda t, y: (rates[rows] * t).sin() * y, y0[rows], (0, 2))

    whole = run(slice(None))
    assert len(whole.stats.steps.unique()) == 3
    for row in range(3):
        alone = run(slice(row, row + 1))
        assert alone.stats.steps == whole.stats.steps[row]
        torch.testing.assert_close(alone.u_final[0], whole.u_final[row], rtol=1e-9, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("solver", STIFF, ids=str)
def test_robertson(solver, dtype, device):
    def kinetics(t, y):
        a, b, c = y.unbind(1)
        first, second, third = 0.04 * a, 3e7 * b * b, 1e4 * b * c
        return torch.stack([third - first, first - second - third, second], 1)

    y0 = torch.tensor([[1.0, 0, 0]], dtype=dtype, device=device)
    options = {"saveat": [0.4, 40, 4e5], "solver": solver, "rtol": 1e-5, "atol": 1e-11}
    sol = ode.solve(kinetics, y0, (0, 4e5), **options)
    # From SciPy's Radau at rtol 1e-12.
    expected = [
        [0.98517211, 3.3863954e-05, 0.014794022],
        [0.71582707, 9.1855348e-06, 0.28416375],
        [0.0049382745, 1.9849941e-08, 0.99506171],
    ]
    torch.testing.assert_close(sol.ys[:, 0], y0.new_tensor(expected), rtol=2e-4, atol=0)
    assert sol.stats.steps < 400


@pytest.mark.parametrize("solver", STIFF, ids=str)
def test_stiff_saves_between_steps(solver, tensor):
    """The steps' ends are nearly exact whatever their length, so they cannot control the saves."""
    times = torch.linspace(0, 10, 101).to(tensor(0.0))
    options = {"saveat": times, "solver": solver, "rtol": 1e-5, "atol": 1e-5}
    sol = ode.solve(lambda t, y: -1e6 * (y - t.sin()) + t.cos(), tensor([0.0]), (0, 10), **options)
    torch.testing.assert_close(sol.ys[:, 0], times.sin(), rtol=0, atol=1e-4)


def test_own_spans_and_saves_in_both_directions(sensitivity, tensor):
    t0, t1, y0 = tensor([0.0, 2.0, 1.0]), tensor([1.5, 0.5, 1.0]), tensor([1.0, 0.4, 0.7])
    times = tensor([[0.0, 1.9, math.nan], [math.nan, 1.0, 1.0], [1.2, 0.5, math.nan]])
    options = {"saveat": times, "sensitivity": sensitivity, "rtol": 1e-10, "atol": 1e-12}
    sol = ode.solve(riccati, y0, (t0, t1), **options)
    assert torch.equal(sol.valid, ~times.isnan())
    assert torch.equal(sol.t_final, t1)

    def at(t):
        return 1 / (1 / y0 + t.sin() - t0.sin())

    found = torch.cat([sol.ys, sol.u_final[None], sol.t_final[None]])
    expected = torch.cat([at(times.nan_to_num()) * sol.valid, at(t1)[None], t1[None]])
    weights, inputs = torch.randn_like(found), (t0, t1, y0, times)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(each, inputs, weights) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=1e-7)


def test_nested_state_and_tolerances(sensitivity, device):
    u0 = {"a": torch.randn(2, 3, 4, device=device), "b": (torch.randn(2, device=device) * 1e-6,)}
    leaves = [u0["a"].requires_grad_(), u0["b"][0].requires_grad_()]

    def field(t, u):
        assert (t.shape, t.dtype) == ((2,), torch.float32)
        return {"b": (-3 * u["b"][0],), "a": 0 * u["a"]}

    atol = {"a": 1e-6, "b": (1e-13,)}
    sol = ode.solve(field, u0, (0, 1), saveat=[0.5, 1], atol=atol, sensitivity=sensitivity)
    assert sol.ys["a"].shape == (2, 2, 3, 4)
    assert sol.events.before["a"].shape == (0, 2, 3, 4)
    torch.testing.assert_close(sol.u_final["b"][0], leaves[1] * math.exp(-3), rtol=1e-4, atol=0)
    (sol.ys["a"].sum() + sol.u_final["b"][0].sum()).backward()
    assert leaves[0].grad.eq(2).all()
    assert leaves[1].grad.tolist() == pytest.approx([math.exp(-3)] * 2, rel=1e-3)


def test_fixed_steps_never_ask_for_the_field_at_the_end(tensor):
    sol = ode.solve(lambda t, y: (3 - y) / (1 - t), tensor([0.0]), (0, 1), solver=ode.Euler(0.1))
    assert sol.u_final.item() == pytest.approx(3)


def test_one_synchronisation_a_step(device, monkeypatch):
    reads = []
    for name in ("tolist", "item", "__bool__", "__int__", "__float__", "__index__", "nonzero"):
        method = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, f=method: reads.append(f) or f(x))

    def count(solver, end):
        reads.clear()
        callbacks = [
            ode.ContinuousCallback(lambda t, u: u[:, 0], lambda t, u: -u),
            ode.PeriodicCallback(1.0, lambda t, u: 1.1 * u),
        ]
        u0 = torch.ones(1, 2, device=device)
        signs = u0.new_tensor([1, -1])
        sol = ode.solve(
            lambda t, u: u.flip(1) * signs, u0, (0, end), callbacks=callbacks, solver=solver
        )
        return len(reads), sol.stats.steps.item()

    for solver in ode.Tsit5(), *STIFF:
        (few_reads, few_steps), (many_reads, many_steps) = count(solver, 2.5), count(solver, 12.5)
        assert many_reads - few_reads <= many_steps - few_steps


def test_dopri8_has_order_8_at_and_between_its_steps(tensor):
    def error(steps, share):
        times, h = (torch.arange(steps).double() + share) * 4 / steps, 4 / steps
        options = {"saveat": times, "first_step": h, "max_step": h, "atol": 1e3}
        sol = ode.solve(
            lambda t, y: y, tensor([1.0], False), (0, 4), solver=ode.Dopri8(), **options
        )
        return (sol.ys[:, 0].cpu() / times.exp() - 1).abs().max()

    for share in 0.37, 1:
        assert 7.5 < math.log2(error(4, share) / error(8, share)) < 9.5


def test_dataclass_state(tensor):
    @dataclasses.dataclass(frozen=True)
    class Oscillator:
        x: torch.Tensor
        v: torch.Tensor

    x0 = tensor([1.0, 2.0])
    kick = ode.PresetTimeCallback([1], lambda t, u: dataclasses.replace(u, v=u.v + 1))
    options = {"callbacks": kick, "atol": Oscillator(1e-9, 1e-8), "rtol": 1e-8}
    sol = ode.solve(lambda t, u: Oscillator(u.v, -u.x), Oscillator(x0, 0 * x0), (0, 2), **options)
    torch.testing.assert_close(sol.u_final.x, x0 * math.cos(2) + math.sin(1), rtol=1e-6, atol=1e-7)
    assert torch.autograd.grad(sol.ys.x.sum(), x0)[0].tolist() == pytest.approx([math.cos(2)] * 2)


@pytest.mark.parametrize("is_field", [True, False])
def test_dataclass_state_with_a_derived_value_is_refused(is_field):
    fields = ["x", *[("y", torch.Tensor, dataclasses.field(init=False))] * is_field]
    derive = {"__post_init__": lambda self: setattr(self, "y", 2 * self.x)}
    state = dataclasses.make_dataclass("State", fields, namespace=derive)(torch.ones(1))
    with pytest.raises(TypeError, match=r"u0\['a'\]\.y is derived.*property"):
        ode.solve(lambda t, u: u, {"a": state}, (0, 1))
    with pytest.raises(TypeError, match=r"u0\[1\] is 2\.0.*capture a constant"):
        ode.solve(lambda t, u: u, (state.x, 2.0), (0, 1))

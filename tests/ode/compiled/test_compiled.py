"""What is particular to `compile=True`. The tests of events and faults run compiled as well."""

import gc
import signal
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import backsweep as bs
from backsweep import compiler, ode

pytestmark = pytest.mark.on_default_device


def decay(t, u):
    return -u


def hybrid(network, level, batch, **options):
    """Return all that is differentiable in a solve with each kind of callback, and its inputs."""
    generator = torch.Generator(torch.get_default_device()).manual_seed(batch)
    u0, t1, times, doses = inputs = [
        (torch.rand(shape, generator=generator, dtype=torch.float64) + 0.1)
        .to(level)
        .requires_grad_()
        for shape in ((batch, 2), (batch,), (3, batch), (3, batch, 2))
    ]
    callbacks = [
        ode.PresetTimeCallback(times, lambda t, u, dose: u + dose * t[:, None], doses),
        ode.ContinuousCallback(lambda t, u: u[:, 0] - level, lambda t, u: u / 2, direction=1),
        ode.PeriodicCallback(0.7, lambda t, u: u.flip(1)),
        ode.DiscreteCallback(lambda t, u: u[:, 1] > 1, lambda t, u: u * level / 2, [0.5, 1.0]),
    ]
    options = {"saveat": torch.linspace(0, 1, 7).to(level)[:, None] * t1} | options
    sol = ode.solve(lambda t, u: network(u) + 1, u0, (0, t1 + 1), callbacks=callbacks, **options)
    assert sol.stats.compiled == options.get("compile", False)
    events = sol.events
    outputs = sol.ys, sol.t_final, sol.u_final, events.times, events.before, events.after
    return outputs, [*inputs, level, *network.parameters()], sol


def gradients(outputs, inputs, *_):
    return torch.autograd.grad(sum(each.sin().sum() for each in outputs), inputs)


@pytest.fixture
def model(device, tensor):
    return nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 2)).to(device).double(), tensor(
        1.3
    )


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("solver", [ode.Tsit5(), ode.RK4(0.1)], ids=str)
def test_same_steps_events_and_gradients_as_eager(solver, model, threads):
    threads(2)
    found, expected = (hybrid(*model, 19, solver=solver, compile=c) for c in (True, False))
    assert expected[2].events.callback.unique().tolist() == [-1, 0, 1, 2, 3]
    for sol_part in (
        lambda sol: (sol.valid, sol.status, sol.stats.accepted, sol.stats.rejected),
        lambda sol: (sol.events.callback, sol.events.valid, sol.events.rate),
    ):
        torch.testing.assert_close(sol_part(found[2]), sol_part(expected[2]))
    torch.testing.assert_close(found[0], expected[0])
    torch.testing.assert_close(gradients(*found), gradients(*expected))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "solver", [ode.Dopri5(), ode.Bosh3(), ode.Euler(0.1), ode.Heun(0.1)], ids=str
)
def test_other_solvers(solver, tensor):
    rate, results = tensor([0.5, 2.0]), []
    for compile in True, False:
        options = {"solver": solver, "saveat": [0.33], "compile": compile}
        sol = ode.solve(lambda t, u: rate * u.cos() * t, tensor([0.0, 1.0]), (1, 0), **options)
        results.append([sol.ys, sol.u_final, *gradients([sol.ys, sol.u_final], rate)])
    torch.testing.assert_close(*results)


def test_nothing_but_the_code_recompiles(tensor, caplog, device):
    def solve(batch, number, span, times, **options):
        layer = nn.Linear(2, 2, dtype=torch.float64)
        u0, own = (torch.rand(batch, 2, dtype=torch.float64) for _ in range(2))
        options["callbacks"] = ode.PresetTimeCallback(times, lambda t, u: u * number)
        sols = [
            ode.solve(lambda t, u: number * layer(u).sin() * own, u0, span, **options, compile=c)
            for c in (True, False)
        ]
        results = ([s.ys, *gradients([s.ys], list(layer.parameters()))] for s in sols)
        torch.testing.assert_close(*results)

    solve(3, 0.5, (0, 1), [0.5])
    caplog.clear()
    solve(3, 0.5, (0, 1), [0.25])
    solve(1, -2.0, (2, 0), [0.5, 1.5], rtol=1e-8, max_step=0.2, max_steps=500, throw=False)
    solve(40, 1, (0, torch.rand(40) + 1), torch.rand(2, 40), saveat=[0.1, 0.7], atol=1e-3)
    assert "compiling" not in caplog.text


def test_times_and_values_that_change_in_place(tensor):
    times, doses, saveat = (tensor(each, grad=False) for each in ([0.5], [1.0], [0.75]))
    callback = ode.PresetTimeCallback(times, lambda t, u, dose: u + dose, doses)
    for changed in None, times, doses, saveat:
        if changed is not None:
            changed.data.mul_(0.9)
        options = {"saveat": saveat, "callbacks": callback, "rtol": 1e-9, "compile": True}
        sol = ode.solve(decay, tensor([0.0]), (0, 1), **options)
        torch.testing.assert_close(sol.ys[0], doses * (times - saveat).exp(), rtol=1e-6, atol=0)


@pytest.mark.slow
def test_gradient_is_that_of_the_weights_at_the_time(model):
    expected, solved = gradients(*hybrid(*model, 3)), hybrid(*model, 3, compile=True)
    for each in model[1], *model[0].parameters():
        each.data.zero_()
    torch.testing.assert_close(gradients(*solved), expected)


def test_more_steps_and_events_than_were_guessed(tensor):
    u0 = tensor([1.0])
    halving = ode.DiscreteCallback(lambda t, u: t > 0, lambda t, u: 0.99 * u)
    for steps in 2, 500, 3:
        options = {"callbacks": halving, "solver": ode.Euler(1.0), "compile": True}
        sol = ode.solve(lambda t, u: 0 * u, u0, (0, steps), **options)
        assert sol.events.times[:, 0].tolist() == list(range(1, steps + 1))
        assert torch.autograd.grad(sol.u_final, u0)[0].item() == pytest.approx(0.99**steps)


def test_batched_and_repeated_backward_passes(model):
    def jacobians(compile):
        outputs, inputs, _ = hybrid(*model, 3, compile=compile)
        rows, basis = outputs[2].flatten(), torch.eye(6).to(inputs[0])
        legacy = torch.autograd.grad(rows, inputs, basis, True, is_grads_batched=True)
        return legacy, bs.descent.jacobian(rows, inputs)

    torch.testing.assert_close(jacobians(True), jacobians(False))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_any_sensitivity_compiles(mode, model):
    expected = hybrid(*model, 3)[0]
    with mode():
        network = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 2)).to(model[1])
        network.load_state_dict(model[0].state_dict())
        for _ in range(2):
            found = hybrid(network, model[1], 3, compile=True, sensitivity=ode.BacksolveAdjoint())[
                0
            ]
            torch.testing.assert_close(found, expected)


def test_inside_a_checkpoint(model):
    network, level = model

    def final(compile):
        return hybrid(network, level, 3, compile=compile)[0][2]

    found = checkpoint(final, True, use_reentrant=False)
    inputs = [level, *network.parameters()]
    torch.testing.assert_close(gradients([found], inputs), gradients([final(False)], inputs))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sensitivity": ode.BacksolveAdjoint()}, "BacksolveAdjoint.. has no kernel"),
        ({"f": lambda t, u: -u if t.max() > 0.5 else -2 * u}, "f cannot .* __bool__"),
        (
            {"callbacks": ode.PeriodicCallback(0.5, lambda t, u: u[:, None].sort().values[:, 0])},
            r"affect of callbacks\[0\] .* sort",
        ),
    ],
)
def test_what_cannot_be_compiled_runs_eagerly(options, cause, tensor):
    options = {"f": decay, "u0": tensor([1.0]), "span": (0, 1)} | options
    with pytest.warns(UserWarning, match=cause) as caught:
        sol = ode.solve(**options, compile=True)
    assert len(caught) == 1
    assert not sol.stats.compiled
    assert torch.equal(sol.ys, ode.solve(**options).ys)


def test_model_is_not_kept_alive(device):
    layer = nn.Linear(2, 2, device=device)
    for _ in range(2):
        ode.solve(lambda t, u, f=layer: f(u), torch.ones(1, 2, device=device), (0, 1), compile=True)
    weight = weakref.ref(layer.weight)
    del layer
    gc.collect()
    assert weight() is None


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="It needs a timer's signal.")
@pytest.mark.parametrize("endless", [slice(None), slice(-1, None)], ids=["all", "another thread's"])
@pytest.mark.cpu_only
def test_signal_stops_a_kernel(endless, threads):
    """Unless it does, this takes hours."""
    threads(2)
    ends = torch.ones(32, dtype=torch.float64)
    field, options = lambda t, u: t.cos(), {"compile": True, "max_steps": 2**31, "max_step": 0.1}
    ode.solve(field, 0 * ends, (0, ends), **options)
    ends[endless] = 1e8
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            ode.solve(field, 0 * ends, (0, ends), **options)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    end = ode.solve(field, 0 * ends, (0, ends.clamp(max=1)), **options).u_final
    torch.testing.assert_close(end, ends.clamp(max=1).sin())


def test_function_past_the_limit_is_refused_before_its_end(monkeypatch, tensor, capsys):
    monkeypatch.setattr(compiler.tracing._recorder, "MOST_OPERATIONS", 10)

    def field(t, u):
        print("call")  # A list's entries would be taken back.
        for _ in range(100):
            u = -u
            print(".", end="")
        return u

    with pytest.warns(UserWarning, match="more than 10 operations"):
        sol = ode.solve(field, tensor([1.0]), (0, 1), solver=ode.Euler(1), compile=True)
    assert capsys.readouterr().out.split("call")[1].count(".") <= 10
    assert sol.u_final.item() == 2


@pytest.mark.slow
@pytest.mark.parametrize("checkpoints", [None, 2])
@pytest.mark.parametrize("trains_times", [False, True])
def test_a_gradient_with_and_without_that_of_the_times(trains_times, checkpoints):
    """Without it the last stage is dead code, and Euler's method has no other."""
    rate = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    save, end = (rate.new_tensor(x, requires_grad=trains_times) for x in ([0.25], 1.05))
    options = {"solver": ode.Euler(0.1), "sensitivity": ode.DiscreteAdjoint(checkpoints)}
    sol = ode.solve(
        lambda t, u: -rate * u, rate.new_ones(1), (0, end), saveat=save, compile=True, **options
    )
    factor = 1 - 0.1 * rate
    exact = factor**2 * (1 - (save - 0.2) * rate) + factor**10 * (1 - (end - 1) * rate)
    inputs = [rate, *[save, end] * trains_times]
    found = torch.autograd.grad(sol.ys.sum() + sol.u_final.sum(), inputs)
    torch.testing.assert_close(found, torch.autograd.grad(exact, inputs))


def test_a_fall_to_the_eager_path_warns_at_the_callers_line():
    torch.optim.SGD([torch.ones(1)])  # It imports Dynamo, whose frames then surround a solve.
    with pytest.warns(bs.SlowPathWarning, match="sort") as caught:
        ode.solve(lambda t, u: u.sort()[0], torch.ones(3, 2), (0, 1), compile=True)
    assert [each.filename for each in caught] == [__file__]

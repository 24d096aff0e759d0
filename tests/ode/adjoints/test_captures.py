"""Whatever a function captures gets its gradient once, and a changed function is refused."""

import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from backsweep import ode
from tests.ode.test_faults import TIGHT, approx, grad
from tests.torchscript import needs_torchscript

E = math.e


@pytest.fixture
def end(sensitivity, tensor):
    """Solve from y(0) = 1, or from `y0`, and return y(1)."""

    def solve(f, y0=1.0, **options):
        y0 = tensor([y0], False) if isinstance(y0, float) else y0
        return ode.solve(f, y0, (0, 1), sensitivity=sensitivity, **TIGHT, **options).u_final

    return solve


class Scale(torch.autograd.Function):
    """Hides its argument from all but autograd."""

    @staticmethod
    def forward(ctx, y, k):
        ctx.save_for_backward(y, k)
        return y * k

    @staticmethod
    def backward(ctx, cotangent):
        y, k = ctx.saved_tensors
        return cotangent * k, (cotangent * y).sum()


def test_a_tensor_and_what_was_computed_from_it(end, tensor):
    a = tensor(0.5)
    b, c = (a * tensor([0.4, 0.6], False)).unbind()
    b.retain_grad()
    end(lambda t, y: (a + b + c) * y).backward()
    assert [a.grad.item(), b.grad.item()] == approx([2 * E, E])


def test_hooks_run_once(end, tensor):
    a, seen = tensor(1.0), []
    a.register_hook(lambda gradient: seen.append(gradient) or 3 * gradient)
    end(lambda t, y: a * y).backward()
    assert (len(seen), a.grad.item()) == (1, approx(3 * E))


def test_tensor_that_only_a_late_branch_uses(end, tensor):
    early, late = tensor(1.0), tensor(0.0)
    shifted, switch = late + 1, ode.PresetTimeCallback([0.75], lambda t, u: (u[0], u[1] + 1))

    def field(t, u):
        return (shifted if u[1] else early) * u[0], 0 * t

    y, _ = end(field, (tensor([1.0]), tensor([0.0])), callbacks=[switch])
    assert grad(y, early, late) == approx([0.75 * E, 0.25 * E])


def test_captured_tensor_as_the_whole_result(end, tensor):
    a = tensor([[2.0]])
    for rate in a, 1 * a:
        assert grad(end(lambda t, y, rate=rate: rate, tensor([[0.0]])), a) == approx([1])


def test_callback_that_never_fires_has_zero_gradients(end, tensor):
    dose, time, level = tensor(1.0), tensor([2.0]), tensor(9.0)
    callbacks = [
        ode.PresetTimeCallback(time, lambda t, y: y + dose),
        ode.ContinuousCallback(lambda t, y: y - level),
    ]
    assert grad(end(lambda t, y: y, callbacks=callbacks), dose, time, level) == [0, 0, 0]


def test_tensors_that_go_straight_to_a_custom_function(end, sensitivity, tensor):
    a = tensor(0.5)
    b = 2 * a
    assert grad(end(lambda t, y: Scale.apply(y, a)), a) == approx([E**0.5])
    assert grad(end(lambda t, y: Scale.apply(y, b)), a) == approx([2 * E])
    assert grad(end(lambda t, y: Scale.apply(y, b.clone()) - a * y), a) == approx([E**0.5])
    if isinstance(sensitivity, ode.Backprop):
        assert grad(end(lambda t, y: Scale.apply(y, b) - a * y), a) == approx([E**0.5])
    else:
        with pytest.raises(RuntimeError, match=r"clone\(\).*Backprop"):
            end(lambda t, y: Scale.apply(y, b) - a * y)


@needs_torchscript
def test_torchscript(end, device):
    layer = torch.jit.script(nn.Linear(1, 1, bias=False, device=device).double())
    nn.init.ones_(layer.weight)
    assert grad(end(lambda t, y: layer(y[:, None])[:, 0]), layer.weight) == approx([E])


def test_field_that_uses_autograd(end, tensor):
    a, y0 = tensor(1.0), tensor([1.0])

    def field(t, y):
        with torch.enable_grad():
            y = y if y.requires_grad else y.detach().requires_grad_()
            return torch.autograd.grad((a * y**2 / 2).sum(), y, create_graph=True)[0]

    assert grad(end(field, y0), a, y0) == approx([E, E])


def test_sparse_gradients_and_other_dtypes(end, device):
    if device.type == "strict":
        pytest.skip("The strict device has no sparse tensors.")
    table = nn.Embedding(3, 1, sparse=True, device=device)
    nn.init.ones_(table.weight)
    subject = torch.tensor([1], device=device)
    end(lambda t, y: table(subject)[:, 0] * y).backward()
    assert table.weight.grad.to_dense()[:, 0].tolist() == approx([0, E, 0], 1e-5)


def test_freezing_before_the_backward_pass(end, tensor):
    a, y0 = tensor(1.0), tensor([1.0])
    y = end(lambda t, y: a * y, y0)
    a.requires_grad_(False)
    assert grad(y, y0) == approx([E])


@pytest.mark.parametrize("y0", [1.0, 0.0])
@pytest.mark.parametrize(
    "change", ["number", "in place", "data", "rebound", "frozen copy", "buffer", "affect", "level"]
)
def test_change_before_the_backward_pass(change, y0, end, sensitivity, tensor):
    """From 0 the solution stays 0, so that no value can show the change."""
    held = {
        "k": tensor(0.5),
        "number": 1.0,
        "buffer": tensor(1.0, False),
        "affect": 2.0,
        "level": 9,
    }
    k, start = held["k"], tensor([y0])
    callbacks = [
        ode.PresetTimeCallback([0.5], lambda t, y: held["affect"] * y),
        ode.ContinuousCallback(lambda t, y: y - held["level"]),
    ]
    y = end(
        lambda t, y: held["k"] * held["number"] * held["buffer"] * y, start, callbacks=callbacks
    )
    if change in ("number", "affect", "level"):
        held[change] *= 1.001
    elif change in ("rebound", "frozen copy"):
        held["k"] = k.detach().clone().requires_grad_(change == "rebound")
    else:
        {"in place": k.detach(), "data": k.data, "buffer": held["buffer"]}[change].mul_(1.001)
    try:
        found = grad(y, k, start)
    except RuntimeError as error:
        assert "Backprop" in str(error) or "inplace" in str(error)  # noqa: PT017
    else:  # Autograd's own graph is right, but like any other it cannot see a change of .data.
        assert isinstance(sensitivity, ode.Backprop)
        assert change == "data" or found == approx([2 * y0 * E**0.5, 2 * E**0.5], 1e-3)


def test_change_that_shows_only_later(end, sensitivity, tensor):
    k, held = tensor(1.0), [0.0]
    y = end(lambda t, y: k * y * (1 + held[0] * t**2))
    held[0] = 1e-6
    if isinstance(sensitivity, ode.Backprop):
        assert grad(y, k) == approx([E])
    else:
        with pytest.raises(ode.SolveError, match="Backprop"):
            y.backward()
        assert k.grad is None


def test_random_field_is_refused(sensitivity, tensor):
    def run():
        options = {"solver": ode.Euler(0.25), "sensitivity": sensitivity}
        sol = ode.solve(lambda t, y: y * torch.rand_like(y), tensor([1.0]), (0, 1), **options)
        sol.u_final.backward()

    with pytest.raises(ode.SolveError, match="dropout"):
        run()


def test_arguments_and_results_may_be_changed_in_place(end, tensor):
    k, y0, times = tensor(1.0), tensor([1.0], False), tensor([0.5], False)
    y = end(lambda t, y: k * y, y0, callbacks=[ode.PresetTimeCallback(times, lambda t, y: 2 * y)])
    y0.zero_(), times.zero_()
    assert grad(y.mul_(2), k) == approx([4 * E])


def test_inside_a_checkpoint(end, tensor):
    a = tensor(0.5)
    stop = ode.ContinuousCallback(lambda t, y: y - 2, lambda t, y: y / 2)

    def block(a):
        rate = 2 * a
        return end(lambda t, y: rate * y, callbacks=[stop]).square()

    assert grad(checkpoint(block, a, use_reentrant=False), a) == approx([E**2])


def test_autocast(sensitivity, device):
    net, u0 = nn.Linear(8, 8, device=device), torch.randn(3, 8, device=device)

    def gradient(enabled):
        with torch.autocast(device.type, torch.bfloat16, enabled):
            options = {"sensitivity": sensitivity, "rtol": 1e-3, "atol": 1e-3}
            u = ode.solve(lambda t, u: net(u).tanh(), u0, (0, 1), **options).u_final
        assert u.dtype == torch.float32
        return torch.autograd.grad(u.square().sum(), net.weight)[0]

    assert 0 < (gradient(True) - gradient(False)).norm() < 0.02 * gradient(False).norm()


@pytest.mark.parametrize("solver", [ode.Tsit5(), ode.Kvaerno5()])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode, solver, tensor):
    k = tensor(0.5)
    with mode():
        rate = 2 * k
        halve = ode.ContinuousCallback(lambda t, y: rate * y - 2, lambda t, y: y / 2)
        options = {"callbacks": [halve], "solver": solver, **TIGHT}
        sol = ode.solve(lambda t, y: rate * y, tensor([1.0], False), (0, 1), **options)
    assert (sol.u_final.requires_grad, sol.u_final.item()) == (False, approx(E / 2))


def test_backward_pass_frees_the_record(end, sensitivity, tensor):
    class Field:
        def __call__(self, t, y):
            return y

    field = Field()
    gc.disable()
    try:
        y, alive = end(field, tensor([1.0])), weakref.ref(field)
        del field
        y.backward(retain_graph=True)
        y.backward()
        assert alive() is None
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


@pytest.mark.parametrize("entry", ["solve", "odeint", "odeint_adjoint"])
def test_a_lazy_module_is_built_by_the_first_call(entry, device):
    linear = nn.LazyLinear(3, bias=False, dtype=torch.float64, device=device)
    u0, span = torch.ones(2, 3).to(device, torch.float64), torch.tensor([0.0, 1.0], device=device)
    if entry == "solve":
        end = ode.solve(lambda t, u: linear(u), u0, (0, 1)).u_final
    else:
        end = getattr(ode, entry)(lambda t, u: linear(u), u0, span)[-1]
    expected = u0 @ linear.weight.t().matrix_exp()
    results = ([y, *torch.autograd.grad(y.sum(), linear.weight)] for y in (end, expected))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("where", ["state", "matrix", "affect"])
def test_a_graph_that_torch_tensor_cuts_is_refused(where):
    rate = torch.tensor(1.0, requires_grad=True)
    fields = {
        "state": lambda t, u: rate * torch.tensor([-u[0]]),
        "matrix": lambda t, u: torch.tensor([[-rate]]) @ u,
        "affect": lambda t, u: -rate * u,
    }
    copy = ode.PresetTimeCallback(
        [0.5], lambda t, u: u.new_tensor([u[0]]) if where == "affect" else u
    )
    arguments, options = (
        (fields[where], torch.ones(1), (0, 1)),
        {"callbacks": copy, "batched": False},
    )
    with pytest.raises(ValueError, match=r"Use torch\.stack"):
        ode.solve(*arguments, **options)
    with torch.no_grad():
        assert ode.solve(*arguments, **options).u_final.item() == pytest.approx(0.36788, rel=1e-4)

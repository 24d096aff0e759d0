"""What torchdiffeq's users count on: one call a stage, on the live graph."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from backsweep import ode
from tests.ode.events.test_unlisted_switches import infused_exactly
from tests.ode.stepping.test_step_control import FORCED
from tests.ode.test_faults import approx, decay, grad

torchdiffeq = pytest.importorskip("torchdiffeq")


class Effectful(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        self.net, self.terms = nn.Sequential(layer, nn.BatchNorm1d(3), nn.Dropout(), nn.Tanh()), []

    def forward(self, t, y):
        energy = self.net(y).square().sum()
        self.terms.append(energy)
        return -torch.autograd.grad(energy, y, create_graph=True)[0] / 9


@pytest.mark.parametrize("method", ["euler", "midpoint", "rk4"])
def test_effects_are_those_of_torchdiffeq(method, tensor, device):
    first, y0 = Effectful().to(device).double(), tensor(torch.randn(5, 3).tolist())
    results = []
    for library in ode, torchdiffeq:
        torch.manual_seed(1)
        func = copy.deepcopy(first)
        ys = library.odeint(func, y0, tensor([0.0, 0.3, 1.0], False), method=method)
        gradients = torch.autograd.grad(ys.sin().sum() + sum(func.terms), [y0, *func.parameters()])
        results.append([ys, func.terms, gradients, [*func.buffers()], torch.rand(1)])
    torch.testing.assert_close(*results)


def test_adaptive_steps_call_once_a_stage(tensor):
    a, terms = tensor(1.0), []
    a.register_hook(lambda gradient: terms.append(None))

    def func(t, y):
        terms.append(y.sum() * a)
        return 0 * a + 1 + 0 * y

    options = {"first_step": 0.25, "max_step": 0.25}
    ode.odeint(func, tensor([0.0]), tensor([0.0, 1.0], False), options=options)
    assert len(terms) == 1 + 6 * 4
    assert grad(terms[-1], a) == approx([1])


@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
def test_gradients_at_zero_and_through_a_switch(name, tensor):
    odeint, t = getattr(ode, name), tensor([0.0, 4.0], False)
    y0, a, d = tensor([0.0]), tensor(0.0), tensor(2.0)
    end = odeint(lambda t, y: a * (5 * t).sin() - y, y0, t)[-1]
    assert grad(end, y0, a) == approx([math.exp(-4), FORCED], 1e-4)
    for options in None, {"jump_t": tensor([3.0], False)}:
        end = odeint(lambda t, y: 100 / d * (t < d) - y / 2, y0, t, options=options)[-1]
        assert grad(end, d) == approx(grad(infused_exactly(d), d), 1e-4)


@pytest.mark.slow
def test_forward_mode_and_transforms(tensor):
    def end(a):
        t = tensor([0.0, 4.0], False)
        return ode.odeint(lambda t, y: a * (5 * t).sin() - y, 0 * t[0], t, rtol=1e-5)[-1]

    zero = tensor(0.0, False)
    with torch.autograd.forward_ad.dual_level():
        dual = end(torch.autograd.forward_ad.make_dual(zero, zero + 1))
        found = [torch.autograd.forward_ad.unpack_dual(dual).tangent]
    found += [torch.func.jacfwd(end)(zero), *torch.vmap(torch.func.grad(end))(zero.expand(2))]
    assert [each.item() for each in found] == approx([FORCED] * 4, 1e-3)


def test_switch_in_a_field_that_cannot_be_called_again(tensor):
    a, kept, t = tensor(1.0), [], tensor([0.0, 24.0], False)

    def pulse(t, y, start):
        kept.append(a * y)
        return a * ((t >= start) & (t < 13)) + 0 * y

    end = ode.odeint(lambda t, y: pulse(t, y, 12), tensor([0.0]), t, rtol=1e-6, atol=1e-7)[-1]
    assert [end.item(), *grad(end, a)] == approx([1, 1], 1e-3)
    assert all(each.requires_grad for each in kept)
    with pytest.raises(ValueError, match="must be called again"):
        ode.odeint(lambda t, y: pulse(t, y, 12 * a), tensor([0.0]), t)


def test_adjoint_of_a_random_field_keeps_the_graph(tensor):
    w, t = tensor(1.0), tensor([0.0, 0.5, 1.0], False)
    func = lambda t, y: nn.functional.dropout(w.expand_as(y))  # noqa: E731
    with pytest.warns(UserWarning, match="keeps the whole graph"):
        total = ode.odeint_adjoint(func, tensor([0.0] * 8), t, method="rk4")[-1].sum()
    assert grad(total, w) == approx([total.item()])


def test_adjoint_params(tensor):
    a, b, y0 = tensor(0.5), tensor(2.0), tensor([1.0])
    rate = a * b
    parameters = (each for each in (a, a, tensor(1.0, False)))
    ys = ode.odeint_adjoint(
        lambda t, y: -rate * y, b * y0, tensor([0.0, 1.0]), adjoint_params=parameters
    )
    ys[-1].backward()
    # b gets what passes through y0 alone.
    assert [each.grad.item() for each in (a, b, y0)] == approx(
        [-4 / math.e, 1 / math.e, 2 / math.e], 1e-5
    )


def test_adjoint_params_that_nothing_depends_on_get_zeros(tensor):
    unused, y0, t = tensor([2.0, 3.0]), tensor([1.0], False), tensor([0.0, 1.0], False)
    ode.odeint_adjoint(lambda t, y: -y, y0, t, adjoint_params=[unused]).sum().backward()
    assert unused.grad.tolist() == [0, 0]


@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
def test_loose_slopes_16_bits_and_nan(name, device):
    odeint, t = getattr(ode, name), torch.tensor([0.0, 0.5, 1.0], device=device)
    ones, sines = odeint(lambda t, y: (1, t.cos()), (t.new_zeros(2), t.new_zeros(2, 3)), t)
    assert [*ones[-1].tolist(), sines[-1, 1, 2].item()] == approx([1, 1, math.sin(1)], 1e-5)

    for dtype in torch.bfloat16, torch.float16:
        layer = nn.Linear(1, 1, bias=False).to(device, dtype)
        nn.init.constant_(layer.weight, -1)
        end = odeint(lambda t, y, f=layer: f(y), t.new_ones(1, dtype=dtype), t)[-1]
        assert end.dtype == dtype
        assert [end.item(), *grad(end, layer.weight)] == approx([1 / math.e] * 2, 2e-2)

    y0 = t.new_tensor([1, math.nan], requires_grad=True)
    end = odeint(decay, y0, t, method="euler")[-1]
    assert (end[0].item(), end[1].isnan().item()) == (0.25, True)
    assert torch.autograd.grad(end[0], y0)[0][0] == 0.25


@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
def test_event_that_jumps_over_zero(name, tensor):
    a, options = tensor(0.3), {"odeint_interface": getattr(ode, name)}

    def run(time):
        options["event_fn"] = lambda t, y: y - 2 * (t < time)
        return ode.odeint_event(lambda t, y: a, tensor([0.0], False), 0, **options)

    t, ys = run(1)
    assert [t.item(), *grad(t, a), *grad(ys[-1], a)] == approx([1, 0, 1], 1e-5)
    with pytest.raises(ode.SolveError, match="a jump that moves"):
        run(3 * a)


@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
def test_event_that_ends_by_a_constant(name, tensor):
    a, options = tensor(1.0), {"odeint_interface": getattr(ode, name)}

    def run(is_over):
        event_fn = lambda t, y: torch.zeros_like(t) if is_over(t, y) else y[0]  # noqa: E731
        return ode.odeint_event(lambda t, y: -a * y, tensor([1.0]), 0, event_fn=event_fn, **options)

    t, ys = run(lambda t, y: t > 1)
    assert [t.item(), *grad(t, a), *grad(ys[-1], a)] == approx([1, 0, -1 / math.e], 1e-5)
    t, _ = run(lambda t, y: y < 0.5)
    assert t.item() == approx(math.log(2), 1e-5)
    with pytest.raises(RuntimeError, match="y - level"):
        t.backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"func": lambda t, y: (y[0], y[0])}, r"y0\[1\]'s shape, \[3\], but gave .* \[2\]"),
        ({"func": lambda t, y: y[:1]}, "a tuple of 2 tensors"),
        ({"t": torch.tensor([0.0, 2.0, 1.0])}, "t must be increasing or decreasing"),
        ({"y0": torch.ones(2).long()}, "y0 must be floating-point, complex64 or complex128"),
        ({"func": lambda t, y: (y[0] / 0, y[1])}, "The solve failed at t = 0: .*not finite"),
    ],
)
@pytest.mark.cpu_only
def test_errors_speak_of_the_arguments(options, message):
    y0, t = (torch.ones(2), torch.ones(3)), torch.tensor([0.0, 1.0])
    with pytest.raises((TypeError, ValueError, ode.SolveError), match=message):
        ode.odeint(**{"func": lambda t, y: y, "y0": y0, "t": t} | options)


@pytest.mark.parametrize("method", ["euler", "rk4"])
def test_event_with_fixed_steps(method, tensor):
    level, options = tensor(0.5), {"method": method, "options": {"step_size": 0.01}}
    y0, t0 = tensor([1.0]), tensor(0.0)
    t, _ = ode.odeint_event(decay, y0, t0, event_fn=lambda t, y: y - level, **options)
    assert [t.item(), *grad(t, level)] == approx([math.log(2), -2], 1e-2)


def test_checkpoint_in_the_field(tensor):
    k = tensor(0.5)
    field = lambda t, y: checkpoint(lambda y: -k * y, y, use_reentrant=False)  # noqa: E731
    assert grad(ode.odeint(field, tensor([1.0]), tensor([0, 2]))[-1], k) == approx([-2 / math.e])


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_gradients_of_times_that_func_takes_into_python(tensor):
    t, y0 = tensor([0.0, 2.0]), tensor([1.0])
    end = ode.odeint(lambda t, y: math.sin(t) - y, y0, t)[-1]
    expected = [math.exp(-2), math.sin(2) - end.item()]
    assert torch.autograd.grad(end, t)[0].tolist() == approx(expected, 1e-5)
    with pytest.raises(ValueError, match="torch's functions on t"):
        ode.odeint(lambda t, y: math.sin(t) - nn.functional.dropout(y), y0, t)


def test_large_state_does_not_repeat_a_call_with_effects(tensor):
    k, times = tensor(0.5), []

    def field(t, y):
        times.append(t.detach().clone())
        return t - k * y + 0 * torch.rand_like(y)

    ode.odeint(field, tensor([100.0]), tensor([0.0, 1.0], False))
    assert sum(each.item() == 0 for each in times) == 1


def test_a_func_that_collects_terms_is_called_once_at_the_start(device):
    rate, calls = torch.tensor(0.5, device=device, requires_grad=True), []

    def func(t, y):
        calls.append((t, rate * y.square().sum()))
        return -rate * y * t.cos()

    y0, t = torch.full([2], 10.0, device=device), torch.tensor([0.0, 1.0], device=device)
    ode.odeint(func, y0, t)
    assert sum(time == 0 for time, _ in calls) == 1

"""The same calls to torchdiffeq and to us."""

import functools
import math

import pytest
import torch
from torch import nn

from backsweep import ode
from tests.ode.test_faults import approx, grad

torchdiffeq = pytest.importorskip("torchdiffeq")


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3, dtype=torch.float64)

    def forward(self, t, y):
        assert t.shape == ()
        if isinstance(y, tuple):
            return self(t, y[0]), y[0].mean() - y[1]
        return self.layer(y - y.mean(0)).tanh() * t.cos()


def beside(name, run, tolerance):
    """Compare what `run(function)` returns, and a loss's gradients, in both libraries."""
    results = []
    for library in ode, torchdiffeq:
        outputs, inputs = run(library, getattr(library, name))
        loss = sum(each.sin().sum() for each in outputs)
        results.append([*outputs, *torch.autograd.grad(loss, inputs)])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("method", [None, "bosh3"])
@pytest.mark.parametrize("times", [[0.0, 0.3, 1.0], [1.0, 0.6, -0.5]])
def test_adaptive(name, method, times, tensor, device):
    field, t = Field().to(device), tensor(times)
    y0 = tensor(torch.randn(4, 3).tolist()), tensor(0.5)

    def run(library, odeint):
        # Their bosh3 has gradients in t that are 1% off, so their dopri5 stands in for it.
        options = {"method": method, "atol": 1e-7} if method and library is ode else {}
        return odeint(field, y0, t, **options), [*y0, t, *field.parameters()]

    beside(name, run, 2e-4 if method else 2e-5)


@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize(
    ("method", "rtol", "error"),
    [("dopri8", 1e-11, 1e-9), ("adaptive_heun", 1e-4, 1e-3), ("fehlberg2", 1e-6, 1e-3)],
)
def test_other_pairs_against_a_closed_form(name, method, rtol, error, tensor):
    k, y0, t = tensor(0.8), tensor(1.5), tensor([1.0, 0.7, 0.2])
    options = {"method": method, "rtol": rtol, "atol": rtol / 100}
    found = getattr(ode, name)(lambda t, y: -k * y * t.cos(), y0, t, **options)
    exact = y0 * (-k * (t.sin() - t[0].sin())).exp()
    results = [[x, *torch.autograd.grad(x.square().sum(), [k, y0, t])] for x in (found, exact)]
    torch.testing.assert_close(*results, rtol=error, atol=0)


@pytest.mark.parametrize("method", ["adaptive_heun", "fehlberg2", "dopri8"])
def test_one_step_of_a_pair_is_torchdiffeqs(method, tensor, device):
    field, y0, t = Field().to(device), tensor(torch.randn(4, 3).tolist()), tensor([0, 0.5], False)
    options = {"method": method, "rtol": 1e3, "options": {"first_step": 0.5}}
    beside("odeint", lambda _, odeint: ([odeint(field, y0, t, **options)], [y0]), 1e-11)


@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("options", [{}, {"method": "rk4", "options": {"step_size": 0.02}}])
def test_complex_state_beside_a_real_one(name, options, tensor, device):
    k, z0 = (torch.tensor(x, dtype=torch.complex128, device=device) for x in (-0.3 + 2j, 1 - 1j))
    inputs = k.requires_grad_(), z0.requires_grad_(), (t := tensor([0.0, 0.4, 1.0]))
    field = lambda t, y: (k * y[0], y[0].real ** 2 + y[0].imag ** 2)  # noqa: E731
    found = getattr(ode, name)(field, (z0, tensor(0.0)), t, **options)
    z = z0 * (k * (t - t[0])).exp()
    results = [
        [z, energy, *torch.autograd.grad((z[-1] * (2 + 1j)).real + energy[-1], inputs)]
        for z, energy in (found, (z, (z.abs() ** 2 - z0.abs() ** 2) / (2 * k.real)))
    ]
    torch.testing.assert_close(*results, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("interface", ["odeint", "odeint_adjoint"])
def test_event_of_a_complex_state_through_a_partial(interface, tensor, device):
    w, z0 = tensor(2.0), torch.ones((), dtype=torch.complex128, device=device)
    tight = functools.partial(getattr(ode, interface), rtol=1e-10, atol=1e-12)
    time, states = ode.odeint_event(
        lambda t, z: 1j * w * z, z0, 0.0, event_fn=lambda t, z: z.real, odeint_interface=tight
    )
    found = [time.item(), states[-1].imag.item(), *grad(time, w)]
    assert found == approx([math.pi / 4, 1, -math.pi / 8], 1e-9)


def test_another_librarys_interface_is_refused(tensor):
    theirs = functools.partial(torchdiffeq.odeint)
    with pytest.raises(ValueError, match="odeint_interface must be"):
        ode.odeint_event(lambda t, y: y, tensor(1.0), 0, event_fn=max, odeint_interface=theirs)


def test_a_modules_unused_parameters_get_zeros(tensor, device):
    field = Field().to(device)
    field.unused, field.frozen = nn.Linear(2, 2).to(device), nn.Linear(2, 2).requires_grad_(False)
    ys = ode.odeint_adjoint(field, tensor(torch.randn(4, 3).tolist()), tensor([0.0, 1.0]))
    ys.sum().backward()
    assert field.unused.weight.grad.tolist() == [[0, 0], [0, 0]]
    assert field.frozen.weight.grad is None
    assert field.layer.weight.grad.any()


def squares(func, y0, t):
    return torch.lerp(t[0], t[-1], torch.linspace(0, 1, 7, dtype=t.dtype, device=t.device) ** 2)


@pytest.mark.parametrize("method", ["euler", "midpoint", "heun2", "heun3", "rk4"])
@pytest.mark.parametrize(
    "options",
    [
        None,
        {"step_size": 0.13},
        {"step_size": 0.13, "interp": "cubic"},
        {"grid_constructor": squares, "perturb": True},
        {"grid_constructor": squares, "interp": "cubic"},
    ],
)
def test_fixed_grids_agree_to_rounding(method, options, tensor, device):
    field, y0 = Field().to(device), tensor(torch.randn(4, 3).tolist())
    t = tensor([0.0, 0.3, 0.35, 1.0])

    def run(_, odeint):
        return [odeint(field, y0, t, method=method, options=options)], [y0, t, *field.parameters()]

    beside("odeint", run, 1e-12)


@pytest.mark.parametrize("interface", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("reverse_time", [False, True])
def test_event(interface, reverse_time, tensor, device):
    class Fall(nn.Module):
        def forward(self, t, state):
            return state[1], -self.gravity

    field, y0, t0 = Fall(), (tensor([5.0]), tensor([1.0])), tensor(0.5)
    field.gravity = nn.Parameter(tensor([9.8]))

    def run(library, odeint_event):
        time, states = odeint_event(
            field,
            y0,
            t0,
            event_fn=lambda t, state: torch.cat([state[0], state[0] - 99]),
            reverse_time=reverse_time,
            odeint_interface=getattr(library, interface),
        )
        return [time, *states], [*y0, field.gravity]

    beside("odeint_event", run, 1e-6)


def test_event_gives_the_gradients_that_torchdiffeq_drops(tensor):
    level, t0 = tensor(0.7), tensor(0.5)
    time, _ = ode.odeint_event(
        lambda t, y: 1 + 0 * y, tensor(0.0), t0, event_fn=lambda t, y: y - level
    )
    assert [time.item(), *grad(time, level, t0)] == approx([1.2, 1, 1])


def test_options_and_a_single_time(tensor):
    seen, y0 = [], tensor([1.0])
    options = {"first_step": 0.01, "max_step": 0.1, "step_t": tensor([0.123], False)}
    ode.odeint(lambda t, y: seen.append(t.item()) or -y, y0, tensor([0.0, 1.0]), options=options)
    assert {0.01, 0.123} <= {round(each, 14) for each in seen}
    assert torch.tensor(sorted(seen)).diff().max() < 0.1
    assert torch.equal(ode.odeint(lambda t, y: -y, y0, tensor([2.0])), y0[None])
    with pytest.raises(ode.SolveError, match="3 steps"):
        ode.odeint(lambda t, y: -y, y0, tensor([0.0, 9.0]), options={"max_num_steps": 3})


def test_step_limit_counts_for_each_time_and_tolerances_may_be_lists(tensor):
    t, y0 = tensor([*range(21)], False), (tensor([0.0]), tensor([1.0]))
    options = {"options": {"max_num_steps": 50}, "rtol": [1e-8, 1e-8], "atol": [1e-9, 1e-9]}
    sines, _ = ode.odeint(lambda t, y: (y[1], -y[0]), y0, t, **options)
    torch.testing.assert_close(sines[:, 0], t.sin(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("heading", [1, -1])
def test_entry_that_starts_at_zero_hides_no_other(heading, tensor):
    def entries(t, y):
        return torch.stack([heading * y, y - 2])

    time, _ = ode.odeint_event(lambda t, y: 1 + 0 * y, tensor(0.0), 0, event_fn=entries)
    assert time.item() == approx(2)


def test_default_tolerances_in_float32(device):
    y0 = torch.ones(2, device=device, requires_grad=True)
    options = {"adjoint_params": (), "adjoint_options": {"norm": "seminorm"}, "adjoint_rtol": 1e-3}
    y = ode.odeint_adjoint(lambda t, y: -y, y0, torch.linspace(0, 1, 3), **options)[-1]
    torch.testing.assert_close(torch.autograd.grad(y.sum(), y0)[0], (-y0).exp())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "dopri9"}, "method='dopri9' is not supported. Choose one of dopri5"),
        ({"method": "explicit_adams"}, "method='explicit_adams' is not supported. .* 'rk4'"),
        ({"method": "scipy_solver"}, "method='scipy_solver' is not supported. .* 'rodas5p'"),
        ({"method": "rk4", "options": {"norm": abs}}, r"options\['norm'\] is not supported"),
        ({"options": {"perturb": True}}, r"options\['perturb'\]"),
        ({"func": lambda t, y: y.repeat(2)}, r"y0's shape, \[1\], but gave .* \[2\]"),
        ({"adjoint_method": "rk4"}, "adjoint_method='rk4'"),
        ({"adjoint_options": {"step_size": 1}}, r"adjoint_options\['step_size'\]"),
        ({"method": "rk4", "event_fn": lambda t, y: y}, "step_size"),
    ],
)
def test_what_is_not_supported_is_named(options, message, tensor):
    arguments = {"func": lambda t, y: -y, "y0": tensor([1.0]), "t": tensor([0.0, 1.0])}
    with pytest.raises(ValueError, match=message):
        ode.odeint_adjoint(**arguments | options)

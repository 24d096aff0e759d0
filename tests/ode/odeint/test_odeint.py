"""The same calls to torchdiffeq and to us."""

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


@pytest.mark.parametrize("method", ["euler", "midpoint", "heun2", "heun3", "rk4"])
@pytest.mark.parametrize("options", [None, {"step_size": 0.13}])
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
        ({"method": "dopri8"}, "method='dopri8' is not supported. Choose one of dopri5"),
        ({"options": {"norm": abs}}, r"options\['norm'\] is not supported"),
        ({"method": "rk4", "options": {"perturb": True}}, r"options\['perturb'\]"),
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

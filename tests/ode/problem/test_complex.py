"""Complex states, against the matrix exponential."""

import math

import pytest
import torch

from backsweep import ode
from tests.modes import MODES
from tests.ode.conftest import SENSITIVITIES

TIGHT = {"rtol": 1e-9, "atol": 1e-11}


def hamiltonian(w):
    matrix = torch.complex(w[:4], w[4:8]).view(2, 2)
    return matrix + matrix.mH


def evolved(x, w, **options):
    """Schrödinger's equation, with a kick of complex phase."""
    h, phase = hamiltonian(w), torch.complex(w[8], w[9])
    kick = ode.PresetTimeCallback([0.4], lambda t, u, z: u * z[:, None] + u.conj(), phase[None])
    options = {"callbacks": kick} | TIGHT | options
    sol = ode.solve(lambda t, u: -1j * (u @ h.T), torch.complex(x, x.flip(1)), (0, 1), **options)
    return torch.view_as_real(sol.u_final).flatten()


def exponential(x, w):
    u, h = torch.complex(x, x.flip(1)), hamiltonian(w)
    term, step = torch.eye(2).to(h), 0  # by its series, which has every mode
    for n in range(1, 25):
        step, term = step + term, term @ (-0.2j * h.T) / n
    u = u @ step @ step
    u = u * torch.complex(w[8], w[9]) + u.conj()
    return torch.view_as_real(u @ step @ step @ step).flatten()


def compare(mode, tensor, **options):
    x, w = tensor([[1.0, 0.0], [0.3, -0.5]], False), tensor([*range(10)], False).cos() / 2
    found, expected = (
        (torch.manual_seed(1), MODES[mode](each, x, w))[1]
        for each in (lambda x, w: evolved(x, w, **options), exponential)
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "mode", ["backward", "is_grads_batched", "dual_tensors", "jacfwd", "per_sample_gradients"]
)
def test_modes(mode, tensor, either_path):
    compare(mode, tensor)


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("compile", [False, True])
def test_second_derivatives(compile, tensor):
    compare("double_backward", tensor, compile=compile)


@pytest.mark.parametrize("name", ["checkpointing", "backsolve"])
def test_continuous_adjoints(name, tensor):
    compare("backward", tensor, sensitivity=SENSITIVITIES[name])


def test_complex_parameter_at_rest(device, either_path):
    """Only the tangent in the parameter can show the steps how fast the state would turn."""
    drive = torch.zeros((), dtype=torch.complex64, device=device, requires_grad=True)
    u0 = torch.zeros(1, dtype=torch.complex64, device=device)
    sol = ode.solve(lambda t, u: drive - 20j * u, u0, (0, 3))
    assert sol.ys.dtype == torch.complex64
    sol.u_final.real.backward()
    exact = ((1 - torch.tensor(-60j).exp()) / 20j).conj()
    torch.testing.assert_close(drive.grad.cpu(), exact, rtol=2e-3, atol=0)


def test_mixed_state_with_an_event(tensor, either_path):
    rabi = tensor(2.0)
    half = ode.ContinuousCallback(lambda t, u: u["psi"][1].abs() ** 2 - 0.5, terminal=True)
    u0 = {"psi": tensor([1.0, 0], False) + 0j, "area": tensor(0.0, False)}

    def field(t, u):
        return {"psi": -0.5j * rabi * u["psi"].flip(0), "area": rabi + 0 * t}

    sol = ode.solve(field, u0, (0, 3), callbacks=half, batched=False, **TIGHT)
    assert sol.u_final["area"].item() == pytest.approx(torch.pi / 2)
    assert sol.events.after["psi"].shape == (1, 2)
    assert torch.autograd.grad(sol.t_final, rabi)[0].item() == pytest.approx(-torch.pi / 8)


def test_complex_mass_matrix(tensor):
    energy, u0 = tensor([1.0, 3.0]), tensor([[1.0, 2.0]], False) + 0j
    options = {"mass_matrix": 1j * torch.eye(2), "solver": ode.Rodas5P(), "rtol": 1e-7}
    found = ode.solve(lambda t, u: energy * u, u0, (0, 1), **options).u_final
    exact = u0 * (-1j * energy).exp()
    pairs = ((x, *torch.autograd.grad(x.imag.sum(), energy)) for x in (found, exact))
    torch.testing.assert_close(*pairs, rtol=1e-5, atol=1e-5)


def test_rows_that_mix_share_their_steps(tensor):
    u0 = tensor([1.0, 0.0], False) + 0j
    sol = ode.solve(lambda t, u: -1j * u.flip(0), u0, (0, 1), **TIGHT)
    torch.testing.assert_close(sol.u_final, u0.new_tensor([math.cos(1), -1j * math.sin(1)]))


def test_complex_slope_of_a_real_state():
    with pytest.raises(TypeError, match=r"real state.*torch\.complex64"):
        ode.solve(lambda t, u: 1j * u, torch.ones(1), (0, 1))

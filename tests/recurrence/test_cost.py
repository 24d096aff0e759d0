"""How much work each mode does, counted and not timed."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import backsweep as bs
from backsweep.recurrence import _operators
from tests.modes import MODES
from tests.oracle import assert_matches, loop, make_layer
from tests.problems import make_problem


@pytest.fixture
def sweeps(backend, monkeypatch):
    """Return a list that gains the name of each kernel that runs."""
    load, names = _operators.load_kernels, []

    class Counted:
        def __init__(self, *choice):
            self.kernels = load(*choice)

        def __getattr__(self, name):
            kernel = getattr(self.kernels, name)
            return lambda *arguments: (names.append(name), kernel(*arguments))

    monkeypatch.setattr(_operators, "load_kernels", Counted)
    return names


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("no_grad", "forward"),
        ("vmap_nested", "forward"),
        ("backward", "forward adjoint"),
        ("vmap_autograd_grad", "forward adjoint"),
        ("is_grads_batched", "forward adjoint"),
        ("vectorized_jacobian", "forward adjoint"),
        ("jacrev", "forward adjoint"),
        ("per_sample_gradients", "forward adjoint"),
        ("ensemble_gradients", "forward adjoint"),
        ("backward_of_vmap_inputs", "forward adjoint"),
        ("jacfwd", "forward tangent"),
        ("double_backward", "forward adjoint tangent adjoint"),
    ],
)
def test_many_directions_are_one_sweep(mode, expected, sweeps, device):
    ours, _, x, w = make_problem("lstm", "reset", device)
    MODES[mode](ours, x, w)
    assert sweeps == expected.split()


@pytest.mark.parametrize("backend", ["vendor"], indirect=True)
@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("no_grad", ""),
        ("backward", ""),
        ("repeated_backward", ""),
        ("checkpointed", ""),
        ("vmap_autograd_grad", "scan scan adjoint"),
        ("is_grads_batched", "scan scan adjoint"),
        ("double_backward", "scan scan adjoint tangent adjoint"),
        ("per_sample_gradients", "forward adjoint"),
    ],
)
def test_vendor_does_what_it_can_and_its_forward_pass_is_not_repeated(
    mode, expected, sweeps, device
):
    ours, _, x, w = make_problem("lstm", "plain", device)
    MODES[mode](ours, x, w)
    assert sweeps == expected.split()


@pytest.mark.parametrize("create_graph", [False, True])
def test_gradient_of_the_input_does_not_pay_for_the_weights(create_graph, device):
    layer = make_layer("lstm", 2, 3, device=device)
    x = torch.randn(5, 4, 2, dtype=torch.float64, device=device, requires_grad=True)
    with bs.backend("reference"):
        loss = layer(x)[0].sum()
    with FlopCounterMode(display=False) as counter:
        torch.autograd.grad(loss, x, create_graph=create_graph)
    assert counter.get_total_flops() == 2 * 5 * 4 * layer.weight_ih_l0.numel()


def test_view_taken_without_grad_does_not_shift_the_other_gradients(backend, device):
    """Such a view says that it requires grad, but has no edge in the graph."""
    layer = make_layer("gru", 2, 3, device=device)
    x = torch.randn(4, 2, dtype=torch.float64, device=device)
    with torch.no_grad():
        replaced = {"weight_ih_l0": layer.weight_ih_l0[:]}
    ours = torch.func.functional_call(layer, replaced, x)[0]
    results = ours, loop(layer, x.unsqueeze(1))[0]
    assert_matches(*(torch.autograd.grad(y.sum(), layer.weight_hh_l0) for y in results))

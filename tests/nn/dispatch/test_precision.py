"""Each dtype and autocast, against the float64 loop on the same rounded values."""

import copy

import pytest
import torch

import backsweep as bs
from tests.modes import MODES
from tests.oracle import CELLS, as_hx, assert_matches, flatten, loop, make_layer, random_state

pytestmark = pytest.mark.usefixtures("backend", "no_tf32")


def assert_within_rounding(actual, expected, dtype, roundings=1):
    """Allow 16-bit results their roundings, and everything the error of float32 sums."""
    for ours, exact in zip(actual, expected, strict=True):
        bound = (roundings * torch.finfo(dtype).eps + 1e-5) * exact.abs().max()
        assert (ours.double() - exact).abs().max() <= bound


def rounds_operands(backend, dtype):
    return backend in ("triton", "vendor") and dtype.itemsize == 2


def assert_as_close_as_torch(actual, expected, peer, dtype):
    """Allow products in 16 bits one rounding more than twice the error of torch.nn's."""
    for ours, exact, theirs in zip(actual, expected, peer, strict=True):
        bound = 2 * (theirs.double() - exact).norm() + torch.finfo(dtype).eps * exact.norm()
        assert (ours.double() - exact).norm() <= bound


def torch_results(layer, x, states, dtype):
    """Return what torch.nn's layer gives on the CPU in `dtype`, and its gradients."""
    peer, x = bs.revert(copy.deepcopy(layer)).to("cpu", dtype), x.detach()
    given = [tensor.to("cpu", dtype) for tensor in (x, *states)]
    results = flatten(peer(given[0].requires_grad_(), as_hx(given[1:])))
    return [r.to(x.device) for r in with_gradients(results, [given[0], *peer.parameters()])]


def with_gradients(results, inputs):
    return [*results, *torch.autograd.grad(sum(r.double().sum() for r in results), inputs)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cell", CELLS)
def test_dtype(cell, dtype, backend, device):
    layer = make_layer(cell, 5, 19, num_layers=2, dtype=dtype, device=device)
    x = torch.randn(40, 3, 5, dtype=dtype, device=device, requires_grad=True)
    states, inputs = random_state(layer, 3), [x, *layer.parameters()]
    actual = with_gradients(flatten(layer(x, as_hx(states))), inputs)
    assert {tensor.dtype for tensor in actual} == {dtype}
    expected = with_gradients(loop(layer, x, states), inputs)
    if rounds_operands(backend, dtype):
        assert_as_close_as_torch(actual, expected, torch_results(layer, x, states, dtype), dtype)
    else:
        assert_within_rounding(actual, expected, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cell", CELLS)
def test_autocast_takes_its_own_state_back(cell, dtype, backend, device):
    layer = make_layer(cell, 2, 3, dtype=torch.float32, device=device)
    x = torch.randn(4, 2, 2, device=device, requires_grad=True)
    inputs = [x, *layer.parameters()]
    with torch.autocast(device.type, dtype):
        states = [state.detach() for state in flatten(layer(x.to(dtype)))[1:]]
        results = flatten(layer(x, as_hx(states)))
        actual = with_gradients(results, inputs)
    assert {result.dtype for result in (*states, *results)} == {dtype}
    expected = with_gradients(loop(layer, x, states), inputs)
    if rounds_operands(backend, dtype):
        assert_as_close_as_torch(actual, expected, torch_results(layer, x, states, dtype), dtype)
    else:
        assert_within_rounding(actual, expected, dtype)
        assert_within_rounding(actual[len(results) :], expected[len(results) :], torch.float32)


def test_autocast_leaves_float64_alone(device):
    layer = make_layer("lstm", 2, 3, device=device)
    x = torch.randn(4, 2, 2, dtype=torch.float64, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        actual = flatten(layer(x))
    assert_matches(actual, loop(layer, x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", ["per_sample_gradients", "jacrev", "jacfwd", "double_backward"])
def test_mode_in_lower_precision(mode, dtype, backend, device):
    layer = make_layer("lstm", 2, 3, dtype=dtype, device=device)

    def ours(x, w):
        return torch.func.functional_call(layer, {"weight_hh_l0": w}, x)[0].double()

    def oracle(x, w):
        return loop(layer, x, parameters=dict(layer.named_parameters(), weight_hh_l0=w))[0]

    x, results = torch.randn(4, 2, 2, dtype=dtype, device=device), []
    for function in ours, oracle:
        torch.manual_seed(1)
        results.append(MODES[mode](function, x, layer.weight_hh_l0.detach()))
    # Products in 16 bits round the state, or its derivative, at each of the steps.
    roundings = len(x) if rounds_operands(backend, dtype) else 1
    assert_within_rounding(*results, dtype, roundings)

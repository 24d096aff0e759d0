"""`Stateful.step` has three ways to run, which must all give the layer's result."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import backsweep as bs
from backsweep.nn._state import _single_step
from tests.oracle import CELLS, assert_matches, flatten, gradients, loop, make_layer, sequence


def steps(rnn, x):
    return torch.stack([rnn.step(x_t).mul_(2) / 2 for x_t in x])  # The state is no alias.


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("inputs", "units", "layers", "bias", "rows"),
    [(1, 3, 1, True, 1), (33, 67, 1, False, 3), (5, 18, 3, True, 2), (4, 5, 1, True, 0)],
)
@pytest.mark.parametrize("cell", CELLS)
def test_without_gradients(cell, inputs, units, layers, bias, rows, dtype, device, monkeypatch):
    layer = make_layer(cell, inputs, units, num_layers=layers, bias=bias, dtype=dtype).to(device)
    rnn, x = (
        bs.nn.Stateful(layer),
        torch.randn(inputs, rows, 4, dtype=dtype).to(device).permute(2, 1, 0),
    )
    with torch.no_grad():
        first = rnn.step(x[0])
        earlier = flatten((first, rnn.state))
        if device.type == "cpu":
            monkeypatch.delattr(_single_step, "_in_cells")
        actual = flatten((torch.cat([first[None], steps(rnn, x[1:])]), rnn.state))
    tolerance = 100 * torch.finfo(dtype).eps
    assert_matches(actual, loop(layer, x), tolerance)
    assert_matches(earlier[1:], loop(layer, x[:1])[1:], tolerance)


@pytest.mark.parametrize("cell", CELLS)
def test_with_gradients(cell, device):
    layer, x = make_layer(cell, 2, 3, num_layers=2, device=device), sequence(device, 3, 2)
    results = steps(bs.nn.Stateful(layer, detach=False), x), loop(layer, x)[0]
    assert_matches(*(gradients([y], [x, *layer.parameters()]) for y in results))


CHANGES = {
    "new values": lambda layer: layer.weight_hh_l0.data.mul_(2),
    "new parameter": lambda layer: setattr(layer, "bias_ih_l0", nn.Parameter(layer.bias_hh_l0 * 3)),
    "strided": lambda layer: setattr(
        layer.weight_hh_l0, "data", layer.weight_hh_l0.data.T.contiguous().T
    ),
    "parametrised": lambda layer: nn.utils.parametrizations.orthogonal(layer, "weight_hh_l0"),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_between_steps_is_seen(change, device):
    layer, x = make_layer("lstm", 2, 3, device=device), sequence(device, 3, 2)
    rnn, states = bs.nn.Stateful(layer), loop(layer, x[:2])[1:]
    steps(rnn, x[:2])
    CHANGES[change](layer)
    assert_matches(rnn.step(x[2]), loop(layer, x[2:], states)[0][0])


@torch.no_grad()
def test_hooks_dropout_and_tangents_are_honoured(device):
    layer = make_layer("gru", 2, 3, num_layers=2, dropout=1.0, device=device)
    rnn, x = bs.nn.Stateful(layer), sequence(device, 3, 2)
    assert_matches(steps(rnn, x), layer(x)[0])
    state = rnn.eval().state
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x[0].detach(), x[1].detach())
        results = rnn.step(dual), loop(layer, dual[None], [state])[0][0]
        assert_matches(*(forward_ad.unpack_dual(result).tangent for result in results))
    layer.register_forward_hook(lambda _, __, result: (result[0] * 0, result[1]))
    assert not rnn.step(x[0]).any()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 5), "input_size=2"),
        (torch.ones(2, 2).double(), "dtype"),
        (torch.ones(1, 2, 2), "one time step"),
    ],
)
@torch.no_grad()
def test_bad_input_keeps_the_state(x, message):
    rnn = bs.nn.Stateful(bs.nn.LSTM(2, 3))
    rnn.step(torch.ones(2, 2))
    state = rnn.state
    with pytest.raises(ValueError, match=message):
        rnn.step(x)
    assert rnn.state is state

"""`Stateful.step` has three ways to run, which must all give the layer's result."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import backsweep as bs
from backsweep.nn._state import _single_step
from tests.models.parts import jacobian_by_loop
from tests.modes import MODES
from tests.oracle import (
    CELLS,
    as_hx,
    assert_matches,
    flatten,
    gradients,
    loop,
    make_layer,
    random_state,
    sequence,
)
from tests.problems import Problem, compare

DONE = torch.tensor([[1, 0, 0], [0, 1, 0], [0, 0, 0], [1, 1, 0]]).bool()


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


def with_resets(rnn, x, done=DONE):
    """Return the outputs and the last state. The mask is one buffer, as an environment's may be."""
    mask = torch.empty_like(done[0])
    pairs = zip(x, done, strict=True)
    y = torch.stack([rnn.step(x_t, reset=mask.copy_(rows)) for x_t, rows in pairs])
    return flatten((y, rnn.state))


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("way", ["graph", "no graph", "no graph, unfused", "graph, unfused"])
@pytest.mark.parametrize(("layers", "bias"), [(1, True), (3, False)])
@pytest.mark.parametrize("cell", CELLS)
def test_resets(cell, layers, bias, way, device, monkeypatch):
    if "unfused" in way:
        monkeypatch.setattr(_single_step, "_FUSED_BYTES", 0)
        monkeypatch.setattr(_single_step, "_kernel", _single_step._kernel.__wrapped__)
    layer = make_layer(cell, 2, 19, num_layers=layers, bias=bias, device=device)
    rnn, x = bs.nn.Stateful(layer, detach=False), sequence(device, 4, 3)
    state = [part.requires_grad_() for part in random_state(layer, 3)]
    overflowed = torch.tensor([torch.inf, 0, 0]).to(x).unsqueeze(1)  # in a row that is reset
    rnn.state = as_hx([part + overflowed for part in state])
    with torch.set_grad_enabled(way.startswith("graph")):
        results = with_resets(rnn, x), loop(layer, x, state, reset=DONE.to(device))
    assert_matches(*results)
    if way.startswith("graph"):
        assert_matches(*(gradients(each, [x, *state, *layer.parameters()]) for each in results))


@pytest.mark.parametrize("mode", [mode for mode in MODES if "checkpointed" not in mode])
def test_mode_with_resets(mode, device):
    cell = ["lstm", "gru", "tanh"][list(MODES).index(mode) % 3]
    layer = make_layer(cell, 2, 3, num_layers=2, device=device)

    def ours(x, w):
        holder = nn.Module()
        holder.rnn = bs.nn.Stateful(layer, detach=False)
        holder.forward = lambda x: torch.cat(with_resets(holder.rnn, x))
        return torch.func.functional_call(holder, {"rnn.layer.weight_hh_l0": w}, x)

    def oracle(x, w):
        parameters = dict(layer.named_parameters(), weight_hh_l0=w)
        return torch.cat(loop(layer, x, reset=DONE.to(device), parameters=parameters))

    compare(mode, Problem(ours, oracle, sequence(device, 4, 3).detach(), layer.weight_hh_l0.data))


def leaky(x, state):
    h = x.tanh() if state is None else 0.9 * state + x.tanh()
    return h, h


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("kind", ["layer", "standard cell", "own cell"])
def test_resets_are_those_of_a_chunk(kind, learns, device):
    cells = {"standard cell": nn.GRUCell(2, 2), "own cell": leaky}
    layer = bs.nn.Recurrence(cells[kind], True) if kind in cells else bs.nn.GRU(2, 2, 1, True, True)
    initial = torch.randn(2 if kind in cells else (1, 2)) if learns else None
    rnn = bs.nn.Stateful(layer, learns, False, initial=initial).to(device, torch.float64)
    x = sequence(device, 4, 3)
    actual = with_resets(rnn, x)
    bs.reset(rnn)
    expected = [rnn(x.transpose(0, 1), reset=DONE.t()).transpose(0, 1), rnn.state]
    assert_matches(actual, expected)
    assert_matches(*(gradients(each, [x, *rnn.parameters()]) for each in (actual, expected)))


def test_a_reset_of_unbatched_input_and_the_tape(device):
    layer, x = make_layer("lstm", 2, 3, device=device), sequence(device, 4, 3)
    expected = loop(layer, x, reset=DONE.to(device))[0]
    assert_matches(with_resets(bs.nn.Stateful(layer), x[:, 1], DONE[:, 1])[0], expected[:, 1])
    with bs.record(layer) as tape:
        losses = with_resets(bs.nn.Stateful(layer, detach=False), x)[0].sum((0, 2))
    rows = jacobian_by_loop(expected.sum((0, 2)), list(layer.parameters()))
    assert_matches([*tape.gradients(losses).values()], rows)


@pytest.mark.parametrize(
    "layer", [bs.nn.LSTM(2, 3), bs.nn.Recurrence(leaky)], ids=["layer", "cell"]
)
@pytest.mark.parametrize(
    ("reset", "error", "message"),
    [
        (torch.ones(2), ValueError, r"reset\.bool\(\)"),
        (torch.ones(2, 1).bool(), ValueError, r"reset has shape \[2, 1\].*: \[2\]"),
        ([True, False], TypeError, "reset must be a tensor"),
    ],
)
def test_a_bad_reset_keeps_the_state(layer, reset, error, message):
    rnn = bs.nn.Stateful(layer)
    rnn.step(torch.ones(2, 2))
    state = rnn.state
    with pytest.raises(error, match=message):
        rnn.step(torch.ones(2, 2), reset=reset)
    assert rnn.state is state

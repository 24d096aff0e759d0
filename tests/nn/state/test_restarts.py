"""`reset=` in a `Stateful` with an initial state, which takes one sweep."""

import pytest
import torch
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import backsweep as bs
from backsweep.recurrence._operators import Operator
from tests.models.parts import as_matrix, jacobian_by_loop
from tests.modes import MODES
from tests.oracle import CELLS, as_hx, assert_matches, gradients, loop, make_layer, random_state
from tests.problems import Problem, compare

LENGTHS = torch.tensor([0, 4, 3, 4])
RESET = torch.tensor([[1, 1, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0], [0, 1, 1, 0]]).bool()


def stateful(cell, device, **options):
    layer = make_layer(cell, 2, 3, device=device, **options)
    return bs.nn.Stateful(layer, True, False, initial=as_hx(random_state(layer)))


def by_steps(layer, x, start, state=None, lengths=LENGTHS, reset=RESET, parameters=None):
    """Return the output and the final state, from the oracle's loop."""
    start = [part.unsqueeze(1).expand(-1, x.shape[1], -1) for part in start]
    outputs, state = [], state or start
    for step in range(len(x)):
        live = (step < lengths).to(x.device)
        rows = (reset[step].to(x.device) & live).unsqueeze(1)
        state = [torch.where(rows, *pair) for pair in zip(start, state, strict=True)]
        y, *state = loop(layer, x[step : step + 1], state, live.long(), None, parameters)
        outputs.append(y)
    return [torch.cat(outputs), *state]


def start_of(rnn):
    return list(rnn.parameters(recurse=False))


def data(device):
    return torch.randn(4, 4, 2, dtype=torch.float64, device=device)


@pytest.fixture
def sweeps(monkeypatch):
    names, call = [], Operator.__call__

    def counted(self, *arguments):
        names.append(self.name)
        return call(self, *arguments)

    monkeypatch.setattr(Operator, "__call__", counted)
    return names


@pytest.mark.parametrize("mode", [mode for mode in MODES if "checkpointed" not in mode])
def test_mode(mode, device, monkeypatch):
    monkeypatch.delattr("backsweep.nn._state._stateful.run_segments")
    rnn = stateful(list(CELLS)[list(MODES).index(mode) % len(CELLS)], device)
    layer, (first, *others) = rnn.layer, [part.detach() for part in start_of(rnn)]
    weights = {name: value.detach() for name, value in layer.named_parameters()}

    def ours(x, w):
        bs.reset(rnn)
        given = {"initial_0": w, "layer.weight_hh_l0": weights["weight_hh_l0"] * w.sum()}
        y = func.functional_call(rnn, given, x, {"lengths": LENGTHS, "reset": RESET})
        state = rnn.state[0] if others else rnn.state
        return torch.cat([y, state])[:, 1:]  # A row without steps reads the module's own start.

    def oracle(x, w):
        given = weights | {"weight_hh_l0": weights["weight_hh_l0"] * w.sum()}
        return torch.cat(by_steps(layer, x, [w, *others], parameters=given)[:2])[:, 1:]

    compare(mode, Problem(ours, oracle, data(device), first))


@pytest.mark.parametrize("layout", ["padded", "batch first", "packed", "checkpoint"])
@pytest.mark.parametrize("cell", ["gru", "projected"])
def test_a_carried_state_in_a_stack(cell, layout, device):
    every, swaps = 1 if layout == "checkpoint" else None, layout == "batch first"
    rnn = stateful(cell, device, num_layers=2, batch_first=swaps, checkpoint=every)
    x, lengths = data(device).requires_grad_(), LENGTHS.clamp(min=layout == "packed")
    state = [part.requires_grad_() for part in random_state(rnn.layer, 4)]
    rnn.state = as_hx(state)
    if layout == "packed":
        input, reset = (pack_padded_sequence(t, lengths, enforce_sorted=False) for t in (x, RESET))
        y = pad_packed_sequence(rnn(input, reset=reset))[0]
    elif swaps:
        y = rnn(x.transpose(0, 1), lengths=lengths, reset=RESET.t()).transpose(0, 1)
    else:
        y = rnn(x, lengths=lengths, reset=RESET)
    actual = [y, *(rnn.state if len(state) > 1 else [rnn.state])]
    expected, leaves = by_steps(rnn.layer, x, start_of(rnn), state, lengths), [x, *state]
    assert_matches(actual, expected)
    assert_matches(*(gradients(r, [*leaves, *rnn.parameters()]) for r in (actual, expected)))


@pytest.mark.parametrize("kind", ["layer", "cell"])
def test_it_is_one_sweep_each_way(kind, device, sweeps):
    layer = bs.nn.LSTM(2, 3) if kind == "layer" else bs.nn.Recurrence(nn.LSTMCell(2, 3))
    rnn = bs.nn.Stateful(layer, learn_initial=True).to(device)
    with bs.backend("reference"):
        rnn(data(device).float(), reset=RESET).sum().backward()
    assert sweeps == ["forward", "adjoint"]


@pytest.mark.parametrize("carries", [False, True])
def test_the_tape(carries, device, sweeps):
    rnn, x = stateful("lstm", device), data(device)
    state = random_state(rnn.layer, 4) if carries else []
    rnn.state = as_hx(state)
    y = by_steps(rnn.layer, x, start_of(rnn), state)[0]
    rows = jacobian_by_loop(y.sin().sum((0, 2)), list(rnn.parameters()))
    with bs.record(rnn) as tape:
        losses = rnn(x, lengths=LENGTHS, reset=RESET).sin().sum((0, 2))
    assert_matches([*tape.gradients(losses).values()], rows)
    assert sweeps == ["forward", "adjoint"]
    scales = (0.1 / as_matrix(rows).norm(dim=1)).clamp(max=1)
    clipped = [torch.tensordot(scales, each, 1) for each in rows]
    assert_matches([*tape.clipped_sum(losses, 0.1).values()], clipped)


def test_masks_that_cannot_be_read(device):
    rnn, x, resets = stateful("gru", device), data(device), torch.stack([RESET, ~RESET]).to(device)

    def run(reset):
        bs.reset(rnn)
        return rnn(x, lengths=LENGTHS, reset=reset)

    expected = torch.stack([by_steps(rnn.layer, x, start_of(rnn), reset=r)[0] for r in resets])
    assert_matches(func.vmap(run)(resets), expected)
    with bs.backend("reference"):  # The vendor route reads the lengths.
        traced = make_fx(run)(resets[0])
    assert_matches(traced(resets[1]), expected[1])

"""Many losses through layers whose forward pass was cuDNN's: one sweep, and no pass of cuDNN's."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import backsweep as bs
from backsweep._torch import walk
from backsweep.descent import UPGrad, backward
from backsweep.per_sample.jacobian import _pullback
from tests.cudnn import stand_in_for_cudnn
from tests.models.parts import as_matrix, descend_by_loop, grads, jacobian_by_loop, parts, per_row
from tests.oracle import CELLS, as_hx, assert_matches, flatten, loop, make_layer, random_state

STACK = {"num_layers": 2, "bidirectional": True}


@pytest.fixture(autouse=True)
def cudnn(device, monkeypatch):
    stand_in = stand_in_for_cudnn(monkeypatch) if device.type == "cpu" else contextlib.nullcontext()
    with stand_in, bs.backend("vendor"):
        yield


@pytest.fixture
def x(device):
    return torch.randn(4, 5, 2, dtype=torch.float64, device=device)


def cudnn_passes(losses):
    """Return a list that gains an entry for each backward pass that cuDNN has work in."""
    nodes = [node for node in walk(loss.grad_fn for loss in losses) if "CudnnRnn" in node.name()]
    assert nodes
    passes = []

    def note(cotangents):
        if any(cotangent is not None for cotangent in cotangents):
            passes.append(1)

    for node in nodes:
        node.register_prehook(note)
    return passes


def per_sample(results):
    return sum(per_row(result, 1) for result in results)


def assert_descends(losses, expected_losses, model, **options):
    expected = descend_by_loop(expected_losses, model.parameters(), UPGrad())
    passes = cudnn_passes(losses)
    weights = backward(losses, model.parameters(), UPGrad(), **options)
    assert_matches((weights, grads(model)), expected, 1e-8)
    assert not passes


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("options", [{}, STACK], ids=["one layer", "stack"])
def test_a_loss_for_each_sample(cell, options, x, device):
    layer = make_layer(cell, 2, 3, device=device, **options)
    states = random_state(layer, 5)
    losses = per_sample(flatten(layer(x, as_hx(states))))
    assert_descends(losses, per_sample(loop(layer, x, states)), layer)


@pytest.mark.parametrize("form", ["packed", "lengths", "an empty row"])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_rows_of_different_lengths(form, chunk_size, x, device):
    layer = make_layer("lstm", 2, 3, device=device, **STACK).eval()
    lengths = torch.tensor([2, 4, 0 if form == "an empty row" else 1, 3, 4])
    if form == "packed":
        output, states = layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
        results = pad_packed_sequence(output)[0], *states
    else:
        results = flatten(layer(x, lengths=lengths))
    expected = per_sample(loop(layer, x, lengths=lengths.to(device)))
    assert_descends(per_sample(results), expected, layer, chunk_size=chunk_size)


def test_dropout_between_layers(x, device):
    layer = make_layer("gru", 2, 3, num_layers=3, dropout=0.3, device=device)
    torch.manual_seed(1)
    with bs.backend("reference"):
        expected = per_row(layer(x)[0], 1)
    torch.manual_seed(1)
    assert_descends(per_row(layer(x)[0], 1), expected, layer)


def test_a_state_that_is_carried_between_calls(x, device):
    stream = bs.nn.Stateful(make_layer("lstm", 2, 3, device=device), detach=False)
    output = torch.cat([stream(chunk) for chunk in x.split(2)])
    assert_descends(per_row(output, 1), per_row(loop(stream.layer, x)[0], 1), stream)


@pytest.mark.parametrize("divided", [True, False])
def test_a_loss_for_each_task(divided, x, device):
    trunk = make_layer("lstm", 2, 3, device=device)
    features = trunk(x)[0]
    heads = torch.randn(16, *features.shape, dtype=x.dtype, device=device)
    losses, expected = (
        [(y * head).sin().mean() for head in heads] for y in (features, loop(trunk, x)[0])
    )
    assert_descends(losses, expected, trunk, features=features if divided else None)


def test_frozen_layers_and_the_jacobian_of_an_input(x, device):
    layer = make_layer("gru", 2, 3, device=device).requires_grad_(False)
    losses = per_row(layer(x.requires_grad_())[0], 1)
    passes = cudnn_passes(losses)
    expected = jacobian_by_loop(per_row(loop(layer, x)[0], 1), [x])
    assert_matches(bs.descent.jacobian(losses, x), expected)
    assert not passes


@pytest.mark.parametrize("stock", ["first", "second"])
def test_a_stock_layer_beside_ours_still_warns(stock, x, device):
    model = parts(first=bs.nn.LSTM(2, 3), second=bs.nn.LSTM(3, 3)).to(device)
    output = loop(model.second, loop(model.first, x.float())[0])[0]
    expected = descend_by_loop(per_row(output, 1), model.parameters(), UPGrad())
    bs.revert(getattr(model, stock))
    losses = per_row(model.second(model.first(x.float())[0])[0], 1)
    with pytest.warns(bs.SlowPathWarning, match="from torch.nn"):
        weights = backward(losses, model.parameters(), UPGrad())
    assert_matches((weights, grads(model)), expected, 1e-3)


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # CUDA's fused cells
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_a_stock_cell_after_our_layer(kind, x, device):
    model = parts(rnn=bs.nn.GRU(2, 3), cell=kind(3, 3, bias=False)).to(device, x.dtype)

    def losses(output):
        state = model.cell(output[-1], model.cell(output[0]))
        return per_row(state[0] if kind is nn.LSTMCell else state)

    assert_descends(losses(model.rnn(x)[0]), losses(loop(model.rnn, x)[0]), model)


def test_a_layer_that_ran_before_the_recording(x, device):
    model = parts(rnn=bs.nn.LSTM(2, 3), head=nn.Linear(3, 2)).to(device, x.dtype)
    features = model.rnn(x)[0]
    with bs.record(model) as tape:
        losses = per_row(model.head(features), 1)
    with pytest.warns(bs.SlowPathWarning, match="batched backward pass"):
        assert_descends(losses, per_row(model.head(loop(model.rnn, x)[0]), 1), model, tape=tape)


def test_chunks_have_room_for_the_gates(x, device):
    layer = make_layer("lstm", 2, 3, device=device)
    long = x.repeat(5, 1, 1)
    with bs.record(layer):
        swept = layer(long)[0]
    sizes = [_pullback.largest_cotangent(list(walk([y.grad_fn]))) for y in (layer(long)[0], swept)]
    assert sizes == [4 * swept.numel()] * 2


def test_torchjds_gramian_engine_finds_the_layer(x, device):
    engine_of = pytest.importorskip("torchjd.autogram").Engine
    layer = make_layer("lstm", 2, 3, device=device)
    rows = as_matrix(jacobian_by_loop(per_row(loop(layer, x)[0], 1), list(layer.parameters())))
    engine = engine_of(layer, batch_dim=None)
    assert_matches(engine.compute_gramian(per_row(layer(x)[0], 1)), rows @ rows.T)


def test_the_graph_is_freed_unless_retained(x, device):
    layer = make_layer("lstm", 2, 3, device=device)
    losses = per_row(layer(x)[0], 1)
    backward(losses, layer.parameters(), UPGrad(), retain_graph=True)
    once = copy.deepcopy(grads(layer))
    backward(losses, layer.parameters(), UPGrad())
    assert_matches(grads(layer), [2 * grad for grad in once])
    with pytest.raises(RuntimeError, match="freed"):
        losses.sum().backward()

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import backsweep as bs
from tests.oracle import CELLS, assert_matches, flatten, loop, make_layer


def sequence(device):
    return torch.randn(4, 3, 2, dtype=torch.float64, device=device)


def stock(device, cell="lstm", **options):
    return make_layer(cell, 2, 3, library=nn, device=device, **options)


@pytest.mark.parametrize("cell", CELLS)
def test_round_trip(cell, device):
    layer = stock(device, cell, num_layers=2, bidirectional=True, dropout=0.5).eval()
    model, x = nn.Sequential(nn.ModuleDict({"rnn": layer})), sequence(device)
    parameters, expected = list(model.named_parameters()), loop(layer, x)
    for swap, library in (bs.convert, bs.nn), (bs.convert, bs.nn), (bs.revert, nn):
        assert swap(model) is model
        assert type(model[0].rnn) is getattr(library, CELLS[cell][0])
        assert [(n, id(p)) for n, p in model.named_parameters()] == [
            (n, id(p)) for n, p in parameters
        ]
        assert_matches(flatten(model[0].rnn(x)), expected)
        assert_matches(flatten(copy.deepcopy(model)[0].rnn(x)), expected)


def test_layer_built_here_reverts(device):
    layer, x = make_layer("projected", 2, 3, device=device), sequence(device)
    reverted = bs.revert(layer)
    assert type(reverted) is nn.LSTM
    assert_matches(flatten(reverted(x)), loop(layer, x))


def test_optimiser_goes_on_working(device):
    x, finals = sequence(device), []
    for swap in bs.convert, lambda layer: layer:
        torch.manual_seed(1)
        layer = stock(device)
        optimiser = torch.optim.Adam(layer.parameters(), 0.1)
        for step in range(4):
            layer = swap(layer) if step == 2 else layer
            optimiser.zero_grad()
            layer(x)[0].square().sum().backward()
            optimiser.step()
        finals.append(layer.state_dict())
    assert_matches(*finals)


def test_shared_layer_stays_shared(device):
    layer = stock(device)
    model = bs.convert(nn.ModuleList([layer, nn.Sequential(layer), layer]))
    assert type(model[0]) is bs.nn.LSTM
    assert model[0] is model[1][0] is model[2]


def test_hooks_move_and_their_handles_still_remove_them(device):
    layer, calls = stock(device), []

    def note(kind):
        return lambda module, *_: calls.append((kind, type(module)))

    handles = [
        layer.register_forward_pre_hook(note("before")),
        layer.register_forward_hook(note("after")),
        layer.register_load_state_dict_pre_hook(note("load")),
    ]
    layer = bs.convert(layer)
    for _ in range(2):
        layer(sequence(device))
        layer.load_state_dict(layer.state_dict())
        for handle in handles:
            handle.remove()
    assert calls == [(kind, bs.nn.LSTM) for kind in ("before", "after", "load")]


def test_parametrisation_survives_both_ways_and_can_be_removed(device):
    layer, x = parametrizations.weight_norm(stock(device), "weight_hh_l0"), sequence(device)
    expected = loop(layer, x)
    for swap in bs.convert, bs.revert, bs.convert:
        layer = swap(layer)
        assert_matches(flatten(layer(x)), expected)
    assert_matches(flatten(copy.deepcopy(layer)(x)), expected)
    parametrize.remove_parametrizations(layer, "weight_hh_l0")
    assert type(layer) is bs.nn.LSTM
    assert_matches(flatten(layer(x)), expected)


class OwnForward(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


class OwnSizes(nn.GRU):
    def __init__(self):
        super().__init__(2, 3)
        self.register_buffer("scale", torch.ones(3))


def test_subclass_with_its_own_forward_is_left_alone():
    model = nn.ModuleDict({"own": OwnForward(2, 3), "plain": nn.GRU(2, 3)})
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        bs.convert(model)
    assert type(model.plain) is nn.GRU
    with pytest.warns(UserWarning, match="own was left as it is: OwnForward has its own forward"):
        bs.convert(model)
    assert (type(model.own), type(model.plain)) == (OwnForward, bs.nn.GRU)


def test_subclass_with_only_a_constructor_is_converted():
    layer = bs.convert(OwnSizes())
    assert type(layer) is bs.nn.GRU
    assert "scale" in layer.state_dict()


def test_only_modules_are_converted():
    with pytest.raises(TypeError, match="not an object of type list"):
        bs.convert([nn.GRU(2, 3)])

"""The cells beside torch's, and in every gradient mode."""

import pickle

import pytest
import torch
from torch import nn
from torch.func import functional_call

import backsweep as bs
from tests.models.cells import as_layer, leaves
from tests.modes import MODES
from tests.oracle import as_hx, assert_matches, loop
from tests.problems import Problem, compare

KINDS = {
    "tanh": ("RNNCell", {}),
    "relu": ("RNNCell", {"nonlinearity": "relu", "bias": False}),
    "gru": ("GRUCell", {}),
    "lstm": ("LSTMCell", {}),
}


def make_cell(kind, device, library=bs.nn):
    name, options = KINDS[kind]
    return getattr(library, name)(2, 3, device=device, dtype=torch.float64, **options)


@pytest.mark.parametrize("rows", [(), (4,), (0,)])
@pytest.mark.parametrize("kind", KINDS)
def test_same_as_torch(kind, rows, device):
    ours = make_cell(kind, device)
    torch.manual_seed(0)
    theirs = make_cell(kind, device, nn)
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_matches(ours.state_dict(), theirs.state_dict(), 0)
    x = torch.randn(*rows, 2, dtype=torch.float64, device=device)
    assert_matches(ours(x, ours(x)), theirs(x, theirs(x)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", MODES)
def test_mode(mode, kind, device):
    cell = make_cell(kind, device)
    layer, parameters = as_layer(cell)

    def ours(x, w):
        state = None
        for x_t in x:
            state = functional_call(cell, {"weight_hh": w}, (x_t, state))
        return torch.cat(leaves(state))

    def oracle(x, w):
        return torch.cat(loop(layer, x, parameters=parameters | {"weight_hh_l0": w})[1:], 1)[0]

    x = torch.randn(2, 2, 2, dtype=torch.float64, device=device)
    compare(mode, Problem(ours, oracle, x, cell.weight_hh.detach()))


@pytest.mark.parametrize("shape", [(3,), (1, 3)])
@pytest.mark.parametrize("kind", KINDS)
def test_one_state_for_every_row(kind, shape, device):
    cell, x = make_cell(kind, device), torch.randn(4, 2, dtype=torch.float64, device=device)
    parts = [torch.randn(shape).to(x) for _ in range(1 + (kind == "lstm"))]
    assert_matches(cell(x, as_hx(parts)), cell(x, as_hx([p.expand(4, 3) for p in parts])))


@pytest.mark.parametrize("kind", KINDS)
def test_convert_and_revert(kind, device):
    model = nn.Sequential(original := make_cell(kind, device, nn))
    nn.utils.parametrizations.weight_norm(original, "weight_hh")
    x, parameters = torch.randn(4, 2).to(original.weight_ih), list(model.parameters())
    expected = model(x)
    for swap, library in (bs.convert, bs.nn), (bs.revert, nn):
        assert type(swap(model)[0]).__base__ is getattr(library, KINDS[kind][0])
        assert list(map(id, model.parameters())) == list(map(id, parameters))
        assert_matches(model(x), expected)


def test_pickles_name_public_classes():
    model = bs.nn.Stateful(bs.nn.Recurrence(bs.nn.GRUCell(2, 3)), learn_initial=True)
    model(torch.randn(2, 1, 2))
    assert b"backsweep.nn._" not in pickle.dumps(model)


@pytest.mark.parametrize(
    ("x", "hx", "message"),
    [
        (torch.ones(1, 4, 2), None, "Recurrence"),
        (torch.ones(4, 5), None, "input_size=2"),
        (torch.ones(4, 2).double(), None, "dtype"),
        (torch.ones(4, 2), torch.ones(2, 3), "two states"),
        (torch.ones(1, 2), (torch.ones(4, 3),) * 2, r"need \[1, 3\]"),
        (torch.ones(2), (torch.ones(1, 3),) * 2, r"need \[3\]"),
    ],
)
def test_bad_input(x, hx, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bs.nn.LSTMCell(2, 3)(x, hx)

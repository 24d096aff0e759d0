"""`checkpoint=` in the built-in layers."""

import copy
import pickle

import pytest
import torch
from torch import func, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import backsweep as bs
from tests.models.parts import as_matrix, jacobian_by_loop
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
from tests.problems import SETTINGS, Problem, compare, make_problem

CASES = [(cell, setting) for cell in CELLS for setting in SETTINGS]


@pytest.mark.parametrize("mode", MODES)
def test_mode(mode, device):
    cell, setting = CASES[list(MODES).index(mode) % len(CASES)]
    compare(mode, make_problem(cell, setting, device, checkpoint=2))


@pytest.mark.parametrize("mode", ["backward", "double_backward", "is_grads_batched"])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_mode_on_a_packed_stack(mode, bidirectional, device):
    options = {"num_layers": 2, "bidirectional": bidirectional, "checkpoint": 2}
    layer, lengths = make_layer("gru", 2, 3, device=device, **options), torch.tensor([2, 5, 1, 3])
    places = torch.arange(20, device=device).view(5, 4)

    def ours(x, w):
        packed = pack_padded_sequence(places, lengths, enforce_sorted=False)
        packed = packed._replace(data=x.reshape(20, 2)[packed.data])
        return func.functional_call(layer, {"weight_hh_l0": w}, (packed,))[1]

    def oracle(x, w):
        parameters = dict(layer.named_parameters(), weight_hh_l0=w)
        return loop(layer, x, lengths=lengths.to(device), parameters=parameters)[1]

    x = sequence(device, 5, 4).detach()
    compare(mode, Problem(ours, oracle, x, layer.weight_hh_l0.detach()))


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("layout", ["padded", "packed", "bidirectional"])
@pytest.mark.parametrize("cell", ["tanh", "gru", "projected"])
@pytest.mark.parametrize("backend", ["reference", "cpu", "vendor"], indirect=True)
def test_every_operand(cell, layout, backend, device):
    both = layout == "bidirectional"
    layer = make_layer(cell, 2, 3, num_layers=2, bidirectional=both, checkpoint=3, device=device)
    x, lengths = sequence(device, 8, 3), torch.tensor([4, 8, 3])
    states = [part.requires_grad_() for part in random_state(layer, 3)]
    reset = None if both else torch.rand(8, 3, device=device) < 0.3
    if layout == "padded":
        actual = flatten(layer(x, as_hx(states), lengths=lengths, reset=reset))
    else:
        packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
        flags = None if both else pack_padded_sequence(reset, lengths, enforce_sorted=False)
        output, state = layer(packed, as_hx(states), reset=flags)
        actual = flatten((pad_packed_sequence(output)[0], state))
    expected = loop(layer, x, states, lengths.to(device), reset)
    leaves = x, *states, *layer.parameters()
    assert_matches(actual, expected)
    assert_matches(gradients(actual, leaves), gradients(expected, leaves))


@pytest.mark.parametrize("cell", ["relu", "gru", "projected"])
@pytest.mark.parametrize("both", [False, True], ids=["resets", "bidirectional"])
def test_many_segments_of_few_rows(cell, both, device):
    layer = make_layer(cell, 2, 3, num_layers=2, bidirectional=both, checkpoint=2, device=device)
    x, lengths = sequence(device, 101, 2), torch.tensor([101, 56], device=device)
    reset = None if both else torch.rand(101, 2, device=device) < 0.1
    results = layer(x, lengths=lengths, reset=reset)[0], loop(layer, x, (), lengths, reset)[0]
    leaves, cotangents = [x, *layer.parameters()], torch.randn(2, *results[0].shape).to(x)
    for given, batched in (cotangents[0], False), (cotangents, True):
        options = {"retain_graph": True, "is_grads_batched": batched}
        assert_matches(*(torch.autograd.grad(y, leaves, given, **options) for y in results))


@pytest.mark.parametrize("autocast", [False, True])
def test_dropout_and_autocast_are_as_without(autocast, device):
    layer, x = bs.nn.LSTM(2, 3, 2, dropout=0.5, device=device), sequence(device, 5, 2).float()
    results = []
    for layer.checkpoint in None, 2:
        torch.manual_seed(1)
        with bs.backend("reference"), torch.autocast(device.type, torch.bfloat16, autocast):
            output = flatten(layer(x))
        results.append([*output, *gradients(output, layer.parameters())])
    torch.testing.assert_close(*results)


def test_saved_state_grows_as_the_square_root(device):
    def saved(every):
        layer = make_layer("lstm", 2, 3, num_layers=2, checkpoint=every, device=device)
        x, kept = sequence(device, every**2, 1), []
        with torch.autograd.graph.saved_tensors_hooks(kept.append, print):
            layer(x)
        given = {each.data_ptr() for each in (x, *layer.parameters())}
        return sum(each.numel() for each in kept if each.data_ptr() not in given)

    assert [saved(every) for every in (4, 16)] == [3 * 12, 15 * 12]


def test_a_change_in_place_raises_but_the_output_may_change(device):
    layer, x = make_layer("gru", 2, 3, checkpoint=2, device=device), sequence(device, 5, 2)
    actual, expected = layer(x)[0].mul_(2), 2 * loop(layer, x)[0]
    assert_matches(gradients([actual], [x]), gradients([expected], [x]))
    loss = layer(x)[0].sum()
    layer.weight_hh_l0.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_tape_and_jacobian_descent(device):
    layer, x = make_layer("lstm", 2, 3, checkpoint=2, device=device), sequence(device, 5, 3)
    parameters = list(layer.parameters())
    rows = jacobian_by_loop(loop(layer, x)[0].sin().sum((0, 2)), parameters)
    with bs.record(layer) as tape:
        losses = layer(x)[0].sin().sum((0, 2))
    assert_matches([*tape.gradients(losses).values()], rows)
    bs.descent.backward(layer(x)[0].sin().sum((0, 2)), parameters, lambda g: g.diagonal())
    weights = as_matrix(rows).square().sum(1)
    assert_matches([p.grad for p in parameters], [torch.tensordot(weights, r, 1) for r in rows])


def test_stateful_compile_and_export(device):
    layer, x = make_layer("gru", 2, 3, checkpoint=2, device=device), sequence(device, 6, 2)
    rnn, expected = bs.nn.Stateful(layer, detach=False), gradients(loop(layer, x)[:1], [x])
    assert_matches(gradients([rnn(chunk) for chunk in x.split(3)], [x]), expected)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    assert_matches(gradients(compiled(x)[:1], [x]), expected)
    exported = torch.export.export(layer, (x.detach(),)).module()
    assert_matches(exported(x)[0], loop(layer, x)[0])


@pytest.mark.cpu_only
def test_it_is_an_attribute_and_no_part_of_the_state_dict():
    layer = bs.nn.GRU(2, 3, checkpoint=4)
    assert repr(layer) == "GRU(2, 3, checkpoint=4)"
    assert layer.state_dict().keys() == nn.GRU(2, 3).state_dict().keys()
    assert pickle.loads(pickle.dumps(layer)).checkpoint == copy.deepcopy(layer).checkpoint == 4
    assert bs.convert(nn.GRU(2, 3)).checkpoint is None


@pytest.mark.cpu_only
def test_a_subclass_keeps_its_own_use_of_the_name():
    class Flagged(nn.GRU):
        def __init__(self):
            super().__init__(2, 3)
            self.checkpoint = True

    layer = bs.convert(Flagged())
    layer(torch.randn(4, 2))
    assert layer.checkpoint is True


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("every", "error"), [(0, ValueError), (-1, ValueError), (True, TypeError), (2.0, TypeError)]
)
def test_a_bad_value_raises(every, error):
    with pytest.raises(error, match=r"checkpoint is .* square root"):
        bs.nn.LSTM(2, 3, checkpoint=every)
    layer = bs.nn.RNN(2, 3)
    layer.checkpoint = every
    with pytest.raises(error, match="checkpoint is"):
        layer(torch.randn(4, 2))

"""The layers beside those of `torch.nn`."""

import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import backsweep as bs
from tests.oracle import CELLS, as_hx, assert_matches, flatten, gradients, make_layer, random_state

OPTIONS = st.fixed_dictionaries(
    {
        "num_layers": st.integers(1, 3),
        "bias": st.booleans(),
        "batch_first": st.booleans(),
        "bidirectional": st.booleans(),
    }
)


def pair(cell, *sizes, **options):
    layers = []
    for library in bs.nn, torch.nn:
        torch.manual_seed(0)
        layers.append(make_layer(cell, *sizes, library=library, **options))
    return layers


@pytest.mark.quick_cases(1)
@pytest.mark.many_launches
@settings(max_examples=150)
@given(
    cell=st.sampled_from(list(CELLS)),
    inputs=st.integers(1, 20),
    hidden=st.integers(3, 70),
    options=OPTIONS,
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=9),
    layout=st.sampled_from(["batched", "unbatched", "packed", "lengths"]),
    with_state=st.booleans(),
    training=st.booleans(),
)
def test_random_configuration(
    cell, inputs, hidden, options, lengths, layout, with_state, training, backend, device
):
    layers = pair(cell, inputs, hidden, device=device, **options)
    batch_first, batch = options["batch_first"], [] if layout == "unbatched" else [len(lengths)]
    axes = [*batch, max(lengths)] if batch_first else [max(lengths), *batch]
    x = torch.randn(*axes, inputs, dtype=torch.float64, device=device, requires_grad=True)
    states = [s.requires_grad_() for s in random_state(layers[0], *batch)] if with_state else []

    def run(layer):
        if layout in ("batched", "unbatched"):
            return flatten(layer(x, as_hx(states)))
        if layout == "lengths" and layer is layers[0]:
            return flatten(layer(x, as_hx(states), lengths=lengths))
        output, state = layer(pack_padded_sequence(x, lengths, batch_first, False), as_hx(states))
        return flatten((pad_packed_sequence(output, batch_first)[0], state))

    layers[0].train(training)  # not the peer: cuDNN has no backward pass in eval mode
    results = [run(layer) for layer in layers]
    assert_matches(*results)
    leaves = ([x, *states, *layer.parameters()] for layer in layers)
    assert_matches(*map(gradients, results, leaves))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("cell", CELLS)
def test_attributes_and_seeded_parameters(cell, bias, device):
    options = {"num_layers": 2, "bidirectional": True, "dropout": 0.25, "batch_first": True}
    ours, theirs = pair(cell, 2, 3, bias=bias, device=device, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_matches(ours.state_dict(), theirs.state_dict(), 0)
    assert_matches(ours.all_weights, theirs.all_weights, 0)
    assert repr(ours) == repr(theirs)
    for name, value in vars(theirs).items():
        if not name.startswith("_"):
            assert getattr(ours, name) == value


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RNN", (2, 3, 2, "relu", False, True, 0.5, True)),
        ("GRU", (2, 3, 2, False, True, 0.5, True)),
        ("LSTM", (2, 3, 2, False, True, 0.5, True, 1)),
    ],
)
def test_positional_arguments(name, arguments):
    ours, theirs = (getattr(library, name)(*arguments) for library in (bs.nn, torch.nn))
    assert (ours.mode, repr(ours)) == (theirs.mode, repr(theirs))
    assert list(inspect.signature(ours.forward).parameters)[:2] == ["input", "hx"]


@pytest.mark.cpu_only
@pytest.mark.parametrize("batch_first", [False, True])
def test_seeded_dropout_draws_the_same_masks(batch_first):
    layers = pair("gru", 2, 3, num_layers=3, dropout=0.4, batch_first=batch_first)
    x, results = torch.randn(5, 4, 2, dtype=torch.float64), []
    for layer in layers:
        torch.manual_seed(1)
        results.append(flatten(layer(x)))
    assert_matches(*results)


def test_reseeding_repeats_dropout(backend, device):
    layer = make_layer("lstm", 4, 4, num_layers=2, dropout=0.5, device=device)
    x = torch.randn(5, 3, 4, dtype=torch.float64, device=device)

    def run(seed):
        torch.manual_seed(seed)
        results = flatten(layer(x))
        return [*results, *gradients(results, layer.parameters())]

    assert_matches(run(1), run(1), 0)
    assert not torch.equal(run(1)[0], run(2)[0])

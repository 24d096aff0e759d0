"""A state that is copied, sliced or stored still knows which rows had just been reset."""

import copy
import pickle

import pytest
import torch

import backsweep as bs
from backsweep.nn._inputs._nested import map_tensors
from tests.nn.state.test_stateful import make_stateful
from tests.oracle import assert_matches, gradients, loop, make_layer


def through_a_buffer(tensor):
    buffer = tensor.new_zeros(2, *tensor.shape)
    buffer[1] = tensor.detach()
    return buffer[1]


COPIES = {
    "clone": lambda state: map_tensors(torch.clone, state),
    "detached": lambda state: map_tensors(lambda t: t.detach().cpu().to(t.device), state),
    "buffer": lambda state: map_tensors(through_a_buffer, state),
    "deepcopy": lambda state: copy.deepcopy(map_tensors(torch.detach, state)),
    "pickle": lambda state: pickle.loads(pickle.dumps(map_tensors(torch.detach, state))),
}


@pytest.mark.parametrize("copier", COPIES)
@pytest.mark.parametrize(
    ("kind", "learn"), [("projected", True), ("own cell", True), ("own cell", False)]
)
@pytest.mark.parametrize("rollout", ["no_grad", "detached", "attached"])
def test_a_slice_of_a_copy_keeps_its_pending_resets(copier, kind, learn, rollout, device):
    rnn, alone = make_stateful(kind, device, learn, detach=rollout != "attached")
    x = torch.randn(2, 3, 4, 2, dtype=torch.float64, device=device)
    with torch.set_grad_enabled(rollout != "no_grad"):
        rnn(x[0])
        bs.reset(rnn, [2])
        kept = COPIES[copier](rnn.state)
    axis, rows = int(kind == "projected"), torch.tensor([2, 0], device=device)
    rnn.state = map_tensors(lambda t: t.index_select(axis, rows), kept)
    actual, expected = rnn(x[1, :, rows])[:, 0], alone(x[1, :, 2])
    assert_matches(actual, expected)
    assert_matches(*(gradients([each], rnn.parameters()) for each in (actual, expected)))


def started(device):
    rnn = bs.nn.Stateful(make_layer("gru", 2, 3, device=device), learn_initial=True)
    x = torch.randn(5, 4, 2, dtype=torch.float64, device=device)
    rnn(x)
    bs.reset(rnn, [1])
    return rnn, x


def test_a_copy_follows_the_optimiser_from_a_start_of_zeros(device):
    rnn, x = started(device)
    kept = rnn.state.clone()
    assert not kept[:, 1].any()
    for _ in range(3):
        rnn.state = kept.clone()
        start = torch.cat([kept[:, :1], rnn.initial_0[:, None], kept[:, 2:]], 1)
        results = rnn(x), loop(rnn.layer, x, [start])[0]
        assert_matches(*results)
        actual, expected = (gradients([each], [rnn.initial_0])[0] for each in results)
        assert_matches(actual, expected)
        rnn.initial_0.detach().sub_(actual)


def test_zeros_that_are_typed_are_not_the_learned_start(device):
    rnn, x = started(device)
    rnn.state = torch.zeros(rnn.state.shape).to(x)
    assert not gradients([rnn(x)], [rnn.initial_0])[0].any()


def test_a_state_with_a_graph_of_its_own_gets_its_gradient(device):
    rnn, x = started(device)
    rnn.state = state = rnn.state.clone().requires_grad_()
    results = rnn(x), loop(rnn.layer, x, [state])[0]
    assert_matches(*(gradients([each], [state]) for each in results))


def test_a_copy_assigned_inside_a_transform(device):
    rnn, x = started(device)
    kept = rnn.state.clone()

    def loss(initial):
        rnn.state = kept.clone()
        return torch.func.functional_call(rnn, {"initial_0": initial}, x).sum()

    expected = torch.autograd.grad(
        loop(rnn.layer, x[:, 1:2], [rnn.initial_0[:, None]])[0].sum(), rnn.initial_0
    )
    assert_matches(torch.func.grad(loss)(rnn.initial_0.detach()), expected[0])


def test_an_edit_in_place_of_a_row_that_was_reset_is_used(device):
    rnn, x = started(device)
    bs.reset(rnn, [3])
    rnn.state[:, 1] = 0.5
    start = torch.cat([rnn.state[:, :3], rnn.initial_0[:, None]], 1)
    assert start[:, 1].eq(0.5).all()
    results = rnn(x), loop(rnn.layer, x, [start])[0]
    assert_matches(*([each, *gradients([each], [rnn.initial_0])] for each in results))


@pytest.mark.parametrize("has_the_same_start", [True, False])
def test_another_layer_knows_a_reset_row_only_if_it_starts_alike(has_the_same_start, device):
    actor, x = started(device)
    learner, kept = copy.deepcopy(actor), actor.state.clone()
    learner.initial_0.detach().add_(not has_the_same_start)
    learner.state = kept
    assert_matches(output := learner(x), loop(learner.layer, x, [kept])[0])
    assert gradients([output], [learner.initial_0])[0].any() == has_the_same_start

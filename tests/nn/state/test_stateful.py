"""`Stateful`, against one long run of each stream alone."""

import copy
import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import backsweep as bs
from tests.models.cells import Averaging, leaves, row_by_row
from tests.models.parts import descend_by_loop, grads, per_row
from tests.oracle import CELLS, assert_matches, gradients, loop, make_layer, sequence
from tests.per_sample.quantities import check_tape

KINDS = ["gru", "projected", "own cell", "standard cell"]


def make_stateful(kind, device, learn=False, batch_first=False, **options):
    """Return the layer, and the oracle's output for one stream [T, 2] from its start."""
    if kind in CELLS:
        layer = make_layer(kind, 2, 3, num_layers=2, batch_first=batch_first)
    else:
        cell = Averaging() if kind == "own cell" else bs.nn.LSTMCell(2, 3)
        layer = bs.nn.Recurrence(cell.double(), batch_first)
    if learn and kind == "own cell":
        options["initial"] = bs.nn._inputs._nested.map_tensors(
            lambda t: t[0], layer(torch.ones(1, 1, 2).double())[1]
        )
    rnn = bs.nn.Stateful(layer, learn, **options).to(device)
    initial = list(rnn.parameters(recurse=False))
    for parameter in initial:
        nn.init.uniform_(parameter, 0.5, 1)

    def alone(x):
        if kind in CELLS:
            return loop(layer, x[:, None], [p[:, None] for p in initial])[0][:, 0]
        state, rows, ys = None, [p[None] for p in initial], []
        if learn and kind == "own cell":
            memory = type(options["initial"]["more"][0])(*rows[1:])
            state = {"h": rows[0], "more": (memory, None, "text")}
        elif learn:
            state = tuple(rows)
        for x_t in x:
            result = layer.cell(x_t[None], state)
            y, state = result if kind == "own cell" else (result[0], result)
            ys.append(y[0])
        return torch.stack(ys)

    return rnn, alone


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(data=st.data())
def test_any_history_equals_each_stream_alone(kind, learn, batch_first, device, data):
    torch.manual_seed(0)
    rnn, alone = make_stateful(kind, device, learn, batch_first, detach=False)
    streams, actual, expected = [[] for _ in range(3)], [], []

    def swap(tensor):
        return tensor.transpose(0, 1) if batch_first else tensor

    def follow(y, x, lengths, reset):
        for row, length in enumerate(lengths):
            assert not y[length:, row].any()
            for t in range(length):
                streams[row] = [*([] if reset[t, row] else streams[row]), x[t, row]]
                actual.append(y[t, row])
                expected.append(alone(torch.stack(streams[row]))[-1])

    actions = st.sampled_from(["chunk", "ragged", "packed", "step", "reset", "rows", "keep"])
    for action in ["ragged", *data.draw(st.lists(actions, min_size=2, max_size=6)), "chunk"]:
        batch = len(streams)
        x, reset = sequence(device, 2, batch), torch.zeros(2, batch, dtype=torch.bool)
        rows = data.draw(st.lists(st.integers(0, batch - 1), min_size=1, max_size=3))
        if action == "chunk":
            follow(swap(rnn(swap(x))), x, [2] * batch, reset)
        elif action == "step":
            follow(rnn.step(x[0])[None], x, [1] * batch, reset)
        elif action == "ragged":
            lengths, reset = torch.randint(3, (batch,)), torch.rand(2, batch) < 0.3
            y = rnn(swap(x), lengths=lengths, reset=swap(reset) if reset.any() else None)
            follow(swap(y), x, lengths, reset)
        elif action == "packed":
            lengths = torch.randint(1, 3, (batch,))
            y = rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
            follow(pad_packed_sequence(y)[0], x, lengths, reset)
        elif action == "reset":
            bs.reset(rnn)
            streams = [[] for _ in rows]
        elif action == "rows":
            bs.reset(rnn, sorted(set(rows)))
            streams = [[] if row in rows else stream for row, stream in enumerate(streams)]
        else:
            bs.keep(rnn, rows)
            streams = [streams[row] for row in rows]
    assert_matches(actual, expected)
    assert_matches(gradients(actual, rnn.parameters()), gradients(expected, rnn.parameters()))


@pytest.mark.parametrize("by", ["option", "call"])
@pytest.mark.parametrize("cell", CELLS)
def test_truncation(cell, by, backend, device):
    layer, x = make_layer(cell, 2, 3, device=device), sequence(device, 6, 2)
    rnn, states = bs.nn.Stateful(layer, detach=by == "option"), []
    for chunk in x.split(3):
        expected, *states = loop(layer, chunk, [state.detach() for state in states])
        actual = rnn(chunk)
        assert_matches(actual, expected)
        inputs = x, *layer.parameters()
        assert_matches(gradients([actual], inputs), gradients([expected], inputs))
        if by == "call":
            bs.detach(rnn)


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_starts_from_the_initial_state_of_its_first_step(kind, device):
    rnn, alone = make_stateful(kind, device, learn=True)
    x, optimiser = sequence(device, 2, 3), torch.optim.SGD(rnn.parameters(), 0.01)
    rnn(x, lengths=[2, 2, 0]).sum().backward()
    bs.reset(rnn, torch.tensor([True, False, False]))
    optimiser.step()
    actual, expected = rnn(x)[:, ::2], torch.stack([alone(x[:, 0]), alone(x[:, 2])], 1)
    assert_matches(actual, expected)
    assert_matches(gradients([actual], rnn.parameters()), gradients([expected], rnn.parameters()))


def test_only_a_chosen_initial_state_is_stored_or_trained(device):
    layer, initial = make_layer("gru", 2, 3, device=device), torch.randn(1, 3).double().to(device)
    names = [f"layer.{name}" for name in layer.state_dict()]
    for options, stored, trained in (
        ({}, 0, 0),
        ({"initial": initial}, 1, 0),
        ({"learn_initial": True}, 1, 1),
    ):
        rnn = bs.nn.Stateful(layer, **options)
        rnn(sequence(device, 2, 4))
        assert list(rnn.state_dict()) == ["initial_0"] * stored + names
        assert len(list(rnn.parameters())) == len(names) + trained
    x = sequence(device, 2, 1)
    assert_matches(bs.nn.Stateful(layer, initial=initial)(x), loop(layer, x, [initial[None]])[0])


@pytest.mark.parametrize("kind", KINDS)
def test_another_batch_is_an_error_that_changes_nothing(kind, device):
    rnn, _ = make_stateful(kind, device)
    for before, after in (3, 1), (1, 3):
        bs.reset(rnn)
        rnn(sequence(device, 2, before))
        state = rnn.state
        for call, x in (rnn, sequence(device, 2, after)), (rnn.step, sequence(device, after)):
            for mode in torch.no_grad, torch.enable_grad:
                with mode(), pytest.raises(ValueError, match=r"bs\.reset.*bs\.keep"):
                    call(x)
        assert rnn.state is state


def test_unbatched_input_is_a_batch_of_one(device):
    rnn, alone = make_stateful("gru", device)
    x = sequence(device, 4)
    assert_matches(torch.cat([rnn(x, lengths=2)[:2], rnn.step(x[2])[None], rnn(x[3:])]), alone(x))
    with pytest.raises(ValueError, match="batch of 2"):
        rnn(sequence(device, 1, 2))


def test_the_input_buffer_may_be_reused(device):
    delay = bs.nn.Stateful(bs.nn.Recurrence(lambda x, last: (x * 0 if last is None else last, x)))
    buffer = torch.empty(1, 1, device=device)
    assert [delay.step(buffer.fill_(value)).item() for value in (1, 2, 3)] == [0, 1, 2]


@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_rollout_can_be_replayed_from_its_state(kind, learn, device):
    (rnn, _), x = make_stateful(kind, device, learn), sequence(device, 2, 3)
    rnn(x)
    bs.reset(rnn, [1])
    saved, first = rnn.state, rnn(x)
    rnn.state = saved
    assert_matches(*([y, *gradients([y], rnn.parameters())] for y in (rnn(x), first)))


def test_what_would_lose_or_misshape_the_state_is_refused():
    rnn, x = bs.nn.Stateful(nn.GRU(2, 3)), torch.ones(2, 2, 2)
    with pytest.raises(RuntimeError, match="cannot be exported"):
        torch.export.export(rnn, (x,))
    with pytest.raises(TypeError, match=r"bs\.convert"):
        rnn(x, lengths=[1, 2])
    assert rnn.state is None
    adding = bs.nn.Recurrence(lambda x, state: (x, x + state))
    with pytest.raises(ValueError, match="without the batch axis"):
        bs.nn.Stateful(adding, initial=torch.zeros(1, 2))(x)


def test_own_cell_after_autocast(device):
    linear = nn.Linear(2, 2, device=device)
    layer = bs.nn.Recurrence(lambda x, state: (linear(x if state is None else state),) * 2)
    layer.linear = linear
    rnn, x = bs.nn.Stateful(layer), torch.ones(1, 2, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        first = rnn.step(x)
    assert_matches(rnn.step(x), linear(first.float()))


def test_an_assigned_state_gets_its_gradient(device):
    layer, x = make_layer("gru", 2, 3, device=device), sequence(device, 2, 4)
    rnn, state = bs.nn.Stateful(layer), nn.Parameter(torch.randn(1, 4, 3).to(x))
    rnn.state = state
    assert "state" not in rnn.state_dict()
    assert_matches(gradients([rnn(x)], [state]), gradients(loop(layer, x, [state])[:1], [state]))
    with pytest.raises(ValueError, match="layers, batch, features"):
        rnn.state = state[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("no_tf32")
def test_state_follows_copies_and_moves(kind, device):
    rnn, alone = make_stateful(kind, "cpu", detach=False)
    x = sequence("cpu", 4, 2)
    rnn(x[:2])
    bs.reset(rnn, 1)
    expected = torch.stack([alone(x[:, 0])[2:], alone(x[2:, 1])], 1)
    torch.save(rnn, file := io.BytesIO())
    file.seek(0)
    for twin in copy.deepcopy(rnn), torch.load(file, weights_only=False), rnn:
        twin.to(device, torch.float32)
        assert_matches(twin(x[2:].to(device, torch.float32)).cpu(), expected, 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_training_after_inference_mode_and_autocast(kind, device):
    rnn, alone = make_stateful(kind, device)
    x = sequence(device, 4, 1)
    expected, x = alone(x[:, 0])[3:], x.detach().float()
    rnn.float()
    with torch.autocast(device.type, torch.bfloat16):
        rnn(x[:1])
        rnn.step(x[1])
    with torch.inference_mode():
        rnn.step(x[2])
    (y := rnn(x[3:])).sum().backward()
    assert_matches(y[:, 0], expected, 3e-2)


@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_with_the_tape_and_descent(kind, learn, device):
    rnn, alone = make_stateful(kind, device, learn, detach=False)
    x = sequence(device, 4, 4).detach()
    model = nn.Sequential(rnn, nn.Tanh())

    def forward():
        bs.reset(model)
        return per_row(torch.cat([model(x[:3]), rnn.step(x[3]).tanh()[None]]), 1)

    def oracle():
        return per_row(torch.stack([alone(row) for row in x.unbind(1)]).tanh())

    check_tape(model, forward, oracle=oracle)
    used = [p for name, p in model.named_parameters() if not (learn and name.endswith("first"))]
    expected = descend_by_loop(oracle(), used, bs.descent.UPGrad())
    weights = bs.descent.backward(forward(), used, bs.descent.UPGrad())
    assert_matches((weights, [p.grad for p in used]), expected, 1e-8)


def test_compiled_and_reverted(device):
    rnn, alone = make_stateful("gru", device, learn=True)
    x = sequence(device, 6, 2).detach()
    compiled = torch.compile(rnn, backend="aot_eager", fullgraph=True)
    outputs = [compiled(x[:2]), compiled(x[2:4])]
    assert type(bs.revert(rnn).layer) is nn.GRU
    outputs += [rnn(x[4:5]), rnn.step(x[5])[None]]
    assert_matches(torch.cat(outputs)[:, 1], alone(x[:, 1]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_refused(reentrant, device):
    rnn, _ = make_stateful("gru", device)
    with pytest.raises(RuntimeError, match="inside a checkpoint"):
        checkpoint(rnn, sequence(device, 2, 2), use_reentrant=reentrant).sum().backward()
    assert grads(rnn) == [None] * 8


@pytest.mark.parametrize(
    "rows", [[0, -1], range(0, 3, 2), slice(0, 3, 2), [True, False, True], np.array([2, 0])[::-1]]
)
def test_ways_to_name_rows(rows, device):
    rnn = bs.nn.Stateful(bs.nn.Recurrence(cell := Averaging().to(device, torch.float64)))
    rnn(x := sequence(device, 2, 3))
    bs.keep(rnn, rows)
    assert_matches(leaves(rnn.state), row_by_row(cell, x[:, ::2])[1:])


@pytest.mark.parametrize(
    ("function", "rows", "message"),
    [
        (bs.keep, [2], "holds 2"),
        (bs.reset, [-3], "holds -3"),
        (bs.keep, 2, r"range\(2\)"),
        (bs.reset, [True] * 3, "one boolean for each row"),
        (bs.reset, [0.0], "rows.long"),
        (bs.reset, torch.ones(3, dtype=torch.uint8), "rows.bool"),
        (bs.reset, [0, 0, 1], "looks like a mask"),
        (bs.keep, "all", "indices or a mask"),
    ],
)
def test_bad_rows_change_no_layer(function, rows, message, device):
    model = nn.ModuleList(make_stateful("gru", device)[0] for _ in range(2))
    states = [
        (rnn(sequence(device, 2, n)), rnn.state)[1] for rnn, n in zip(model, (3, 2), strict=True)
    ]
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        function(model, rows)
    assert all(rnn.state is state for rnn, state in zip(model, states, strict=True))


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (bs.nn.GRU(2, 3, bidirectional=True), {}, "bidirectional"),
        (bs.nn.GRUCell(2, 3), {}, "Recurrence"),
        (bs.nn.Recurrence(Averaging()), {"learn_initial": True}, "initial="),
        (bs.nn.LSTM(2, 3), {"initial": torch.zeros(1, 3)}, r"\[1, 3\] and \[1, 3\]"),
    ],
)
def test_bad_layers(layer, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bs.nn.Stateful(layer, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_chunks_of_a_vmap_do_not_continue_each_other(kind, device):
    rnn, alone = make_stateful(kind, device)
    xs = sequence(device, 4, 5, 1)
    with pytest.raises(RuntimeError, match="earlier chunk"):
        torch.vmap(rnn, chunk_size=2)(xs)
    for use in lambda: rnn(xs[0]), lambda: rnn.step(xs[0, 0]), lambda: bs.keep(rnn, [0]):
        with pytest.raises(RuntimeError, match="vmap that has finished"):
            use()

    def in_two_calls(x):
        bs.reset(rnn)
        return torch.cat([rnn(x[:2]), rnn(x[2:])])[:, 0]

    expected = torch.stack([alone(x[:, 0]) for x in xs])
    assert_matches(torch.vmap(in_two_calls, chunk_size=2)(xs), expected)


def test_a_state_that_a_vmap_does_not_batch(device):
    rnn, alone = make_stateful("gru", device)
    x, scales = sequence(device, 4, 1), torch.arange(4.0, device=device)
    with pytest.raises(RuntimeError, match="earlier chunk"):
        torch.vmap(lambda scale: scale * rnn(x), chunk_size=2)(scales)
    bs.reset(rnn)
    torch.vmap(lambda scale: scale * rnn(x[:2]))(scales)
    assert_matches(rnn(x[2:])[:, 0], alone(x[:, 0])[2:])

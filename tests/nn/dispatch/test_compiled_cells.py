"""`Recurrence(cell, compile=True)`, against a float64 loop over single rows."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import backsweep as bs
from benchmarks.cells import LayerNormGRU, PeepholeLSTM
from tests.models.cells import Averaging, leaves, row_by_row

pytestmark = pytest.mark.cpu_only

CELLS = {
    "gru": lambda: LayerNormGRU(2, 7),
    "lstm": lambda: PeepholeLSTM(2, 18),
    "nested": Averaging,
}


def with_gradients(results, inputs):
    return [*results, *torch.autograd.grad(sum(each.sin().sum() for each in results), inputs)]


@pytest.fixture
def x(device):
    return torch.randn(5, 3, 2, dtype=torch.float64, device=device, requires_grad=True)


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("is_ragged", [False, True])
def test_values_and_gradients(name, is_ragged, x):
    cell, lengths, reset, options = CELLS[name]().to(x), None, None, {}
    if is_ragged:
        lengths, reset = [5, 0, 3], [[t == 2, False, t in (0, 1)] for t in range(5)]
        options = {"lengths": lengths, "reset": torch.tensor(reset, device=x.device)}
        x.data[3:, 1:] = torch.nan
    output, state = bs.nn.Recurrence(cell, compile=True)(x, **options)
    inputs = [x, *cell.parameters()]
    expected = with_gradients(row_by_row(cell, x, lengths, reset), inputs)
    torch.testing.assert_close(with_gradients([output, *leaves(state)], inputs), expected)


def test_training_in_float32_through_changing_batches(device, caplog):
    cell = LayerNormGRU(2, 7).to(device)
    layer = bs.nn.Stateful(bs.nn.Recurrence(cell, batch_first=True, compile=True))
    optimiser = torch.optim.SGD(cell.parameters(), 0.01)
    for turn, (batch, steps) in enumerate([(8, 4), (5, 9), (1, 4), (35, 6)]):
        x, exact = torch.randn(batch, steps, 2, device=device), copy.deepcopy(cell).double()
        bs.reset(layer), optimiser.zero_grad()
        layer(x).sin().sum().backward()
        row_by_row(exact, x.double().transpose(0, 1))[0].sin().sum().backward()
        for ours, theirs in zip(cell.parameters(), exact.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.double(), theirs.grad, rtol=1e-3, atol=1e-3)
        optimiser.step()
        assert not (turn and "compiling" in caplog.text)
        caplog.clear()


def test_modes_that_the_kernel_lacks_are_right_and_say_so(x):
    cell = PeepholeLSTM(2, 18).to(x)
    inputs = [x, *cell.parameters()]

    def derivatives(compile):
        layer = bs.nn.Recurrence(cell, compile=compile)
        losses = layer(x)[0].square().sum((0, 2))
        [first] = torch.autograd.grad(losses.sum(), x, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), inputs, retain_graph=True)
        tangent = torch.func.jvp(lambda x: layer(x)[0], (x,), (x,))[1]
        with bs.record(layer) as tape:
            recorded = layer(x)[0].square().sum((0, 2))
        return second, bs.descent.jacobian(losses, inputs), tangent, tape.gradients(recorded)

    expected = derivatives(False)
    with pytest.warns(UserWarning, match="Python loop") as caught:
        found = derivatives(True)
    for cause in "create_graph", "torch.func", "bs.record":
        assert any(cause in str(each.message) for each in caught)
    torch.testing.assert_close(found, expected)


def test_weights_that_change_before_the_backward_pass(x):
    cell = PeepholeLSTM(2, 18).to(x)
    output, _ = bs.nn.Recurrence(cell, compile=True)(x)
    cell.gates.weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified"):
        output.sum().backward()


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (lambda x, n: (x * (n or 0), (n or 0) + 1), "Python value"),
        (lambda x, h: (x, x if h is None else torch.cat([h, x], 1)), "changes in shape"),
        (lambda x, h: (x, x.sum() if h is None else h + 1), "without the batch"),
        (lambda x, h: (x.sort(1).values, None), "sort"),
    ],
)
def test_cell_that_cannot_be_compiled(cell, cause, x):
    with pytest.warns(UserWarning, match=cause) as caught:
        found = bs.nn.Recurrence(cell, compile=True)(x)
    assert len(caught) == 1
    torch.testing.assert_close(found, bs.nn.Recurrence(cell)(x))


def test_results_that_the_loss_does_not_reach_play_no_part(x):
    head = torch.nn.Linear(2, 2).to(x)

    def cell(x, state):
        h = x if state is None else state["h"] / 2 + x
        logged = {"log": (0 * h).log(), "head": head(h), "detached": h.detach()}
        return logged | {"h": h}, {"h": h, "root": (0 * h).sqrt()}

    def results(compile):
        out, _ = bs.nn.Recurrence(cell, compile=compile)(x)
        gradients = torch.autograd.grad(out["h"].sin().sum(), [x, head.weight], allow_unused=True)
        return out["detached"].requires_grad, *gradients

    found = results(True)
    torch.testing.assert_close(found, results(False))
    assert (found[0], found[2]) == (False, None)


def test_first_call_inside_a_checkpoint(x):
    cell = LayerNormGRU(2, 7).to(x)
    layer, inputs = (
        bs.nn.Recurrence(lambda *given: cell(*given), compile=True),
        [x, *cell.parameters()],
    )
    output, state = checkpoint(layer, x, use_reentrant=False)
    expected = with_gradients(row_by_row(cell, x), inputs)
    torch.testing.assert_close(with_gradients([output, state], inputs), expected)


@pytest.mark.parametrize("kind", [torch.nn.GRUCell, torch.nn.LSTMCell, torch.nn.RNNCell])
def test_torchs_cell_inside_ones_own(kind, x):
    inner = kind(2, 3).to(x)

    def cell(x, state):
        state = inner(x, state)
        return leaves(state)[0].sin(), state

    (output, state), inputs = bs.nn.Recurrence(cell, compile=True)(x), [x, *inner.parameters()]
    expected = with_gradients(row_by_row(cell, x), inputs)
    torch.testing.assert_close(with_gradients([output, *leaves(state)], inputs), expected)


def test_tokens_and_counters(device):
    def cell(token, count):
        count = token if count is None else count + (token > 1)
        return count / 2, count

    tokens = torch.randint(4, (6, 3), device=device)
    found, expected = (bs.nn.Recurrence(cell, compile=c)(tokens) for c in (True, False))
    torch.testing.assert_close(found, expected)


def test_layer_that_was_pickled_before_it_could_compile(x):
    layer = bs.nn.Recurrence(LayerNormGRU(2, 7).to(x))
    expected = layer(x)
    del layer.compiles
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(x), expected)

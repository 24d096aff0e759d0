"""`Recurrence(cell, compile=True)`, against a float64 loop over single rows."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import backsweep as bs
from benchmarks.cells import LayerNormGRU, LSTMEquations, PeepholeLSTM
from tests.models.cells import Averaging, leaves, row_by_row
from tests.oracle import assert_matches

pytestmark = pytest.mark.on_default_device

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
    del layer.compiles, layer.reverse, layer.checkpoint
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(x), expected)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("layout", ["padded", "batch_first", "packed"])
@pytest.mark.parametrize("name", ["lstm", "built_in"])
def test_reverse_runs_each_row_back_from_its_length(name, layout, compile, x):
    cell = (bs.nn.GRUCell(2, 3) if name == "built_in" else CELLS[name]()).to(x)
    lengths, reset = [3, 5, 1], [[t == 1, t == 3, False] for t in range(5)]
    layer = bs.nn.Recurrence(cell, layout == "batch_first", compile=compile, reverse=True)
    given = x, torch.tensor(reset)
    if layout == "packed":
        packed, flags = (
            pack_padded_sequence(each, lengths, enforce_sorted=False) for each in given
        )
        output, state = layer(packed, reset=flags)
        output = pad_packed_sequence(output)[0]
    else:
        swapped, flags = (each.transpose(0, 1) if layer.batch_first else each for each in given)
        output, state = layer(swapped, lengths=lengths, reset=flags)
        output = output.transpose(0, 1) if layer.batch_first else output
    step = (lambda x, h: (cell(x, h),) * 2) if name == "built_in" else cell
    inputs = [x, *cell.parameters()]
    expected = with_gradients(row_by_row(step, x, lengths, reset, reverse=True), inputs)
    torch.testing.assert_close(with_gradients([output, *leaves(state)], inputs), expected)


def test_reverse_without_a_batch_and_in_a_stream(x):
    cell = bs.nn.LSTMCell(2, 3).to(x)
    layer = bs.nn.Recurrence(cell, reverse=True)
    output, state = bs.nn.Recurrence(cell)(x[:, 0].flip(0))
    torch.testing.assert_close(layer(x[:, 0]), (output.flip(0), state))
    assert "reverse=True" in repr(layer)
    with pytest.raises(ValueError, match="Pass reverse=False"):
        bs.nn.Stateful(layer)


@pytest.mark.parametrize("compile", [False, True])
def test_checkpoints_save_one_state_a_segment(compile, device):
    cell, x = PeepholeLSTM(2, 18).double(), torch.randn(100, 3, 2, dtype=torch.float64)
    cell.gates = torch.nn.Sequential(torch.nn.Dropout(0.2), cell.gates)

    def run(every):
        torch.manual_seed(0)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.shape) or t, lambda t: t
        ):
            output, _ = bs.nn.Recurrence(cell, compile=compile, checkpoint=every)(
                x, lengths=[100, 7, 55]
            )
        states = sum(shape.numel() for shape in sizes if shape[-1:] == (18,) and len(shape) > 1)
        return states // (3 * 18), with_gradients([output], list(cell.parameters()))

    (saved, found), (every_step, expected) = run(10), run(None)
    torch.testing.assert_close(found, expected)
    assert saved < 25 < 100 <= every_step  # The state has two parts.
    with pytest.raises(ValueError, match="checkpoint is 0"):
        bs.nn.Recurrence(cell, checkpoint=0)


def test_many_checkpoints_are_swept_again_together(device):
    cell, x = PeepholeLSTM(2, 18).double(), torch.randn(200, 3, 2, dtype=torch.float64)
    inputs = [x.requires_grad_(), *cell.parameters()]
    output, state = bs.nn.Recurrence(cell, compile=True, checkpoint=3)(x)
    expected, last = bs.nn.Recurrence(cell)(x)
    found = with_gradients([output, *state], inputs)
    torch.testing.assert_close(found, with_gradients([expected, *last], inputs))


@pytest.mark.many_launches
def test_a_sum_over_many_steps_keeps_its_digits(device):
    shift = torch.zeros(1, requires_grad=True)
    output, _ = bs.nn.Recurrence(lambda x, _: (x + shift, None), compile=True)(
        torch.ones(10**6, 1, 1)
    )
    output.backward(torch.full_like(output, 0.1))
    assert shift.grad.item() == pytest.approx(1e5, rel=1e-6)


def test_equal_gradients_share_no_memory(x):
    cell = LSTMEquations(2, 3).to(x)
    bs.nn.Recurrence(cell, compile=True)(x[:, :1])[0].sum().backward()
    assert len({each.grad.untyped_storage().data_ptr() for each in cell.parameters()}) == 4


def test_learned_start_with_resets_is_one_sweep(x):
    cell, start = PeepholeLSTM(2, 18).to(x), tuple(torch.randn(2, 18).to(x))
    layer = bs.nn.Stateful(bs.nn.Recurrence(cell, compile=True), learn_initial=True, initial=start)
    lengths, reset = [5, 3, 4], [[t == 2, t in (1, 4), t == 0] for t in range(5)]
    output = layer(x, lengths=lengths, reset=torch.tensor(reset))
    assert type(output.grad_fn).__name__ == "ScanSweepBackward"
    start, inputs = (layer.initial_0[None], layer.initial_1[None]), [x, *layer.parameters()]
    expected = with_gradients(row_by_row(cell, x, lengths, reset, start=start)[:1], inputs)
    torch.testing.assert_close(with_gradients([output], inputs), expected)


def test_a_start_that_changes_is_never_stale(x):
    cell = Starting().to(x)
    layer, inputs = bs.nn.Recurrence(cell, compile=True), [x, *cell.parameters()]
    starts = [
        lambda x: torch.zeros_like(x),
        lambda x: cell.first.expand(len(x), 2),
        lambda x: x.new_full(x.shape, 0.5),
        lambda x: cell.first.exp().expand(len(x), 2),
        lambda x: x * cell.first,
        lambda x: torch.zeros_like(x),
    ]
    for cell.start in starts:
        found = with_gradients(layer(x), inputs)
        torch.testing.assert_close(found, with_gradients(row_by_row(cell, x), inputs))


class Starting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Parameter(torch.randn(2))

    def forward(self, x, h):
        h = (self.start(x) if h is None else h).mul(self.first).add(x).tanh()
        return h, h


@pytest.mark.cpu_only
@pytest.mark.parametrize("threads_used", [1, 2])
@pytest.mark.parametrize(("batch", "hidden"), [(1, 400), (7, 70), (210, 17)])
def test_blocks_of_rows_and_steps(batch, hidden, threads_used, threads, device):
    threads(threads_used)
    cell, x = PeepholeLSTM(5, hidden), torch.randn(70, batch, 5, requires_grad=True)
    found = with_gradients(bs.nn.Recurrence(cell, compile=True)(x)[:1], [x, *cell.parameters()])
    exact = [x.double(), *cell.double().parameters()]
    expected = with_gradients(bs.nn.Recurrence(cell)(exact[0])[:1], exact)
    assert_matches([each.double() for each in found], expected, tolerance=1e-5)


@pytest.mark.filterwarnings("ignore::backsweep.SlowPathWarning")
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("is_tensor", [False, True])
def test_a_state_that_is_updated_in_place(is_tensor, compile, x):
    def cell(x, state):
        state = state or {"h": torch.zeros_like(x)}
        state["h"] = state["h"].add_(x) if is_tensor else state["h"] + x
        return state["h"], state

    def pure(x, h):
        return (x if h is None else h + x,) * 2

    for lengths in None, [5, 2, 3]:
        output, state = bs.nn.Recurrence(cell, compile=compile)(x, lengths=lengths)
        expected = with_gradients(row_by_row(pure, x, lengths), [x])
        torch.testing.assert_close(with_gradients([output, state["h"]], [x]), expected)

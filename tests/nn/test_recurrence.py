"""`Recurrence`, against a loop that takes each row alone."""

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import backsweep as bs
from tests.models.cells import Averaging, as_layer, leaves, row_by_row
from tests.models.parts import per_row
from tests.modes import MODES
from tests.nn.test_cells import KINDS, make_cell
from tests.oracle import as_hx, assert_matches, gradients, loop, sequence
from tests.per_sample.quantities import check_tape
from tests.problems import LENGTHS, RESET, Problem, compare

MASKS = {"plain": {}, "masked": {"lengths": LENGTHS, "reset": RESET}}


def tensors(masks, device):
    return {name: torch.tensor(value, device=device) for name, value in masks.items()}


@pytest.fixture
def cell(device):
    return Averaging().to(device, torch.float64)


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("mode", MODES)
def test_mode(mode, masks, cell, device):
    layer, options = bs.nn.Recurrence(cell), tensors(MASKS[masks], device)

    def ours(x, w):
        result = functional_call(layer, {"cell.gate.weight": w}, x, options)
        return torch.cat([part.reshape(-1) for part in leaves(result)])

    def oracle(x, w):
        result = row_by_row(
            lambda *given: functional_call(cell, {"gate.weight": w}, given), x, **MASKS[masks]
        )
        return torch.cat([part.reshape(-1) for part in result])

    compare(mode, Problem(ours, oracle, sequence(device, 3, 3).detach(), cell.gate.weight.detach()))


@pytest.mark.parametrize("layout", ["time first", "batch first", "packed", "compiled"])
def test_layouts_with_nan_padding(layout, cell, device):
    x, lengths = sequence(device, 3, 3), [2, 1 if layout == "packed" else 0, 3]
    expected = row_by_row(cell, x, lengths, RESET)
    options = tensors({"lengths": lengths, "reset": RESET}, device)
    padding = torch.arange(3, device=device).view(3, 1, 1) >= options["lengths"].view(3, 1)
    padded, layer = x.masked_fill(padding, torch.nan), bs.nn.Recurrence(cell, "batch" in layout)
    if layout == "batch first":
        y, state = layer(padded.transpose(0, 1), lengths=lengths, reset=options["reset"].T)
        y = y.transpose(0, 1)
    elif layout == "packed":
        given = [pack_padded_sequence(t, lengths, False, False) for t in (padded, options["reset"])]
        y, state = layer(given[0], reset=given[1])
        y = pad_packed_sequence(y)[0]
    elif layout == "compiled":
        run = torch.compile(lambda x: layer(x * 1, **options), backend="aot_eager", fullgraph=True)
        y, state = run(x)
    else:
        y, state = layer(padded, **options)
    actual, inputs = [y, *leaves(state)], [x, *cell.parameters()]
    assert_matches(actual, expected)
    assert_matches(gradients(actual, inputs), gradients(expected, inputs))


def test_no_gradient_crosses_a_reset_even_from_an_overflow(cell, device):
    layer, x = bs.nn.Recurrence(cell), sequence(device, 4, 2)
    with torch.no_grad():
        state = layer(x)[1]
        state["h"][0] = torch.inf
    reset = torch.tensor([[True, False], [False, False], [True, False], [False, False]])
    found = gradients([layer(x, state, reset=reset)[0][2:, 0]], [x, *cell.parameters()])
    expected = gradients([row_by_row(cell, x[2:, :1])[0]], [x, *cell.parameters()])
    assert_matches(found, expected)
    assert not found[0][:2].any()


def test_per_sample_gradients_with_mapped_masks(cell, device):
    layer, x = bs.nn.Recurrence(cell), sequence(device, 3, 3)
    lengths, reset = tensors(MASKS["masked"], device).values()

    def loss(w, x, length, reset):
        options = {"lengths": length[None], "reset": reset[:, None]}
        return functional_call(layer, {"cell.first": w}, x[:, None], options)[0].sum()

    actual = torch.vmap(torch.func.grad(loss), (None, 1, 0, 1))(cell.first, x, lengths, reset)
    losses = row_by_row(cell, x, LENGTHS, RESET)[0].sum((0, 2))
    expected = torch.autograd.grad(losses, cell.first, torch.eye(3).to(x), is_grads_batched=True)
    assert_matches(actual, expected[0])


def test_tape_takes_one_sweep(cell, device):
    layer, x = bs.nn.Recurrence(cell), sequence(device, 3, 3)
    check_tape(
        layer,
        lambda: per_row(layer(x, **tensors(MASKS["masked"], device))[0], 1),
        oracle=lambda: per_row(row_by_row(cell, x, LENGTHS, RESET)[0], 1),
    )


def test_nested_input_and_output_of_a_function(device):
    def cell(step, total):
        total = step["x"] * step["n"][:, None] + (0 if total is None else total)
        return (total, {"twice": 2 * total}), total

    x, n = sequence(device, 3, 2), torch.randint(5, (3, 2), device=device)
    (y, more), total = bs.nn.Recurrence(cell)({"x": x, "n": n}, lengths=[3, 3])
    expected = (x * n[..., None]).cumsum(0)
    assert_matches([y, more["twice"], total], [expected, 2 * expected, expected[-1]])


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("library", [bs.nn, nn], ids=["ours", "torch"])
@pytest.mark.parametrize("kind", KINDS)
def test_standard_cells_as_they_are(kind, library, hooked, device):
    cell, calls = make_cell(kind, device, library), []
    if hooked:
        cell.register_forward_hook(lambda *_: calls.append(1))
    x, masks = sequence(device, 3, 3), tensors(MASKS["masked"], device)
    states = [torch.randn(3, 3).to(x).requires_grad_() for _ in range(1 + (kind == "lstm"))]
    actual = leaves(bs.nn.Recurrence(cell)(x, as_hx(states), **masks))
    layer, parameters = as_layer(cell)
    y, *finals = loop(layer, x, [s[None] for s in states], parameters=parameters, **masks)
    expected, inputs = [y, *(final[0] for final in finals)], [x, *states, *cell.parameters()]
    assert_matches(actual, expected)
    assert_matches(gradients(actual, inputs), gradients(expected, inputs))
    assert bool(calls) == hooked


def test_an_lstm_cell_built_on_torchs_base(device):
    class Own(nn.RNNCellBase):
        def forward(self, x, hx):
            return nn.LSTMCell.forward(self, x, hx)

    cell, x = Own(2, 3, True, 4, device, torch.float64), sequence(device, 2, 2)
    assert_matches(bs.nn.Recurrence(cell)(x)[1], cell(x[1], cell(x[0], None)))


def test_a_subclass_keeps_its_forward(device):
    class Halved(bs.nn.GRUCell):
        def forward(self, input, hx=None):
            return super().forward(input, hx) / 2

    cell, x = Halved(2, 3).to(device, torch.float64), sequence(device, 2, 4)
    assert_matches(bs.nn.Recurrence(cell)(x)[1], cell(x[1], cell(x[0])))


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        (lambda x, state: x, {}, "must return a pair"),
        (lambda x, state: (x, (state or 0) + 1), {"lengths": [1, 2]}, "Make it a tensor"),
        (lambda x, state: (x, x.sum()), {"lengths": [1, 2]}, "batch first"),
        (lambda x, s: (x, x[:, :1] if s is None else s.repeat(1, 2)), {"lengths": [1, 2]}, "fixed"),
        (lambda x, state: (x, object()), {"lengths": [1, 2]}, "Nest them"),
        (lambda x, state: (x, x), {"lengths": [1, 4]}, "lengths holds 4"),
        (lambda x, state: (x, x), {"reset": torch.ones(2, 3).bool()}, "reset has shape"),
        (lambda x, state: (x, x), {"input": torch.ones(0, 2, 2)}, "no steps"),
        (lambda x, state: (x, x), {"input": torch.ones(3)}, r"\[steps, batch, \.\.\.\]"),
        (bs.nn.GRU(2, 3), {}, "takes a cell"),
        (bs.nn.GRUCell, {}, "the class GRUCell"),
    ],
)
def test_bad_input(cell, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bs.nn.Recurrence(cell)(**{"input": torch.ones(3, 2, 2)} | options)


def test_a_loop_without_masks_takes_any_object_as_its_state(device):
    class Total:
        def __init__(self, value):
            self.value = value

    def cell(x, total):
        total = Total(x if total is None else total.value + x)
        return total.value, total

    x = torch.randn(4, 3, 2, device=device)
    torch.testing.assert_close(bs.nn.Recurrence(cell)(x)[0], x.cumsum(0))

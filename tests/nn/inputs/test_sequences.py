"""Lengths, resets, shared states, and inputs with nothing in them."""

import pytest
import torch
from torch import func
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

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

pytestmark = pytest.mark.usefixtures("backend")
every_cell = pytest.mark.parametrize("cell", CELLS)


@every_cell
@pytest.mark.parametrize("filler", [float("nan"), float("inf")])
def test_padding_reaches_nothing(cell, filler, device):
    layer = make_layer(cell, 2, 3, num_layers=2, bidirectional=True, device=device)
    x, lengths = sequence(device, 4, 3), torch.tensor([2, 0, 3], device=device)
    padding = (torch.arange(4, device=device)[:, None] >= lengths)[..., None]
    dirty = x.detach().masked_fill(padding, filler).requires_grad_()
    actual, expected = flatten(layer(dirty, lengths=lengths)), loop(layer, x, lengths=lengths)
    assert_matches(actual, expected)
    assert not actual[0].masked_select(padding).any()

    # A loss such as log(output) sends NaN back from the padding, too.
    cotangent = torch.randn_like(actual[0])
    assert_matches(
        torch.autograd.grad(
            actual[0], [dirty, *layer.parameters()], cotangent.masked_fill(padding, filler)
        ),
        torch.autograd.grad(expected[0], [x, *layer.parameters()], cotangent),
    )


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        lambda lengths: torch.tensor(lengths).numpy(),
        lambda lengths: torch.tensor(lengths, dtype=torch.uint8),
        lambda lengths: torch.tensor([lengths, lengths], dtype=torch.int32).t()[:, 0],
    ],
)
def test_forms_of_lengths(form, device):
    layer, x = make_layer("gru", 2, 3, device=device), sequence(device, 300, 2)
    expected = loop(layer, x, lengths=torch.tensor([2, 255], device=device))
    assert_matches(flatten(layer(x, lengths=form([2, 255]))), expected)


@every_cell
def test_row_of_length_zero_passes_its_state_through(cell, device):
    layer, x = make_layer(cell, 2, 3, bidirectional=True, device=device), sequence(device, 4, 2)
    states = [state.requires_grad_() for state in random_state(layer, 2)]
    finals = flatten(layer(x, as_hx(states), lengths=[4, 0]))[1:]
    for final, state in zip(finals, states, strict=True):
        assert torch.equal(final[:, 1], state[:, 1])
        cotangent = torch.randn_like(final[:, 1])
        inputs = [state, *layer.parameters()]
        of_state, *others = torch.autograd.grad(final[:, 1], inputs, cotangent, retain_graph=True)
        assert torch.equal(of_state[:, 1], cotangent)
        assert not any(gradient.any() for gradient in others)


@every_cell
@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (4, 0), (0, 0)])
@pytest.mark.parametrize("with_lengths", [False, True])
def test_empty_input(cell, steps, batch, with_lengths, device):
    layer = make_layer(cell, 2, 3, num_layers=2, bidirectional=True, device=device)
    x = sequence(device, steps, batch)
    states = [state.requires_grad_() for state in random_state(layer, batch)]
    options = {"lengths": [0] * batch} if with_lengths else {}
    output, *finals = results = flatten(layer(x, as_hx(states), **options))
    assert output.shape == (steps, batch, 2 * states[0].shape[-1])
    assert_matches(finals, states, 0)
    expected = gradients(states, [x, *states, *layer.parameters()])
    assert_matches(gradients(results, [x, *states, *layer.parameters()]), expected, 0)

    def final(h):
        return flatten(layer(x, as_hx([h, *states[1:]]), **options))[1]

    assert_matches(func.jvp(final, (states[0],), (states[0] * 2,))[1], states[0] * 2, 0)
    if batch:
        assert_matches(func.jacrev(final)(states[0]), func.jacrev(torch.clone)(states[0]), 0)


@every_cell
@pytest.mark.parametrize("batch_axis", [(), (1,)])
@pytest.mark.parametrize("packed", [False, True])
def test_shared_state_is_expanded_and_its_gradient_summed(cell, batch_axis, packed, device):
    layer, x = make_layer(cell, 2, 3, num_layers=2, device=device), sequence(device, 4, 3)
    states = [state.requires_grad_() for state in random_state(layer, *batch_axis)]
    lengths = torch.tensor([2, 4, 3] if packed else [4, 4, 4])
    given = pack_padded_sequence(x, lengths, enforce_sorted=False) if packed else x
    actual = flatten(layer(given, as_hx(states)))[1:]
    expanded = [state.view(2, 1, -1).expand(2, 3, -1) for state in states]
    expected = loop(layer, x, expanded, lengths.to(device))[1:]
    assert_matches(actual, expected)
    assert_matches(gradients(actual, states), gradients(expected, states))


@every_cell
def test_reset_runs_the_pieces_apart_with_no_gradient_across(cell, device):
    layer = make_layer(cell, 2, 3, num_layers=2, batch_first=True, device=device)
    x, states = sequence(device, 2, 4), random_state(layer, 2)
    reset = torch.zeros(2, 4, dtype=torch.bool)
    reset[0, 2] = True
    output = layer(x, as_hx(states), reset=reset)[0]
    assert_matches(output[0, 2:], loop(layer, x[0, 2:, None])[0][:, 0])
    assert_matches(output[1], loop(layer, x.transpose(0, 1), states)[0][:, 1])
    (gradient,) = torch.autograd.grad(output[0, 2:].sum(), x)
    assert not gradient[0, :2].any()


@every_cell
def test_reset_clears_a_state_that_is_nan(cell, device):
    layer, x = make_layer(cell, 2, 3, device=device), sequence(device, 4)
    states = [state * float("nan") for state in random_state(layer)]
    actual = flatten(layer(x, as_hx(states), reset=torch.arange(4) == 0))
    expected = [result[:, 0] for result in loop(layer, x[:, None])]
    assert_matches(actual, expected)
    assert_matches(gradients(actual, layer.parameters()), gradients(expected, layer.parameters()))


def test_reset_with_packed_input(device):
    layer, x = make_layer("lstm", 2, 3, device=device), sequence(device, 4, 3)
    lengths, reset = torch.tensor([2, 4, 3]), torch.rand(4, 3, device=device) < 0.5
    data, flags = (pack_padded_sequence(t, lengths, enforce_sorted=False) for t in (x, reset))
    expected = loop(layer, x, lengths=lengths.to(device), reset=reset)
    for given in flags, flags.data:
        output, state = layer(data, reset=given)
        assert_matches([pad_packed_sequence(output)[0], *state], expected)


def test_batched_gradients_of_packed_input_come_in_the_order_given(device):
    layer, x = make_layer("lstm", 2, 3, device=device), sequence(device, 4, 2)
    head = torch.nn.Linear(3, 1, dtype=torch.float64, device=device)
    parameters, lengths = [*layer.parameters(), *head.parameters()], [2, 4]
    _, (h, _) = layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
    rows = torch.eye(2).to(x)
    actual = torch.autograd.grad(head(h).flatten(), parameters, rows, is_grads_batched=True)
    for row, length in enumerate(lengths):
        alone = head(loop(layer, x[:length, row, None])[1]).sum()
        assert_matches([g[row] for g in actual], list(torch.autograd.grad(alone, parameters)))


@every_cell
def test_no_call_remembers_the_last_one(cell, device):
    layer, pending = make_layer(cell, 2, 3, device=device), []
    for steps, batch in (4, 8), (6, 8), (2, 5), (1, 1), (5, 8):
        x = sequence(device, steps, batch)
        pending.append((flatten(layer(x)), loop(layer, x)))
    for results in pending:
        assert_matches(*(gradients(result, layer.parameters()) for result in results))


@every_cell
def test_any_strides(cell, device):
    layer = make_layer(cell, 2, 3, device=device)
    for parameter in layer.parameters():
        parameter.data = torch.stack([parameter.data.t()] * 2, -1)[..., 0].t()
    base = torch.randn(4, 6, 9, dtype=torch.float64, device=device, requires_grad=True)
    views = base[:, :3, 1:3], base[:, ::2, :4:2], base[:1, :1, :1].expand(4, 3, 2), base[:, :3, :2]
    for x in views:
        states = [state.mT.contiguous().mT for state in random_state(layer, 3)]
        results = flatten(layer(x, as_hx(states))), loop(layer, x, states)
        assert_matches(*results)
        totals = (
            sum(part.sum() for part in result) for result in results
        )  # cotangents of stride 0
        assert_matches(*(torch.autograd.grad(t, [base, *layer.parameters()]) for t in totals))


@every_cell
def test_results_may_be_changed_in_place(cell, device):
    layer, x = make_layer(cell, 2, 3, device=device), sequence(device, 4, 2)
    actual = [result.mul_(2) for result in flatten(layer(x))]
    expected = [result * 2 for result in loop(layer, x)]
    assert_matches(gradients(actual, layer.parameters()), gradients(expected, layer.parameters()))


@every_cell
def test_gradients_accumulate_and_share_no_memory(cell, device):
    layer, x = make_layer(cell, 2, 3, device=device), sequence(device, 4, 2)
    for _ in range(2):
        layer(x)[0].sum().backward()
    expected = torch.autograd.grad(2 * loop(layer, x)[0].sum(), list(layer.parameters()))
    assert_matches([parameter.grad for parameter in layer.parameters()], list(expected))


def test_weight_changed_before_backward_raises(device):
    layer = make_layer("gru", 2, 3, device=device)
    loss = layer(sequence(device, 4, 2))[0].sum()
    with torch.no_grad():
        layer.weight_hh_l0.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

"""What the tape promises beside its values: no side effects, no guesses, and clear errors."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import backsweep as bs
from tests.models.fast import FAST
from tests.models.parts import as_matrix, build, jacobian_by_loop, parts, per_row
from tests.oracle import assert_matches
from tests.per_sample.quantities import check_tape

QUANTITIES = "gradients", "norms", "gramian", "second_moment", "clipped_sum"


def take(tape, quantity, losses):
    return getattr(tape, quantity)(losses, *[1.0] * (quantity == "clipped_sum"))


@pytest.fixture
def model(device):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(device, torch.float64)


@pytest.fixture
def x(device):
    return torch.randn(5, 3, dtype=torch.float64, device=device)


def test_grad_graph_and_random_stream_are_left_alone(device):
    model, forward = build(FAST["language_model_with_tied_weights"], device)
    with bs.record(model) as tape:
        losses = forward()
    losses.sum().backward(retain_graph=True)
    before, stream = [p.grad.clone() for p in model.parameters()], torch.get_rng_state()
    for quantity in QUANTITIES:
        take(tape, quantity, losses)
    assert torch.get_rng_state().equal(stream)
    assert_matches([p.grad for p in model.parameters()], before, 0)
    losses.sum().backward()
    assert_matches([p.grad for p in model.parameters()], [2 * grad for grad in before])


@pytest.mark.filterwarnings("ignore:backsweep is")
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("in_block", [True, False])
def test_a_retained_grad_is_left_alone(in_block, mixed, model, x):
    with bs.record(model) as tape:
        hidden = model[:2](x)
        if in_block:
            hidden.retain_grad()
        losses = model[2](hidden.cumsum(0) if mixed else hidden).sum(1)
    hidden.retain_grad()
    expected = model[2].weight.sum(0) * (torch.arange(5, 0, -1).to(x)[:, None] if mixed else 1)
    rows = as_matrix(jacobian_by_loop(losses, list(model.parameters())))
    hidden.grad = None
    assert_matches(tape.gramian(losses, losses[:2]), rows @ rows[:2].T)
    assert hidden.grad is None
    losses.sum().backward(retain_graph=True)
    assert_matches(tape.norms(losses), rows.norm(dim=1))
    bs.descent.backward(losses, model.parameters(), bs.descent.Mean(), tape=tape)
    assert_matches(hidden.grad, expected.expand_as(hidden))


@pytest.mark.parametrize("quantity", QUANTITIES)
def test_nothing_keeps_the_graph_alive(quantity, device):
    model = parts(first=nn.Linear(2, 2), rnn=bs.nn.GRU(2, 3), head=nn.Linear(3, 1)).to(device)
    x = torch.randn(4, 3, 2, device=device)
    saved = weakref.ref(x.untyped_storage())
    gc.disable()  # A cycle would hold a batch's activations until the next collection.
    try:
        with bs.record(model) as tape:
            losses = per_row(model.head(model.rnn(model.first(x))[0]), 1)
        result = take(tape, quantity, losses)
        del x, losses
        assert saved() is None
    finally:
        gc.enable()
    tensors = result.values() if isinstance(result, dict) else [result]
    assert not any(tensor.requires_grad for tensor in tensors)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_one_tape_serves_several_losses_inside_and_after_its_block(model, x):
    with bs.record(model) as tape:
        output = model(x)
        inside = tape.gradients(output[:, 0])
    after = tape.gradients(output[:, 1].exp())
    parameters = list(model.parameters())
    assert_matches([*inside.values()], jacobian_by_loop(output[:, 0], parameters))
    assert_matches([*after.values()], jacobian_by_loop(output[:, 1].exp(), parameters))


@pytest.mark.filterwarnings("ignore:backsweep is")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@given(data=st.data(), count=st.sampled_from([2, 3, 4, 9, 130]), equal=st.booleans())
def test_no_coupling_of_samples_goes_unseen(data, count, equal, dtype, device):
    """Equal samples and whole-number mixing let contributions cancel or pass for another's."""
    torch.manual_seed(0)
    model = nn.Linear(3, 2).to(device, dtype)
    x = torch.randn(1 if equal else count, 3).expand(count, 3).to(device, dtype)
    mixing, rows = torch.eye(count), st.integers(0, count - 1)
    values = st.sampled_from([0, 1, -1, 2, -2, 0.5, 3, 1e-3])
    for row, column, value in data.draw(st.lists(st.tuples(rows, rows, values), max_size=4)):
        mixing[row, column] = value
    with bs.record(model) as tape:
        losses = mixing.to(x) @ per_row(model(x))
    gradients = per_row(model(x)).unbind()
    expected = mixing.to(device).double() @ as_matrix(
        jacobian_by_loop(gradients, list(model.parameters()))
    )
    assert_matches(as_matrix(tape.gradients(losses).values()), expected, 1e-5)


def test_a_layout_is_not_remembered(model, x):
    for shift in 0, 1:
        check_tape(model, lambda shift=shift: per_row(model(x)).roll(shift))
    with pytest.warns(UserWarning, match="coupled"):
        check_tape(model, lambda: per_row(model(x)).cumsum(0), coupled=True)


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1e17, 1e30])
@pytest.mark.filterwarnings("ignore:backsweep is")
def test_norms_and_clipping_at_the_ends_of_float32(scale, model, x):
    expected = as_matrix(jacobian_by_loop(per_row(model(x)), list(model.parameters())))
    with bs.record(model.float()) as tape:
        losses = per_row(model(x.float())) * scale
    assert_matches(tape.norms(losses).double() / scale, expected.norm(dim=1), 1e-5)
    clipped = torch.cat([g.flatten() for g in tape.clipped_sum(losses, scale / 99).values()])
    assert_matches(clipped.double() / scale * 99, nn.functional.normalize(expected).sum(0), 1e-5)


def test_an_infinite_gradient_is_not_hidden(model, x):
    with bs.record(model) as tape:
        output = model(x)[:, 0]
        losses = (output - output.detach() + torch.arange(5, device=x.device)).sqrt()
    with pytest.warns(UserWarning, match="not finite"):
        norms = tape.norms(losses)
    assert not norms[0].isfinite()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_stock_recurrent_layers_are_exact(device):
    model = parts(rnn=nn.LSTM(2, 3), head=nn.Linear(3, 1)).to(device)
    x = torch.randn(4, 4, 2, device=device)
    with pytest.warns(UserWarning, match="backsweep is") as said:
        check_tape(model, lambda: per_row(model.head(model.rnn(x)[0]), 1), tolerance=2e-5)
    assert any("bs.convert" in str(warning.message) for warning in said)
    assert not any("head" in str(warning.message) for warning in said)


def test_a_compiled_model_keeps_the_fast_path(model, x):
    compiled = torch.compile(model, backend="aot_eager")
    check_tape(model, lambda: per_row(compiled(x)))


@pytest.mark.parametrize("quantity", QUANTITIES)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda losses: losses.mean(), "scalar.*reduction='none'"),
        (lambda losses: losses.view(5, 1), r"shape \[5, 1\]"),
        (lambda losses: losses.detach(), "does not require grad"),
        (lambda losses: losses.tolist(), r"losses\[0\] is a float"),
        (lambda losses: [losses, losses], "list must hold scalars"),
        (lambda losses: {"a": losses}, "dict"),
        (lambda losses: losses / torch.arange(-2, 3).to(losses), r"1 of 5 rows: losses\[2\]"),
        (lambda losses: losses * 1j, "must be real"),
        (lambda losses: losses.detach().requires_grad_(), "outside the recording"),
        (lambda losses: losses.sum().backward() or losses, "freed.*retain_graph=True"),
    ],
)
def test_bad_losses(spoil, message, quantity, model, x):
    with bs.record(model) as tape:
        losses = spoil(per_row(model(x)))
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        take(tape, quantity, losses)


def test_losses_from_before_or_after_the_block(model, x):
    before = per_row(model(x))
    with bs.record(model) as tape:
        model(x)
    for losses in before, per_row(model(x)):
        with pytest.raises(ValueError, match="outside the recording"):
            tape.norms(losses)


def test_an_optimiser_step_before_the_tape_is_read(model, x):
    with bs.record(model) as tape:
        losses = per_row(model(x))
    with torch.no_grad():
        model[2].weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tape.gradients(losses)


@pytest.mark.parametrize("quantity", QUANTITIES)
def test_tape_is_read_in_inference_mode(quantity, model, x):
    with bs.record(model) as tape:
        losses = list(per_row(model(x)))
    with torch.inference_mode():
        actual = take(tape, quantity, losses)
    torch.testing.assert_close(actual, take(tape, quantity, losses))


def test_other_bad_input(model, x):
    with pytest.raises(TypeError, match=r"nn\.Module"), bs.record(model.parameters()):
        pass
    with pytest.raises(ValueError, match="chunk_size"), bs.record(model, chunk_size=0):
        pass
    with bs.record(model) as tape:
        losses = per_row(model(x))
        hidden = per_row(checkpoint(model, x.requires_grad_(), use_reentrant=True))
    with pytest.raises(ValueError, match="use_reentrant=False"):
        tape.norms(hidden)
    for max_norm in 0, -1, torch.nan, None:
        with pytest.raises(ValueError, match="max_norm"):
            tape.clipped_sum(losses, max_norm)
    with pytest.raises(ValueError, match="at most 32768"):
        tape.gramian(losses.repeat(7000))
    model.requires_grad_(False)
    with pytest.raises(ValueError, match="no parameter that requires grad"):
        tape.norms(losses)

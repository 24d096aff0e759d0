"""`clipped_sum` raises if samples are coupled, and only then."""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import backsweep as bs
from tests.models.coupled import COUPLED, INDEPENDENT
from tests.models.parts import as_matrix, build, jacobian_by_loop, parts, per_row
from tests.oracle import assert_matches
from tests.per_sample.quantities import check_clipping, check_tape

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


@pytest.mark.parametrize("case", COUPLED)
def test_coupled_samples_are_refused(case, device):
    model, forward = build(COUPLED[case], device)
    with bs.record(model) as tape:
        losses = forward()
    with pytest.raises(ValueError, match="samples are coupled"):
        tape.clipped_sum(losses, 1.0)


@pytest.mark.filterwarnings("ignore:backsweep is(?!.*coupled)")
@pytest.mark.parametrize("case", INDEPENDENT)
def test_independent_samples_are_clipped(case, device):
    check_clipping(*build(INDEPENDENT[case], device))


@pytest.mark.parametrize("case", ["relative_positions", "projected_positions_in_a_buffer"])
@pytest.mark.filterwarnings("ignore:backsweep is(?!.*coupled)")
def test_a_call_inside_the_block_leaves_constants_as_they_were(case, device):
    model, forward = build(INDEPENDENT[case], device)
    with bs.record(model) as tape:
        losses = forward()
        inside = tape.clipped_sum(losses, 1e9)
    expected = [rows.sum(0) for rows in jacobian_by_loop(losses, [*model.parameters()])]
    for sums in inside, tape.clipped_sum(losses, 1e9):
        assert_matches([*sums.values()], expected)


def test_one_sample_is_coupled_to_none(device):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(5, 2)).to(device, torch.float64)
    check_clipping(model, lambda: per_row(model(torch.randn(1, 3, 5).to(model[1].weight))))


def test_batch_norm_as_an_exported_model_calls_it(device):
    model, x = nn.Linear(3, 2, device=device), torch.randn(6, 2, device=device)
    with bs.record(model) as tape:
        options = None, None, True, 0.1, 1e-5, False
        losses = per_row(torch.ops.aten.batch_norm(x, model.bias.exp(), model.bias, *options))
    with pytest.raises(ValueError, match="samples are coupled"):
        tape.clipped_sum(losses, 1.0)


def test_a_tape_notes_its_own_block_and_thread_and_leaves_torch_as_it_was():
    model, norm, x = (
        nn.Linear(3, 2).double(),
        nn.BatchNorm1d(3).double(),
        torch.randn(6, 3).double(),
    )
    original = torch.batch_norm

    def forward():
        thread = threading.Thread(target=norm, args=(x,))
        thread.start()
        thread.join()
        return per_row(model(x))

    with bs.record(model) as outer:
        with bs.record(model):
            losses = per_row(model(norm(x)))
        check_clipping(model, forward)
    with pytest.raises(ValueError, match="batch norm"):
        outer.clipped_sum(losses, 1.0)
    with pytest.raises(ZeroDivisionError), bs.record(model):
        norm(x / (1 // 0))
    assert torch.batch_norm is original


def min_gru(gates):
    k, c = gates.chunk(2, -1)
    decay = -F.softplus(k).cumsum(1)
    return (decay + (-F.softplus(-k) - F.softplus(-c) - decay).logcumsumexp(1)).exp()


class Inexact(torch.autograd.Function):
    """The identity, with a backward pass that rounds differently at each scale."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.sign() * (gradient.abs().log() + 300 - 300).exp()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-10)])
@pytest.mark.parametrize("operation", [min_gru, Inexact.apply], ids=["minGRU", "inexact"])
@pytest.mark.parametrize(
    ("first", "count"), [("linear", 2), ("linear", 131), ("embedding", 16), ("recurrent", 7)]
)
def test_rounding_in_a_backward_pass_keeps_the_fast_path(
    first, operation, count, dtype, tolerance, device
):
    x = torch.randn(count, 12, 3, dtype=dtype, device=device)
    model, x = {
        "linear": (nn.Linear(3, 4), x),
        "embedding": (nn.Embedding(9, 4), torch.randint(9, (count, 12), device=device)),
        "recurrent": (bs.nn.RNN(3, 4, batch_first=True), x),
    }[first]
    model.to(device, dtype)
    layer = (lambda x: model(x)[0]) if first == "recurrent" else model
    check_clipping(model, lambda: per_row(operation(layer(x))), tolerance)


@pytest.mark.parametrize("axis", [1, -2])
def test_a_log_space_scan_takes_no_more_passes_than_any_model(axis, device):
    model, passes = nn.Linear(3, 4, device=device), []
    with bs.record(model) as tape:
        h = model(torch.randn(16, 12, 3, device=device)).logcumsumexp(axis)
    h.register_hook(passes.append)
    tape.norms(per_row(h))
    assert len(passes) == 3


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-10)])
def test_a_maximum_that_cancels_couples_nothing(dtype, tolerance, device):
    model = nn.Linear(6, 5).to(device, dtype)

    def forward():
        logits = model(torch.randn(8, 6, dtype=dtype, device=device))
        odds = (logits - logits.max()).exp()
        return odds.sum(1).log() - odds[:, 0].log()

    for _ in range(5):
        check_tape(model, forward, tolerance)


@pytest.mark.parametrize(("dtype", "strength"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
def test_rounding_hides_no_weak_coupling(dtype, strength, device):
    model = parts(first=nn.Linear(3, 4), head=nn.Linear(2, 2)).to(device, dtype)
    with bs.record(model) as tape:
        gates = model.first(torch.randn(16, 12, 3, dtype=dtype, device=device))
        losses = per_row(model.head(min_gru(gates + strength * gates.roll(1, 0))))
    with pytest.raises(ValueError, match=r"coupled.*first\."):
        tape.clipped_sum(losses, 1.0)
    with pytest.warns(bs.SlowPathWarning, match="coupled"):
        gradients = as_matrix(tape.gradients(losses).values())
    assert_matches(gradients, as_matrix(jacobian_by_loop(losses, [*model.parameters()])), 1e-5)


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("first", ["the same layer", "another layer", "a linear map"])
def test_one_input_that_also_makes_the_initial_state(first, shift, device):
    m = parts(rnn=bs.nn.GRU(3, 4), other=bs.nn.GRU(3, 4), linear=nn.Linear(3, 4))
    m, x = m.to(device, torch.float64), torch.randn(4, 4, 3, dtype=torch.float64, device=device)

    def forward():
        if first == "a linear map":
            state = m.linear(x).mean(0, keepdim=True)
        else:
            state = (m.rnn if first == "the same layer" else m.other)(x)[1]
        return m.rnn(x, state.roll(shift, 1))[0].square().sum((0, 2))

    check_tape(m, forward, coupled=bool(shift))


def left(weight, h):
    return (weight @ h.T).T


def columns(product, frozen=()):
    """Return a model with `product(m, h)` between two layers."""
    m = parts(first=nn.Linear(4, 4), w=torch.randn(4, 4), b=torch.randn(4, 1), head=nn.Linear(4, 2))
    m.register_buffer("fixed", torch.randn(4, 4))
    for name in frozen:
        m.get_parameter(name).requires_grad_(False)
    return m, lambda x: per_row(m.head(product(m, m.first(x).tanh()))), torch.randn(4, 4)


@pytest.mark.parametrize("frozen", ["", "w"])
@pytest.mark.parametrize(
    "product",
    [
        lambda m, h: left(m.w, h),
        lambda m, h: (m.w @ h.T + m.b).T,
        lambda m, h: torch.addmm(m.b, m.w, h.T, beta=0.5, alpha=3).T,
        lambda m, h: torch.addmm(h.T, m.w, h.T).T,
        lambda m, h: (m.w.T @ (m.w @ h.T).tanh()).T,
        lambda m, h: left(m.w, h @ m.w),
        lambda m, h: left(m.fixed, h),
        lambda m, h: left(m.w * m.fixed, h),
        lambda m, h: left(m.w[:3], torch.cat([h, h.sin()])).view(2, 4, 3).sum(0) @ m.w[1:],
    ],
    ids=["plain", "bias", "addmm", "residual", "twice", "tied", "buffer", "masked", "oblong"],
)
def test_a_weight_on_the_left_takes_one_sweep(product, frozen, device):
    check_tape(*build(lambda: columns(product, frozen), device))


@pytest.mark.filterwarnings("ignore:backsweep is(?!.*coupled)")
@pytest.mark.parametrize(
    "product",
    [
        lambda m, h: left(m.w * m.b, h),
        lambda m, h: left(m.w + m.b @ m.b.T, h),
        lambda m, h: left(m.w, left(m.w, torch.zeros_like(h)) + h),
        lambda m, h: left(m.w, left(m.w, m.b.T.expand(4, 4)) + h),
        lambda m, h: left(m.w, left(m.w, h.detach()).tanh()),
    ],
    ids=["scaled", "low rank", "from zeros", "from a learned state", "after no rule"],
)
def test_a_weight_on_the_left_couples_nothing(product, device):
    check_tape(*build(lambda: columns(product), device))


@pytest.mark.filterwarnings("ignore:backsweep is")
@pytest.mark.parametrize("frozen", [(), ("w",), ("first.weight",)])
@pytest.mark.parametrize(
    "product",
    [
        lambda m, h: m.w @ h,
        lambda m, h: m.fixed @ h,
        lambda m, h: left(m.w, h - h.mean(0)),
        lambda m, h: left(m.w, h) - left(m.w, h).mean(0),
        lambda m, h: left(h, h),
        lambda m, h: left(h.detach(), h),
    ],
    ids=["over the batch", "fixed", "mean before", "mean after", "scores", "detached scores"],
)
def test_products_that_couple_are_refused(product, frozen, device):
    check_tape(*build(lambda: columns(product, frozen), device), coupled=True)

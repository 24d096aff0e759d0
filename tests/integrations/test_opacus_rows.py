"""A step in Python is proven to keep its rows apart, or refused."""

import itertools
import random

import pytest
import torch
from opacus import GradSampleModule
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import backsweep as bs
from backsweep.integrations._row_tracker import RowTracker
from backsweep.integrations.opacus import prepare
from tests.integrations.test_opacus import grad_samples, one_by_one
from tests.integrations.test_opacus_cells import (
    STEPS,
    Around,
    Custom,
    assert_exact,
    assert_refused,
    inputs,
    loss_of,
    private_layer,
    pytestmark,
    slow_path,
)
from tests.oracle import assert_matches

pytestmark = [
    *pytestmark,
    slow_path,
    pytest.mark.filterwarnings("ignore:There is a performance drop"),
]


def with_module(module, change):
    cell = Custom(lambda cell, h: change(cell.module, h))
    cell.module = module
    return cell


def written(h, index, value):
    h = h.clone()
    h[index] = value
    return h


def hooked(h, hook):
    h.register_hook(hook)
    return h


def rows(h):
    return torch.arange(len(h))


def matrices(h):
    return h[:, :, None].tanh() * h[:, None].tanh() + torch.eye(3)


def with_backward(backward):
    """Return `h * weight`, whose gradients are `backward(gradient, h, weight)`."""

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h, weight):
            ctx.save_for_backward(h, weight)
            return h * weight

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return Custom(lambda cell, h: Scale.apply(h, cell.linear.bias).tanh_())


def with_fallback(h):
    try:
        torch.linalg.cholesky(-matrices(h))
    except RuntimeError:
        return h / 2
    return h


APART = {
    "sort": lambda h: h.sort().values + h.topk(1, 1).values + h.median(1, True).values,
    "statistics": lambda h: (h - h.detach().mean(1, True)) / (1 + h.std(-1)[:, None]),
    "scans": lambda h: h.cumsum(1).softmax(-1) + h.logcumsumexp(1),
    "own argmax": lambda h: h * h[rows(h), h.argmax(1)][:, None].tanh(),
    "gather": lambda h: h.gather(1, h.argsort(1)) + h.index_select(1, torch.tensor([2, 0, 1])),
    "scatter": lambda h: h.scatter(1, h.argmax(1, True), 0.5).scatter_add(1, h.argsort(1), h),
    "one hot": lambda h: h * F.one_hot(h.argmax(1), 3),
    "table": lambda h: h + torch.eye(3)[h.argmax(1)],
    "buckets": lambda h: F.rrelu(h) + torch.bucketize(h, torch.arange(2.0)),
    "masked write": lambda h: written(h, h < 0, 0.1),
    "indexed write": lambda h: written(h, (rows(h), h.argmin(1)), h[:, 0]),
    "empty": lambda h: written(torch.empty_like(h), (slice(None), [2, 0, 1]), h),
    "columns": lambda h: (torch.ones(3, 3).tril().to(h) @ h.T).T,
    "there and back": lambda h: h.flip(0).sin().flip(0),
    "moves": lambda h: F.pad(h.roll(1, 1), (1, 0), value=2.0)[:, :3] + h.repeat(1, 2)[:, 1:4],
    "fft": lambda h: torch.fft.irfft(torch.fft.rfft(h).conj(), 3),
    "pooling": lambda h: F.max_pool1d(h, 3, 1, 1) + F.adaptive_avg_pool1d(h[:, None], 1)[:, 0],
    "resizing": lambda h: F.interpolate(h[:, None], 6, mode="linear")[:, 0, ::2],
    "norms": lambda h: F.instance_norm(matrices(h)).mean(1) + F.group_norm(h, 1) + F.normalize(h),
    "attention": lambda h: F.scaled_dot_product_attention(*[matrices(h)[:, None]] * 3)[:, 0, 0],
    "solve": lambda h: torch.linalg.solve(matrices(h), h) + torch.linalg.inv(matrices(h))[:, 0],
    "distances": lambda h: torch.cdist(h, torch.eye(3).to(h)),
    "losses": lambda h: (
        F.mse_loss(h.tanh(), h.cos(), reduction="none")
        + F.cross_entropy(h, h.argmin(1), reduction="none")[:, None]
    ),
    "no rule, by rows": lambda h: torch.stack([row[None].renorm(2, 0, 1)[0] for row in h]),
    "hook": lambda h: hooked(h, lambda gradient: gradient / 2),
    "checkpoint": lambda h: checkpoint(torch.sin, h, use_reentrant=False),
}
MODULES = {
    "weight on the left": (lambda: nn.Linear(3, 3), lambda m, h: (m.weight @ h.T).T),
    "bilinear": (lambda: nn.Bilinear(3, 3, 3), lambda m, h: m(h.tanh(), h.cos())),
    "bags": (lambda: nn.EmbeddingBag(3, 3), lambda m, h: h + m(h.argsort(1)[:, :2])),
    "torch's cell": (lambda: nn.LSTMCell(3, 3), lambda m, h: m(h, (h, h))[0]),
    "torch's layer": (lambda: nn.LSTM(3, 3), lambda m, h: m(h[None], (h[None], h[None]))[0][0]),
    "our layer": (lambda: bs.nn.GRU(3, 3, 2, True, True), lambda m, h: m(matrices(h))[1][-1]),
    "transformer": (
        lambda: nn.TransformerEncoderLayer(3, 1, 4, 0.0, batch_first=True),
        lambda m, h: m(matrices(h))[:, 0],
    ),
}
# Most of these cross no gradient, and leave the first and the last row alone.
MIXING = {
    "detached": lambda h: written(h, 1, h[1] + h[2].detach()),
    "moved": lambda h: written(h, 1, h[2].detach()),
    "comparison": lambda h: h * written(torch.ones_like(h), 1, h[1] > h[2]),
    "no_grad": lambda h: h + torch.no_grad()(lambda: written(0 * h, 2, h[1:3].mean(0)))(),
    "rare": lambda h: h * (h.abs().max() < 1e3),
    "faint": lambda h: h + 1e-14 * h.detach().mean(0),
    "argmax": lambda h: h + (rows(h) == h[1:3, 0].argmax() + 1)[:, None],
    "own index, over rows": lambda h: h + h.detach()[(h[:, 0] > 1e3).long() + 1] * 0,
    "gather": lambda h: h.detach().gather(0, rows(h)[:, None] * (h < 1e3)),
    "scatter": lambda h: h + torch.zeros_like(h).scatter(0, rows(h)[:, None] * (h < 1e3), 1.0),
    "index_add": lambda h: h.index_add(0, torch.tensor([0, 2, 1, 3]), h.detach()),
    "another's index": lambda h: h[rows(h), h.argmax(1)[[0, 2, 1, 3]]][:, None].expand(-1, 3),
    "another's mask": lambda h: written(h, (h > 1e3).roll(1, 0), 0.0),
    "sort": lambda h: h + h.argsort(0),
    "reshape": lambda h: h + h.detach().T.reshape(4, 3),
    "bits": lambda h: h + (h.detach().view(torch.int32).roll(1).view(h.dtype) > 1e300),
    "scores": lambda h: h + ((h @ h.T) > 1e9).sum(1, keepdim=True),
    "pooling": lambda h: h + (F.max_pool1d(h.T, 3, 1, 1).T > 1e3),
    "layer norm": lambda h: h + (F.layer_norm(h, h.shape) > 1e3),
    "attention": lambda h: h + F.scaled_dot_product_attention(*[h.detach()[None, None]] * 3)[0, 0],
    "frequency": lambda h: h + F.embedding(h.argmax(1), torch.eye(3), scale_grad_by_freq=True),
    "classes": lambda h: h * F.one_hot(h.argmax(1)).shape[1],
    "hook": lambda h: hooked(h, lambda gradient: gradient * (h.max() < 1e3)),
}


@pytest.mark.parametrize("case", APART)
def test_operations_that_keep_rows_apart(case):
    assert_exact(Custom(lambda _, h: APART[case](h)), inputs(2, 3, 3))


@pytest.mark.parametrize("case", MODULES)
def test_modules_that_keep_rows_apart(case):
    build, change = MODULES[case]
    assert_exact(with_module(build(), change), inputs(2, 3, 3))


@pytest.mark.parametrize("case", ["torch's layer", "transformer"])
def test_fused_operations_of_float32(case):
    build, change = MODULES[case]
    plain, private = private_layer(with_module(build(), change))
    x = inputs(2, 3, 3)
    loss_of(private.float()(x.float())).backward()
    expected = one_by_one(plain, lambda i: loss_of(bs.nn.Recurrence(plain)(x[:, i])), 3)
    assert_matches(grad_samples(private), expected, 1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda cell, h: F.linear(h, F.dropout(cell.linear.weight)),
        lambda _, h: h * F.dropout(h.new_ones(3)),
        lambda _, h: h * h.sigmoid().bernoulli() + h.softmax(1).multinomial(1),
    ],
    ids=["dropped weights", "shared mask", "samples"],
)
def test_noise_and_an_expanded_state(change):
    plain, private = private_layer(Custom(change))
    given = inputs(STEPS, 4, 3), inputs(3).expand(4, 3)

    def loss(layer, rows):
        torch.manual_seed(1)
        return loss_of(layer(*given)[0][:, rows])

    loss(private, slice(None)).backward()
    expected = one_by_one(plain, lambda i: loss(bs.nn.Recurrence(plain), i), 4)
    assert_matches(grad_samples(private), expected)


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("case", MIXING)
def test_mixing_that_no_gradient_crosses_is_refused(case, compile):
    layer = bs.nn.Recurrence(Custom(lambda _, h: MIXING[case](h)), True, compile=compile)
    assert_refused(layer, inputs(4, STEPS, 3), "mixes its rows")


@pytest.mark.parametrize("build", [nn.GRU, bs.nn.GRU])
def test_a_layer_that_runs_along_the_batch_is_refused(build):
    cell = with_module(build(3, 3), lambda m, h: h + (m(h[:, None])[0][:, 0] > 2))
    assert_refused(bs.nn.Recurrence(cell, True), inputs(4, STEPS, 3), "mixes its rows")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda h: h.renorm(2, 0, 1), "renorm, which is not known.*one row at a time"),
        (lambda h: h * len(h[h > 0]), "a shape, in index.*torch.where"),
        (lambda h: h * len(h.nonzero()), "a shape, in nonzero"),
        (lambda h: h + torch.full((3,), h[1, 0].detach()), "into Python"),
        (lambda h: h + torch.tensor([h[1, 0].detach()]), "into Python"),
        (lambda h: h + h[:, [h[1].argmax()]], "into Python"),
        (lambda h: h + torch.empty_like(h), "cannot be followed"),
        (lambda h: h + F.cross_entropy(h, h.argmax(1)).detach(), "cannot be followed"),
        (lambda h: written(h + torch.empty_like(h), [0], 0.0), "cannot be followed"),
        (lambda h: (h.grad_fn.register_hook(print), h)[1], "Tensor.register_hook"),
        (with_fallback, "catches an error"),
    ],
)
def test_what_cannot_be_proven_is_refused(change, reason):
    layer = bs.nn.Recurrence(Custom(lambda _, h: change(h)), True)
    assert_refused(layer, inputs(4, STEPS, 3), reason)


def test_labels_agree_with_changed_rows():
    """Whatever is accepted, along any axis of a cube, must leave a row alone when others change."""
    index = lambda x, axis: x.argsort(axis)  # noqa: E731
    operations = [
        *(torch.softmax, torch.cumsum, torch.logsumexp, torch.amax, torch.argmin, torch.var, index),
        lambda x, axis: x.flip(axis),
        lambda x, axis: x.select(axis, 1),
        lambda x, axis: x.transpose(axis, 1),
        lambda x, axis: x @ x.movedim(axis, 0),
        lambda x, axis: x.gather(axis, index(x, 2)),
        lambda x, axis: x.scatter_add(axis, index(x, 1), x),
        lambda x, axis: x.index_select(axis, index(x, 2)[:, 0, 0]),
        lambda x, axis: x.index_add(axis, index(x, 2)[1, 0], x),
        lambda x, axis: x.movedim(axis, 0)[rows(x), :, index(x, 2)[:, 0, 0]],
        lambda x, axis: written(x.movedim(axis, 0), (rows(x), index(x, 2)[:, 0, 0]), x[:, 1]),
        lambda x, axis: F.conv1d(x.movedim(axis, 0), torch.ones(3, 3, 1).to(x)),
        lambda x, axis: F.avg_pool2d(x.movedim(axis, 0), 3, 1, 1),
        lambda x, axis: F.instance_norm(x.movedim(axis, 0)),
        lambda x, axis: torch.linalg.matrix_exp(x.movedim(axis, 0).tanh()),
    ]
    steps, accepted = [*itertools.product(operations, range(3))], []
    x, others = inputs(3, 3, 3), inputs(6, 3, 3, 3)
    for pair in random.Random(0).sample([*itertools.product(steps, steps)], 600):

        def run(x, pair=pair):
            for operation, axis in pair:
                x = operation(x, axis).to(x).reshape(3, -1, 3).expand(3, 3, 3)
            return x

        with RowTracker([x]) as tracker:
            result = run(x)
        try:
            tracker.check([result])
        except ValueError:
            continue
        accepted.append(pair)
        for row, other in zip([0, 1, 2] * 2, others, strict=True):
            assert_matches(run(written(other, row, x[row]))[row], result[row])
    assert len(accepted) > 50


def test_a_state_that_is_given_without_rows_is_refused():
    model = Around(lambda m, x: m.rnn(x, x[None, :, 0]))
    model.rnn = bs.nn.Recurrence(Custom(lambda _, h: h.view(4, 3)), True)
    assert_refused(model, inputs(4, STEPS, 3), "a row for each sample")


@pytest.mark.parametrize(
    "to_weight", [lambda g, h: (g * h).sum(0), lambda g, h: (g.T @ h).diagonal()], ids=["sum", "mm"]
)
def test_a_custom_backward_pass_may_sum_a_weights_gradient(to_weight):
    assert_exact(with_backward(lambda g, h, w: (g * w, to_weight(g, h))), inputs(2, 3, 3))


@pytest.mark.parametrize(
    "backward",
    [
        lambda g, h, w: (g * w / h.std(), None),
        lambda g, h, w: (g * w * h.sum(0), None),
        lambda g, h, w: (g * w, g.sum(0) * h.sum(0)),
        lambda g, h, w: (g * w, (g.T @ h.roll(1, 0)).diagonal()),
    ],
)
def test_a_custom_backward_pass_that_mixes_rows_is_refused(backward):
    layer = bs.nn.Recurrence(with_backward(backward), True)
    assert_refused(layer, inputs(4, STEPS, 3), "mixes its rows, in .* backward pass")


def test_a_custom_function_under_a_checkpoint():
    cell = with_backward(lambda g, h, w: (g * w, (g * h).sum(0)))
    model = Around(lambda m, x: m.head(checkpoint(m.rnn, x, use_reentrant=False)[0]), cell).double()
    model.rnn.compiles, x = False, inputs(4, STEPS, 3)
    expected = one_by_one(model, lambda i: loss_of(model(x[i])), 4)
    loss_of(GradSampleModule(prepare(model), loss_reduction="sum")(x)).backward()
    assert_matches(grad_samples(model), expected)

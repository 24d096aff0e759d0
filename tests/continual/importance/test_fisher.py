"""`fisher` and `mas`, against loops over samples and targets."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, TensorDataset

import backsweep as bs
from backsweep.continual import fisher, mas
from backsweep.per_sample import _many_cotangents
from backsweep.recurrence._operators import ADJOINT
from tests.continual.models import Tagger, batches, fisher_by_loop, mean_by_loop
from tests.models.fast import FAST
from tests.models.parts import build
from tests.models.slow import SLOW
from tests.oracle import assert_matches

LIKELIHOODS = "categorical", "bernoulli", "gaussian"
LENGTHS = [2, 1, 0, 2, 1]


@pytest.fixture
def model(device):
    return Tagger(pooled=True).to(device, torch.float64)


@pytest.fixture
def data(device):
    return torch.randint(7, (5, 3), device=device), torch.randint(3, (5,), device=device)


def random_target(likelihood, output):
    noise = torch.randn_like(output)
    return {"categorical": noise.argmax(-1), "bernoulli": (noise > 0).double()}.get(
        likelihood, noise
    )


def logistic_unit(bias, device):
    unit = nn.Linear(1, 1, bias=False).to(device, torch.float64)
    nn.init.constant_(unit.weight, bias)
    return unit


@pytest.mark.parametrize("size", [1, 2])
def test_gradients_are_squared_before_their_mean(size, device):
    loader = batches(torch.ones(2, 1).double(), torch.tensor([0, 1]), size=size)
    assert fisher(logistic_unit(0, device), loader, "empirical", "bernoulli")["weight"] == 0.25


@pytest.mark.parametrize(("kind", "value"), [("exact", 0.16), ("auto", 0.16), ("empirical", 0.64)])
def test_kinds_on_a_logistic_unit(kind, value, device):
    loader = [(torch.ones(1, 1).double(), torch.zeros(1, 1))]
    result = fisher(logistic_unit(math.log(4), device), loader, kind, "bernoulli")
    assert result["weight"].item() == pytest.approx(value, rel=1e-12)


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("kind", ["empirical", "exact"])
def test_any_batch_size_and_order(kind, likelihood, pooled, data, device):
    model, words = Tagger(2, pooled).to(device, torch.float64), data[0][:, :2]
    outputs = model(words, oracle=True)
    targets = random_target(likelihood, outputs)
    expected = fisher_by_loop(model, outputs, likelihood, targets if kind == "empirical" else None)
    for size in 1, 2, 5:
        loader = DataLoader(TensorDataset(words.cpu(), targets.cpu(), words), size, shuffle=True)
        assert_matches(fisher(model, loader, kind, likelihood, class_dim=-1), expected)


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # of torch's packing
@pytest.mark.parametrize("padding", ["label", "mask", "time first", "packed"])
@pytest.mark.parametrize("kind", ["empirical", "exact", "mas"])
def test_padding(kind, padding, data, device):
    model, words = Tagger().to(device, torch.float64), data[0]
    lengths = torch.tensor(LENGTHS).clamp(min=padding == "packed")
    mask = (torch.arange(3) < lengths[:, None]).to(device)
    labels = torch.randint_like(words, 3).masked_fill(~mask, -100 if padding == "label" else 99)
    outputs = [row[:n] for row, n in zip(model(words, oracle=True), lengths, strict=True)]
    targets = [row[:n] for row, n in zip(labels, lengths, strict=True)]

    def forward(model, batch):
        words, labels, mask, lengths = batch
        output = model(words) + torch.where(mask, 0, torch.nan)[..., None]
        if padding == "packed":
            return [pack_padded_sequence(t, lengths, True, False) for t in (output, labels)]
        return (
            (output.transpose(0, 1), labels.T, mask.T)
            if "time" in padding
            else (output, labels, mask)
        )

    options = {
        "forward": None if padding == "label" else forward,
        "batch_dim": int("time" in padding),
        "class_dim": -1 if padding in ("label", "mask") else None,  # as many steps as classes
    }
    loader = batches(words, labels, mask, lengths, size=3)
    if kind == "mas":
        expected = mean_by_loop(model, ((output.square().sum(), 1) for output in outputs), 5, 1)
        assert_matches(mas(model, loader, **options), expected)
    else:
        expected = fisher_by_loop(model, outputs, targets=targets if kind == "empirical" else None)
        assert_matches(fisher(model, loader, kind, **options), expected)


def test_masked_regression_targets_may_be_nan(data, device):
    model, words = Tagger(1).to(device, torch.float64), data[0]
    targets = torch.randn(5, 3).to(device, torch.float64)
    targets[:, 2] = torch.nan
    expected = fisher_by_loop(model, model(words[:, :2], True), "gaussian", targets[:, :2, None])
    options = {"forward": lambda model, batch: (model(batch[0]), batch[1], ~batch[1].isnan())}
    assert_matches(fisher(model, [(words, targets)], "empirical", "gaussian", **options), expected)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_sampled_has_the_exact_mean_and_ignores_batch_size(likelihood, device):
    model, samples = nn.Linear(2, 3).to(device, torch.float64), 20000
    x = 2 * torch.randn(4, 2).double().repeat(samples // 4, 1)
    first, second = (
        fisher(
            model, x.split(size), "sampled", likelihood, generator=torch.Generator().manual_seed(1)
        )
        for size in (samples, 4999)
    )
    assert_matches(first, second)
    exact = fisher_by_loop(model, model(x[:4].to(device)), likelihood)
    torch.testing.assert_close(first, exact, rtol=10 / samples**0.5, atol=0)  # four deviations


def test_auto_is_decided_for_each_sample(device):
    model, words = Tagger(10).to(device, torch.float64), torch.randint(7, (3, 3), device=device)
    labels = torch.tensor([[1, 2, -100], [1, 2, 3], [1, -100, -100]])

    def run(kind, rows, size):
        loader = batches(words[rows], labels[rows], size=size)
        return fisher(model, loader, kind, generator=torch.Generator().manual_seed(0))

    short, long = run("exact", [0, 2], 2), run("sampled", [1], 1)
    for size in 1, 3:
        assert_matches(
            run("auto", [0, 1, 2], size), {n: (2 * short[n] + long[n]) / 3 for n in long}
        )


def test_loss_function_and_soft_targets(model, data):
    words, soft = data[0], torch.rand(5, 3).to(model.head.weight).softmax(1)

    def loss(output, target):
        return F.cross_entropy(output, target, reduction="none")

    expected = mean_by_loop(model, ((each, 1) for each in loss(model(words, True), soft)), 5)
    assert_matches(fisher(model, batches(words, soft, size=3), likelihood=loss), expected)
    assert_matches(fisher(model, batches(words, soft, size=3), "empirical"), expected)


def test_exact_on_each_back_end(model, data, backend):
    assert_matches(fisher(model, [data]), fisher_by_loop(model, model(data[0], oracle=True)))


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:backsweep")
@pytest.mark.parametrize("case", [*FAST, *SLOW])
def test_exact_and_mas_for_every_way_of_writing_a_model(case, device):
    model, forward = build(FAST[case] if case in FAST else SLOW[case][0], device)
    model.eval()

    def predict(*_):
        torch.manual_seed(0)
        losses = forward()
        losses = losses if isinstance(losses, torch.Tensor) else torch.stack(losses)
        return torch.stack([losses.sin(), losses.cos(), losses / 2], 1), None

    outputs = predict()[0]
    assert_matches(fisher(model, [None], forward=predict), fisher_by_loop(model, outputs), 1e-9)
    expected = mean_by_loop(model, ((row.square().sum(), 1) for row in outputs), len(outputs), 1)
    assert_matches(mas(model, [None], forward=predict), expected, 1e-9)


@pytest.mark.parametrize("classes", [2, 15])
def test_classes_fold_into_one_sweep(classes, data, device, monkeypatch):
    model, sweeps = Tagger(classes, pooled=True).to(device, torch.float64), []
    run = ADJOINT._dispatch
    monkeypatch.setattr(ADJOINT, "_dispatch", lambda *given: sweeps.append(1) or run(*given))
    whole = fisher(model, [data[:1]], "exact")
    assert len(sweeps) == 2 * 2  # For each layer, one finds the owners and one takes the classes.
    monkeypatch.setattr(_many_cotangents, "MAX_DENSE_BYTES", 10000)
    assert_matches(fisher(model, [data[:1]], "exact"), whole)


@pytest.mark.parametrize("cap", [1, 3, 4, 9])
def test_cap(cap, model, data):
    loader = iter(batches(*data, size=2))
    expected = fisher_by_loop(model, model(data[0][:cap], oracle=True))
    assert_matches(fisher(model, loader, max_samples=cap), expected)
    assert len(list(loader)) == max(3 - math.ceil(cap / 2), 0)


def test_frozen_and_unused_parameters_get_zeros(model, data):
    expected = fisher(model, [data])
    model.table.requires_grad_(False)
    model.spare = nn.Linear(1, 1).to(model.head.weight)
    zeros = {n: p * 0 for n, p in model.named_parameters() if n.startswith(("table", "spare"))}
    assert_matches(fisher(model, [data]), expected | zeros)


@pytest.mark.filterwarnings("ignore:backsweep")
def test_stock_layers_in_eval_mode(model, data):
    expected = fisher(model, [data])
    assert_matches(fisher(bs.revert(model), [data]), expected)
    assert torch.backends.cudnn.enabled


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = bs.nn.Stateful(bs.nn.GRU(2, 3, batch_first=True), True, detach=False)
        self.norm, self.drop, self.head = nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 2)
        self.calls, self.last = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.last = x.sum()
        return self.head(self.drop(self.norm(self.rnn(x)[:, -1])))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("function", [fisher, mas])
def test_nothing_is_disturbed(function, fails, mode, device):
    model, x = Restless().to(device, torch.float64), torch.randn(7, 3, 2).double().to(device)
    model.drop.eval()
    model(x).sum().backward(retain_graph=True)
    pending = model(x).sum()
    twin, state = copy.deepcopy(model), model.rnn.state
    grads, buffers = [p.grad.clone() for p in model.parameters()], list(model.buffers())

    def loader():
        yield from x.split(4)
        if fails:
            raise KeyboardInterrupt

    with mode(), pytest.raises(KeyboardInterrupt) if fails else mode():
        result = function(model, loader())
    assert [m.training for m in model.modules()] == [m.training for m in twin.modules()]
    assert model.rnn.state is state
    assert all(new is old for new, old in zip(model.buffers(), buffers, strict=True))
    assert_matches(model.state_dict(), twin.state_dict(), 0)
    assert_matches([p.grad for p in model.parameters()], grads, 0)
    pending.backward()
    if function is fisher and not fails:
        outputs = [(bs.reset(twin), twin.eval()(row[None])[0])[1] for row in x]
        assert_matches(result, fisher_by_loop(twin, outputs))


@pytest.mark.filterwarnings("ignore:backsweep.*each class")  # vmap's layer norm needs one dtype
def test_autocast_and_float32(model, data, device):
    expected = fisher(model, [data])
    assert_matches(fisher(model.float(), [data]), expected, 1e-5)
    with torch.autocast(device.type, torch.bfloat16):
        result = fisher(model, [data])
    assert {value.dtype for value in result.values()} == {torch.float32}
    for name, value in expected.items():
        assert (result[name] - value).norm() < 0.1 * value.norm()


def test_progress(model, data, capsys):
    fisher(model, [data])
    assert tuple(capsys.readouterr()) == ("", "")
    fisher(model, [data], progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["sampled", "exact"])
@pytest.mark.parametrize("layout", [lambda y: y.transpose(0, 1), lambda y: y.flatten(0, 1)])
def test_steps_are_not_taken_for_samples(layout, kind, data, device):
    with pytest.raises(ValueError, match="batch_dim=1"):
        fisher(Tagger().to(device), data[:1], kind, forward=lambda m, x: (layout(m(x)), None))


def through(function):
    return {"forward": lambda model, batch: (function(model(batch[0])), batch[1])}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x, y: [], {}, "empty"),
        (lambda x, y: [(x[:0], y[:0])], {}, "empty"),
        (lambda x, y: (x, y), {}, "must yield batches"),
        (lambda x, y: [{"x": x}], {}, "forward="),
        (lambda x, y: [(x, y * 0 + 3)], {}, "label 3, which is out of range"),
        (lambda x, y: [(x, y * 0 - 1)], {"kind": "empirical"}, "label -1"),
        (lambda x, y: [(x, y.double())], {}, "integer labels"),
        (lambda x, y: [(x, y[:4])], {}, r"labels of shape \[5\]"),
        (lambda x, y: [x], {"kind": "empirical"}, "no target"),
        (lambda x, y: [(x, x * 0 + 2)], {"likelihood": "bernoulli"}, "out of range"),
        (lambda x, y: [(x, x / 0)], {"likelihood": "gaussian"}, "not finite"),
        (None, {"likelihood": "gaussian"}, r"of shape \[5, 3\]"),
        (None, {"likelihood": "poisson"}, "must be one of"),
        (None, {"likelihood": F.cross_entropy}, "reduction='none'"),
        (None, {"likelihood": F.cross_entropy, "kind": "exact"}, "kind='empirical'"),
        (None, {"kind": "true"}, "must be one of"),
        (None, {"max_samples": 0}, "max_samples"),
        (None, through(lambda y: y[:, :1]), "bernoulli"),
        (None, through(lambda y: y.softmax(1)), "needs logits"),
        (None, through(lambda y: y.sigmoid()[:, 0]) | {"likelihood": "bernoulli"}, "needs logits"),
        (None, through(lambda y: (y, y)), "one floating-point tensor"),
        (None, through(torch.Tensor.detach), "does not require grad"),
        (None, through(lambda y: y * torch.nan), "not finite"),
        (None, through(lambda y: (y * 0).sqrt()), "not finite"),
        (None, through(lambda y: y.repeat(1, 30000)) | {"kind": "exact"}, "at most 65536"),
    ],
)
def test_bad_input(change, options, message, model, data):
    with pytest.raises((TypeError, ValueError), match=message):
        fisher(model, change(*data) if change else [data], **options)
    assert model.training

"""Avalanche's strategies, against the loops that they stand for. Run by `make avalanche-test`."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import backsweep as bs
from backsweep.integrations.avalanche import PenaltyPlugin
from tests.continual.models import backward, gradients
from tests.manual import assert_integration_is_documented, run_page
from tests.oracle import assert_matches, loop, make_layer

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "no QP solver found")
    from avalanche.benchmarks import benchmark_from_datasets, nc_benchmark
    from avalanche.benchmarks.utils import as_taskaware_classification_dataset
    from avalanche.models import IncrementalClassifier, MultiHeadClassifier, MultiTaskModule
    from avalanche.training import Naive
    from avalanche.training.plugins import EWCPlugin, ReplayPlugin

pytestmark = pytest.mark.filterwarnings("ignore:.*'pin_memory' argument is set")

BATCH, EPOCHS, RATE = 4, 2, 0.3
METHODS = {
    "EWC": lambda model: bs.continual.EWC(model, strength=5.0),
    "online EWC": lambda model: bs.continual.EWC(model, 5.0, decay=0.5, kind="empirical"),
    "MAS": lambda model: bs.continual.MAS(model, strength=0.5),
    "SI": lambda model: bs.continual.SI(model, strength=1.0),
}
OTHERS = {
    "Replay": lambda model: bs.continual.Replay(model, 12, batch_size=5),
    "DER++": lambda model: bs.continual.Replay(model, 12, batch_size=5, distill=0.5),
    "LwF": lambda model: bs.continual.LwF(model),
    "GEM": lambda model: bs.continual.GEM(model, 12, batch_size=3),
    "AGEM": lambda model: bs.continual.AGEM(model, 12, batch_size=5),
}


class Classifier(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.rnn = make_layer("lstm", 2, 3, library=nn, batch_first=True, **options)
        self.head = nn.Linear(3, 3, dtype=torch.float64)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Clip:
    def after_backward(self, strategy, **kwargs):
        nn.utils.clip_grad_norm_(strategy.model.parameters(), 0.05)


def dataset(labels):
    data = TensorDataset(torch.randn(len(labels), 5, 2, dtype=torch.float64), labels)
    data.targets = labels.tolist()
    return data


@pytest.fixture
def tasks():
    return [dataset(torch.randint(3, (10,))) for _ in range(3)]  # with a short last batch


def batches(task, device):
    return list(zip(*(tensor.to(device).split(BATCH) for tensor in task.tensors), strict=True))


def stream_of(tasks):
    datasets = [as_taskaware_classification_dataset(task) for task in tasks]
    return benchmark_from_datasets(train=datasets).train_stream


def train(model, stream, plugins, device):
    strategy = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), RATE),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=BATCH,
        train_epochs=EPOCHS,
        device=device,
        plugins=plugins,
    )
    for experience in stream:
        strategy.train(experience, shuffle=False)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("clipping", [None, "before", "after"])
def test_the_plugin_equals_a_loop(device, tasks, name, clipping):
    model = bs.convert(Classifier()).to(device)
    twin = copy.deepcopy(model)
    plugin = PenaltyPlugin(METHODS[name](model))
    plugins = {None: [plugin], "before": [Clip(), plugin], "after": [plugin, Clip()]}[clipping]
    train(model, stream_of(tasks), plugins, device)

    method, optimiser = METHODS[name](twin), torch.optim.SGD(twin.parameters(), RATE)
    for task in tasks:
        for x, y in batches(task, device) * EPOCHS:
            optimiser.zero_grad()
            (F.cross_entropy(twin(x), y) + method.penalty()).backward()
            if name == "SI":
                method.observe()
            if clipping:
                nn.utils.clip_grad_norm_(twin.parameters(), 0.05)
            optimiser.step()
            if name == "SI":
                method.update()
        method.consolidate(batches(task, device))
    assert all(importance.any() for importance in method.importance.values())
    assert_matches(plugin.method.importance, method.importance)
    assert_matches(list(model.parameters()), list(twin.parameters()))


@pytest.mark.parametrize("name", OTHERS)
def test_memories_and_distillation_equal_a_loop(device, name):
    tasks = [dataset(torch.tensor([label] * 9 + [2])) for label in (0, 1, 2)]
    model = bs.convert(Classifier()).to(device)
    twin, plain = copy.deepcopy(model), copy.deepcopy(model)
    plugin, method = PenaltyPlugin(OTHERS[name](model)), OTHERS[name](twin)
    method.load_state_dict(plugin.method.state_dict())  # for its random state
    train(model, stream_of(tasks), [plugin], device)
    train(plain, stream_of(tasks), [], device)

    optimiser = torch.optim.SGD(twin.parameters(), RATE)
    for task in tasks:
        for x, y in batches(task, device) * EPOCHS:
            optimiser.zero_grad()
            backward(method, F.cross_entropy(twin(x), y), x)
            optimiser.step()
        method.consolidate(batches(task, device))
    assert_matches(list(model.parameters()), list(twin.parameters()))
    assert not torch.allclose(model.head.bias, plain.head.bias, atol=1e-2)


def test_replayed_samples_are_not_measured(device, tasks):
    model = bs.convert(Classifier()).to(device)
    ewc = bs.continual.EWC(model, decay=0.0, strength=1.0)
    train(model, stream_of(tasks), [ReplayPlugin(8), PenaltyPlugin(ewc)], device)
    assert_matches(ewc.importance, bs.continual.fisher(model, batches(tasks[-1], device)))


def test_the_methods_own_forward_is_used(device, tasks):
    def forward(model, batch):
        return 2 * model(batch[0].to(device)), batch[1]

    model = bs.convert(Classifier()).to(device)
    mas = bs.continual.MAS(model, forward=forward)
    train(model, stream_of(tasks[:1]), [PenaltyPlugin(mas)], device)
    plain = bs.continual.mas(model, batches(tasks[0], device))
    assert_matches(mas.importance, {name: 4 * value for name, value in plain.items()})


class ManyHeads(MultiTaskModule):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(2, 3, batch_first=True), MultiHeadClassifier(3)

    def forward(self, x, task_labels):
        return self.head(self.rnn(x)[0][:, -1], task_labels)


@pytest.fixture
def float64():
    """Avalanche makes new heads in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def adaptive(has_tasks, device, order=None):
    """Return a model whose head adapts, data of four classes, and two experiences of those."""
    model = ManyHeads() if has_tasks else Classifier()
    if not has_tasks:
        model.head = IncrementalClassifier(3)
    data, options = dataset(torch.arange(20) % 4), {"class_ids_from_zero_in_each_exp": has_tasks}
    benchmark = nc_benchmark(
        data, data, 2, has_tasks, shuffle=False, fixed_class_order=order, **options
    )
    return bs.convert(model).to(device), data, benchmark


class Witness:
    """Checks what the plugins before it add to the loss, from the second experience on."""

    def __init__(self, expected):
        self.expected, self.models, self.steps = expected, [], 0

    def before_backward(self, strategy, **kwargs):
        if self.models:
            model, added = strategy.model, strategy.loss[0] - strategy.criterion()
            expected = self.expected(model, self.models[0], strategy.mb_x)
            assert_matches(gradients(added, model), gradients(expected, model))
            self.steps += 1

    def after_training_exp(self, strategy, **kwargs):
        self.models.append(copy.deepcopy(strategy.model).requires_grad_(False))


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", ["DER++", "LwF"])
@pytest.mark.parametrize("has_tasks", [False, True])
def test_only_the_earlier_classes_are_distilled(device, name, has_tasks):
    model, data, benchmark = adaptive(has_tasks, device, [0, 2, 1, 3])  # 1 is masked at first.
    x, y = (tensor[data.tensors[1] % 2 == 0].to(device) for tensor in data.tensors)
    task, classes, y = ([0], [0, 1], y // 2) if has_tasks else ([], [0, 2], y)

    def expected(model, teacher, inputs):
        inputs = inputs if name == "LwF" else x
        new, old = (each(inputs, *task)[:, classes] for each in (model, teacher))
        if name == "DER++":
            return F.cross_entropy(model(x, *task), y) + F.mse_loss(new, old)
        return 4 * F.kl_div((new / 2).log_softmax(1), (old / 2).softmax(1), reduction="batchmean")

    method = bs.continual.LwF(model) if name == "LwF" else bs.continual.Replay(model, distill=1)
    witness = Witness(expected)
    train(model, benchmark.train_stream, [PenaltyPlugin(method), witness], device)
    assert witness.steps == 3 * EPOCHS


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("has_tasks", [False, True])
def test_no_step_of_gem_opposes_the_earlier_experience(device, has_tasks):
    model, data, benchmark = adaptive(has_tasks, device)
    x, y = (tensor[data.tensors[1] < 2].to(device) for tensor in data.tensors)
    gem, products = bs.continual.GEM(model), []

    class Check:
        def after_backward(self, strategy, **kwargs):
            if len(gem):
                loss = F.cross_entropy(model(x, *[0] * has_tasks), y)
                pairs = zip(model.parameters(), gradients(loss, model)[1:], strict=True)
                products.append(sum((p.grad * r).sum() for p, r in pairs if p.grad is not None))

    train(model, benchmark.train_stream, [PenaltyPlugin(gem), Check()], device)
    assert len(products) == 3 * EPOCHS
    assert min(products) > -1e-12


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", ["EWC", "SI"])
@pytest.mark.parametrize("has_tasks", [False, True])
def test_heads_that_grow_or_are_added(device, name, has_tasks):
    model, data, benchmark = adaptive(has_tasks, device)
    method = getattr(bs.continual, name)(model, strength=1.0, decay=0.0)
    train(model, benchmark.train_stream, [PenaltyPlugin(method)], device)
    assert_matches(method.anchor, dict(model.named_parameters()))
    assert len(method.anchor) == (8 if has_tasks else 6)
    if name == "EWC":
        x, y = (tensor[data.tensors[1] >= 2].to(device) for tensor in data.tensors)
        labels = [torch.ones_like(y)] if has_tasks else []
        expected = bs.continual.fisher(model, [x], forward=lambda m, x: (m(x, *labels), None))
        assert_matches(method.importance, expected)


def test_avalanches_own_ewc_trains_as_it_does_with_torchs_layer(device, tasks):
    stock = Classifier()
    converted = bs.convert(copy.deepcopy(stock)).to(device)
    train(stock, stream_of(tasks), [EWCPlugin(5.0)], torch.device("cpu"))
    train(converted, stream_of(tasks), [EWCPlugin(5.0)], device)
    assert_matches([p.cpu() for p in converted.parameters()], list(stock.parameters()))


def test_avalanches_own_ewc_measures_without_dropout(device, tasks):
    model, plugin = bs.convert(Classifier(num_layers=2, dropout=0.5)).to(device), EWCPlugin(5.0)
    train(model, stream_of(tasks[:1]), [plugin], device)
    rows = []
    for x, y in batches(tasks[0], device):
        loss = F.cross_entropy(model.head(loop(model.rnn, x.transpose(0, 1))[0][-1]), y)
        rows.append(torch.autograd.grad(loss, list(model.parameters())))
    expected = [torch.stack(column).square().mean(0) for column in zip(*rows, strict=True)]
    found = [importance.data for importance in plugin.importances[0].values()]
    # Avalanche sums them in float32.
    torch.testing.assert_close(found, [value.float() for value in expected])


def test_bad_methods(device, tasks):
    model = bs.convert(Classifier()).to(device)
    with pytest.raises(TypeError, match="must be a Replay, LwF"):
        PenaltyPlugin(EWCPlugin(1.0))
    plugin = PenaltyPlugin(bs.continual.EWC(copy.deepcopy(model)))
    with pytest.raises(ValueError, match="another model"):
        train(model, stream_of(tasks), [plugin], device)


@pytest.mark.cpu_only
def test_the_guide():
    assert run_page("avalanche.md")["replay"].penalty() > 0


@pytest.mark.cpu_only
def test_reference():
    assert_integration_is_documented(PenaltyPlugin)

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


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", ["EWC", "SI"])
@pytest.mark.parametrize("has_tasks", [False, True])
def test_heads_that_grow_or_are_added(device, name, has_tasks):
    model = ManyHeads() if has_tasks else Classifier()
    if not has_tasks:
        model.head = IncrementalClassifier(3)
    model, data = bs.convert(model).to(device), dataset(torch.arange(20) % 4)
    benchmark = nc_benchmark(
        data, data, 2, has_tasks, shuffle=False, class_ids_from_zero_in_each_exp=has_tasks
    )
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
    with pytest.raises(TypeError, match="must be an EWC, MAS or SI"):
        PenaltyPlugin(bs.continual.AGEM(model))
    plugin = PenaltyPlugin(bs.continual.EWC(copy.deepcopy(model)))
    with pytest.raises(ValueError, match="another model"):
        train(model, stream_of(tasks), [plugin], device)


@pytest.mark.cpu_only
def test_the_guide():
    assert run_page("avalanche.md")["ewc"].importance["rnn.weight_hh_l0"].any()


@pytest.mark.cpu_only
def test_reference():
    assert_integration_is_documented(PenaltyPlugin)

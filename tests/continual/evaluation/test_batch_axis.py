"""Steps are never taken for samples, whatever the sizes and whatever mixes the steps."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader

import backsweep as bs
from backsweep.continual import AGEM, fisher, mas
from tests.continual.models import fisher_by_loop
from tests.oracle import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:backsweep", "ignore:There is a performance drop")

WIDTH, CLASSES = 6, 2
MIXERS = {  # Each is a layer, and how to call it on [T, B, WIDTH].
    "ours": (lambda: bs.nn.GRU(WIDTH, WIDTH), lambda f, x: f(x)[0]),
    "torch's": (lambda: nn.LSTM(WIDTH, WIDTH), lambda f, x: f(x)[0]),
    "reversed": (lambda: nn.RNN(WIDTH, WIDTH), lambda f, x: f(x.flip(0))[0].flip(0)),
    "attention": (lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8), lambda f, x: f(x)),
    "frozen": (lambda: nn.GRU(WIDTH, WIDTH).requires_grad_(False), lambda f, x: f(x)[0]),
    "sum": (nn.Identity, lambda _, x: x.cumsum(0)),
}


class Net(nn.Module):
    def __init__(self, mixer, device, batch_first=False):
        super().__init__()
        self.table, self.head = nn.Embedding(9, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.mixer, self.call, self.turns = MIXERS[mixer][0](), MIXERS[mixer][1], batch_first
        self.to(device, torch.float64).eval()

    def forward(self, x):
        x = x if x.is_floating_point() else self.table(x)
        if self.turns:
            return self.head(self.call(self.mixer, x.transpose(0, 1))).transpose(0, 1)
        return self.head(self.call(self.mixer, x))


def batch_of(*shape, device, words=False):
    x = torch.randint(9, shape) if words else torch.randn(*shape, WIDTH).double()
    return x.to(device), torch.randint(CLASSES, shape, device=device)


@pytest.mark.parametrize("shape", [(5, 3), (3, 3), (2, 2), (4, 1)], ids=str)
@pytest.mark.parametrize("mixer", MIXERS)
def test_time_first_is_refused(mixer, shape, device):
    model = Net(mixer, device)
    for words in False, True:
        loader = [batch_of(*shape, device=device, words=words)]
        for measure in fisher, mas:
            with pytest.raises(ValueError, match="batch_dim=1"):
                measure(model, loader)
        with pytest.raises(ValueError, match="batch_dims="):
            AGEM(model).consolidate(loader)


@pytest.mark.parametrize("shape", [(3, 3), (3, 1), (1, 3)], ids=str)
@pytest.mark.parametrize("mixer", ["ours", "attention", "sum"])
def test_the_right_axis_passes(mixer, shape, device):
    model, (x, y) = Net(mixer, device), batch_of(*shape, device=device)
    expected = fisher_by_loop(model, model(x).transpose(0, 1), targets=y.T)
    assert_matches(fisher(model, [(x, y)], "empirical", batch_dim=1), expected)
    AGEM(model, batch_dims=(1, 1)).consolidate([(x, y)])
    model.turns, loader = True, [(x.transpose(0, 1), y.T)]
    assert_matches(fisher(model, loader, "empirical"), expected)
    AGEM(model).consolidate(loader)


def losses(output, target):
    return F.cross_entropy(output.movedim(-1, 1), target, reduction="none")


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize(
    "case",
    ["zeros", "one step", "dict", "turned", "packed", "gaussian", "function", "flat", "classes"],
)
def test_other_ways_to_be_time_first(case, size, device):
    model = Net("torch's", device)
    x, y = batch_of(1 if case == "one step" else 4, size, device=device)
    if case == "zeros":
        nn.init.zeros_(model.head.weight), x.zero_()
    packed = pack_padded_sequence(x, [len(x)] * size)
    batch, options = {
        "dict": ({"y": y, "x": x}, {"forward": lambda m, b: (m(b["x"]), b["y"])}),
        "turned": (x.transpose(0, 1), {"forward": lambda m, b: (m(b.transpose(0, 1)), y)}),
        "packed": (packed, {"forward": lambda m, b: (pad_packed_sequence(m.mixer(b)[0])[0], y)}),
        "gaussian": (x, {"forward": lambda m, b: (m(b)[..., 0], None), "likelihood": "gaussian"}),
        "function": ((x, y), {"likelihood": losses}),
        "flat": (x, {"forward": lambda m, b: (m(b).flatten(0, 1), y.flatten())}),
        "classes": (x, {"forward": lambda m, b: (m(b).transpose(1, 2), y)}),
    }.get(case, ((x, y), {}))
    with pytest.raises(ValueError, match="batch_dim=2" if case == "classes" else "batch_dim=1"):
        fisher(model, [batch], **options)


@pytest.mark.parametrize("saves", [3, 4])
def test_a_solution_is_time_first(saves, device):
    model = nn.Linear(2, 2, device=device)

    def forward(model, u0):
        times, solver = torch.linspace(0.5, 1, saves), bs.ode.Euler(0.5)
        return bs.ode.solve(lambda t, u: model(u), u0, (0, 1), saveat=times, solver=solver).ys, None

    with pytest.raises(ValueError, match="batch_dim=1"):
        fisher(model, [torch.randn(3, 2, device=device)], likelihood="gaussian", forward=forward)


def test_a_loaders_batch_size_tells_where_no_layer_mixes_steps(device):
    model, data = nn.Linear(WIDTH, CLASSES, device=device), torch.randn(7, 5, WIDTH)
    loader = DataLoader(data, 3, collate_fn=lambda rows: torch.stack(rows, 1))
    with pytest.raises(ValueError, match="batch_dim=1"):
        mas(model, loader)
    assert_matches(mas(model, loader, batch_dim=1), mas(model, DataLoader(data, 5)), 1e-5)


def test_a_loss_function_may_read_a_time_first_output(device):
    model, (x, y) = Net("ours", device), batch_of(3, 3, device=device)
    found = fisher(model, [(x, y)], likelihood=lambda *pair: losses(*pair).sum(0))
    assert_matches(found, fisher(model, [(x, y)], "empirical", batch_dim=1))


@pytest.mark.parametrize("head", [nn.Identity(), nn.Flatten()])
def test_coupled_samples_pass(head, device):
    norm = nn.BatchNorm2d(1, track_running_stats=False)
    model = nn.Sequential(nn.Conv2d(1, 1, 1), norm, head).to(device, torch.float64)
    x = torch.randn(3, 1, 3, 1).to(norm.weight)
    expected = fisher_by_loop(model, model(x), "gaussian")
    assert_matches(fisher(model, [x], likelihood="gaussian"), expected)


def test_a_named_axis_is_believed(device):
    model, (x, y) = Net("sum", device), batch_of(3, 4, device=device)
    expected = fisher_by_loop(model, model(x), targets=y)
    assert_matches(fisher(model, [(x, y)], "empirical", batch_dim=0), expected)


def test_the_test_leaves_no_trace(device):
    model, (x, y) = Net("sum", device, batch_first=True), batch_of(3, 3, device=device)
    nn.init.zeros_(model.head.weight)
    before, results = x.clone(), []
    for batch_dim in None, 0:
        torch.manual_seed(0)
        options = {"forward": lambda m, b: (m(F.dropout(b[0])), b[1]), "batch_dim": batch_dim}
        results.append(fisher(model, [(x, y)] * 2, "sampled", **options))
    assert_matches(*results, 0)
    assert torch.equal(x, before)
    assert not model.head.weight.any()

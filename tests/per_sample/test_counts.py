"""What a tape call costs a GPU: its launches, forward pass included, and its waits."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import backsweep as bs
from backsweep.per_sample.jacobian import _jacobian
from tests.models.parts import parts, per_row
from tests.per_sample.test_tape import QUANTITIES, take
from tests.strict_device import counted

pytestmark = pytest.mark.strict_only


def perceptron(depth, batch):
    model = nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(8, 8), nn.Tanh())))
    return model, model, torch.randn(batch, 8)


def convolutions(depth, batch):
    blocks = ((nn.Conv1d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Tanh()) for _ in range(depth))
    model = nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Linear(20, 8))
    return model, model, torch.randn(batch, 4, 5)


def transformer(depth, batch):
    layers = (nn.TransformerEncoderLayer(8, 2, 8, batch_first=True) for _ in range(depth))
    m = parts(table=nn.Embedding(20, 8), places=nn.Embedding(9, 8), body=nn.Sequential(*layers))

    def forward(words):
        return m.body(m.table(words) + m.places(torch.arange(3, device=words.device))).mean(1)

    return m, forward, torch.randint(20, (batch, 3))


def tagger(depth, batch):
    m = parts(table=nn.Embedding(20, 4), rnn=bs.nn.LSTM(4, 6, depth), head=nn.Linear(6, 8))
    return m, lambda words: m.head(m.rnn(m.table(words))[0][-1]), torch.randint(20, (5, batch))


def counts(case, depth, batch, device, spread=0):
    """Return the launches of an ordinary step, and the counts of each call of a tape."""
    model, forward, x = case(depth, batch)
    model, x, labels = model.to(device), x.to(device), torch.randint(8, (batch,)).to(device)
    weights = (torch.zeros(batch) if spread is None else torch.logspace(0, spread, batch)).to(
        device
    )

    def losses():
        values = F.cross_entropy(forward(x), labels, reduction="none")
        return values if spread == 0 else values * weights

    def taped(quantity):
        with counted() as found:
            with bs.record(model) as tape:
                values = losses()
            take(tape, quantity, values)
        return found

    taped("norms")  # Constants go to the device once.
    with counted() as step:
        losses().sum().backward()
    return step.launches, {quantity: taped(quantity) for quantity in QUANTITIES}


@pytest.mark.parametrize(
    ("case", "depth", "batch", "spread"),
    [
        (tagger, 1, 8, 0),
        (tagger, 1, 8, 4),
        (tagger, 1, 130, 0),
        (perceptron, 6, 8, 0),
        (perceptron, 6, 130, 4),
        (perceptron, 20, 130, 4),
        (convolutions, 2, 8, 4),
        (convolutions, 8, 8, 4),
        (transformer, 1, 130, 4),
        (transformer, 3, 8, 0),
    ],
)
def test_three_waits_and_five_steps_of_launches(case, depth, batch, spread, device):
    step, calls = counts(case, depth, batch, device, spread)
    for quantity, found in calls.items():
        assert found.waits.total() <= 3, (quantity, found.waits)
        assert found.launches <= 5 * step, (quantity, found.launches, step)


@pytest.mark.parametrize("spread", [-14, None], ids=["well fitted", "all zero"])
@pytest.mark.parametrize(("case", "depth"), [(perceptron, 6), (transformer, 2)])
def test_three_waits_with_little_or_no_gradient(case, depth, spread, device):
    for quantity, found in counts(case, depth, 8, device, spread)[1].items():
        assert found.waits.total() <= 3, (quantity, found.waits)


@pytest.mark.parametrize(("case", "depth"), [(perceptron, 6), (perceptron, 12), (transformer, 2)])
def test_gradients_too_large_to_write_out(case, depth, device, monkeypatch):
    monkeypatch.setattr(_jacobian, "tile_size", lambda device: 400)
    step, calls = counts(case, depth, 8, device, spread=4)
    for quantity, found in calls.items():
        assert found.waits.total() <= 3, (quantity, found.waits)
        assert found.launches <= 5 * step, (quantity, found.launches, step)


def test_stacked_layers_beside_a_step_on_the_same_sweeps(device):
    """The stand-in for cuDNN takes one launch for a whole stack, which cuDNN does not."""
    with bs.backend("triton"):
        step, calls = counts(tagger, 4, 8, device)
    for quantity, found in calls.items():
        assert found.waits.total() <= 3, (quantity, found.waits)
        assert found.launches <= 5 * step, (quantity, found.launches, step)


def test_packed_rows_tied_weights_and_a_bound_for_each_parameter(device):
    m = parts(table=nn.Embedding(9, 4, padding_idx=0), rnn=bs.nn.GRU(4, 2, bidirectional=True))
    words, lengths = torch.randint(9, (5, 3)).to(device), torch.tensor([5, 3, 2])
    with bs.record(m.to(device)) as tape:
        packed = nn.utils.rnn.pack_padded_sequence(m.table(words), lengths)
        losses = per_row(m.rnn(packed)[1].transpose(0, 1).flatten(1) @ m.table.weight.T)
    with counted() as found:
        tape.clipped_sum(losses, [1.0] * 9)
    assert found.waits.total() <= 3, found.waits

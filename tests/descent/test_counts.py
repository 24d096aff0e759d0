"""What a GPU pays for a weighting, and for a whole step: launches, and waits for the device."""

import pytest
import torch
from torch import nn

import backsweep as bs
from backsweep.descent import IMTLG, MGDA, CAGrad, DualProj, Mean, PCGrad, UPGrad, backward
from tests.models.parts import parts, per_row
from tests.strict_device import counted

pytestmark = pytest.mark.strict_only


def counts_of(weighting, count, width, device):
    rows = torch.randn(count, width, device=device)
    gramian = rows @ rows.T
    with counted() as counts:
        weights = weighting(gramian)
    assert (weights.device, weights.dtype) == (device, gramian.dtype)
    return counts


@pytest.mark.parametrize("kind", [UPGrad, DualProj, MGDA, CAGrad, PCGrad, IMTLG])
@pytest.mark.parametrize("count", [2, 64])
def test_a_small_gramian_takes_one_transfer_each_way(kind, count, device):
    counts = counts_of(kind(), count, 20, device)
    assert (counts.launches, counts.waits.total()) == (2, 1)


def test_preferences_on_the_device_cost_no_wait(device):
    assert counts_of(UPGrad(torch.ones(3, device=device)), 3, 5, device).waits.total() == 1


@pytest.mark.parametrize(
    ("kind", "count", "width", "waits", "launches"),
    [
        (UPGrad, 256, 512, 3, 700),
        (UPGrad, 256, 30, 3, 700),
        (UPGrad, 112, 56, 5, 10_000),  # the worst rank
        (DualProj, 520, 1000, 3, 1200),
        (MGDA, 520, 1000, 3, 1200),
        (CAGrad, 256, 512, 1, 2),
        (PCGrad, 256, 512, 2, 2000),
        (IMTLG, 256, 512, 1, 2),
        (Mean, 256, 512, 1, 10),
    ],
)
def test_a_large_gramian(kind, count, width, waits, launches, device):
    counts = counts_of(kind(), count, width, device)
    assert counts.waits.total() <= waits
    assert counts.launches <= launches


@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True}], ids=str)
def test_losses_on_the_vendor_route_cost_the_same_however_many(options, device):
    rnn = bs.convert(nn.LSTM(2, 3, **options))
    model = parts(rnn=rnn, head=nn.Linear(3 + 3 * rnn.bidirectional, 2)).to(device)
    found = []
    for batch, steps in (4, 3), (16, 9):
        losses = per_row(model.head(model.rnn(torch.randn(steps, batch, 2, device=device))[0]), 1)
        with counted() as counts:
            backward(losses, model.parameters(), UPGrad())
        model.zero_grad()
        assert counts.waits.total() <= 3  # the losses, the Gramian's range, and the Gramian
        found.append(counts.launches)
    assert found[0] == found[1] <= (200 if options else 100)

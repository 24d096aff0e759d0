"""Reductions are as accurate as the written-out gradients, however their parts cancel."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import backsweep as bs
from backsweep.per_sample.jacobian import _jacobian
from tests.models.parts import as_matrix, jacobian_by_loop, parts

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


@pytest.fixture(autouse=True)
def factored(monkeypatch):
    """A GPU would write out gradients as small as these."""
    monkeypatch.setattr(_jacobian, "tile_size", lambda device: 400)


def through_a_table(m, x):
    """The table's two uses cancel, since a lookup is a product with a one-hot row."""
    words = x[:, 0].argmax(1)
    return m.table(words), F.one_hot(words, 24).to(x) @ m.table.weight


LAYERS = {
    "linear": (lambda: nn.Linear(24, 24), (24,)),
    "few tokens": (lambda: nn.Linear(24, 24), (3, 24)),
    "many tokens": (lambda: nn.Linear(24, 24), (20, 24)),
    "short sweep": (lambda: bs.nn.GRU(24, 24, batch_first=True), (2, 24)),
    "long sweep": (lambda: bs.nn.LSTM(6, 6, batch_first=True), (12, 6)),
    "convolution": (lambda: nn.Conv1d(3, 4, 3), (3, 9)),
    "transposed": (lambda: nn.ConvTranspose1d(3, 4, 3), (3, 9)),
    "parametrised": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(24, 24)), (24,)),
    "tied": (lambda: parts(table=nn.Embedding(24, 24)), (1, 24)),
}


def siamese(case, gap, dtype, device, one_call=False):
    """Return a model, its tape and its losses. Only the even samples cancel."""
    make, shape = LAYERS[case]
    model, a = make().to(device, dtype), torch.randn(6, *shape).to(device, dtype)
    gaps = torch.tensor([gap, 1.0] * 3).to(a).view(-1, *[1] * len(shape))
    b = a + gaps * torch.randn_like(a)

    def run(x):
        return model(x)[0] if "sweep" in case else model(x)

    with bs.record(model) as tape:
        if case == "tied":
            left, right = through_a_table(model, a)
            right = right * (1 + gaps[:, 0])
        else:
            left, right = run(torch.cat([a, b])).chunk(2) if one_call else (run(a), run(b))
        losses = ((left - right) * torch.randn_like(left)).flatten(1).sum(1)
    return model, tape, losses


@pytest.mark.parametrize(
    ("dtype", "gap"),
    [(torch.float32, 1e-2), (torch.float32, 3e-4), (torch.float64, 1e-9), (torch.bfloat16, 3e-2)],
)
@pytest.mark.parametrize("case", LAYERS)
def test_reductions_agree_with_the_written_out_gradients(case, dtype, gap, device):
    model, tape, losses = siamese(case, gap, dtype, device, one_call=gap == 3e-4)
    rows = as_matrix(tape.gradients(losses).values()).double()
    rounding = 4 * torch.finfo(dtype).eps / gap
    expected = as_matrix(jacobian_by_loop(losses, list(model.parameters())))
    norms = expected.norm(dim=1)
    assert ((rows - expected).norm(dim=1) <= rounding * norms).all()
    assert ((tape.norms(losses) / norms - 1).abs() <= rounding).all()
    assert (
        (tape.gramian(losses) - expected @ expected.T) / norms / norms[:, None]
    ).abs().max() <= (2 * rounding)
    moments = torch.cat([each.flatten() for each in tape.second_moment(losses[::2]).values()])
    assert (moments - expected[::2].square().mean(0)).norm() <= 2 * rounding * moments.norm()


@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-6, 0])
@pytest.mark.parametrize("case", LAYERS)
def test_no_sample_exceeds_the_bound(case, gap, device):
    _, tape, losses = siamese(case, gap, torch.float32, device)
    only = torch.eye(len(losses), device=device)[2]
    sums, norms = tape.clipped_sum(losses * only * 1e6, 1e-4, return_norms=True)
    size = torch.cat([each.flatten() for each in sums.values()]).double().norm().item()
    assert size == pytest.approx(min(1e-4, norms[2].item()), rel=1e-5)


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize(("size", "slope"), [(1e18, 1e-24), (1e25, 1e-25), (1e-24, 1e18)])
def test_factors_whose_squares_leave_the_range(size, slope, tokens, device):
    """One sample's input is huge and its cotangent tiny, or the reverse."""
    model, x = nn.Linear(9, 9, bias=False, device=device), torch.randn(4, tokens, 9, device=device)
    cotangent = torch.randn_like(x)
    x[0] *= size
    cotangent[0] *= slope
    with bs.record(model) as tape:
        losses = (model(x) * cotangent).sum((1, 2))
    rows = (cotangent.double().mT @ x.double()).flatten(1)
    for actual, expected in [
        (tape.norms(losses), rows.norm(dim=1)),
        (tape.gramian(losses).diagonal(), rows.square().sum(1)),
        (tape.second_moment(losses)["weight"].flatten(), rows.square().mean(0)),
    ]:
        torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=0)
    total = tape.clipped_sum(losses, 1e-8)["weight"].flatten().double()
    torch.testing.assert_close(total * 1e8, F.normalize(rows).sum(0), rtol=0, atol=1e-6)

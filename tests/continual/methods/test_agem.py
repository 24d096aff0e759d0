"""A-GEM and its memory."""

from collections import UserDict

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import backsweep as bs
from backsweep.continual import AGEM
from tests.continual.models import Tagger, batches, flat
from tests.models.parts import grads
from tests.oracle import assert_matches


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("sign", [1, -1])
def test_projection_with_sequences_of_several_lengths(sign, sparse, device):
    model = Tagger(pooled=True).to(device, torch.float64)
    model.table.sparse = sparse
    loader = [(torch.randint(7, (n, n)), torch.randint(3, (n,))) for n in (3, 2, 4)]
    agem = AGEM(model)
    agem.consolidate(loader[:2])
    agem.consolidate(loader[2:])
    losses = torch.cat(
        [
            F.cross_entropy(model(x.to(device), True), y.to(device), reduction="none")
            for x, y in loader
        ]
    )
    reference = flat(
        torch.autograd.grad(losses.mean(), list(model.parameters()), retain_graph=True)
    )
    (sign * losses[1:].sum()).backward()
    model.head.bias.grad = None
    before = flat([*grads(model)[:-1], model.head.bias.detach() * 0])
    assert agem.project() == (sign < 0)
    if sign < 0:
        expected = before - (before @ reference) / (reference @ reference) * reference
        assert_matches(flat(grads(model)), expected)
    else:
        assert_matches(flat(grads(model)[:-1]), before[:-3], 0)
    assert model.training


def test_every_sample_is_equally_likely(device):
    model, counts = nn.Linear(1, 2).to(device), torch.zeros(20)
    loader = batches(torch.arange(20.0)[:, None], torch.zeros(20).long(), size=7)
    for _ in range(300):
        agem = AGEM(model, capacity=5)
        agem.consolidate(loader[:1])
        agem.consolidate(loader[1:])
        kept = [int(x) for _, (x, _) in agem.state_dict()["rows"]]
        assert len(set(kept)) == len(agem) == 5
        counts[kept] += 1
    assert (counts - 75).abs().max() < 30  # four deviations


def test_time_first_batches_in_a_dict_and_live_state(device):
    model = nn.Sequential(bs.nn.Stateful(bs.nn.GRU(2, 3))).to(device, torch.float64)
    x, y = torch.randn(4, 5, 2).double(), torch.randn(5, 3).double()

    def forward(model, batch):
        return model(batch["x"].to(device))[-1], batch["y"]

    agem = AGEM(model, likelihood="gaussian", forward=forward, batch_dims=(1, 0))
    agem.consolidate([{"x": x, "y": y}])
    (y.to(device) - model(x.to(device))[-1]).square().sum().neg().backward()
    state = model[0].state
    assert agem.project()
    assert flat(grads(model)).abs().max() < 1e-12
    assert model[0].state is state


def test_replayed_batches_keep_their_extras_and_never_mix_tasks(device):
    model, seen = nn.Linear(1, 2).to(device), []

    def forward(model, batch):
        seen.append(batch)
        return model(batch["x"].to(device)), batch["y"]

    agem = AGEM(model, forward=forward)
    for task in range(2):
        x, names = torch.arange(3.0).view(3, 1) + 3 * task, [str(3 * task + i) for i in range(3)]
        with torch.inference_mode():
            batch = {"names": names, "y": torch.full((3,), task), "split": "train", "extra": None}
            agem.consolidate(UserDict(batch, x=x + 0) for _ in range(1))
    seen.clear()
    model(x.to(device)).sum().backward()
    agem.project()
    assert sorted(batch["y"].tolist() for batch in seen) == [[0] * 3, [1] * 3]
    for batch in seen:
        assert (batch["names"], batch["split"]) == ([str(int(x)) for x in batch["x"]], "train")


def test_no_memory_and_an_overflow_change_nothing(device):
    model, x = nn.Linear(1, 2).to(device), torch.ones(1, 1, device=device)
    agem = AGEM(model)
    with pytest.raises(RuntimeError, match="after backward"):
        agem.project()
    (model(x)[0, 0] * torch.inf).backward()
    assert not agem.project()
    agem.consolidate([(x, torch.tensor([0]))])
    assert not agem.project()
    assert model.bias.grad.tolist() == [torch.inf, 0]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (None, "empty"),
        ((torch.ones(3, 1), torch.ones(2).long()), "batch_dims="),
        ((torch.ones(1, 1), torch.tensor([2])), "out of range"),
        ((torch.full((1, 1), torch.nan), torch.tensor([0])), "not finite"),
        ((torch.ones(1, 1), object()), "holds a object"),
    ],
)
def test_a_bad_batch_leaves_the_memory(batch, message, device):
    agem, good = AGEM(nn.Linear(1, 2).to(device), 2), (torch.randn(9, 1), torch.ones(9).long())
    agem.consolidate([good])
    before = agem.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        agem.consolidate([good, batch] if batch else [])
    for entry in "rows", "seen", "generator":
        assert_matches(agem.state_dict()[entry], before[entry], 0)

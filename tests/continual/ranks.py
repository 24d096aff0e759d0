"""What each of two ranks runs. A scenario asserts that it gets what one process would."""

import copy

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import backsweep as bs
from backsweep.continual import AGEM, EWC, GEM, LwF, Replay, fisher, mas
from tests.continual.models import (
    Tagger,
    batches,
    drift,
    fisher_by_loop,
    flat,
    gradients,
    mean_by_loop,
    mse,
    nearest_in_cone,
)
from tests.models.parts import grads
from tests.oracle import assert_matches
from tests.ranks import Scenarios

scenario = Scenarios()


def start(sizes, device):
    """Return the model, all the data, and this rank's loader."""
    torch.manual_seed(0)
    model = Tagger(pooled=True).to(device, torch.float64)
    model.spare = nn.Buffer(torch.zeros(1, device=device))  # DDP would broadcast it at each call.
    data = (
        torch.randint(7, (sum(sizes), 3), device=device),
        torch.arange(sum(sizes), device=device) % 3,
    )
    shard = [tensor.split(sizes)[dist.get_rank()] for tensor in data]
    return model, data, batches(*shard, size=2) if len(shard[0]) else []


@scenario(uneven=([5, 2],), empty=([0, 3],))
def importance(sizes, device):
    model, (words, labels), loader = start(sizes, device)
    outputs = model(words, oracle=True)
    assert_matches(
        fisher(model, loader, "empirical"), fisher_by_loop(model, outputs, targets=labels)
    )
    expected = mean_by_loop(model, ((row.square().sum(), 1) for row in outputs), len(words), 1)
    assert_matches(mas(model, loader), expected)
    ewc = EWC(DistributedDataParallel(model))
    ewc.consolidate(loader)
    assert_matches(ewc.importance, fisher_by_loop(model, model(words, oracle=True)))


@scenario()
def cap_and_one_rank_alone(device):
    model, (words, _), _ = start([3, 3], device)
    outputs, mine = model(words, oracle=True), slice(dist.get_rank(), None, 2)
    for cap in 1, 2, 9:
        expected = fisher_by_loop(model, outputs[: 2 * cap])
        assert_matches(fisher(model, [words[mine]], max_samples=cap), expected)
    alone = fisher(model, [words[mine]], distributed=False)
    assert_matches(alone, fisher_by_loop(model, outputs[mine]))


@scenario()
def an_error_on_one_rank(device):
    model, (words, labels), _ = start([2, 2], device)
    with pytest.raises((ValueError, RuntimeError), match="out of range"):
        fisher(model, [(words, labels + 3 * dist.get_rank())])
    with pytest.raises(ValueError, match="empty"):
        fisher(model, [])


@scenario(uneven=([4, 1],), empty=([0, 3],))
def projection(sizes, device):
    model, (words, labels), loader = start(sizes, device)
    agem = AGEM(DistributedDataParallel(model))
    if loader:
        agem.consolidate(loader)
    F.cross_entropy(model(words, oracle=True), labels).neg().backward()
    assert agem.project()
    assert_matches(grads(model), [torch.zeros_like(p) for p in model.parameters()])


@scenario(uneven=([4, 1],), empty=([0, 3],))
def replay_under_ddp(sizes, device):
    model, (words, labels), loader = start(sizes, device)
    wrapped = DistributedDataParallel(model.eval())
    replay = Replay(wrapped, distill=0.5)
    replay.consolidate(loader)
    before = model(words, oracle=True).detach()
    drift(model)
    (wrapped(words[:2]).square().mean() + replay.penalty()).backward()
    now = model(words, oracle=True)
    expected = now[:2].square().mean() + F.cross_entropy(now, labels) + mse(now, before) / 2
    assert_matches(grads(model), gradients(expected, model)[1:])


@scenario()
def a_head_for_each_task(device):
    """As the manual has it: every parameter is in every step's graph."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 6), nn.Unflatten(1, (2, 3))).to(device, torch.float64)
    model.spare = nn.Parameter(model[0].bias.detach().clone())  # Only the penalty reads it,
    model.unused = nn.Parameter(model[0].bias.detach().clone())  # and nothing reads this.
    x, y = torch.randn(4, 2).to(device, torch.float64), torch.arange(4, device=device) % 3
    wrapped = DistributedDataParallel(model)
    replay = Replay(wrapped, forward=lambda m, b: (m(b[0].to(device))[:, 0] + m.spare[:3], b[1]))
    replay.consolidate([(x[dist.get_rank() :: 2], y[dist.get_rank() :: 2])])
    for _ in range(2):
        model.zero_grad()
        loss = F.cross_entropy(wrapped(x)[:, 1], y) + replay.penalty()
        (loss + sum(0 * p.sum() for p in model.parameters())).backward()
    old = F.cross_entropy(model(x)[:, 0] + model.spare[:3], y)
    assert_matches(grads(model), gradients(F.cross_entropy(model(x)[:, 1], y) + old, model)[1:])


@scenario()
def one_memory_and_other_draws_on_each_rank(device):
    rank, seen = dist.get_rank(), []
    torch.manual_seed(rank)
    replay = Replay(model := nn.Linear(1, 2).to(device), capacity=6, batch_size=3)
    for task in range(2):
        x = torch.arange(5.0 + rank).view(-1, 1) + 100 * rank + 10 * task
        replay.consolidate([(x, torch.zeros(len(x)).long())])
    with pytest.raises((ValueError, RuntimeError), match="out of range"):
        replay.consolidate([(x, torch.full((len(x),), 2 * rank))])
    model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].view(-1).tolist()))
    replay.penalty()
    dist.all_gather_object(draws := [None, None], seen)
    kept = [float(x) for _, (x, _) in replay.state_dict()["rows"]]
    assert sorted(draws[0] + draws[1]) == sorted(set(kept))
    assert replay.state_dict()["seen"] == 22


@scenario(uneven=([4, 1],), empty=([0, 3],))
def a_constraint_for_each_task(sizes, device):
    model, (words, labels), loader = start(sizes, device)
    gem, lone = GEM(DistributedDataParallel(model)), (words[:1].flip(1), labels[:1] + 1)
    gem.consolidate(loader)
    gem.consolidate([] if dist.get_rank() else [lone])
    losses = [F.cross_entropy(model(x, oracle=True), y) for x, y in ((words, labels), lone)]
    references = torch.stack([flat(gradients(loss, model)[1:]) for loss in losses])
    (model.table.weight.sum() - sum(losses)).backward()
    expected = nearest_in_cone(flat(grads(model)), references)
    assert gem.project()
    assert_matches(flat(grads(model)).cpu(), expected, 1e-9)


@scenario()
def distillation_under_ddp(device):
    model, (words, _), _ = start([2, 2], device)
    wrapped, mine = DistributedDataParallel(model.eval()), words[dist.get_rank() :: 2]
    lwf, before = LwF(wrapped, likelihood="gaussian"), model(words, oracle=True).detach()
    lwf.consolidate()
    drift(model)
    (wrapped(mine).mean() + lwf.penalty(mine)).backward()
    now = model(words, oracle=True)
    assert_matches(grads(model), gradients(now.mean() + mse(now, before), model)[1:])


@scenario()
def stateful_under_ddp(device):
    torch.manual_seed(0)
    model = bs.nn.Stateful(bs.nn.GRU(2, 3), learn_initial=True).to(device, torch.float64)
    twin, wrapped = copy.deepcopy(model), DistributedDataParallel(model)
    for chunk in torch.randn(6, 4, 2).to(device, torch.float64).split(2):
        wrapped(chunk[:, dist.get_rank() :: 2]).square().mean().backward()
        twin(chunk).square().mean().backward()
        assert_matches(grads(model), grads(twin))


if __name__ == "__main__":
    scenario.main()

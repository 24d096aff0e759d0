"""What each of two ranks runs. A scenario asserts that it gets what one process would."""

import copy

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import backsweep as bs
from backsweep.continual import AGEM, EWC, fisher, mas
from tests.continual.models import Tagger, batches, fisher_by_loop, mean_by_loop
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
    nn.functional.cross_entropy(model(words, oracle=True), labels).neg().backward()
    assert agem.project()
    assert_matches(grads(model), [torch.zeros_like(p) for p in model.parameters()])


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

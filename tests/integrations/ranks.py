"""What each of two ranks runs: an epoch under DDP or FSDP2, against one process's loop."""

import copy

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import backsweep as bs
from tests.oracle import assert_matches, loop, make_layer
from tests.ranks import Scenarios

scenario = Scenarios()

# Each rank's share of each batch. The last is short, and uneven.
EPOCH = [4, 4], [4, 4], [2, 1]


class Tagger(nn.Module):
    def __init__(self, cell, device):
        super().__init__()
        self.rnn = make_layer(cell, 2, 5, num_layers=2, bidirectional=True, device=device)
        self.head = nn.Linear(2 * (self.rnn.proj_size or 5), 3, device=device, dtype=torch.float64)

    def forward(self, x, lengths, oracle=False):
        y = loop(self.rnn, x, None, lengths)[0] if oracle else self.rnn(x, lengths=lengths)[0]
        return self.head(y)


class Stream(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.rnn = bs.nn.Stateful(make_layer("gru", 2, 5, device=device), learn_initial=True)

    def forward(self, x, lengths, oracle=False):
        if oracle:
            start = self.rnn.initial_0.unsqueeze(1).expand(-1, x.shape[1], -1)
            return loop(self.rnn.layer, x, [start], lengths)[0]
        bs.reset(self)
        return self.rnn(x, lengths=lengths)


def sharded(model, device):
    mesh = init_device_mesh(device.type, (2,))
    fully_shard(model.rnn, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def replicated(model, device):
    return DistributedDataParallel(model)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(model, wrap, device):
    twin, wrapped = copy.deepcopy(model), wrap(model, device)
    optimisers = [torch.optim.SGD(each.parameters(), 0.1) for each in (wrapped, twin)]
    for steps, shares in enumerate(EPOCH, 3):
        x = torch.randn(steps, sum(shares), 2, dtype=torch.float64, device=device)
        lengths = torch.randint(1, steps + 1, (sum(shares),), device=device)
        own = x.split(shares, 1)[dist.get_rank()], lengths.split(shares)[dist.get_rank()]
        (wrapped(*own).square().sum() * 2 / sum(shares)).backward()
        (twin(x, lengths, oracle=True).square().sum() / sum(shares)).backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        assert_matches([whole(p) for p in model.parameters()], list(twin.parameters()))


@scenario(
    **{
        f"{cell} {wrap.__name__}": (cell, wrap)
        for cell in ("lstm", "projected", "gru", "tanh")
        for wrap in (replicated, sharded)
    }
)
def layers(cell, wrap, device):
    torch.manual_seed(0)
    train(Tagger(cell, device), wrap, device)


@scenario(replicated=[replicated], sharded=[sharded])
def learned_initial_state(wrap, device):
    torch.manual_seed(0)
    train(Stream(device), wrap, device)


@scenario()
def sharded_in_eval_mode(device):
    torch.manual_seed(0)
    train(Tagger("lstm", device).eval(), sharded, device)


@scenario()
def a_step_outside_the_sharded_forward(device):
    rnn, x = sharded(Stream(device), device).rnn, torch.ones(3, 2, device=device).double()
    for mode in torch.no_grad, torch.enable_grad:
        with mode(), pytest.raises(TypeError, match="register_fsdp_forward_method"):
            rnn.step(x)


@scenario()
def a_registered_step(device):
    torch.manual_seed(0)
    model, x = Stream(device), torch.randn(4, 3, 2, device=device).double()
    expected = model(x, None, oracle=True).detach()
    rnn = fully_shard(model.rnn, mesh=init_device_mesh(device.type, (2,)))
    torch.distributed.fsdp.register_fsdp_forward_method(rnn, "step")
    with torch.no_grad():
        assert_matches(torch.stack([rnn.step(x_t) for x_t in x]), expected)


if __name__ == "__main__":
    scenario.main()

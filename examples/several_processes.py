"""Per-sample UPGrad under DDP: torchrun --nproc-per-node 2 examples/several_processes.py"""

import torch
import torch.distributed.nn  # If first imported later, it keeps the group alive into the exit.
from economy import SERIES, TRAINING_QUARTERS, quarters
from torch import Tensor, nn
from torch import distributed as dist

import backsweep as bs


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn = bs.nn.GRU(len(SERIES), 16, batch_first=True)
        self.head = nn.Linear(16, len(SERIES))

    def forward(self, past: Tensor) -> Tensor:
        return self.head(self.rnn(past)[0][:, -1])


def train() -> None:
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Forecaster())
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    windows = quarters()[:TRAINING_QUARTERS].unfold(0, 9, 1).mT

    for batch in windows.split(25) * 5:  # The shards are uneven, and the last batch is short.
        shard = batch[dist.get_rank() :: dist.get_world_size()]
        with bs.record(model) as tape:
            losses = (model(shard[:, :-1]) - shard[:, -1]).square().mean(1)
        optimiser.zero_grad()
        bs.descent.backward(losses, model.parameters(), bs.descent.UPGrad(), tape=tape)
        optimiser.step()

    if dist.get_rank() == 0:  # The same for any number of processes.
        error = nn.functional.mse_loss(model.module(windows[:, :-1]), windows[:, -1])
        print(f"mean squared error: {error.item():.4f}")


def main() -> None:
    dist.init_process_group("gloo")
    train()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""An LSTM reads digits a row at a time, and learns three orders of their pixels in turn."""

import argparse
from pathlib import Path

import torch
from digits import TRAINING, Reader, learn, read_digits
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import backsweep as bs
from backsweep.continual import AGEM, EWC, MAS, SI, AccuracyMatrix

TASKS = 3
METHODS = {
    "plain": lambda model: None,
    "EWC": lambda model: EWC(model, strength=100, kind="sampled"),
    "online EWC": lambda model: EWC(model, strength=100, decay=0.9, kind="sampled"),
    "MAS": lambda model: MAS(model, strength=0.03),
    "SI": lambda model: SI(model, strength=3),
    "A-GEM": lambda model: AGEM(model, capacity=500, batch_size=64),
}


def make_tasks(pixels: Tensor, labels: Tensor) -> tuple[list[DataLoader], list[DataLoader]]:
    """Return the training and the test loaders. The first task has the pixels in order."""
    orders = [torch.arange(784), *(torch.randperm(784) for _ in range(TASKS - 1))]
    training, test = (
        [
            DataLoader(TensorDataset(pixels[rows][:, o].view(-1, 28, 28), labels[rows]), 64, True)
            for o in orders
        ]
        for rows in torch.randperm(len(labels)).tensor_split([TRAINING])
    )
    return training, test


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--epochs", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("permuted_mnist.png"))
    options = parser.parse_args()

    digits, figure = read_digits(), Figure((9, 6), layout="constrained")
    print(f"{'':12}{'seeds':>20}{'forgetting':>12}{'forward':>10}{'accuracy':>10}")
    for place, name in enumerate(options.methods, 1):
        runs = []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            tasks, model = make_tasks(*digits), Reader(bs.nn.LSTM(28, 128, batch_first=True))
            runs.append(learn(model, METHODS[name](model), *tasks, options.epochs))
        baseline = torch.tensor([run.baseline for run in runs]).mean(0)
        mean = AccuracyMatrix(torch.stack([run.values for run in runs]).mean(0), baseline)
        seeds = " ".join(f"{run.average_accuracy():.2f}" for run in runs)
        scores = f"{mean.forgetting():12.2f}{mean.forward_transfer():10.2f}"
        print(f"{name:12}{seeds:>20}{scores}{mean.average_accuracy():10.3f}", flush=True)
        mean.plot(figure.add_subplot(2, 3, place, title=f"{name}: {mean.average_accuracy():.2f}"))
    figure.savefig(options.plot, dpi=90)


if __name__ == "__main__":
    main()

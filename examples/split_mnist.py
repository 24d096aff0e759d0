"""A GRU learns MNIST's digits two at a time, and must then tell all ten apart.

Nothing says which pair a test image is from: this is class-incremental learning.
"""

import argparse
from pathlib import Path

import torch
from digits import TRAINING, Reader, learn, read_digits
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import backsweep as bs
from backsweep.continual import AGEM, EWC, GEM, SI, AccuracyMatrix, LwF, Replay

TASKS, MEMORY = 5, 200
METHODS = {
    "plain": lambda model: None,
    "EWC": lambda model: EWC(model, kind="sampled"),
    "SI": lambda model: SI(model),
    "LwF": lambda model: LwF(model),
    "A-GEM": lambda model: AGEM(model, MEMORY, batch_size=64),
    "GEM": lambda model: GEM(model, MEMORY, batch_size=32),
    "Replay": lambda model: Replay(model, MEMORY),
    "DER++": lambda model: Replay(model, MEMORY, distill=0.5),
}


def make_tasks(pixels: Tensor, labels: Tensor) -> tuple[list[DataLoader], list[DataLoader]]:
    """Return the training and the test loaders, for 0 and 1, for 2 and 3, and so on."""

    def loader(rows: Tensor) -> DataLoader:
        return DataLoader(TensorDataset(pixels[rows].view(-1, 28, 28), labels[rows]), 32, True)

    training, test = (
        [loader(rows[labels[rows] // 2 == task]) for task in range(TASKS)]
        for rows in torch.randperm(len(labels)).tensor_split([TRAINING])
    )
    return training, test


def so_far(matrix: AccuracyMatrix) -> Tensor:
    """Return the mean accuracy on the tasks trained so far, after each task."""
    return matrix.values.tril().sum(1) / torch.arange(1, TASKS + 1)


def plot(curves: dict[str, Tensor], path: Path) -> None:
    figure = Figure((7, 4), layout="constrained")
    axes, digits = figure.add_subplot(), range(2, 2 * TASKS + 1, 2)
    for name, runs in reversed(curves.items()):
        label = f"{name}: {runs[:, -1].mean():.2f}"
        (line,) = axes.plot(digits, runs.mean(0), marker="o", label=label)
        axes.fill_between(digits, runs.amin(0), runs.amax(0), color=line.get_color(), alpha=0.15)
    axes.set(xlabel="digits learned", ylabel="accuracy on those", xticks=digits, ylim=(0, 1.02))
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("split_mnist.png"))
    options = parser.parse_args()

    digits, curves = read_digits(), {}
    print(f"{'':8}{'seeds':>20}{'forgetting':>12}{'accuracy':>10}")
    for name in options.methods:
        runs = []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            tasks, model = make_tasks(*digits), Reader(bs.nn.GRU(28, 128, batch_first=True))
            runs.append(learn(model, METHODS[name](model), *tasks, options.epochs))
        curves[name] = torch.stack([so_far(run) for run in runs])
        seeds = " ".join(f"{run.average_accuracy():.2f}" for run in runs)
        forgetting = sum(run.forgetting() for run in runs) / len(runs)
        accuracy = curves[name][:, -1].mean()
        print(f"{name:8}{seeds:>20}{forgetting:12.2f}{accuracy:10.3f}", flush=True)
    plot(curves, options.plot)


if __name__ == "__main__":
    main()

"""Forecast six economic series with one GRU, by UPGrad and by the mean of the losses."""

import argparse
from pathlib import Path

import torch
from economy import SERIES, TRAINING_QUARTERS, quarters
from matplotlib.figure import Figure
from torch import Tensor, nn

import backsweep as bs

WINDOW, HIDDEN = 8, 16
WEIGHTINGS = {"mean": bs.descent.Mean(), "UPGrad": bs.descent.UPGrad()}


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = bs.nn.GRU(len(SERIES), HIDDEN, batch_first=True)
        self.heads = nn.ModuleList(nn.Linear(HIDDEN, 1) for _ in SERIES)

    def forward(self, windows: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return each series' error on the last quarter of `windows`, and the shared features."""
        features = self.trunk(windows[:, :-1])[0][:, -1]
        pairs = zip(self.heads, windows[:, -1].split(1, 1), strict=True)
        return [nn.functional.mse_loss(head(features), y) for head, y in pairs], features


def train(name: str, training: Tensor, held_out: Tensor, steps: int) -> Tensor:
    """Return [steps, 4, series].

    The four are the training loss, the held-out loss, the cosine of the series' gradient with the
    update, and its least cosine with another series' gradient.
    """
    model, history, cosines = Forecaster(), [], []
    optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)

    def weighting(gramian: Tensor) -> Tensor:  # Any function will do, so this one can look on.
        weights = WEIGHTINGS[name](gramian)
        products, norms = gramian @ weights, gramian.diagonal().sqrt()
        with_update = products / norms / (weights @ products).sqrt()
        cosines[:] = with_update, (gramian / norms.outer(norms)).amin(1)
        return weights

    for _ in range(steps):
        optimiser.zero_grad()
        losses, features = model(training)
        bs.descent.backward(losses, model.trunk.parameters(), weighting, features=features)
        with torch.no_grad():
            rows = torch.stack(losses), torch.stack(model(held_out)[0]), *cosines
            history.append(torch.stack(rows))
        optimiser.step()
    return torch.stack(history)


def report(runs: dict[str, Tensor], held_out: Tensor) -> None:
    print(f"{'':24}", *(f"{name:>13}" for name in (*SERIES, "all")))
    rows = {"held out, constant": held_out[:, -1].square().mean(0)}
    for name, run in runs.items():
        training, errors = run.mean(0)[:, :2].unbind(1)
        rows[f"training, last, {name}"], rows[f"held out, last, {name}"] = training[-1], errors[-1]
        rows[f"held out, best, {name}"] = errors[errors.mean(1).argmin()]
        opposed = (run[:, :, 2:] < -1e-3).float().mean((0, 1))
        rows[f"update opposes, {name}"], rows[f"series opposes, {name}"] = opposed
    for label, values in sorted(rows.items()):
        print(f"{label:24}", *(f"{value:13.3f}" for value in (*values, values.mean())))


def plot(runs: dict[str, Tensor], path: Path) -> None:
    figure = Figure((10, 6.5), layout="constrained")
    panels = figure.subplot_mosaic([SERIES[:3], SERIES[3:], ["pairs", "update", "."]], sharex=True)
    for colour, (name, run) in enumerate(runs.items()):
        for series, (training, held_out, *_) in zip(
            SERIES, run.mean(0).permute(2, 1, 0), strict=True
        ):
            panels[series].plot(training, f"C{colour}", label=f"{name}, training")
            panels[series].plot(held_out, f"C{colour}--", label=f"{name}, held out")
            panels[series].set_title(series)
        for panel, cosines in zip(("update", "pairs"), run.amin(3).mean(0).T[2:], strict=True):
            panels[panel].plot(cosines, f"C{colour}")
    for panel, title in ("pairs", "between two gradients"), ("update", "gradient with update"):
        panels[panel].axhline(0, color="black", linewidth=0.8)
        panels[panel].set(title=f"conflict: {title}", xlabel="step")
    for panel in SERIES[::3]:
        panels[panel].set_ylabel("mean squared error")
    panels["pairs"].set_ylabel("least cosine")
    figure.legend(*panels["GDP"].get_legend_handles_labels(), loc="lower right")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--plot", type=Path, default=Path("multi_target.png"))
    options = parser.parse_args()

    windows = quarters().unfold(0, WINDOW + 1, 1).mT
    training, held_out = windows.tensor_split([TRAINING_QUARTERS - WINDOW])
    runs = {}
    for name in WEIGHTINGS:
        histories = []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            histories.append(train(name, training, held_out, options.steps))
        runs[name] = torch.stack(histories)
    report(runs, held_out)
    plot(runs, options.plot)


if __name__ == "__main__":
    main()

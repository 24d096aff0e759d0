"""Fit a drug's clearance and volume to 59 infants, each with its own doses, then add a network."""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import backsweep as bs


class Infants(NamedTuple):
    """Tables [rows, infants], in which NaN marks an unused slot."""

    hours: Tensor
    dose: Tensor  # mg
    weight: Tensor  # kg
    apgar: Tensor
    measured: Tensor  # mg/L

    def at_rows_with(self, column: Tensor) -> Tensor:
        return self.hours.where(column > 0, math.nan)


def read_infants() -> Infants:
    rows = torch.tensor(
        np.loadtxt(Path(__file__).parent / "data/phenobarbital.csv", delimiter=",", skiprows=1)
    ).float()
    counts = rows[:, 0].unique_consecutive(return_counts=True)[1].tolist()
    return Infants(*pad_sequence(rows[:, 1:6].split(counts), padding_value=math.nan).unbind(2))


class Compartment(nn.Module):
    """The concentration falls at clearance / volume, times the exponential of a network."""

    def __init__(self, compiles: bool = True) -> None:
        super().__init__()
        self.compiles = compiles
        self.logs = nn.Parameter(torch.tensor([0.01, 0.5]).log())  # L/h and L, for each kg
        self.network = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))
        nn.init.zeros_(self.network[-1].weight)

    def forward(self, infants: Infants, hours: Tensor) -> Tensor:
        (clearance, volume), weight, apgar = self.logs.exp(), infants.weight[0], infants.apgar[0]

        def field(t: Tensor, level: Tensor) -> Tensor:
            inputs = torch.stack([t / 100, level / 25, weight / 1.5, apgar / 7], 1) - 1
            return -clearance / volume * self.network(inputs)[:, 0].exp() * level

        doses = bs.ode.PresetTimeCallback(
            infants.at_rows_with(infants.dose),
            lambda t, level, dose: level + dose / (volume * weight),
            values=infants.dose,
        )
        span = 0, infants.hours.nan_to_num().amax(0)
        return bs.ode.solve(
            field, 0 * weight, span, saveat=hours, callbacks=[doses], compile=self.compiles
        ).ys

    def errors(self, infants: Infants) -> Tensor:
        """Return the logarithm of each predicted concentration over the measured one."""
        rows = infants.measured > 0
        predicted = self(infants, infants.at_rows_with(infants.measured))
        return (predicted[rows] / infants.measured[rows]).log()


def fit(model: Compartment, parameters: list[Tensor], infants: Infants, steps: int) -> None:
    optimiser = torch.optim.LBFGS(parameters, max_iter=steps, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        model.zero_grad()
        decay = 1e-3 * sum(p.square().sum() for p in model.network.parameters())
        value = model.errors(infants).square().mean() + decay
        value.backward()
        return value.detach()

    optimiser.step(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--plot", type=Path, default=Path("phenobarbital.png"))
    options = parser.parse_args()

    torch.manual_seed(0)
    infants, model = read_infants(), Compartment()
    is_held_out = torch.arange(infants.hours.shape[1]) % 3 == 2
    training, test = (Infants(*(x[:, m] for x in infants)) for m in (~is_held_out, is_held_out))
    grid = torch.linspace(0, 1, 400)[:, None] * test.hours.nan_to_num().amax(0)
    figure = Figure((9, 5), layout="constrained")
    panels = figure.subplots(2, 3, sharey=True).flat

    print(f"{'':16}{'L/h/kg':>10}{'L/kg':>10}{'training':>10}{'held out':>10}")
    for name, parameters in ("two constants", [model.logs]), ("with a network", model.parameters()):
        fit(model, list(parameters), training, options.steps)
        with torch.no_grad():
            clearance, volume = model.logs.exp()
            errors = (
                f"{model.errors(each).square().mean().sqrt():10.3f}" for each in (training, test)
            )
            print(f"{name:16}{clearance:10.5f}{volume:10.3f}", *errors, sep="")
            for panel, hours, levels in zip(panels[:], grid.T, model(test, grid).T, strict=False):
                panel.plot(hours, levels, label=name)

    columns = test.at_rows_with(test.measured).T, test.measured.T
    for panel, hours, levels in zip(panels[:], *columns, strict=False):
        panel.plot(hours, levels, "ko", label="measured")
    panels[0].legend(loc="lower right")
    figure.suptitle("The first six held-out infants")
    figure.supxlabel("hours")
    figure.supylabel("phenobarbital, mg/L")
    figure.savefig(options.plot, dpi=90)


if __name__ == "__main__":
    main()

"""Learn a ball's restitution from noisy heights, by gradients that pass through its bounces."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import backsweep as bs

GRAVITY, HEIGHT, RESTITUTION, GUESS, NOISE = 9.81, 5.0, 0.8, 0.65, 0.1
TIMES = torch.linspace(0, 4, 161)


def heights(restitution: Tensor) -> Tensor:
    def fall(t: Tensor, ball: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"height": ball["speed"], "speed": torch.full_like(t, -GRAVITY)}

    def bounce(t: Tensor, ball: dict[str, Tensor]) -> dict[str, Tensor]:
        return ball | {"speed": -restitution * ball["speed"]}

    floor = bs.ode.ContinuousCallback(lambda t, ball: ball["height"], bounce, direction=-1)
    ball = {"height": torch.tensor([HEIGHT]), "speed": torch.zeros(1)}
    return bs.ode.solve(fall, ball, (0, 4), saveat=TIMES, callbacks=[floor]).ys["height"][:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--plot", type=Path, default=Path("bouncing_ball.png"))
    options = parser.parse_args()

    torch.manual_seed(0)
    measured = heights(torch.tensor(RESTITUTION)) + NOISE * torch.randn_like(TIMES)
    restitution, history = torch.tensor(GUESS, requires_grad=True), [GUESS]
    optimiser = torch.optim.SGD([restitution], lr=0.003)
    for _ in range(options.steps):
        optimiser.zero_grad()
        (heights(restitution) - measured).square().mean().backward()
        optimiser.step()
        history.append(restitution.item())
    print(f"true restitution {RESTITUTION:.4f}\nlearned restitution {history[-1]:.4f}")

    figure = Figure((9, 3.2), layout="constrained")
    path, progress = figure.subplots(1, 2, width_ratios=[2, 1])
    path.plot(TIMES, measured, "k.", markersize=3, label="measured")
    for name, value in ("first guess", GUESS), ("learned", history[-1]):
        path.plot(TIMES, heights(torch.tensor(value)), label=name)
    path.set(xlabel="seconds", ylabel="height, m")
    path.legend()
    progress.axhline(RESTITUTION, color="k", linestyle=":")
    progress.plot(history, color="C1")
    progress.set(xlabel="step", ylabel="restitution")
    figure.savefig(options.plot, dpi=90)


if __name__ == "__main__":
    main()

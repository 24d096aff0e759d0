"""Tell nine speakers apart by a neural CDE, with half of each utterance's frames dropped.

A controlled differential equation (Kidger et al., 2020) is dh/dt = F(h) dX/dt. Here X is a path
through the frames that are left, and F is a network that returns a matrix. Each utterance has its
own times, and so its own span and steps.
"""

import argparse
import math
from importlib import resources

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

import backsweep as bs

FEATURES, HIDDEN, WIDTH, SPEAKERS, BATCH = 12, 16, 32, 9, 30
CHANNELS = 1 + FEATURES  # A CDE is blind to its path's speed, unless time is a channel.
SCALE, FRAME = 4.0, 0.1  # These bring the features and the spans to about 1.


class NeuralCDE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.initial, self.head = nn.Linear(CHANNELS, HIDDEN), nn.Linear(HIDDEN, SPEAKERS)
        self.matrix = nn.Sequential(
            nn.Linear(HIDDEN, WIDTH), nn.Tanh(), nn.Linear(WIDTH, HIDDEN * CHANNELS), nn.Tanh()
        )

    def forward(self, times: Tensor, frames: Tensor) -> Tensor:
        """Return logits from times [T, B], which are NaN where unused, and frames [T, B, ...]."""
        path = bs.ode.Interpolation(times, torch.cat([times[..., None], frames], 2))

        def field(t: Tensor, h: Tensor) -> Tensor:
            matrix = self.matrix(h).view(-1, HIDDEN, CHANNELS)
            return (matrix @ path.derivative(t)[..., None])[..., 0]

        first, last = times.nan_to_num(math.inf).amin(0), times.nan_to_num(-math.inf).amax(0)
        h0 = self.initial(path(first))  # The field sees only changes, so the level enters here.
        sol = bs.ode.solve(field, h0, (first, last), rtol=1e-3, atol=1e-3, compile=True)
        return self.head(sol.u_final)


def utterances(part: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return times [T, B], with NaN for a dropped frame, frames [T, B, FEATURES] and speakers."""
    path = resources.files("backsweep.cli") / "data" / "japanese_vowels.npz"
    with path.open("rb") as file, np.load(file) as arrays:
        names = "frames", "lengths", "speakers"
        frames, lengths, speakers = (torch.from_numpy(arrays[f"{part}_{n}"]) for n in names)
    counts = lengths.tolist()
    times = [(FRAME * torch.arange(n)).where(torch.randperm(n) >= n // 2, math.nan) for n in counts]
    padded = pad_sequence((SCALE * frames).split(counts))
    return pad_sequence(times, padding_value=math.nan), padded, speakers.long()


def accuracy(model: NeuralCDE, times: Tensor, frames: Tensor, speakers: Tensor) -> float:
    with torch.no_grad():
        return (model(times, frames).argmax(1) == speakers).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    training, test, model = utterances("train"), utterances("test"), NeuralCDE()
    times, frames, speakers = training
    optimiser = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    for _ in range(options.epochs):
        for batch in torch.randperm(len(speakers)).split(BATCH):
            optimiser.zero_grad()
            F.cross_entropy(model(times[:, batch], frames[:, batch]), speakers[batch]).backward()
            optimiser.step()
    print(f"training accuracy {accuracy(model, *training):.3f}")
    print(f"test accuracy {accuracy(model, *test):.3f}")


if __name__ == "__main__":
    main()

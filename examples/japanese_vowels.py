"""Tell nine speakers apart with two compiled cells of docs/cells.md, trained by DP-SGD.

Each step takes a Poisson sample of the utterances, clips each one's gradient, and adds Gaussian
noise (Abadi et al., 2016). Epsilon is printed only if Opacus is installed, from its accountant. It
is for adding or removing one utterance, not a speaker, and for one model. It does not count the
choice of these settings, and a real release would need noise that is unseeded and secure.
"""

import argparse
import importlib.util
from importlib import resources

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

import backsweep as bs

FEATURES, HIDDEN, SPEAKERS = 12, 16, 9
RATE, MAX_NORM, DELTA = 0.25, 1.0, 1e-4
SCALE = 4.0  # fixed, since statistics of the training set would not be private


class MinGRU(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, 2 * hidden)

    def forward(self, x: Tensor, h: Tensor | None) -> tuple[Tensor, Tensor]:
        gate, candidate = self.linear(x).chunk(2, 1)
        h = x.new_zeros(gate.shape) if h is None else h
        h = h + gate.sigmoid() * (candidate - h)
        return h, h


class LRU(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.log_decay = nn.Parameter(torch.empty(hidden).uniform_(-4, -1))
        self.phase = nn.Parameter(torch.rand(hidden))
        self.B = nn.Parameter(torch.randn(hidden, inputs, dtype=torch.cfloat) / inputs**0.5)
        self.C = nn.Parameter(torch.randn(hidden, hidden, dtype=torch.cfloat) / hidden**0.5)

    def forward(self, x: Tensor, h: Tensor | None) -> tuple[Tensor, Tensor]:
        pole = torch.polar(torch.exp(-self.log_decay.exp()), self.phase)
        gain = torch.sqrt(1 - pole.abs().square())
        h = pole.new_zeros(len(x), len(pole)) if h is None else h
        h = pole * h + gain * F.linear(x.to(pole.dtype), self.B)
        return F.linear(h, self.C).real, h


class Classifier(nn.Module):
    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.rnn = bs.nn.Recurrence(cell, batch_first=True, compile=True)
        self.head = nn.Linear(HIDDEN, SPEAKERS)

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        output, _ = self.rnn(frames, lengths=lengths)  # zero past each row's end
        return self.head(output.sum(1) / lengths.unsqueeze(1))


def utterances(part: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return the padded frames [B, T, FEATURES], the lengths and the speakers."""
    path = resources.files("backsweep.cli") / "data" / "japanese_vowels.npz"
    with path.open("rb") as file, np.load(file) as arrays:
        names = "frames", "lengths", "speakers"
        frames, lengths, speakers = (torch.from_numpy(arrays[f"{part}_{n}"]) for n in names)
    padded = pad_sequence((SCALE * frames).split(lengths.tolist()), batch_first=True)
    return padded, lengths.long(), speakers.long()


def with_noise(total: Tensor, deviation: float) -> Tensor:
    if total.is_complex():  # A complex `randn` has only half the variance in each part.
        return torch.view_as_complex(with_noise(torch.view_as_real(total), deviation))
    return total + deviation * torch.randn_like(total)


def train(model: Classifier, steps: int, noise: float) -> None:
    frames, lengths, speakers = utterances("train")
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(steps):
        batch = torch.rand(len(frames)) < RATE
        with bs.record(model) as tape:
            logits = model(frames[batch], lengths[batch])
            losses = F.cross_entropy(logits, speakers[batch], reduction="none")
        for name, total in tape.clipped_sum(losses, MAX_NORM).items():
            # The divisor is the expected size of a batch: the actual one is not private.
            gradient = with_noise(total, noise * MAX_NORM) / (RATE * len(frames))
            model.get_parameter(name).grad = gradient
        optimiser.step()


def privacy(steps: int, noise: float) -> str:
    if not noise:
        return "no noise, so no privacy"
    if not importlib.util.find_spec("opacus"):
        return "no epsilon is claimed; install opacus for its accountant"
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    for _ in range(steps):
        accountant.step(noise_multiplier=noise, sample_rate=RATE)
    epsilon = accountant.get_epsilon(DELTA)
    return f"epsilon of each model at delta {DELTA:g}, by Opacus's RDP accountant: {epsilon:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--noise", type=float, default=2.0, help="in units of the clipping norm")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.steps < 1 or not options.noise >= 0:
        parser.error("--steps must be at least 1, and --noise at least 0.")
    frames, lengths, speakers = utterances("test")
    print(f"accuracy on {len(frames)} test utterances")
    for name, cell in ("minGRU", MinGRU), ("LRU", LRU):
        torch.manual_seed(options.seed)
        model = Classifier(cell(FEATURES, HIDDEN))
        train(model, options.steps, options.noise)
        with torch.no_grad():
            is_right = model(frames, lengths).argmax(1) == speakers
        print(f"{name:8}{is_right.float().mean():.3f}")
    print(privacy(options.steps, options.noise))


if __name__ == "__main__":
    main()

"""The Japanese Vowels data, and a model that names the speaker. data/README.md has the credit."""

from collections.abc import Callable, Iterator
from importlib import resources
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from backsweep.nn import LSTM

FEATURES, HIDDEN, SPEAKERS = 12, 64, 9
BATCH, _LEARNING_RATE = 32, 3e-3


class Utterances(NamedTuple):
    frames: Tensor  # [B, T, FEATURES], padded with zeros
    lengths: Tensor  # [B]
    speakers: Tensor  # [B]


def load_vowels(device: torch.device) -> tuple[Utterances, Utterances]:
    """Return the training and test sets, standardised by the statistics of the first."""
    path = resources.files("backsweep.cli") / "data" / "japanese_vowels.npz"
    with path.open("rb") as file:
        arrays = {name: torch.from_numpy(array) for name, array in np.load(file).items()}
    deviation, mean = torch.std_mean(arrays["train_frames"], 0)

    def utterances(part: str) -> Utterances:
        frames, lengths, speakers = (arrays[f"{part}_{name}"] for name in Utterances._fields)
        padded = pad_sequence(((frames - mean) / deviation).split(lengths.tolist()), True)
        return Utterances(padded.to(device), lengths.long(), speakers.long().to(device))

    return utterances("train"), utterances("test")


class SpeakerModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = LSTM(FEATURES, HIDDEN, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * HIDDEN, SPEAKERS)

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        _, (h_n, _) = self.lstm(frames, lengths=lengths)
        logits: Tensor = self.head(torch.cat(h_n.unbind(), 1))
        return logits


def batches_of(data: Utterances) -> DataLoader[tuple[Tensor, ...]]:
    return DataLoader(TensorDataset(*data), BATCH, shuffle=True)


def train(
    model: nn.Module, data: Utterances, epochs: int, penalty: Callable[[], Tensor] | None = None
) -> Iterator[float]:
    """Yield the mean loss of each epoch."""
    optimiser = torch.optim.Adam(model.parameters(), _LEARNING_RATE)
    for _ in range(epochs):
        total = 0.0
        for frames, lengths, speakers in batches_of(data):
            loss = functional.cross_entropy(model(frames, lengths), speakers)
            optimiser.zero_grad()
            (loss + penalty() if penalty else loss).backward()
            optimiser.step()
            total += loss.item() * len(speakers)
        yield total / len(data.lengths)

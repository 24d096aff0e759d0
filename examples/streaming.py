"""Train a forecaster on streams with truncated backpropagation, then forecast a step at a time."""

import torch
from economy import SERIES, TRAINING_QUARTERS, quarters
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import backsweep as bs

STREAM, CHUNK, BATCH, EPOCHS = 24, 8, 3, 15


def main() -> None:
    torch.manual_seed(0)
    series = quarters()
    rnn = bs.nn.Stateful(bs.nn.GRU(len(SERIES), 16), learn_initial=True)
    head = nn.Linear(16, len(SERIES))
    model = nn.Sequential(rnn, head)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)

    # Seven streams of [quarters, (this, next), series]. The last stream and batch are short.
    streams = series[:TRAINING_QUARTERS].unfold(0, 2, 1).mT.split(STREAM)
    loader = DataLoader(streams, BATCH, shuffle=True, drop_last=False, collate_fn=list)
    for batch in (batch for _ in range(EPOCHS) for batch in loader):
        bs.reset(model)
        left = torch.tensor([len(stream) for stream in batch])
        for chunk in pad_sequence(batch).split(CHUNK):
            real = torch.arange(len(chunk)).unsqueeze(1) < left
            forecasts = head(rnn(chunk[:, :, 0], lengths=real.sum(0)))
            optimiser.zero_grad()
            (forecasts - chunk[:, :, 1])[real].square().mean().backward()
            optimiser.step()
            left -= CHUNK

    bs.reset(model)
    with torch.no_grad():  # One stream now: catch up on the past, then take quarters as they come.
        model(series[: TRAINING_QUARTERS - 1])
        latest, actual = series[TRAINING_QUARTERS - 1 : -1], series[TRAINING_QUARTERS:]
        forecasts = torch.stack([head(rnn.step(quarter)) for quarter in latest])
    print(f"mean squared error on {len(actual)} held-out quarters")
    for name, guess in ("constant", 0), ("last quarter", latest), ("GRU", forecasts):
        print(f"{name:14}{(guess - actual).square().mean():.3f}")


if __name__ == "__main__":
    main()

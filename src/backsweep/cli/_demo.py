"""`backsweep demo`."""

import torch
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from backsweep.cli._comparison import compare
from backsweep.cli._info import describe
from backsweep.cli._modes import MODES
from backsweep.cli._vowels import SPEAKERS, SpeakerModel, Utterances, load_vowels

_BATCH, _EPOCHS, _LEARNING_RATE = 32, 30, 3e-3


def run_demo(console: Console, device: torch.device) -> bool:
    """Train and compare. Return whether every mode gave backsweep the right values."""
    torch.manual_seed(0)
    train, test = load_vowels(device)
    model, count = SpeakerModel().to(device), len(train.lengths)
    console.print("Japanese Vowels: which of", SPEAKERS, "people is speaking?", style="bold")
    console.print("Data: Kudo, Toyama and Shimbo (1999), UCI repository, CC BY 4.0")
    console.print(
        f"{count} utterances of {train.lengths.min()} to {train.lengths.max()} frames, "
        f"in batches of {_BATCH} with a last one of {count % _BATCH}"
    )
    console.print(f"backsweep.nn.{model.lstm}")
    console.print(f"{device}: {describe(device)}\n")

    with console.status("Loading the kernels; the first run compiles them"):
        model(train.frames[:1], train.lengths[:1]).sum().backward()
    _train(console, model, train)
    with torch.no_grad():
        right = int((model(test.frames, test.lengths).argmax(1) == test.speakers).sum())
    total = len(test.lengths)
    console.print(f"Test accuracy: {right / total:.3f} ({right} of {total})\n", style="bold")
    return _print_modes(console, model.lstm, test.frames[:_BATCH])


def _train(console: Console, model: SpeakerModel, train: Utterances) -> None:
    loader = DataLoader(TensorDataset(*train), _BATCH, shuffle=True)
    optimiser = torch.optim.Adam(model.parameters(), _LEARNING_RATE)
    columns = BarColumn(), MofNCompleteColumn(), "{task.description}", TimeElapsedColumn()
    with Progress("Epoch", *columns, console=console) as progress:
        task = progress.add_task("", total=_EPOCHS)
        for _ in range(_EPOCHS):
            total = 0.0
            for frames, lengths, speakers in loader:
                loss = functional.cross_entropy(model(frames, lengths), speakers)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                total += loss.item() * len(speakers)
            progress.update(task, advance=1, description=f"loss {total / len(train.lengths):.4f}")


def _print_modes(console: Console, layer: nn.Module, x: Tensor) -> bool:
    figures = (Column(name, justify="right") for name in ("torch.nn", "backsweep", "speed-up"))
    table, all_right = Table("mode", *figures, box=box.SIMPLE_HEAD), True
    for name, mode in MODES.items():
        with console.status(f"Measuring: {name}"):
            theirs, ours = compare(mode, layer, x)
        cells = [
            cell if isinstance(cell, str) else f"{1e3 * cell:.1f} ms" for cell in (theirs, ours)
        ]
        ratio = "" if isinstance(theirs, str) or isinstance(ours, str) else f"{theirs / ours:.1f}x"
        table.add_row(name, *cells, ratio)
        all_right &= not isinstance(ours, str)
    console.print(f"The trained layer on {len(x)} utterances, measured just now", style="bold")
    console.print(table)
    console.print("A time is shown only where the values match the float64 reference kernels.")
    return all_right

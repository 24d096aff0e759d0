"""`backsweep demo`."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table
from torch import Tensor, nn

from backsweep.cli._comparison import compare
from backsweep.cli._info import describe
from backsweep.cli._modes import MODES
from backsweep.cli._showcases import Showcase, dosed_ode, ewc, jacobian_descent, save_plot
from backsweep.cli._verified import own_cell, stiff_ode
from backsweep.cli._vowels import BATCH, SPEAKERS, SpeakerModel, Utterances, load_vowels, train

_EPOCHS = 30


def run_demo(console: Console, device: torch.device, folder: Path | None = None) -> bool:
    """Return whether backsweep's values passed every check. Figures go in `folder`."""
    torch.manual_seed(0)
    data, test = load_vowels(device)
    model, count = SpeakerModel().to(device), len(data.lengths)
    console.print("Japanese Vowels: which of", SPEAKERS, "people is speaking?", style="bold")
    console.print("Data: Kudo, Toyama and Shimbo (1999), UCI repository, CC BY 4.0")
    console.print(
        f"{count} utterances of {data.lengths.min()} to {data.lengths.max()} frames, "
        f"in batches of {BATCH} with a last one of {count % BATCH}"
    )
    console.print(f"backsweep.nn.{model.lstm}")
    console.print(f"{device}: {describe(device)}\n")

    with console.status("Loading the kernels; the first run compiles them"):
        model(data.frames[:1], data.lengths[:1]).sum().backward()
    _train(console, model, data)
    with torch.no_grad():
        right = int((model(test.frames, test.lengths).argmax(1) == test.speakers).sum())
    total = len(test.lengths)
    console.print(f"Test accuracy: {right / total:.3f} ({right} of {total})\n", style="bold")
    all_right = _print_modes(console, model.lstm, test.frames[:BATCH])

    torch.manual_seed(0)
    sample = Utterances(*(each[:: total // BATCH][:BATCH] for each in test))
    parts: dict[str, Callable[[], Showcase]] = {
        "descent": lambda: jacobian_descent(model, sample),
        "ewc": lambda: ewc(model, data, test),
        "cell": lambda: own_cell(data, test, sample),
        "doses": dosed_ode,
        "stiff": stiff_ode,
    }
    for name, make in parts.items():
        all_right &= _show(console, name, make, folder)
    return all_right


def _train(console: Console, model: SpeakerModel, data: Utterances) -> None:
    columns = BarColumn(), MofNCompleteColumn(), "{task.description}", TimeElapsedColumn()
    with Progress("Epoch", *columns, console=console) as progress:
        task = progress.add_task("", total=_EPOCHS)
        for loss in train(model, data, _EPOCHS):
            progress.update(task, advance=1, description=f"loss {loss:.4f}")


def _show(console: Console, name: str, make: Callable[[], Showcase], folder: Path | None) -> bool:
    """Print a part, and return whether it passed its check."""
    with console.status(f"Running: {name}"), _without_notices():
        showcase = make()
    console.print(f"\n{showcase.title}", style="bold")
    console.print(*showcase.lines, sep="\n")
    if not showcase.is_right:
        console.print("Wrong values: that difference is too large.", style="bold red")
    if folder is not None:
        save_plot(showcase, path := folder / f"{name}.png")
        console.print(f"Saved {path}", soft_wrap=True)
    return showcase.is_right


@contextlib.contextmanager
def _without_notices() -> Iterator[None]:
    """The spinner says what is going on, and a notice of compilation would tear it."""
    logger, handler = logging.getLogger("backsweep"), logging.NullHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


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

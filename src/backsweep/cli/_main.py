"""Arguments and exit codes."""

import argparse
import importlib.util
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console

from backsweep import __version__
from backsweep.cli._check import run_check
from backsweep.cli._demo import run_demo
from backsweep.cli._info import print_info

_INTERRUPTED = 130  # what a shell reports for Ctrl-C


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, by default those of the process. Return its exit code."""
    parser = argparse.ArgumentParser("backsweep", description="Every gradient, through time.")
    parser.add_argument("--version", action="version", version=f"backsweep {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")
    demo = commands.add_parser(
        "demo",
        help="time each gradient mode beside torch.nn; try Jacobian descent, EWC, a cell of "
        "your own and two ODEs",
    )
    demo.add_argument("--device", type=_device, default="cpu", help="default: %(default)s")
    demo.add_argument(
        "--plot",
        nargs="?",
        const="backsweep-demo",
        type=_figure_folder,
        metavar="FOLDER",
        help="save figures there; default: %(const)s",
    )
    check = commands.add_parser("check", help="try every gradient mode on your own model")
    check.add_argument(
        "target", metavar="file.py:factory", help="or module:factory; it returns (model, inputs)"
    )
    check.add_argument("--json", action="store_true", help="print JSON, not a table")
    commands.add_parser("info", help="show versions, devices and the back end in use")
    options = parser.parse_args(arguments)

    console = Console(highlight=False, markup=False)
    try:
        if options.command == "demo":
            return 0 if run_demo(console, options.device, options.plot) else 1
        if options.command == "check":
            return run_check(console, options.target, options.json)
        if options.command == "info":
            print_info(console)
        else:
            parser.print_help()
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).item()
    except Exception as error:  # PyTorch raises a different type for each kind of device.
        raise argparse.ArgumentTypeError(
            f"{name!r} is not a device that works here. `backsweep info` lists those that do."
        ) from error
    return torch.device(name)


def _figure_folder(name: str) -> Path:
    if not importlib.util.find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("figures need matplotlib. Run `pip install matplotlib`.")
    folder = Path(name).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise argparse.ArgumentTypeError(
            f"cannot write in {name!r} ({error.strerror}). Name another folder."
        ) from error
    return folder

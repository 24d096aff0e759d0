"""`backsweep info`."""

import platform
from importlib import metadata

import torch
from rich.console import Console
from rich.table import Table

from backsweep import __version__
from backsweep.kernels import choose_backend, thread_count


def versions() -> dict[str, str]:
    found = {"backsweep": __version__, "python": platform.python_version()}
    found["torch"] = torch.__version__
    for package in "numba", "numpy", "triton":
        installed = metadata.distributions(name=package)
        found[package] = next((release.version for release in installed), "not installed")
    return found


def describe(device: torch.device) -> str:
    """Return what `device` is, and the back end that serves it."""
    if device.type == "cpu":
        from backsweep.kernels import cpu

        threads = "1 thread" if thread_count() == 1 else f"{thread_count()} threads"
        name = f"{cpu.describe_cpu()[1]}, {cpu.host_target().name} vectors, {threads}"
    else:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{name}; back end: {choose_backend(device)}"


def _devices() -> list[torch.device]:
    devices = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        count = torch.accelerator.device_count()
        devices += (torch.device(accelerator.type, index) for index in range(count))
    return devices


def print_info(console: Console) -> None:
    table = Table.grid(padding=(0, 2))
    for row in *versions().items(), *((str(device), describe(device)) for device in _devices()):
        table.add_row(*row)
    console.print(table)

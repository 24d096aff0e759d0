"""`backsweep info`."""

import platform
from importlib import metadata

import torch
from rich.console import Console
from rich.table import Table

from backsweep import __version__, _devices
from backsweep.kernels import (
    cache_folder,
    cpu_obstacle,
    cudnn_serves,
    thread_count,
    triton_obstacle,
)

_DTYPES = torch.float64, torch.float32, torch.bfloat16, torch.float16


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
        threads = "1 thread" if thread_count() == 1 else f"{thread_count()} threads"
        if obstacle := cpu_obstacle():
            return f"{threads}; back end: reference, which is slow (no CPU kernels: {obstacle})"
        from backsweep.kernels import cpu

        return (
            f"{cpu.describe_cpu()[1]}, {cpu.host_target().name} vectors, {threads}; back end: cpu"
        )
    if not _devices.is_cuda(device):
        return f"{device.type}; back end: reference"
    obstacle = triton_obstacle(device)
    sweeps = f"reference, which is slow ({obstacle})" if obstacle else "triton"
    if served := ", ".join(_name(dtype) for dtype in _DTYPES if cudnn_serves(device, dtype)):
        sweeps = f"vendor (cuDNN) for inference and ordinary training in {served}; else {sweeps}"
    return f"{_devices.name(device)}; back end: {sweeps}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _all_devices() -> list[torch.device]:
    devices = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        count = torch.accelerator.device_count()
        devices += (torch.device(accelerator.type, index) for index in range(count))
    return devices


def print_info(console: Console) -> None:
    table = Table.grid(padding=(0, 2))
    for row in *versions().items(), *((str(device), describe(device)) for device in _all_devices()):
        table.add_row(*row)
    table.add_row("kernel cache", str(cache_folder()))
    console.print(table)

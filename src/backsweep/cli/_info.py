"""`backsweep info`."""

import platform
from importlib import metadata

import torch
from rich.console import Console
from rich.table import Table

from backsweep import __version__, _devices, kernels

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
        count = kernels.thread_count()
        threads = "1 thread" if count == 1 else f"{count} threads"
        if obstacle := kernels.cpu_obstacle():
            return f"{threads}; back end: reference, which is slow (no CPU kernels: {obstacle})"
        from backsweep.kernels import cpu

        return (
            f"{cpu.describe_cpu()[1]}, {cpu.host_target().name} vectors, {threads}; back end: cpu"
        )
    if not _devices.is_cuda(device):
        return f"{device.type}; back end: reference"
    obstacle = kernels.triton_obstacle(device)
    sweeps = f"reference, which is slow ({obstacle})" if obstacle else "triton"
    dtypes = (dtype for dtype in _DTYPES if kernels.cudnn_serves(device, dtype))
    if served := ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes):
        sweeps = f"vendor (cuDNN) for inference and ordinary training in {served}; else {sweeps}"
    return f"{_devices.name(device)}; back end: {sweeps}"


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
    table.add_row("kernel cache", str(kernels.cache_folder()))
    console.print(table)

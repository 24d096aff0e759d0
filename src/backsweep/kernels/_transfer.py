"""Masks and indices, moved between the host and a GPU with as few waits as they allow."""

import itertools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backsweep import _torch
from backsweep._devices import is_capturing, is_cuda


def send(
    values: Tensor | NDArray[Any], device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """Return `values` on `device`. They must not be pinned, so that CUDA reads them at once."""
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.asarray(values, order="C"))
    values = values if dtype is None else values.to(dtype)
    return values.to(device, non_blocking=is_cuda(device))


def is_readable(device: torch.device) -> bool:
    """Whether the host may look at the values of a call on `device`."""
    return not (_torch.is_intercepted() or device.type == "meta" or is_capturing(device))


def to_host(tensor: Tensor) -> Tensor:
    """Return `tensor` on the host, after one wait, if it may be read. Else return it as it is."""
    return tensor.cpu() if not tensor.is_cpu and is_readable(tensor.device) else tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. If it comes from the host, the host does not wait."""
    if not tensor.is_cpu or device.type == "cpu" or not is_readable(device):
        return tensor.to(device)
    return send(tensor.clone(), device)  # The caller's may be pinned, and be written to again.


def step_starts(batch_sizes: Tensor, device: torch.device) -> Tensor:
    """Return the first token of each packed step, and then the number of tokens."""
    sizes = torch.nn.functional.pad(batch_sizes, (1, 0))
    if not is_capturing(device):
        return send(sizes.cumsum(0), device)
    # A graph would keep the address of host memory, but it keeps the arguments of a fill.
    runs = itertools.groupby(sizes.tolist())
    fills = [torch.full((len(list(run)),), size, device=device) for size, run in runs]
    return torch.cat(fills).cumsum(0)

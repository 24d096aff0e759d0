"""Masks and indices, moved between the host and a GPU with as few waits as they allow."""

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._devices import is_capturing
from backsweep.kernels import send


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

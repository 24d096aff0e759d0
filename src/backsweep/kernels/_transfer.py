"""What the host knows of a batch, brought to a GPU without waiting for it."""

import itertools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backsweep._devices import is_capturing, is_cuda


def send(
    values: Tensor | NDArray[Any], device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """Return `values` on `device`. They must not be pinned, so that CUDA reads them at once."""
    tensor = (
        values if isinstance(values, Tensor) else torch.from_numpy(np.asarray(values, order="C"))
    )
    tensor = tensor if dtype is None else tensor.to(dtype)
    return tensor.to(device, non_blocking=is_cuda(device))


def step_starts(batch_sizes: Tensor, device: torch.device) -> Tensor:
    """Return the first token of each packed step, and then the number of tokens."""
    sizes = torch.nn.functional.pad(batch_sizes, (1, 0))
    if not is_capturing(device):
        return send(sizes.cumsum(0), device)
    # A graph would keep the address of host memory, but it keeps the arguments of a fill.
    runs = itertools.groupby(sizes.tolist())
    fills = [torch.full((len(list(run)),), size, device=device) for size, run in runs]
    return torch.cat(fills).cumsum(0)

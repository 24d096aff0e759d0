"""Which back end runs a call."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from backsweep.kernels import _reference
from backsweep.kernels._interface import Kernels

_AVAILABLE = ("auto", "reference", "cpu")
_RESERVED = ("triton", "vendor")


class _Request(threading.local):
    # Not a ContextVar: torch.compile can read and guard a thread-local attribute.
    def __init__(self) -> None:
        self.name = "auto"


_request = _Request()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Choose the kernels for the layers that this thread calls inside the block.

    ```python
    with bs.backend("reference"):
        out, state = layer(x)
    ```

    Derivatives use the back end of the forward pass, wherever they are taken.

    Args:
        name: `"cpu"` for the compiled kernels, `"reference"` for plain torch on any device, or
            `"auto"`, the default, which takes `"cpu"` for CPU tensors and `"reference"` otherwise.
    """
    if name not in _AVAILABLE:
        finding = "is not in this release" if name in _RESERVED else "does not exist"
        raise ValueError(f"The back end {name!r} {finding}. Choose one of {_AVAILABLE}.")
    previous, _request.name = _request.name, name
    try:
        yield
    finally:
        _request.name = previous


def choose_backend(device: torch.device) -> str:
    """Return the name of the back end for tensors on `device`."""
    name = _request.name
    if name == "auto":
        return "cpu" if device.type == "cpu" else "reference"
    if name == "cpu" and device.type not in ("cpu", "meta"):
        raise ValueError(
            f"backend('cpu') cannot run tensors on {device}. "
            "Move the layer and its input to the CPU, or use backend('auto')."
        )
    return name


def load_kernels(name: str) -> Kernels:
    """Return the sweeps of the back end that `choose_backend` named."""
    if name == "reference":
        return _reference
    from backsweep.kernels import cpu  # Numba is slow to import, and a GPU job never needs it.

    return cpu

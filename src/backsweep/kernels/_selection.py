"""Which back end runs a call."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple, cast

import torch

from backsweep import _devices
from backsweep._warnings import SlowPathWarning
from backsweep.kernels import _reference
from backsweep.kernels._availability import cudnn_serves, triton_obstacle, try_cpu
from backsweep.kernels._interface import Kernels

_NAMES = ("auto", "reference", "cpu", "triton", "vendor")


class _Request(threading.local):
    # Not a ContextVar: torch.compile can read and guard a thread-local attribute.
    def __init__(self) -> None:
        self.name = "auto"
        self.vendor_allowed = True


_request = _Request()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Choose the kernels for the recurrent layers that this thread calls inside the block.

    Every back end computes the same values and derivatives, up to rounding. Name one to compare it
    with another, or to get an error where `"auto"` would warn and take a slow path. Derivatives
    use the back end of their forward pass, wherever they are taken.

    Example:
        >>> layer, x = bs.nn.GRU(3, 8).double(), torch.ones(5, 2, 3).double()
        >>> with bs.backend("reference"):
        ...     expected, _ = layer(x)
        >>> torch.allclose(layer(x)[0], expected)
        True

    Args:
        name: `"auto"`, as outside any block, picks by device and dtype. `"cpu"` is the compiled
            CPU kernels, and `"triton"` those for NVIDIA GPUs. `"vendor"` is torch's own layers
            (cuDNN on a GPU) for the calls that they can do, and the kernels of `"auto"` for the
            rest. `"reference"` is plain torch, a step at a time, on any device.

    Returns:
        A context manager, which also serves as a decorator. Blocks may be nested.

    Raises:
        ValueError: on entry, if `name` is none of these. A layer raises it if the back end cannot
            serve its device.
        RuntimeError: from a call inside `backend("cpu")`, if the CPU kernels cannot be compiled.
    """
    if name not in _NAMES:
        raise ValueError(f"The back end {name!r} does not exist. Choose one of {_NAMES}.")
    previous, _request.name = _request.name, name
    try:
        yield
    finally:
        _request.name = previous


@contextlib.contextmanager
def without_vendor() -> Iterator[None]:
    """Keep this thread's layers on our sweeps, whose adjoints can be looked into."""
    previous, _request.vendor_allowed = _request.vendor_allowed, False
    try:
        yield
    finally:
        _request.vendor_allowed = previous


def requested_backend() -> str:
    return _request.name


class BackendChoice(NamedTuple):
    """How a layer is to run."""

    backend: str  # as requested: `load_kernels` resolves it
    vendor: bool  # torch's own layers take the calls that they can


def choose_backend(device: torch.device, dtype: torch.dtype) -> BackendChoice:
    name = _request.name
    # The compiler would unroll torch's layers over time.
    if torch.compiler.is_compiling() or not _request.vendor_allowed:
        return BackendChoice(name, False)
    if name == "vendor" and not (device.type in ("cpu", "meta") or _devices.is_cuda(device)):
        raise _refusal(name, device, "it serves the CPU and CUDA")
    if name == "auto":
        return BackendChoice(name, cudnn_serves(device, dtype))
    return BackendChoice(name, name == "vendor" and device.type != "meta")


def choose_kernels(name: str, device: torch.device) -> str:
    """Return whose sweeps serve a request for the back end `name`."""
    if name == "cpu" and device.type != "cpu":
        raise _refusal(name, device, "move the layer and its input to the CPU")
    if name == "triton" and (obstacle := triton_obstacle(device)):
        raise _refusal(name, device, obstacle)
    if name not in ("auto", "vendor"):
        return name
    if not _devices.is_cuda(device):
        return "cpu" if device.type == "cpu" else "reference"
    if not (obstacle := triton_obstacle(device)):
        return "triton"
    warnings.warn(
        f"backsweep is running a sweep on {device} in plain torch, a step at a time, which is "
        f"slow: {obstacle}. To accept that in silence, use bs.backend('reference').",
        SlowPathWarning,
        stacklevel=1,
    )
    return "reference"


def load_kernels(name: str, device: torch.device, precision: torch.dtype) -> Kernels:
    """Return the sweeps that `choose_kernels` names. Triton is slow to import."""
    chosen = choose_kernels(name, device)
    if chosen == "cpu":
        return _cpu_kernels(name)
    if chosen == "triton":
        if emulation := _devices.emulation_of(device):
            return cast(Kernels, emulation.sweeps)
        from backsweep.kernels.triton._launch import TritonKernels

        return TritonKernels(precision)
    return _reference


@functools.cache
def _cpu_kernels(requested: str) -> Kernels:
    """Return the CPU's sweeps. One that cannot compile has written nothing, and falls back."""

    def run(name: str, *operands: object) -> None:
        if not try_cpu(requested, lambda cpu: getattr(cpu, name)(*operands) or True):
            getattr(_reference, name)(*operands)

    sweeps = {name: functools.partial(run, name) for name in ("forward", "tangent", "adjoint")}
    return cast(Kernels, SimpleNamespace(**sweeps, scan=_reference.scan))


def _refusal(name: str, device: torch.device, reason: str) -> ValueError:
    return ValueError(
        f"backend({name!r}) cannot run tensors on {device}: {reason}. Or use backend('auto')."
    )

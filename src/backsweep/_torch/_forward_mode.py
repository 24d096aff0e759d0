"""Forward-mode differentiation."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd import forward_ad

from backsweep._torch._checks import has, probe, require

CURRENT_LEVEL = "torch.autograd.forward_ad._current_level"


def forward_ad_enabled() -> contextlib.AbstractContextManager[None]:
    """Turn forward AD back on inside `Function.jvp`, which PyTorch runs with it off."""
    require("torch.autograd.forward_ad._set_fwd_grad_enabled")
    return forward_ad._set_fwd_grad_enabled(True)


def in_dual_level() -> bool:
    """Whether tensors may carry tangents. A hint only: compiled graphs do not report it."""
    return not has(CURRENT_LEVEL) or forward_ad._current_level >= 0


class _DualLevel:
    lock, users = threading.Lock(), 0


@contextlib.contextmanager
def shared_dual_level() -> Iterator[None]:
    """Open forward mode's one level, which threads share, without `in_dual_level` saying so."""
    require(CURRENT_LEVEL)
    if forward_ad._current_level >= 0:
        yield
        return
    require("torch._C._enter_dual_level")
    require("torch._C._exit_dual_level")
    with _DualLevel.lock:
        if not _DualLevel.users:
            torch._C._enter_dual_level()
        _DualLevel.users += 1
    try:
        yield
    finally:
        with _DualLevel.lock:
            _DualLevel.users -= 1
            if not _DualLevel.users:
                torch._C._exit_dual_level(level=0)


@functools.cache
def load_forward_mode() -> None:
    """Do the imports of forward mode's first use, which warn of torch's own TorchScript."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        getattr(forward_ad, "_maybe_load_decompositions", lambda: None)()


def make_dual(primal: Tensor, tangent: Tensor) -> Tensor:
    """As in `forward_ad`, but for `shared_dual_level`, and without its slow imports."""
    if has("torch._make_dual"):
        return torch._make_dual(primal, tangent, 0)
    return forward_ad.make_dual(primal, tangent, level=0)  # type: ignore[no-any-return]


def unpack_dual(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    if has("torch._unpack_dual"):
        return torch._unpack_dual(tensor, 0)
    return forward_ad.unpack_dual(tensor, level=0)  # type: ignore[no-any-return]


def in_custom_forward() -> bool:
    """Whether the `forward` of an `autograd.Function` is running. Inference mode hides that."""
    require("torch._C._is_fwd_grad_enabled")
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@probe("torch._C._is_fwd_grad_enabled")
def _is_off_in_custom_forward() -> bool:
    class Report(torch.autograd.Function):
        @staticmethod
        def forward(ctx: object, x: Tensor) -> Tensor:
            return x + torch._C._is_fwd_grad_enabled()

    return torch._C._is_fwd_grad_enabled() and not Report.apply(torch.zeros(()))

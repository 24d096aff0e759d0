"""What surrounds the running call: tracers, exporters, modes, autocast and saved-tensor hooks."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from backsweep._devices import CUDA
from backsweep._torch._checks import check_shortcut, has, probe, require
from backsweep._torch._forward_mode import CURRENT_LEVEL
from backsweep._torch._transforms import TRANSFORMS_ACTIVE

TOP_HOOKS = "torch._C._autograd._top_saved_tensors_default_hooks"
_TRACERS = "torch._C._len_torch_dispatch_stack", "torch._C._is_tracing"
_INTERCEPTORS = CURRENT_LEVEL, TRANSFORMS_ACTIVE, *_TRACERS
_KEYS, _PROFILER = "torch._C._dispatch_keys", "torch._C._autograd._profiler_enabled"
_ANY_AUTOCAST = "torch._C._is_any_autocast_enabled"
_PLAIN = Tensor, torch.nn.Parameter


# Every step of a cell asks these two. They do without `has`, as the compiler never gets that far.
def is_intercepted() -> bool:
    """Whether a compiler, a tracer or a transform may see the operations that run."""
    return bool(
        torch.compiler.is_compiling()
        or not check_shortcut(*_INTERCEPTORS)
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def is_only_transformed() -> bool:
    """Whether `is_intercepted` for no other reason than `torch.func` or forward mode."""
    return not (
        torch.compiler.is_compiling()
        or not check_shortcut(*_INTERCEPTORS)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def runs_plainly() -> bool:
    """Whether operations simply run: nothing intercepts them, and no checkpoint is watching."""
    return (
        not is_intercepted()
        and check_shortcut(TOP_HOOKS)
        and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    )


def are_bare(tensors: Iterable[Tensor | None]) -> bool:
    """Whether the CPU's memory holds the values of `tensors`, and nothing intercepts their use.

    Only then may a kernel read them without the dispatcher, which also resolves lazy negation.
    """
    return not is_intercepted() and _have_only(_bare_keys(), tensors)


def are_in_memory(tensors: Iterable[Tensor | None]) -> bool:
    """Whether `tensors` are plain, on any device, and not lazily zero, negated or conjugated."""
    return _have_only(_bare_keys("CPU", "CUDA", "PrivateUse1"), tensors)


def _have_only(allowed: int, tensors: Iterable[Tensor | None]) -> bool:
    if not check_shortcut(_KEYS):
        return False
    keys, found = torch._C._dispatch_keys, 0
    for tensor in tensors:
        if tensor is not None:
            if type(tensor) not in _PLAIN:
                return False
            found |= keys(tensor).raw_repr()
    return not found & ~allowed


@functools.cache
def _bare_keys(*backends: str) -> int:
    names = [kind + each for kind in ("", "Autograd", "Autocast") for each in backends or ["CPU"]]
    names.append("ADInplaceOrView")
    sets = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, (each.raw_repr() for each in sets))


@probe(_KEYS)
def _keys_show_what_is_special() -> bool:
    plain = torch.ones(1, device="cpu")
    tensors = plain, plain.to(torch.complex64).conj().imag, plain.to("meta")
    extra = [torch._C._dispatch_keys(each).raw_repr() & ~_bare_keys() for each in tensors]
    return list(map(bool, extra)) == [False, True, True]


def is_profiled() -> bool:
    return not check_shortcut(_PROFILER) or torch._C._autograd._profiler_enabled()


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which in torch 2.11 is true under `torch.compile` too."""
    flag: bool | None = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


def is_exported() -> bool:
    """Whether this call is being recorded as a program, by an exporter or `torch.jit.trace`."""
    return is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def is_recorded() -> bool:
    """Whether a compiler, an exporter or `make_fx` would take the values read now for constants."""
    if torch.compiler.is_compiling() or is_exported():
        return True
    if has(_TRACERS[0]) and not torch._C._len_torch_dispatch_stack():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    return get_proxy_mode() is not None


def is_exporting_to_onnx() -> bool:
    """Whether the default ONNX exporter is running. Strict export hides the public flag."""
    require("torch.onnx._internal.exporter._flags._is_onnx_exporting")
    from torch.onnx._internal.exporter import _flags

    return _flags._is_onnx_exporting


def is_autocasting() -> bool:
    if has(_ANY_AUTOCAST):
        return torch._C._is_any_autocast_enabled()
    return any(map(torch.is_autocast_enabled, ("cpu", CUDA, "mps", "xpu")))


def autocast_test() -> Callable[[], bool]:
    """Return `is_autocasting`, or if there is one a faster function, for use in a loop."""
    return torch._C._is_any_autocast_enabled if has(_ANY_AUTOCAST) else is_autocasting


def has_saved_tensor_hooks() -> bool:
    """Whether saved tensors go through hooks, as they do inside a checkpoint."""
    if has(TOP_HOOKS):
        return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("Hooks are set."):
            return False
    except RuntimeError:
        return True


@probe(TOP_HOOKS)
def _finds_hooks() -> bool:
    top = torch._C._autograd._top_saved_tensors_default_hooks
    pack, unpack = Tensor.detach, Tensor.clone
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        found = top(True)
    return found == (pack, unpack) and top(True) is None


def own_saved_tensors() -> contextlib.AbstractContextManager[object]:
    """Hide our temporary graphs from a checkpoint or an offloader around the call."""
    if not has_saved_tensor_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)

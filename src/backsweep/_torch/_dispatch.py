"""The dispatcher: its operators, and the modes and subclasses that see them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from backsweep._torch._checks import fault, has, probe, require

try:
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError:  # Subclasses are defined at import, and raise when they are used.
    TorchDispatchMode = object  # type: ignore[assignment, misc]

_MODE = "torch.utils._python_dispatch.TorchDispatchMode"
_FUNCTION_MODE = "torch.overrides._get_current_function_mode"
NO_TORCH_FUNCTION: Any = getattr(torch._C, "_disabled_torch_function_impl", None)


class _Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class DispatchMode(_Mode):
    """Sees every ATen operation, below autograd, without importing the compiler."""

    def __init__(self) -> None:
        require(_MODE)
        super().__init__()


@probe(_MODE)
def _sees_operations() -> bool:
    class Observer(_Mode):
        def __torch_dispatch__(
            self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            seen.append(operation)
            return operation(*args)

    seen, x = list[Any](), torch.ones(1)
    with Observer():
        x.sin()
    return seen == [torch.ops.aten.sin.default]


def without_function_modes() -> contextlib.AbstractContextManager[object]:
    require("torch._C.DisableTorchFunction")
    return torch._C.DisableTorchFunction()


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Suspend the innermost `DispatchMode`, and every `TorchFunctionMode`."""
    require("torch.utils._python_dispatch._pop_mode_temporarily")
    with without_function_modes(), torch.utils._python_dispatch._pop_mode_temporarily():
        yield


def require_wrappers() -> None:
    """Raise now what `make_wrapper` would raise later."""
    require("torch._C._disabled_torch_function_impl")
    require("torch.Tensor._make_wrapper_subclass")


def make_wrapper(cls: type[Tensor], like: Tensor, dtype: torch.dtype) -> Any:
    """Return a `cls` with no data of its own, laid out as `like` is."""
    require_wrappers()
    return Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=dtype, device=like.device
    )


def is_operator(function: Any) -> bool:
    """Whether `function` is one of the dispatcher's, such as `torch.ops.aten.gt.Scalar`."""
    return isinstance(function, type(torch.ops.aten.gt.Scalar))


def is_mutating(operation: Any) -> bool:
    require("OpOverload._schema")
    return bool(operation._schema.is_mutable)


def argument_names(operation: Any) -> list[str]:
    require("OpOverload._schema")
    return [argument.name for argument in operation._schema.arguments]


@probe("OpOverload._schema")
def _describes_operators() -> bool:
    writes, reads = torch.ops.aten.mul_.Tensor._schema, torch.ops.aten.mul.Tensor._schema
    names = [argument.name for argument in reads.arguments]
    return (writes.is_mutable, reads.is_mutable, names) == (True, False, ["self", "other"])


def decomposition_of(operation: Any) -> Callable[..., Any] | None:
    """Return `operation` in terms of others, if torch knows how."""
    if not has("torch._decomp.decomposition_table"):
        return None
    from torch._decomp import decomposition_table

    return decomposition_table.get(operation)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Check `condition` without reading it on the host. On a GPU, a failure ends the context."""
    if has("torch._assert_async"):
        torch._assert_async(condition, message)
    elif not condition:
        raise RuntimeError(message)


def scan(step: Callable[[Any, Any], Any], state: Any, steps: Any) -> tuple[Any, Any]:
    """Run `step(state, slice) -> (state, output)` along axis 0, as one node of an exported graph.

    No result of `step` may alias another, or an argument.
    """
    require("torch._higher_order_ops:scan")
    return torch._higher_order_ops.scan(step, state, steps)


def innermost_mode() -> object:
    """Return the `TorchFunctionMode` that sees a call first; None if torch does not tell."""
    return None if fault(_FUNCTION_MODE) else torch.overrides._get_current_function_mode()


def without_innermost_mode() -> contextlib.AbstractContextManager[object]:
    """Suspend the mode that `innermost_mode` has returned."""
    return torch.overrides._pop_mode_temporarily()


@probe(_FUNCTION_MODE)
def _shows_modes() -> bool:
    with torch.overrides.BaseTorchFunctionMode() as mode:
        before = torch.overrides._get_current_function_mode()
        with without_innermost_mode():
            return before is mode is not torch.overrides._get_current_function_mode()

"""Exporters."""

from collections.abc import Callable
from typing import Any

import torch

from backsweep._torch._checks import require


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which in torch 2.11 is true under `torch.compile` too."""
    flag: bool | None = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


def is_exported() -> bool:
    """Whether this call is being recorded as a program, by an exporter or `torch.jit.trace`."""
    return is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def is_exporting_to_onnx() -> bool:
    """Whether the default ONNX exporter is running. Strict export hides the public flag."""
    require("torch.onnx._internal.exporter._flags._is_onnx_exporting")
    from torch.onnx._internal.exporter import _flags

    return _flags._is_onnx_exporting


def scan(step: Callable[[Any, Any], Any], state: Any, steps: Any) -> tuple[Any, Any]:
    """Run `step(state, slice) -> (state, output)` along axis 0, as one node of an exported graph.

    No result of `step` may alias another, or an argument.
    """
    require("torch._higher_order_ops:scan")
    return torch._higher_order_ops.scan(step, state, steps)

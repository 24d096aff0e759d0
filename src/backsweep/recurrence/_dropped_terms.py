"""Refusing the derivatives that PyTorch would silently drop from a compiled function.

A compiled graph has one ordinary backward pass, and no autograd node inside. An operator that such
a graph calls can still see that more is being asked for.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from backsweep import _torch

_T = TypeVar("_T")


class _Caller(threading.local):
    has_rules = False  # Otherwise a compiled graph calls the operator, with no autograd node.
    is_recomputing = False  # whether a graph's last forward sweep ran inside a backward pass


_caller = _Caller()


def call_with_rules(operator: Callable[..., _T], *arguments: Any) -> _T:
    """Call an operator from the autograd node that knows its derivatives."""
    _caller.has_rules = True
    try:
        return operator(*arguments)
    finally:
        _caller.has_rules = False


def refuse_dropped_terms(sweep: str) -> None:
    """Call inside an operator that does the work of a forward, tangent or adjoint `sweep`."""
    if _caller.has_rules:
        return
    if _torch.in_dual_level() and _torch.has(_torch.CURRENT_LEVEL):
        raise RuntimeError(
            "A compiled function runs a recurrent layer under forward mode, and would drop the "
            "tangents. Compile the transform, as in torch.compile(torch.func.jacfwd(f)), or call "
            "the function without compiling it."
        )
    if sweep == "forward":
        _caller.is_recomputing = _torch.in_backward()
    elif sweep == "adjoint" and _backward_creates_graph():
        raise RuntimeError(
            "create_graph=True reached a recurrent layer in a compiled function, whose double "
            "backward would lose terms. Compile the transform, as in "
            "torch.compile(torch.func.grad(f)), or call the function without compiling it."
        )


def _backward_creates_graph() -> bool:
    """PyTorch then runs a compiled backward pass in grad mode, or inside a Function."""
    if not (_torch.in_backward() and (torch.is_grad_enabled() or _torch.in_custom_forward())):
        return False
    # So does a checkpoint that recomputes a compiled `func.grad`.
    return _torch.keeps_graph() or not _caller.is_recomputing

"""The entry point of a forward sweep, for eager code and for tracers."""

import dataclasses
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from backsweep._torch import is_dataclass, is_exported, tree_map
from backsweep.kernels import Schedule, SweepInputs
from backsweep.recurrence._operators import SweepConfig
from backsweep.recurrence._rules import ForwardSweep

_T = TypeVar("_T")


def run_recurrence(
    config: SweepConfig, schedule: Schedule, inputs: SweepInputs
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return `y`, `h_n` and `c_n` of a forward sweep."""
    if torch.compiler.is_compiling():
        # Imported while tracing: marking a function for Dynamo imports it, which takes seconds.
        from backsweep.recurrence._dynamo import traced_sweep

        y, h_n, c_n = traced_sweep(*config.arguments(), *schedule, *inputs)
    else:
        y, h_n, c_n, *_ = ForwardSweep.run(config, schedule, inputs)
    return y, h_n, c_n


def checked_if_compiled(results: _T) -> _T:
    """Under `torch.compile`, have a Python loop's results refuse the modes that lose terms."""
    if not torch.compiler.is_compiling() or is_exported():
        return results
    from backsweep.recurrence._dynamo import checked_copy

    def check(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return checked_copy(leaf) if leaf.is_floating_point() or leaf.is_complex() else leaf
        # In place, since Dynamo cannot always copy a dataclass with its other attributes.
        for field in dataclasses.fields(leaf) if is_dataclass(leaf) else ():
            if hasattr(leaf, field.name):
                object.__setattr__(leaf, field.name, checked_if_compiled(getattr(leaf, field.name)))
        return leaf

    return cast(_T, tree_map(check, results, is_leaf=is_dataclass))

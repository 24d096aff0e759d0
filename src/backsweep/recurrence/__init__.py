"""Private. The kernels, made differentiable to any order and under every transform.

docs/architecture.md derives the rules.
"""

from backsweep.recurrence._autocast import autocast_dtype, without_autocast
from backsweep.recurrence._entry import run_recurrence
from backsweep.recurrence._operators import Plan

__all__ = ["Plan", "autocast_dtype", "run_recurrence", "without_autocast"]

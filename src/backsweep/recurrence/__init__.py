"""Private. The kernels, made differentiable to any order and under every transform.

docs/architecture.md derives the rules.
"""

from backsweep.recurrence._autocast import autocast_dtype, without_autocast
from backsweep.recurrence._entry import run_recurrence
from backsweep.recurrence._handover import HandoverNode, is_ordinary, with_all_derivatives
from backsweep.recurrence._node import SweepNode
from backsweep.recurrence._operators import Plan, check_batch_sizes
from backsweep.recurrence._rebuilt import rebuild_recurrence

__all__ = [
    "HandoverNode",
    "Plan",
    "SweepNode",
    "autocast_dtype",
    "check_batch_sizes",
    "is_ordinary",
    "rebuild_recurrence",
    "run_recurrence",
    "with_all_derivatives",
    "without_autocast",
]

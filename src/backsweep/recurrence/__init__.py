"""Private. The kernels, made differentiable to any order and under every transform.

docs/architecture.md derives the rules.
"""

from backsweep.recurrence._autocast import autocast_dtype, without_autocast
from backsweep.recurrence._checkpointed import run_checkpointed_sweeps
from backsweep.recurrence._fused_step import FusedStep
from backsweep.recurrence._node import SweepNode
from backsweep.recurrence._operators import SweepConfig, check_batch_sizes
from backsweep.recurrence._reconstruction import reconstruct_recurrence
from backsweep.recurrence._run import checked_if_compiled, run_recurrence
from backsweep.recurrence._shared_rules import fold_into_groups, wanted_gradients
from backsweep.recurrence._vendor_graph import VendorNode, is_ordinary, with_all_derivatives
from backsweep.recurrence.traced._checkpointed import run_checkpointed_scan
from backsweep.recurrence.traced._node import ScanNode
from backsweep.recurrence.traced._rules import Adjoint, sweep_scan

"""Private. The three sweeps as native code, for float32 and float64.

`_steps` describes a step as a short list of instructions, and `_time_loop` runs the list over time
on PyTorch's threads. An instruction is a matrix product (`_matmul`) or a pointwise function
(`_pointwise`). All sizes are run-time values, so none causes a compilation.
"""

from backsweep.kernels.cpu import _intrinsics as intrinsics
from backsweep.kernels.cpu import _records as records
from backsweep.kernels.cpu._launch import adjoint, forward, launch_for, tangent
from backsweep.kernels.cpu._matmul import matmul_routine, packing_routine, panel_width, sum_tile
from backsweep.kernels.cpu._native import (
    PARALLEL_FOR,
    TORCH_CPU,
    Routine,
    compile_routine,
    run_on_threads,
)
from backsweep.kernels.cpu._outer_products import (
    outer_norms,
    outer_products,
    outer_squares,
    serves_outer,
)
from backsweep.kernels.cpu._partition import waits_for_weights
from backsweep.kernels.cpu._streaming import streaming_step
from backsweep.kernels.cpu._target import describe_cpu, host_target
from backsweep.kernels.cpu._time_loop import denormal_guard
from backsweep.kernels.cpu._vector import INDEX, Vector, VectorUnit
from backsweep.kernels.cpu._weight_gradients import weight_gradients, weight_sums
from backsweep.kernels.cpu._workspace import workspace

"""Private. The three sweeps as native code, for float32 and float64.

`_sweeps` describes a step as a short list of instructions, `_program` encodes the list, and
`_driver` runs it over time on PyTorch's threads. An instruction is a matrix product (`_matmul`)
or a pointwise function (`_pointwise`). Sizes are run-time values, so none causes a compilation.
"""

from backsweep.kernels.cpu._sweeps import adjoint, forward, tangent
from backsweep.kernels.cpu._target import host_target

__all__ = ["adjoint", "forward", "host_target", "tangent"]

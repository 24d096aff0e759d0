"""Private. The sweeps as Triton kernels, at any size.

`_persistent` runs a whole sequence in one launch, and `_stepwise` has a launch for each step.
`_variants` chooses between them, and `_launch` prepares the call.
"""

from backsweep.kernels.triton._launch import TritonKernels

__all__ = ["TritonKernels"]

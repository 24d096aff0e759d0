"""Private. The sweeps as Triton kernels: one launch for a whole sequence, at any size.

`_launch` prepares a call, `_variants` picks its tiles, and `_sweeps` has the kernels.
"""

from backsweep.kernels.triton._launch import Sweeps

__all__ = ["Sweeps"]

"""Jobs as native code, vectorised and threaded over the rows of the batch."""

from backsweep.compiler.backends.cpu._jit import kernel_for
from backsweep.compiler.backends.cpu._runtime import launch

__all__ = ["kernel_for", "launch"]

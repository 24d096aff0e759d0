"""Jobs as native code, vectorised and threaded over the rows of the batch."""

from backsweep.compiler.cpu._kernel import kernel_for
from backsweep.compiler.cpu._launch import launch

__all__ = ["kernel_for", "launch"]

"""Whether one sample's data reaches another's loss, so that clipping could not bound it."""

from backsweep.per_sample._coupling._check import Coupling
from backsweep.per_sample._coupling._trace import Trace

__all__ = ["Coupling", "Trace"]

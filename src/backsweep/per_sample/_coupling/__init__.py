"""Whether one sample's data reaches another's loss, so that clipping could not bound it."""

from backsweep.per_sample._coupling._batch_norm import Call, noting
from backsweep.per_sample._coupling._check import Coupling

__all__ = ["Call", "Coupling", "noting"]

"""The gradients of many losses, from one autograd graph. Only `record` and `Tape` are public.

docs/architecture.md explains the method.
"""

from backsweep.per_sample._tape import Tape, record

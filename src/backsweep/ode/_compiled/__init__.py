"""`solve(..., compile=True)`: the solver's own functions, driven by a machine of `compiler`."""

from backsweep.ode._compiled._integration import integrate_compiled
from backsweep.ode._compiled._setup import recall_or_set_up

__all__ = ["integrate_compiled", "recall_or_set_up"]

"""`solve(..., compile=True)`: the solver's own functions, driven by a machine of `fusion`."""

from backsweep.ode._compiled._integration import integrate_compiled

__all__ = ["integrate_compiled"]

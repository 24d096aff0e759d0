"""`solve(..., compile=True)`: the solver's own functions, driven by a machine of `compiler`."""

from backsweep.ode._compiled._setup_cache import cached_set_up
from backsweep.ode._compiled._solve import integrate_compiled

__all__ = ["cached_set_up", "integrate_compiled"]

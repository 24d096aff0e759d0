"""`solve(..., compile=True)`: the eager path's own steps, in loops that `compiler` lowers."""

from backsweep.ode._compiled._setup_cache import cached_set_up
from backsweep.ode._compiled._solve import integrate_compiled

"""The numerical methods."""

from backsweep.ode._solvers._explicit import RK4, Bosh3, Dopri5, Euler, Heun, Kvaerno5, Tsit5

__all__ = ["RK4", "Bosh3", "Dopri5", "Euler", "Heun", "Kvaerno5", "Tsit5"]

"""The numerical methods. `_interface.py` says what each must provide."""

# Pickles of format 1 look for the solvers under this package's name.
from backsweep.ode._solvers._esdirk import Kvaerno5
from backsweep.ode._solvers._explicit import RK4, Bosh3, Dopri5, Dopri8, Euler, Heun, Tsit5
from backsweep.ode._solvers._interface import Solver
from backsweep.ode._solvers._rosenbrock import Rodas5P
from backsweep.ode._solvers._stochastic import EulerMaruyama, Milstein
from backsweep.ode._solvers._user_tableau import RungeKutta

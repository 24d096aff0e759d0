"""Differential equations with events, for a batch, differentiable in everything."""

from backsweep._exports import set_public_module
from backsweep.ode._callbacks import (
    Callback,
    ContinuousCallback,
    DiscreteCallback,
    PeriodicCallback,
    PresetTimeCallback,
)
from backsweep.ode._inputs._interpolation import Interpolation
from backsweep.ode._odeint import odeint, odeint_adjoint, odeint_dense, odeint_event
from backsweep.ode._sensitivities import (
    Backprop,
    BacksolveAdjoint,
    DiscreteAdjoint,
    InterpolatingAdjoint,
    Sensitivity,
)
from backsweep.ode._solution import Events, Solution, SolveError, Stats, Status
from backsweep.ode._solve import solve
from backsweep.ode._solvers import (
    RK4,
    Bosh3,
    Dopri5,
    Dopri8,
    Euler,
    EulerMaruyama,
    Heun,
    Kvaerno5,
    Milstein,
    Rodas5P,
    RungeKutta,
    Solver,
    Tsit5,
)

__all__ = [
    "RK4",
    "Backprop",
    "BacksolveAdjoint",
    "Bosh3",
    "Callback",
    "ContinuousCallback",
    "DiscreteAdjoint",
    "DiscreteCallback",
    "Dopri5",
    "Dopri8",
    "Euler",
    "EulerMaruyama",
    "Events",
    "Heun",
    "InterpolatingAdjoint",
    "Interpolation",
    "Kvaerno5",
    "Milstein",
    "PeriodicCallback",
    "PresetTimeCallback",
    "Rodas5P",
    "RungeKutta",
    "Sensitivity",
    "Solution",
    "SolveError",
    "Solver",
    "Stats",
    "Status",
    "Tsit5",
    "odeint",
    "odeint_adjoint",
    "odeint_dense",
    "odeint_event",
    "solve",
]

set_public_module(globals())

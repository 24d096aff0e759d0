"""torchdiffeq's functions: a scalar `t`, and steps that the whole state shares."""

from backsweep.ode._odeint._functions import odeint, odeint_adjoint, odeint_dense, odeint_event
